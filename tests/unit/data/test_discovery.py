"""Image discovery in directories and archives."""

import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from hffsl.data import archives
from hffsl.data.discovery import parse_role_and_label, walk_images
from tests.support.images import encode_image, make_drawing

PNG_BYTES = encode_image(make_drawing("any", 0))


def write_file(path, member_names=None, content=PNG_BYTES):
    """Write `content` to `path`, or to each of `member_names` in a zip or tar.gz at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if member_names is None:
        path.write_bytes(content)
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in member_names:
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name in member_names:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def list_roles_and_labels(data_directory):
    return [parse_role_and_label(file.directories) for file in walk_images(data_directory, "data")]


@pytest.mark.parametrize(
    ("path", "member_names", "expected"),
    [
        ("base/Fruit/Apple/1.JPG", None, ("base", "Fruit/Apple")),
        ("cats/no-extension", None, ("novel", "cats")),
        ("val/cafe\u0301/1.png", None, ("val", "caf\u00e9")),
        ("base/set.zip", ["set/a/1.png", "__MACOSX/set/a/._1.png"], ("base", "a")),
        ("base/set.ZIP", ["other/a/1.png"], ("base", "other/a")),
        ("novel/Fruit/set.tar.gz", ["./set/a/1.png"], ("novel", "Fruit/a")),
        ("novel/Apple.zip", ["Apple/1.png"], ("novel", "Apple")),
        ("novel/Apple.zip", ["1.png"], ("novel", "Apple")),
        ("novel/Apple/batch.zip", ["1.png"], ("novel", "Apple")),
        ("novel/Apple/batch.zip", ["batch/1.png"], ("novel", "Apple")),
        ("base.zip", ["base/a/1.png"], ("base", "a")),
        ("all.zip", ["all/val/a/1.png"], ("val", "a")),
        ("windows.zip", ["a\\b\\1.png"], ("novel", "a/b")),
    ],
)
def test_role_and_label_derive_from_parent_directories(path, member_names, expected, tmp_path):
    write_file(tmp_path / path, member_names)
    assert list_roles_and_labels(tmp_path) == [expected]


def test_walk_images_ignores_system_files_and_text_files(tmp_path):
    for name in ("a/1.png", "a/._1.png", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png"):
        write_file(tmp_path / name)
    for name in ("a/.DS_Store", "a/Thumbs.db", "notes/readme.txt"):
        write_file(tmp_path / name, content=b"BM is how this text begins")
    (tmp_path / "empty").mkdir()
    assert [file.name for file in walk_images(tmp_path, "data")] == ["data/a/1.png"]


def test_walk_images_decodes_utf8_zip_names_without_utf8_flag(tmp_path):
    """macOS writes UTF-8 member names and does not set the flag."""
    archive_path = tmp_path / "set.zip"
    write_file(archive_path, ["XX/1.png"])
    archive_path.write_bytes(archive_path.read_bytes().replace(b"XX/1", "é/1".encode()))
    assert list_roles_and_labels(tmp_path) == [("novel", "é")]


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tgz"])
@pytest.mark.parametrize("member_name", ["../a/1.png", "/a/1.png"])
def test_walk_images_rejects_archive_with_path_traversal(archive_name, member_name, tmp_path):
    write_file(tmp_path / archive_name, ["b/1.png", member_name])
    [file] = walk_images(tmp_path, "data")
    expected = f"data/{archive_name}: {member_name!r} would extract outside its directory"
    assert str(file.error) == expected


def test_walk_images_rejects_archive_with_excessive_compression_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_FILE_BYTES", 10**6)
    write_file(tmp_path / "set.zip", ["a/1.png", "a/2.png"], content=bytes(10**6))
    [file] = walk_images(tmp_path, "data")
    assert "times its size" in str(file.error)


@pytest.mark.parametrize("archive_name", ["set.zip", "set.tgz"])
def test_walk_images_reports_truncated_archive(archive_name, tmp_path):
    archive_path = tmp_path / archive_name
    write_file(archive_path, ["a/1.png"])
    archive_path.write_bytes(archive_path.read_bytes()[:200])
    [file] = walk_images(tmp_path, "data")
    assert str(file.error) == f"data/{archive_name}: corrupt or truncated archive"


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("xz", lzma)])
def test_walk_images_rejects_compressed_tar_with_corrupt_byte(suffix, codec, tmp_path):
    write_file(tmp_path / "set.tgz", [f"a/{index}.png" for index in range(30)])
    compressed = codec.compress(gzip.decompress((tmp_path / "set.tgz").read_bytes()))
    archive_path = tmp_path / f"set.tar.{suffix}"
    for offset in range(20, len(compressed), 17):
        corrupted = bytearray(compressed)
        corrupted[offset] ^= 0xFF
        archive_path.write_bytes(corrupted)
        assert [bool(file.error) for file in walk_images(archive_path, "set")] == [True]


@pytest.mark.parametrize("byte_count", [2048, 2100])
def test_walk_images_rejects_tar_truncated_between_members(byte_count, tmp_path):
    write_file(tmp_path / "set.tgz", [f"a/{index}.png" for index in range(4)], content=bytes(512))
    tar_bytes = gzip.decompress((tmp_path / "set.tgz").read_bytes())
    (tmp_path / "set.tar").write_bytes(tar_bytes[:byte_count])
    [file] = walk_images(tmp_path / "set.tar", "set.tar")
    assert str(file.error) == "set.tar: corrupt or truncated archive"


def test_walk_images_reports_unsupported_formats(tmp_path):
    write_file(tmp_path / "a/1.pgm", content=b"P5 1 1 255 x")
    write_file(tmp_path / "b.7z", content=b"7z")
    write_file(tmp_path / "c.zip", ["inner.zip"], content=b"PK")
    errors = [str(file.error) for file in walk_images(tmp_path, "")]
    assert ["unsupported format" in error for error in errors] == [True] * 3


@pytest.mark.parametrize("target", ["a/1.png", "a/missing.png"])
def test_tar_hard_link_gives_target_content_or_names_missing_target(target, tmp_path):
    file, link = tarfile.TarInfo("./a/1.png"), tarfile.TarInfo("b/2.png")
    file.size, link.type, link.linkname = len(PNG_BYTES), tarfile.LNKTYPE, target
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(file, io.BytesIO(PNG_BYTES))
        archive.addfile(link)
    results = [str(file.error or "") or file.content for file in walk_images(tmp_path, "data")]
    error = "data/set.tar: the target of hard link 'b/2.png' is missing"
    assert results == ([PNG_BYTES] * 2 if target == "a/1.png" else [error])

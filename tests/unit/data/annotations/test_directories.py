"""Split, role and mask directories, and archives. None as an expected value means ignored."""

import io
import tarfile
import zipfile

import pytest

from hffsl.data.summary import describe_layout
from hffsl.errors import HffslError
from tests.support.layouts import describe_images, read_layout, write_files


def make_splits(template, *names):
    """Return the classes a and b in a train, a valid and a test directory, as far as given."""
    pairs = zip(names, ("train", "valid", "test"), strict=False)
    return {
        template.format(split=name, label=label): f"{label}:{split}"
        for name, split in pairs
        for label in "ab"
        if name
    }


def keep_directories(*paths):
    return {f"{path}/1.png": path for path in paths}


CLASSES_IN_SPLITS = "{split}/{label}/1.png"
LAYOUTS = {
    "splits": make_splits(CLASSES_IN_SPLITS, "train", "valid", "test"),
    "val as a split": make_splits(CLASSES_IN_SPLITS, "train", "val"),
    "long names": make_splits(CLASSES_IN_SPLITS, "Training", "VALIDATION", "Testing"),
    "suffixes": make_splits(CLASSES_IN_SPLITS, "training_set", "val2017", "Test Images"),
    "evaluation": make_splits(CLASSES_IN_SPLITS, "training", "validation", "evaluation"),
    "names with a split word": make_splits(CLASSES_IN_SPLITS, "Pet Train", "", "pet-test (1)"),
    "such archives": make_splits("{split}.zip/{label}/1.png", "pets-train", "", "test (1)"),
    "lone archive with such a name": {"set_evaluation.zip/a/1.png": "a", "base/b/1.png": "base:b"},
    "omniglot": {
        "base/images_background.zip/images_background/Greek/c1/1.png": "base:Greek/c1",
        "novel/images_evaluation.zip/images_evaluation/Tengwar/c1/1.png": "Tengwar/c1",
    },
    "unpacked omniglot": {
        "base/images_background/Greek/c1/1.png": "base:images_background/Greek/c1",
        "novel/images_evaluation/Tengwar/c1/1.png": "images_evaluation/Tengwar/c1",
    },
    "test archive beside classes": {"a/1.png": "a", "test.zip/a/1.png": "a:test"},
    "archives in classes": make_splits("{label}/{split}.zip/1.png", "train", "", "test"),
    "predictions": make_splits(CLASSES_IN_SPLITS, "train", "", "test") | {"seg_pred/1.png": None},
    "train beside a role": make_splits(CLASSES_IN_SPLITS, "train") | {"novel/x/y/1.png": "x/y"},
    "train below a category": keep_directories("rail/train/steam", "animals/cat"),
    "test beside images": {"images/a/1.png": "images/a", "test/a/1.png": "images/a:test"},
    "roles and test in a wrapper": {
        "x/y/base/a/1.png": "base:a",
        "x/y/novel/b/1.png": "b",
        "x/y/test/b/1.png": "b:test",
    },
    "category named as a role": keep_directories("makeup/base/liquid", "tools/brush"),
    "top-level masks": {"a/a1.jpg": "a", "b/b1.jpg": "b", "masks/a1.png": None},
    "ground truth": {"Sea Bass/1.png": "Sea Bass", "Cod/1.png": "Cod", "Sea Bass GT/1.png": None},
    "categories named as masks": keep_directories("mask/cloth", "helmet/bike", "helmet/hard"),
    "dated archives": {"Fig/2024-01.zip/1.png": "Fig", "Fig/2024-02.zip/1.png": "Fig"},
    "numbered archives": {"p/1001.zip/1.png": "p/1001", "p/New York.zip/1.png": "p/New York"},
    "only train": make_splits(CLASSES_IN_SPLITS, "train") | keep_directories("added"),
    "wrapped": make_splits("dataset/v2/{split}/{label}/1.png", "train", "val", "test"),
    "doubled": make_splits("{split}/{split}/{label}/1.png", "seg_train", "", "seg_test"),
    "in a role": make_splits("novel/{split}/{label}/1.png", "train", "val", "test"),
    "in classes": make_splits("{label}/{split}/1.png", "train", "valid", "test")
    | {"c/train/1.png": "c:train"},
    "split archives": make_splits("{split}.zip/{split}/{label}/1.png", "train", "val", "test"),
    "bare split archives": make_splits("{split}.zip/{label}/1.png", "train", "", "test"),
    "splits in an archive": make_splits("x.zip/y/{split}/{label}/1.png", "train", "valid", "test"),
    "test beside roles": {
        "base/a/1.png": "base:a",
        "novel/b/1.png": "b",
        "val/c/1.png": "val:c",
        "test/a/1.png": "base:a:test",
        "test/b/1.png": "b:test",
    },
    "val as a role": {"train/a/1.png": "a:train", "val/b/1.png": "val:b"},
    "other parent and case": {
        "train/x/a/1.png": "x/a:train",
        "train/b/1.png": "b:train",
        "test/y/a/1.png": "x/a:test",
        "test/B/1.png": "b:test",
        "test/c/1.png": None,
    },
    "unlabeled test": {"train/a/1.png": "a:train", "test/1.png": None},
    "class train in a split": {"train/train/1.png": "train:train", "train/car/1.png": "car:train"},
    "classes named as splits": keep_directories("train", "car", "test"),
    "hierarchy": keep_directories("train/steam", "train/diesel", "car/sedan"),
    "deep hierarchy": keep_directories("rail/train", "road/car", "kits/test/strip", "kits/swab"),
    "categories with masks": {
        "nut/train/good/1.png": "nut/good:train",
        "nut/test/good/2.png": "nut/good:test",
        "pin/train/good/1.png": "pin/good:train",
        "pin/test/good/2.png": "pin/good:test",
        "nut/ground_truth/good/2_mask.png": None,
    },
    "images and masks": {"images/a/1.jpg": "a", "images/b/2.jpg": "b", "masks/a/1.png": None},
    "masks in classes": {"a/images/1.jpg": "a", "a/Masks/1.png": None, "b/2.jpg": "b"},
    "masks below images": {"a/1.jpg": "a", "a/annotations/1.png": None},
    "masks beside images": {"a/1.png": "a", "a/1_mask.png": None, "a/2_mask.png": "a"},
    "classes named as masks": keep_directories("mask", "no_mask", "helmet", "labels"),
    "class archives": {
        "Fruit/Apple.zip/1.png": "Fruit/Apple",
        "Fruit/Pear.zip/Pear/1.png": "Fruit/Pear",
    },
    "archive beside a class": {"Fruit/Apple.zip/1.png": "Fruit/Apple"}
    | keep_directories("Fruit/Fig"),
    "batch archives": {"Fig/batch1.zip/1.png": "Fig", "Fig/fig 2.zip/1.png": "Fig"},
    "archives beside images": {
        "Fig/x.zip/1.png": "Fig",
        "Fig/y.zip/1.png": "Fig",
        "Fig/1.png": "Fig",
    },
    "second download": {"photos (1).zip/photos/a/1.png": "a", "Fig - Copy.zip/Fig/1.png": "Fig"},
    "roles in an archive": {
        "export.zip/dataset/base/a/1.png": "base:a",
        "export.zip/dataset/val/b/1.png": "val:b",
    },
    "classes named as roles": keep_directories("books/Novel", "books/Comic"),
    "spaces": {"a /1.png": "a", " a/2.png": "a", "base\u00a0/b\u200b/1.png": "base:b"},
    "system directories": keep_directories("Recycled")
    | dict.fromkeys(
        f"{name}/a/1.png"
        for name in (
            *("$RECYCLE.BIN", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot"),
            *("~snapshot", "System Volume Information", "lost+found", "x.zip/$Recycle.Bin"),
        )
    ),
}


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_resolve_layout_gives_role_label_and_split(layout_name, tmp_path):
    write_files(tmp_path, layout := LAYOUTS[layout_name])
    assert describe_images(tmp_path) == {path: value for path, value in layout.items() if value}


@pytest.mark.parametrize("directory", ["Novel", "base", "VAL", "Novel.zip", "books.zip/Novel"])
def test_resolve_layout_raises_for_class_with_reserved_name(directory, tmp_path):
    write_files(
        tmp_path, [f"{directory}/1.png", f"{directory}/2.png", "Comic/1.png", "novel/Atlas/1.png"]
    )
    with pytest.raises(HffslError, match=r"has images .* reserved directory name"):
        read_layout(tmp_path)


def test_describe_layout_names_splits_ignored_files_and_suspicious_classes(tmp_path):
    paths = ["train/a", "train/A", "train/a/later", "test/a", "test", "#recycle/a"]
    write_files(tmp_path, [f"{path}/1.png" for path in paths], {"notes.md": "text"})
    assert describe_layout(read_layout(tmp_path)).split("; ") == [
        "layout: class directories",
        "3 train, 0 valid, 1 test images",
        "classes: 'A', 'a', 'a/later'",
        "ignored: hidden or system file (1), not an image (1), unlabeled test image (1)",
        "separate classes that differ only in case: 'A' and 'a'",
        "1 class with subdirectories, which are separate: 'a'",
    ]


def write_legacy_zip(directory, name, encoding):
    """zipfile would set the UTF-8 flag, so the bytes of an ASCII name are replaced."""
    raw_name = name.encode(encoding)
    write_files(directory, [f"set.zip/{'X' * (len(raw_name) - 4)}.png"])
    content = (directory / "set.zip").read_bytes()
    (directory / "set.zip").write_bytes(
        content.replace(b"X" * (len(raw_name) - 4) + b".png", raw_name)
    )
    assert not zipfile.ZipFile(directory / "set.zip").infolist()[0].flag_bits


@pytest.mark.parametrize(("label", "encoding"), [("予定表", "cp932"), ("Äpfel", "cp850")])
def test_legacy_zip_names_need_their_encoding(label, encoding, tmp_path):
    """In cp932, the last byte of the first label is a backslash."""
    write_legacy_zip(tmp_path, f"{label}/1.png", encoding)
    with pytest.raises(HffslError, match=r"set\.zip: .* not UTF-8; set validate\.zip_encoding"):
        read_layout(tmp_path)
    with pytest.raises(HffslError, match="are not ascii"):
        read_layout(tmp_path, "ascii")
    assert [image.label for image in read_layout(tmp_path, encoding).images] == [label]


def test_legacy_zip_needs_no_encoding_for_names_of_images(tmp_path):
    write_legacy_zip(tmp_path, "cat/写真.png", "cp932")
    assert [image.label for image in read_layout(tmp_path).images] == ["cat"]


def test_symlinked_directory_in_tar_raises(tmp_path):
    link = tarfile.TarInfo("./set/linked")
    link.type, link.linkname = tarfile.SYMTYPE, "../elsewhere"
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(HffslError, match="linked' is a symlink"):
        read_layout(tmp_path)

"""ImageNet directories, Tiny ImageNet or ImageNet64 (for non-commercial research)."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import httpx

from hffsl.data.annotations.imagenet64 import CLASS_MAP_URL, parse_class_map
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.archives import Member, get_archive_stem, open_archive
from hffsl.data.file_types import CLASS_MAP
from hffsl.data.npz import BATCH_NAME, PICKLED_BATCH_MESSAGE, is_pickled
from hffsl.data.sources.local import copy_dataset, list_copied_entries
from hffsl.data.wordnet import is_wnid
from hffsl.errors import HffslError, wrap_errors

TIMEOUT_SECONDS = 30


def copy_imagenet(source: Path, destination: Path) -> None:
    """Copy the directory or archive `source` to `destination`. Each label must be a wnid."""
    if not _copy_batches(source, destination):
        copy_dataset(source, destination)
    for image in resolve_layout(list_copied_entries(source, destination)).images:
        if get_archive_stem(PurePosixPath(image.file)) is not None:
            raise HffslError(f"{image.file}: a nested archive; extract the outer archive")
        if not image.error and not is_wnid(image.label.rpartition("/")[2]):
            cause = "the directory name is not a WordNet ID, such as n01440764"
            raise HffslError(f"{image.file}: {cause}; for other images, use the preset photos")


def _copy_batches(source: Path, destination: Path) -> bool:
    """Copy the ImageNet64 batches and their class map. Return False if there is no batch.

    Batches are extracted from zip archives, in which they are slow to read.
    """
    pickled_name, class_map_path = None, destination / CLASS_MAP
    paths = sorted(source.rglob("*")) if source.is_dir() else [source, source.parent / CLASS_MAP]
    for path in paths:
        with _open_members(path) as members:
            for name, member in members:
                if BATCH_NAME.fullmatch(member.path.name) or member.path.name == CLASS_MAP:
                    _copy_member(member, name, destination / member.path.name)
                elif is_pickled(member):
                    pickled_name = name
    if not any(destination.glob("*.npz")):
        class_map_path.unlink(missing_ok=True)
        if pickled_name:
            raise HffslError(f"{pickled_name}: {PICKLED_BATCH_MESSAGE}")
        return False
    if not class_map_path.exists():
        _download_class_map(class_map_path)
    return True


@contextmanager
def _open_members(path: Path) -> Iterator[list[tuple[str, Member]]]:
    """Yield the members of the zip archive `path`, or the file itself, with their display names."""
    if path.name.startswith(".") or not path.is_file():
        yield []
    elif path.suffix.lower() == ".zip":
        with open_archive(path, str(path)) as members:
            yield [(f"{path}/{member.path}", member) for member in members]
    else:
        member = Member(PurePosixPath(path.name), path.stat().st_size, lambda: path.open("rb"))
        yield [(str(path), member)]


def _copy_member(member: Member, name: str, output_path: Path) -> None:
    """Copy `member` once, even if the source has it both in an archive and extracted."""
    if not output_path.exists():
        with member.open() as input_file, output_path.open("wb") as output_file:
            shutil.copyfileobj(input_file, output_file)
    elif output_path.stat().st_size != member.size:
        raise HffslError(f"{name}: another {output_path.name} has a different size; remove one")


def _download_class_map(output_path: Path) -> None:
    description = f"put {CLASS_MAP} beside the batches; could not download {CLASS_MAP_URL}"
    with wrap_errors(description, httpx.HTTPError, HffslError):
        response = httpx.get(CLASS_MAP_URL, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        parse_class_map(CLASS_MAP, response.raise_for_status().text)
    output_path.write_bytes(response.content)

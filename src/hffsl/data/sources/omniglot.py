"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015; MIT license)."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from hffsl.data.discovery import walk_images
from hffsl.data.file_types import ROLES
from hffsl.data.sources.local import copy_dataset
from hffsl.errors import HffslError

BASE_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
IMAGES_PER_CLASS = 20


class Subset(NamedTuple):
    name: str
    role: str
    class_count: int
    md5: str


SUBSETS = (
    Subset("images_background", "base", 964, "68d2efa1b9178cc56df9314c21c6e718"),
    Subset("images_evaluation", "novel", 659, "6b91aef0f799c5bb55b94e3f2daec811"),
)


def download_omniglot(destination: Path) -> None:
    """Download the archive of each subset to its role directory in `destination`."""
    from torchvision.datasets.utils import download_url

    for subset in SUBSETS:
        url = f"{BASE_URL}/{subset.name}.zip"
        try:
            download_url(url, destination / subset.role, md5=subset.md5)
        except (OSError, RuntimeError) as error:
            hint = "put both archives in a directory and pass it to --from"
            raise HffslError(f"could not download {url} ({error}); {hint}") from error


def copy_omniglot(source: Path, destination: Path) -> None:
    """Copy both subsets, archived or extracted, from the directory `source` to `destination`.

    If `source` is an archive or has role directories, it is copied unchanged.
    """
    if source.is_file() or any((source / role).is_dir() for role in ROLES):
        copy_dataset(source, destination)
        return
    for name, role, class_count, _ in SUBSETS:
        path = next(filter(Path.exists, (source / f"{name}.zip", source / name)), None)
        if path is None:
            raise HffslError(f"{source} has neither {name}.zip nor a directory {name}")
        if (path / name).is_dir():  # Extracted into a directory with the name of the archive.
            path /= name
        _validate_image_counts(path, class_count)
        (destination / role).mkdir()
        copy_dataset(path, destination / role)


def _validate_image_counts(path: Path, class_count: int) -> None:
    """Compare counts instead of checksums, because a repacked archive has another checksum."""
    counts: Counter[tuple[str, ...]] = Counter()
    for file in walk_images(path, str(path)):
        if file.error:
            raise file.error
        counts[file.directories] += 1
    if list(counts.values()) != [IMAGES_PER_CLASS] * class_count:
        raise HffslError(
            f"{path} has {counts.total()} images of {len(counts)} characters, but Omniglot has "
            f"{IMAGES_PER_CLASS} each of {class_count}; put other data in base/ and novel/"
        )

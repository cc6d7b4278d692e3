"""The data source of each preset."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hffsl.data.sources.imagenet import copy_imagenet
from hffsl.data.sources.local import copy_dataset, copy_fungi
from hffsl.data.sources.omniglot import copy_omniglot, download_omniglot
from hffsl.errors import HffslError

# The datasets whose terms of use the user must accept, and what to download for each.
MANUAL_DOWNLOADS = {
    "fungi": "its images and annotations from https://github.com/visipedia/fgvcx_fungi_comp",
    "imagenet64": "the 64x64 images in npz format from https://image-net.org/download-images",
    "tiny-imagenet": "tiny-imagenet-200.zip from https://image-net.org/download-images",
}


class DataSource(NamedTuple):
    """The functions that populate an empty destination directory."""

    copy: Callable[[Path, Path], None]
    """Called with the path from --from and the destination."""
    fetch: Callable[[Path], None] | None
    """Called with the destination if there is no --from. None if the user adds the data later."""


def get_data_source(preset: str) -> DataSource:
    """Return the data source for the preset named `preset`."""
    if preset.startswith("omniglot"):
        return DataSource(copy_omniglot, download_omniglot)
    if preset in MANUAL_DOWNLOADS:
        copy = copy_fungi if preset == "fungi" else copy_imagenet
        return DataSource(copy, partial(_require_manual_download, preset))
    return DataSource(copy_dataset, _write_glyphs if preset == "glyphs" else None)


def _write_glyphs(destination: Path) -> None:
    from hffsl.data.sources.glyphs import write_glyphs

    write_glyphs(destination)


def _require_manual_download(preset: str, _destination: Path) -> None:
    hint = f"download {MANUAL_DOWNLOADS[preset]} and pass the path to --from"
    raise HffslError(f"this dataset has terms of use that you must accept yourself; {hint}")

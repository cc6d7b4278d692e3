"""Omniglot as a dataset for the library's functions, without a workspace."""

from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from hffsl.config.schema import Params
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import find_sources
from hffsl.data.image_cache import ImageCache, SourceFinder
from hffsl.data.index import add_ingestion_order, build_dataset_index
from hffsl.data.sources.omniglot import copy_omniglot
from hffsl.data.split import Dataset, split_images
from hffsl.imaging.decode import Preprocessing


class OmniglotIndex(NamedTuple):
    images: pd.DataFrame
    """The dataset index: a row for each valid image."""
    directory: Path
    """Holds data/ and the caches."""
    find_sources: SourceFinder

    @classmethod
    def build(cls, archive_directory: Path, directory: Path, params: Params) -> Self:
        """Copy the two archives in `archive_directory` to `directory`, and decode every image."""
        (directory / "data").mkdir()
        copy_omniglot(archive_directory, directory / "data")
        source_finder = partial(find_sources, directory / "data", "data")
        cache = ImageCache(directory, Preprocessing(**params.image.model_dump()), source_finder)
        index = build_dataset_index(resolve_layout(cache.scan_sources()).images, None)
        return cls(add_ingestion_order(index, None), directory, source_finder)

    def create_dataset(self, params: Params) -> Dataset:
        """Return the split of `images` for `params.split` and `params.seed`."""
        samples = split_images(self.images, params.split, params.seed)
        return Dataset(samples, self.directory, self.find_sources)

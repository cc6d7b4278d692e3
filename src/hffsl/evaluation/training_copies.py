"""Finds the test images that duplicate a model's support images."""

import os
from collections.abc import Iterator
from itertools import batched, product
from pathlib import Path

import numpy as np
import pandas as pd

from hffsl.data.discovery import ImageFile, decode_file, walk_images
from hffsl.data.reading import Reader
from hffsl.imaging.decode import Pixels, Preprocessing
from hffsl.utils.concurrency import map_in_threads, split_into_batches

# From this similarity on, an image is a copy without a comparison of pixels.
IDENTICAL_SIMILARITY = 0.997
FIRST_BATCH_SIZE = 128
MAX_BATCH_SIZE = 1024


def find_training_copies(
    predictions: pd.DataFrame, reader: Reader, preprocessing: Preprocessing
) -> tuple["pd.Series[bool]", bool]:
    """Compare each image with its nearest support image, most similar first, as the audit does.

    The search ends at the first batch that has no copy.

    Args:
        predictions: Each image's `name` in `reader`, `nearest_file` and `similarity` with it.
        reader: The test images.
        preprocessing: The model's.

    Returns:
        Which rows are copies, and whether the support images were available for the comparison.
    """
    is_copy = predictions["similarity"] >= IDENTICAL_SIMILARITY
    rows = predictions[~is_copy].sort_values("similarity", ascending=False)
    batch_size = FIRST_BATCH_SIZE
    while len(batch := rows[:batch_size]):
        originals = _decode_files(
            _read_support_files({*batch["nearest_file"].dropna()}), preprocessing
        )
        if not originals:
            return is_copy, False
        images = _decode_files(reader.select_files({*batch["name"]}), preprocessing)
        batch = batch[batch["nearest_file"].isin(originals) & batch["name"].isin(images)]
        pairs = [(originals[x], images[y]) for x, y in batch[["nearest_file", "name"]].to_numpy()]
        matches = _match_pairs(pairs, preprocessing)
        is_copy.update(pd.Series(matches, batch.index, bool))
        if not any(matches):
            break
        rows, batch_size = rows[batch_size:], min(2 * batch_size, MAX_BATCH_SIZE)
    return is_copy, True


def _match_pairs(pairs: list[tuple[Pixels, Pixels]], preprocessing: Preprocessing) -> list[bool]:
    from hffsl.evaluation import alignment  # It imports torch, which prediction does not need.

    chunks = (zip(*x, strict=True) for x in batched(pairs, alignment.BATCH_SIZE))
    correlations = (x for chunk in chunks for x in alignment.compare_images(*map(np.stack, chunk)))
    return [bool(x >= alignment.get_min_correlation(preprocessing)) for x in correlations]


def _read_support_files(names: set[str]) -> Iterator[ImageFile]:
    for prefix, path in dict(filter(None, map(_locate_file, names))).items():
        yield from (file for file in walk_images(path, prefix) if file.name in names)


def _locate_file(name: str) -> tuple[str, Path] | None:
    """Return the start of `name` that is a file, which may be an archive, and that file's path.

    A relative name may start at any parent of the working directory, as in a workspace.
    """
    for root, prefix in product(
        [Path.cwd(), *Path.cwd().parents], [Path(name), *Path(name).parents]
    ):
        if os.path.isfile(root / prefix):  # noqa: PTH113 (in Python 3.12, Path.is_file may raise)
            return str(prefix), root / prefix
    return None


def _decode_files(files: Iterator[ImageFile], preprocessing: Preprocessing) -> dict[str, Pixels]:
    """Return the first resize mode of each readable file, by name."""
    images = {}
    for batch in split_into_batches(files, FIRST_BATCH_SIZE, lambda file: len(file.content)):
        results = map_in_threads(lambda file: decode_file(preprocessing, file), batch)
        for file, pixels in zip(batch, results, strict=True):
            if isinstance(pixels, np.ndarray):
                images[file.name] = pixels[..., : preprocessing.channels]
    return images

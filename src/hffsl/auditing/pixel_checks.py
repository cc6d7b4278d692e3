"""The measurements that need pixels. They are cached, so only new images are read."""

from collections.abc import Callable
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from hffsl.auditing.quality import MEASURE_COUNT, measure_images
from hffsl.data.cache import KEY_BYTES, ArrayCache
from hffsl.data.split import Dataset
from hffsl.evaluation.alignment import BATCH_SIZE, compare_images
from hffsl.imaging.decode import Preprocessing
from hffsl.models.arrays import FloatArray
from hffsl.models.device import create_worker_pool
from hffsl.utils.concurrency import map_with_prefetch
from hffsl.utils.hashing import compute_digest, hash_code
from hffsl.utils.progress import create_progress_bar

PIXEL_CODE = ("imaging", "evaluation/alignment.py", "auditing/quality.py")


class PixelChecks:
    """Measures the images of `dataset` that have the `digests`."""

    def __init__(self, dataset: Dataset, preprocessing: Preprocessing, digests: list[str]) -> None:
        self._channels, self._digests = preprocessing.channels, digests
        self._images = dataset.open_images(preprocessing)
        self._key = compute_digest([repr(preprocessing), hash_code(*PIXEL_CODE)])
        self._directory = dataset.cache_directory

    def measure_quality(self) -> FloatArray:
        """Return `measure_images` for all images."""
        cache = ArrayCache(self._directory / "quality" / self._key, (MEASURE_COUNT,), np.float32)
        rows = np.arange(len(self._digests))[:, None]
        return self._apply_cached(measure_images, cache, self._digests, rows)

    def compare_pairs(self, pairs: NDArray[np.int64]) -> FloatArray:
        """Return `compare_images` for the (M, 2) `pairs` of indices into `digests`."""
        cache = ArrayCache(self._directory / "comparisons" / self._key, (), np.float32)
        digests = np.array(self._digests, f"U{KEY_BYTES // 2}")[pairs]
        order = digests.argsort(axis=1)  # The result then depends on the content alone.
        keys = np.add(*np.take_along_axis(digests, order, 1).T).tolist()
        return self._apply_cached(compare_images, cache, keys, np.take_along_axis(pairs, order, 1))

    def _apply_cached(
        self,
        function: Callable[..., FloatArray],
        cache: ArrayCache,
        keys: list[str],
        rows: NDArray[np.int64],
    ) -> FloatArray:
        """Each key's row of `rows` has the images that are the arguments of `function`."""
        if missing := [index for index, key in enumerate(keys) if key not in cache]:
            pixels, positions = self._images.locate_images(self._digests)
            pixels = pixels[..., : self._channels]  # The first resize mode.

            def compute_batch(batch: tuple[int, ...]) -> tuple[list[str], FloatArray]:
                arguments = [pixels[positions[column]] for column in rows[[*batch]].T]
                return [keys[index] for index in batch], function(*arguments)

            progress_bar = create_progress_bar("audit", len(missing), "checks")
            with progress_bar, create_worker_pool() as pool:
                for batch in map_with_prefetch(pool, compute_batch, batched(missing, BATCH_SIZE)):
                    cache.add_rows(*batch)
                    progress_bar.update(len(batch[0]))
        return np.asarray(cache.get_rows()[cache.get_indices(keys)])

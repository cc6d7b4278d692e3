"""Schedule concurrent requests on the decoder threads and the model."""

import asyncio
import io
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from operator import attrgetter
from typing import BinaryIO

from hffsl.imaging.decode import Preprocessing
from hffsl.inference.predictor import DecodedImage, Predictor
from hffsl.inference.results import PredictionResult
from hffsl.serving.batcher import Batcher, Options
from hffsl.serving.middleware import Limits, Upload
from hffsl.utils.concurrency import THREAD_COUNT, split_into_batches

# A decoding task is limited by both of these.
MAX_TASK_PIXELS = 2 * 10**6
MAX_TASK_FILES = 64
# The event loop decodes a single image this small, in less time than handing it to a thread takes.
MAX_INLINE_BYTES = 2**14
MAX_INLINE_PIXELS = 128**2
# Each size class has its own threads, so an image never queues behind one of a larger class.
# The thread counts bound the memory, since each thread holds one full-size image.
THREADS_BY_MAX_MEGAPIXELS = {2: THREAD_COUNT, 25: THREAD_COUNT, math.inf: max(1, THREAD_COUNT // 4)}


class Scheduler:
    """Each request queues a few short tasks at a time, so the FIFO queues act as round robin."""

    def __init__(self, limits: Limits, batcher: Batcher) -> None:
        self._limits = limits
        self._decoder_pools = {
            max_megapixels: ThreadPoolExecutor(thread_count)
            for max_megapixels, thread_count in THREADS_BY_MAX_MEGAPIXELS.items()
        }
        self._batcher = batcher

    async def predict(
        self, model: Predictor, files: list[BinaryIO], options: Options
    ) -> list[PredictionResult]:
        """Return a prediction, or a decoding error, for each of `files`."""
        if len(files) == 1 and _get_byte_count(files[0]) <= MAX_INLINE_BYTES:
            uploads = self._limits.validate_image_sizes(files)
            if uploads[0].pixel_count <= MAX_INLINE_PIXELS:
                decoded = _decode_uploads(model.backend.preprocessing, uploads)
                return await self._batcher.predict(model, decoded, options)
        uploads = await _submit_task(self._select_pool(0), self._limits.validate_image_sizes, files)
        results, batch = list[PredictionResult](), list[DecodedImage]()
        async with aclosing(self._decode_images(model.backend.preprocessing, uploads)) as images:
            async for image in images:
                batch.append(image)
                if len(batch) == min(model.backend.batch_size, len(files) - len(results)):
                    results += await self._batcher.predict(model, batch, options)
                    batch = []
        return results

    async def _decode_images(
        self, preprocessing: Preprocessing, uploads: list[Upload]
    ) -> AsyncGenerator[DecodedImage]:
        get_size = attrgetter("pixel_count")
        groups = deque(split_into_batches(uploads, MAX_TASK_FILES, get_size, MAX_TASK_PIXELS))
        tasks: deque[asyncio.Future[list[DecodedImage]]] = deque()
        try:
            while groups or tasks:
                while groups and len(tasks) < THREAD_COUNT:
                    group = groups.popleft()
                    pool = self._select_pool(max(map(get_size, group)))
                    tasks.append(_submit_task(pool, _decode_uploads, preprocessing, group))
                for image in await tasks.popleft():
                    yield image
        finally:
            for task in tasks:
                task.cancel()

    def _select_pool(self, pixel_count: int) -> ThreadPoolExecutor:
        pools = self._decoder_pools.items()
        return next(pool for max_megapixels, pool in pools if pixel_count <= max_megapixels * 10**6)


def _get_byte_count(file: BinaryIO) -> int:
    byte_count = file.seek(0, io.SEEK_END)
    file.seek(0)
    return byte_count


def _submit_task[Result, *Arguments](
    pool: ThreadPoolExecutor, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> asyncio.Future[Result]:
    return asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


def _decode_uploads(preprocessing: Preprocessing, uploads: list[Upload]) -> list[DecodedImage]:
    return [upload.error or preprocessing.try_decode(upload.file.read()) for upload in uploads]

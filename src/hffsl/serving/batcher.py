"""Dynamic batching: the images that arrive while the model is busy form its next batch."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hffsl.inference.predictor import DecodedImage, Predictor
from hffsl.inference.results import Prediction, PredictionResult


class Options(NamedTuple):
    """The arguments of `Predictor.predict`."""

    top: int
    neighbors: int = 0


class Job(NamedTuple):
    model: Predictor
    images: list[DecodedImage]
    options: Options
    future: asyncio.Future[list[PredictionResult]]


class Batcher:
    """Runs jobs in the order of their arrival. No job waits for a batch to fill."""

    def __init__(self, record_size: Callable[[int], None]) -> None:
        self._record_size = record_size
        self._queue: deque[Job] = deque()
        self._pool = ThreadPoolExecutor(1)  # The model itself uses all cores.
        self._task: asyncio.Task[None] | None = None

    async def predict(
        self, model: Predictor, images: list[DecodedImage], options: Options
    ) -> list[PredictionResult]:
        """Return the result of `model` for each of `images`."""
        job = Job(model, images, options, asyncio.get_running_loop().create_future())
        self._queue.append(job)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_jobs())
        return await job.future

    async def _run_jobs(self) -> None:
        while self._queue:
            jobs = self._take_batch()
            self._record_size(sum(len(job.images) for job in jobs))
            batch = asyncio.wrap_future(self._pool.submit(_predict_jobs, jobs))
            await asyncio.wait([batch])
            for index, job in enumerate(jobs):
                if job.future.cancelled():
                    continue
                if error := batch.exception():
                    job.future.set_exception(error)
                else:
                    job.future.set_result(batch.result()[index])

    def _take_batch(self) -> list[Job]:
        """After a reload, the queue may have jobs for two models."""
        jobs = [self._queue.popleft()]
        model = jobs[0].model
        capacity = model.backend.batch_size - len(jobs[0].images)
        while self._queue and self._queue[0].model is model:
            if (capacity := capacity - len(self._queue[0].images)) < 0:
                break
            jobs.append(self._queue.popleft())
        return jobs


def _predict_jobs(jobs: list[Job]) -> list[list[PredictionResult]]:
    top, neighbors = map(max, zip(*(job.options for job in jobs), strict=True))
    predict_batch = jobs[0].model.create_batch_predictor(top, neighbors)
    results = iter(predict_batch([image for job in jobs for image in job.images]))
    return [
        [_truncate_lists(result, job.options) for result in islice(results, len(job.images))]
        for job in jobs
    ]


def _truncate_lists(result: PredictionResult, options: Options) -> PredictionResult:
    top, neighbors = options
    if isinstance(result, Prediction) and (result.top[top:] or result.neighbors[neighbors:]):
        return replace(result, top=result.top[:top], neighbors=result.neighbors[:neighbors])
    return result

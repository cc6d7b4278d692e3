"""The server's Prometheus metrics and its drift signal."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from hffsl.curation.drift import DriftReport
from hffsl.curation.inbox import Inbox
from hffsl.inference.results import Prediction, PredictionResult
from hffsl.models.reference import Summary
from hffsl.serving.access_log import AccessLog
from hffsl.serving.model_watcher import ModelWatcher, ServedModel

RECENT_COUNT = 500
SCORE_BUCKETS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# Any other path is counted as "other", so that a client cannot create time series.
PATHS = ("/predict", "/feedback", "/classes", "/health", "/metrics", "/docs", "/openapi.json")


class Monitor:
    """The metrics of a server with the model of `watcher`, and with `inbox`."""

    def __init__(self, watcher: ModelWatcher, inbox: Inbox) -> None:
        self._watcher, self.inbox, self.registry = watcher, inbox, CollectorRegistry()
        self.access_log = AccessLog()
        options: dict[str, Any] = {"namespace": "hffsl", "registry": self.registry}
        requests = Counter("requests", "Requests", ["path", "status"], **options)
        durations = Histogram("request_duration_seconds", "Latency", ["path"], **options)
        predictions = Counter("predictions", "Predicted images", ["known"], **options)
        self._scores = Histogram("prediction_score", "Top scores", buckets=SCORE_BUCKETS, **options)
        self.batch_sizes = Histogram(
            "batch_size", "Images per model call", buckets=BATCH_BUCKETS, **options
        )
        # Looking up labels takes longer than counting.
        self._get_requests, self._get_durations = cache(requests.labels), cache(durations.labels)
        self._predictions = {
            known: predictions.labels(str(known).lower()) for known in (True, False)
        }
        self._recent_model, self._recent = (
            watcher.current,
            deque[tuple[float, bool]]((), RECENT_COUNT),
        )
        self._request_count = 0
        self.registry.register(self)

    def record_request(self, fields: dict[str, Any]) -> None:
        """Count and log the request that has the `fields` of `AccessLogMiddleware`."""
        path = fields["path"] if fields["path"] in PATHS else "other"
        self._get_requests(path, fields["status"]).inc()
        self._get_durations(path).observe(fields["duration_ms"] / 1000)
        self.access_log.records.append(fields)

    def record_predictions(
        self, served: ServedModel, results: list[PredictionResult]
    ) -> dict[str, Any]:
        """Count the `results` of a request to the model `served`, and return fields for its log."""
        if served is not self._recent_model and served is self._watcher.current:
            self._recent_model, self._recent = served, deque(maxlen=RECENT_COUNT)
        unknown_count = 0
        for result in results:
            if isinstance(result, Prediction):
                self._scores.observe(result.score)
                self._predictions[result.known].inc()
                unknown_count += not result.known
                if served is self._recent_model:
                    self._recent.append((result.score, result.known))
        self._request_count += 1
        return {"version": served.version, "files": len(results), "unknown": unknown_count}

    def measure_drift(self) -> DriftReport:
        """Return the recent predictions of the current model, beside those of its evaluation."""
        served, recent = self._watcher.current, None
        if served is self._recent_model and (rows := self._recent.copy()):
            scores, flags = zip(*rows, strict=True)
            recent = Summary.from_scores(scores, flags.count(False) / len(flags))
        return DriftReport(served.version, time.time(), recent, served.model.reference)

    def publish_drift(self, file: Path, interval_seconds: float) -> None:
        """Write `measure_drift` to `file` after new predictions, forever."""
        published_count = 0
        while True:
            time.sleep(interval_seconds)
            if published_count != self._request_count:
                published_count = self._request_count
                with suppress(OSError):  # The workspace may be read-only.
                    self.measure_drift().write(file)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges. Prometheus calls this for each scrape."""
        (model, name, version), drift = self._watcher.current, self.measure_drift()
        info = GaugeMetricFamily(
            "hffsl_model_info", "The served model", labels=["model", "version"]
        )
        info.add_metric([name, version or ""], 1)
        yield info
        item_count, byte_count = self.inbox.measure_usage()
        values = {
            "model_classes": ("Classes of the served model", len(model.classes)),
            "inbox_images": ("Images in the inbox", item_count),
            "inbox_bytes": ("Their size", byte_count),
        }
        if drift.is_drifting is not None:
            values["drift"] = (
                "1 if recent predictions are worse than in evaluation",
                drift.is_drifting,
            )
        for prefix, summary in (("recent", drift.recent), ("reference", drift.reference)):
            if summary:
                yield GaugeMetricFamily(
                    f"hffsl_{prefix}_mean_score", "Mean top score", summary.mean_score
                )
                yield GaugeMetricFamily(
                    f"hffsl_{prefix}_unknown_ratio",
                    "Fraction of unknown images",
                    summary.unknown_fraction,
                )
        for key, (description, value) in values.items():
            yield GaugeMetricFamily(f"hffsl_{key}", description, value)

"""Load the served model, and reload it whenever its registry alias changes."""

import threading
import time
from typing import NamedTuple

from PIL import Image

from hffsl.inference.predictor import Predictor
from hffsl.loading import load_model
from hffsl.serving.error_responses import describe_error, log

POLL_SECONDS = 1
RETRY_SECONDS = 5


class ServedModel(NamedTuple):
    model: Predictor
    name: str
    version: str | None
    """None for a model that is not from the registry."""


class ModelWatcher:
    """Holds the served model. A request reads `current` once, so a reload does not affect it.

    Args:
        reference: A model path, a registry URI to poll, or None to poll the champion.
    """

    current: ServedModel
    reload_error: str | None = None
    """The reason that `current` may be stale."""

    def __init__(self, reference: str | None) -> None:
        if reference is not None and not reference.startswith("models:/"):
            self.current = ServedModel(_load_and_warm_up(reference), reference, None)
            return

        from hffsl.tracking.lookup import get_champion_uri

        self._uri = reference or get_champion_uri()
        self._loaded_version: object = None
        self._store_signature: object = None
        self._reload_if_changed()
        threading.Thread(target=self._poll_registry, daemon=True).start()

    def _poll_registry(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS if self.reload_error else POLL_SECONDS)
            try:
                self._reload_if_changed()
                self.reload_error = None
            except Exception as error:  # After any error, the loaded model continues to serve.
                cause = str(error) or describe_error(error)  # A MemoryError has no message.
                if cause != self.reload_error:
                    log.warning("Version %s keeps serving: %s", self.current.version, cause)
                self.reload_error = cause

    def _reload_if_changed(self) -> None:
        from hffsl.tracking.lookup import find_version, get_store_signature

        # A query would hold the interpreter for longer than many requests take.
        signature = get_store_signature()
        if signature and signature == self._store_signature and not self.reload_error:
            return
        if (version := find_version(self._uri)) != self._loaded_version:
            self.current = ServedModel(_load_and_warm_up(version.uri), version.name, version.number)
            self._loaded_version = version
            log.info("Serving %s version %s", version.name, version.number)
        self._store_signature = signature


def _load_and_warm_up(reference: str) -> Predictor:
    """Run one prediction after loading, because the first is slow and verifies the model."""
    model = load_model(reference)
    model.predict([Image.radial_gradient("L")])
    return model

"""Stores uploads in the inbox: those of POST /feedback, and with `--capture` doubtful ones."""

import asyncio
from typing import BinaryIO

from starlette.exceptions import HTTPException

from hffsl.curation.inbox import Inbox, InboxFullError, is_doubtful
from hffsl.data.file_types import clean_name
from hffsl.inference.results import Prediction, PredictionResult
from hffsl.serving.error_responses import log
from hffsl.utils.text import CONTROL_CHARACTER

MAX_LABEL_LENGTH = 200


def parse_label(text: str) -> str:
    """Return `text` as a label, or raise status 422. It is never used as a path here."""
    label = clean_name(text)
    if not 0 < len(label) <= MAX_LABEL_LENGTH or CONTROL_CHARACTER.search(label):
        cause = f"label should have 1 to {MAX_LABEL_LENGTH} characters, and no control character"
        raise HTTPException(422, cause)
    return label


class Collector:
    """Writes to `inbox` outside the event loop."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._last_error = inbox, ""

    async def store_feedback(self, files: list[BinaryIO], label: str) -> list[str]:
        """Return the IDs of `files` once they are on the disk, or raise status 507."""
        try:
            return await asyncio.to_thread(self._store_files, files, label)
        except InboxFullError as error:
            raise HTTPException(507, str(error)) from error
        except OSError as error:
            raise HTTPException(507, f"the inbox cannot be written: {error.strerror}") from error

    async def capture(self, files: list[BinaryIO], results: list[PredictionResult]) -> None:
        """Store the doubtful ones of `files`. A failure is only logged, and only once."""
        pairs = ((x, y) for x, y in zip(files, results, strict=True) if isinstance(y, Prediction))
        if doubtful := [file for file, x in pairs if is_doubtful(x.score, x.known)]:
            try:
                await asyncio.to_thread(self._store_files, doubtful, None)
                self._last_error = ""
            except (InboxFullError, OSError) as error:
                if str(error) != self._last_error:
                    log.warning("Uploads are not captured: %s", error)
                self._last_error = str(error)

    def _store_files(self, files: list[BinaryIO], label: str | None) -> list[str]:
        for file in files:
            file.seek(0)
        return self._inbox.add_images([file.read() for file in files], label)

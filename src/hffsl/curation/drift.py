"""The drift signal, which `hffsl serve` writes to a file for `hffsl review`."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from hffsl.models.reference import Summary, is_drifting
from hffsl.utils.files import write_atomic


class DriftReport(NamedTuple):
    version: str | None
    time: float
    recent: Summary | None
    reference: Summary | None

    @property
    def is_drifting(self) -> bool | None:
        return is_drifting(self.recent, self.reference)

    @classmethod
    def read(cls, file: Path) -> Self | None:
        """Return the report in `file`, or None if there is none."""
        try:
            version, time, *summaries = json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):  # Several servers may write it at once.
            return None
        return cls(version, time, *(x and Summary(*x) for x in summaries))

    def write(self, file: Path) -> None:
        write_atomic(file, json.dumps(self))

"""Progress bars, on stderr so that results can be piped."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from tqdm import tqdm

REPORT_SECONDS = 1
REPORT_FORMAT = "{desc} {percentage:.0f}% ({n_fmt} of {total_fmt}{unit}), {remaining} left"

_listeners: list[Callable[[str], None]] = []


class ProgressBar(tqdm[NoReturn] if TYPE_CHECKING else tqdm):  # type: ignore[misc]
    """Also gives its state to the listeners of `report_progress`."""

    _reported_at = 0.0

    def update(self, n: float | None = 1) -> None:
        super().update(n)
        if _listeners and self.total and not self.disable:
            state = self.format_dict | {"bar_format": REPORT_FORMAT, "ncols": None}
            if state["elapsed"] - self._reported_at >= REPORT_SECONDS:
                self._reported_at = state["elapsed"]
                _listeners[-1](self.format_meter(**state))


# The default lock starts a helper process.
ProgressBar.set_lock(threading.RLock())


def create_progress_bar(
    title: str, total: int | None, unit: str, initial: int = 0, disable: bool = False
) -> ProgressBar:
    """Return a bar that appears after one second, and updates rarely if stderr is a file."""
    return ProgressBar(
        desc=title,
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "bytes",
        initial=initial,
        disable=disable,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        dynamic_ncols=True,
    )


@contextmanager
def report_progress(listener: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile, call `listener` every second with a line that describes any running bar."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()

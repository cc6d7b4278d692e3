"""Relays the output of a child process, with secrets masked."""

import os
import select
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hffsl.errors import mask_secrets
from hffsl.orchestration.watchdog import GRACE_SECONDS, start_watchdog
from hffsl.utils.environment import build_tool_environment

CHUNK_BYTES = 2**16
# A progress bar ends without a line break, so a terminal gets it after this much inactivity.
IDLE_SECONDS = 0.05


@contextmanager
def open_masked_output(destination_fd: int) -> Iterator[int]:
    """Yield a file descriptor whose data is masked and written to `destination_fd`.

    It is a terminal if `destination_fd` is one, so that a child still draws progress bars.
    """
    is_terminal = os.isatty(destination_fd)
    read_fd, write_fd = os.openpty() if is_terminal else os.pipe()
    if is_terminal:
        tty.setraw(write_fd)  # The destination translates line breaks.
        _copy_window_size(destination_fd, read_fd)
    relay = threading.Thread(target=_relay_output, args=(read_fd, destination_fd), daemon=True)
    relay.start()
    try:
        yield write_fd
    finally:
        os.close(write_fd)
        relay.join(GRACE_SECONDS)


@contextmanager
def start_masked_process(
    command: list[str], directory: Path, environment: Mapping[str, str], *, new_session: bool
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` on this process's stdout and stderr. It ends with the block."""
    sys.stdout.flush()
    with ExitStack() as stack:
        stdout = stack.enter_context(open_masked_output(1))
        # A single relay preserves the order of the two streams.
        is_shared = os.path.sameopenfile(1, 2)
        stderr = stdout if is_shared else stack.enter_context(open_masked_output(2))
        marker = stack.enter_context(start_watchdog())
        yield subprocess.Popen(
            command,
            cwd=directory,
            env=build_tool_environment(**environment, **marker),
            stdout=stdout,
            stderr=stderr,
            start_new_session=new_session,
        )


def _relay_output(read_fd: int, destination_fd: int) -> None:
    """Copy complete lines until EOF, since one read may end in the middle of a secret."""
    is_terminal, pending = os.isatty(read_fd), b""
    # A pseudo-terminal reports EOF as EIO on Linux.
    with open(read_fd, "rb", buffering=0) as source, suppress(OSError):
        while chunk := source.read(CHUNK_BYTES):
            pending += chunk
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            if is_terminal:
                _copy_window_size(destination_fd, read_fd)
                if end < len(pending) and not select.select([source], [], [], IDLE_SECONDS)[0]:
                    end = len(pending)
            _write_masked(destination_fd, pending[:end])
            pending = pending[end:]
    _write_masked(destination_fd, pending)


def _write_masked(destination_fd: int, data: bytes) -> None:
    data = os.fsencode(mask_secrets(os.fsdecode(data)))
    with suppress(OSError):  # A full disk or a closed destination must not block the child.
        while data:
            data = data[os.write(destination_fd, data) :]


def _copy_window_size(source_fd: int, destination_fd: int) -> None:
    with suppress(termios.error):
        termios.tcsetwinsize(destination_fd, termios.tcgetwinsize(source_fd))

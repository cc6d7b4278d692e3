"""Terminates the descendants of a process when it exits, even if it receives SIGKILL.

Descendants are identified by an environment variable, the marker, which they keep when they start a
new session or their parent exits. The watchdog process reads a pipe whose only writer is the
parent, so it gets EOF however the parent exits.
"""

import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

GRACE_SECONDS = 5


@contextmanager
def start_watchdog() -> Iterator[dict[str, str]]:
    """Yield the marker to add to the environment of children, which then end with the block."""
    variable = f"HFFSL_PARENT_{secrets.token_hex(8)}"
    marker = {variable: "1"}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, variable],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # A signal to the parent's process group must not reach it.
    ):
        try:
            yield marker
        finally:
            terminate_processes(marker)


def terminate_processes(marker: Mapping[str, str]) -> None:
    """Send SIGTERM to each process that has `marker`, and SIGKILL after `GRACE_SECONDS`."""
    send_signal = psutil.Process.terminate
    while processes := _find_processes(marker):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
        # Not psutil.wait_procs: it would consume the exit code that a Popen has yet to read.
        deadline = time.monotonic() + GRACE_SECONDS
        while _find_processes(marker) and time.monotonic() < deadline:
            time.sleep(0.05)
        send_signal = psutil.Process.kill


def _find_processes(marker: Mapping[str, str]) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if marker.items() <= (p.info["environ"] or {}).items()]


if __name__ == "__main__":
    sys.stdin.buffer.read()
    terminate_processes({sys.argv[1]: "1"})

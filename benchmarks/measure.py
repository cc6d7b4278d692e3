"""The time and the peak memory of commands and calls, and the setup that benchmarks share."""

import os
import re
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from hffsl.config.io import dump_yaml, load_editable_yaml

THIS_CHECKOUT = Path(__file__).parent.parent
CHECKOUT = ContextVar("checkout", default=THIS_CHECKOUT)
"""The checkout whose commands are run. Any other than this one has its installation in .venv."""


class Measurement(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak resident memory of the largest process, including its memory-mapped files."""
    output: str


def start_process(directory: Path, *command: str | Path, **options: object) -> subprocess.Popen:
    """Start `command` from the installation of CHECKOUT in `directory`, with Popen `options`."""
    is_current = CHECKOUT.get() == THIS_CHECKOUT
    scripts = sysconfig.get_path("scripts") if is_current else CHECKOUT.get() / ".venv/bin"
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.Popen(command, cwd=directory, env=environment, text=True, **options)


def measure_command(directory: Path, *command: str | Path) -> Measurement:
    """Run `command` in `directory`. Exit with the end of its output if it fails.

    The memory is that of the command and its children, which excludes a stage server.
    """
    with TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = start_process(directory, *command, stdout=log, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{output[-2000:]}")
    return Measurement(seconds, usage.ru_maxrss * 1024 / 1e9, output)


def time_call[Result](function: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    """Return the duration in seconds and the result of `function(*arguments)`."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


@contextmanager
def run_service(directory: Path, *command: str) -> Iterator[subprocess.Popen]:
    """Yield the running `command`, with its stdout in a pipe. Terminate it on exit."""
    with start_process(directory, *command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_server(directory: Path) -> Iterator[str]:
    """Run `hffsl serve` in the workspace `directory`, and yield its URL."""
    with run_service(directory, "hffsl", "serve", "--port", "0") as server:
        yield re.search(r"http://[\d.:]+", server.stdout.readline())[0]


def update_params(directory: Path, overrides: dict[str, object]) -> None:
    """Apply `overrides`, whose keys are dotted, to params.yaml of any release in `directory`."""
    file = directory / "params.yaml"
    document = load_editable_yaml(file.read_text("utf-8"))
    for key, value in overrides.items():
        *parents, name = key.split(".")
        section = document
        for parent in parents:
            section = section[parent]
        section[name] = value
    file.write_text(dump_yaml(document), "utf-8")

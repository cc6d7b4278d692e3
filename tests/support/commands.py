"""Running commands: in a subprocess as users do, or in the test process, which is faster."""

import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil

from hffsl.cli.app import main
from hffsl.utils.environment import build_tool_environment

REPOSITORY = Path(__file__).parents[2]


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def invoke_cli(directory, *arguments, succeeds=True):
    """Run `hffsl ARGUMENTS` in this process, with `directory` as the working directory.

    `succeeds=None` accepts any exit code.
    """
    stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
    argv = patch.object(sys, "argv", ["hffsl", *map(str, arguments)])
    with chdir(directory), argv, redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    result = CliResult(exit_code, stdout.getvalue(), stderr.getvalue())
    assert succeeds in (None, exit_code == 0), result
    return result


def run_command(directory, *command, succeeds=True, **environment):
    """Run `command` in a subprocess, and return its stdout and stderr, interleaved."""
    process = subprocess.run(
        command,
        cwd=directory,
        env=build_tool_environment(**environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert (process.returncode == 0) == succeeds, process.stdout
    assert "Traceback" not in process.stdout, process.stdout
    return process.stdout


def run_dvc_repro(directory, **environment):
    """Return the stages that ran, except `preflight` and `promote`, which always run."""
    output = run_command(directory, "dvc", "repro", **environment)
    stages = re.findall(r"Running stage '(\w+)'", output)
    return [stage for stage in stages if stage not in ("preflight", "promote")]


def commit_all(directory):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run_command(directory, "git", "add", ".")
    run_command(directory, "git", *identity, "commit", "--message", "Record a run")


def run_python_without(packages, code, *arguments):
    """Run `code` in a new interpreter in which importing any of `packages` fails."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    command = [sys.executable, "-c", prelude + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@contextmanager
def start_process(directory, *command, stdout=subprocess.PIPE, **environment):
    """Yield a running `Popen`, with stderr in its stdout. Kill its process group on exit."""
    with subprocess.Popen(
        command,
        cwd=directory,
        env=build_tool_environment(**environment),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def filter_live_processes(processes):
    live_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                live_processes.append(process)
    return live_processes


def get_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    return addresses


def wait_until(condition, timeout=300, interval=0.2):
    """Poll `condition` every `interval` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(interval)
    return result

"""Background processes that are started, monitored and stopped together."""

import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from hffsl.errors import HffslError
from hffsl.orchestration.masked_output import open_masked_output
from hffsl.orchestration.watchdog import start_watchdog
from hffsl.utils.environment import build_tool_command, build_tool_environment

STARTUP_SECONDS = 300


class Services:
    """Processes that log to `log_directory` and end with this process.

    `directory` is their default working directory. Use `contextlib.closing` to stop them on exit.
    """

    def __init__(self, directory: Path, log_directory: Path) -> None:
        self._directory, self._log_directory = directory, log_directory
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._logs, self._watchdog = ExitStack(), ExitStack()
        self._marker = self._watchdog.enter_context(start_watchdog())

    def start(
        self,
        name: str,
        command: list[str],
        environment: Mapping[str, str] | None = None,
        directory: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Start `command` with `environment` added to this process's, and log to `name`.log."""
        self._log_directory.mkdir(parents=True, exist_ok=True)
        log = self._logs.enter_context(self._get_log_file(name).open("wb"))
        self._processes[name] = subprocess.Popen(
            command,
            cwd=directory or self._directory,
            env=build_tool_environment(**(environment or {}), **self._marker),
            stdin=subprocess.DEVNULL,
            stdout=self._logs.enter_context(open_masked_output(log.fileno())),
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C reaches only the parent.
        )

    def is_running(self, name: str) -> bool:
        """Return whether a process `name` was started, and has not exited."""
        return name in self._processes and self._processes[name].poll() is None

    def find_error(self, name: str) -> str:
        """Return the last line of the log of the process `name` if it has failed, or else ""."""
        if name not in self._processes or not self._processes[name].poll():
            return ""
        lines = self._get_log_file(name).read_text("utf-8", "replace").splitlines()
        return lines[-1].removeprefix("error: ") if lines else f"{name} was killed"

    def check_running(self) -> None:
        """Raise HffslError if any process has exited."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise HffslError(f"{name} has stopped; see {self._get_log_file(name)}")

    def wait_until_ready(self, name: str, is_ready: Callable[[], bool]) -> None:
        """Poll `is_ready` for the process `name`. Raise on timeout, or if any process exits."""
        deadline = time.monotonic() + STARTUP_SECONDS
        while not is_ready():
            self.check_running()
            if time.monotonic() > deadline:
                log_file = self._get_log_file(name)
                raise HffslError(f"{name} did not start in {STARTUP_SECONDS} s; see {log_file}")
            time.sleep(0.25)

    def close(self) -> None:
        """Terminate the processes and their descendants, and close the logs."""
        with self._logs:
            self._watchdog.close()
        for process in self._processes.values():
            process.poll()

    def _get_log_file(self, name: str) -> Path:
        return self._log_directory / f"{name}.log"


def handle_stop_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    """Install `handler` for SIGINT, SIGTERM and, unless nohup ignores it, SIGHUP."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def exit_on_stop_signal() -> None:
    """Make the first stop signal exit with status 0, and later ones not interrupt the cleanup."""

    def exit_process(*_: object) -> None:
        handle_stop_signals(signal.SIG_IGN)
        raise SystemExit

    handle_stop_signals(exit_process)


def get_worker_command(pool: str) -> list[str]:
    """Return the command that starts a Prefect process worker for `pool`."""
    # The worker creates its pool. `prefect work-pool create` would fetch a template from GitHub.
    options = ("--type", "process", "--install-policy", "never")
    return build_tool_command("prefect", "worker", "start", "--pool", pool, *options)

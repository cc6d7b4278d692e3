"""Runs DVC commands in a child process."""

import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from dvc.config import Config

from hffsl.errors import HffslError
from hffsl.orchestration.masked_output import start_masked_process
from hffsl.orchestration.watchdog import GRACE_SECONDS, start_watchdog
from hffsl.utils.environment import build_tool_command, build_tool_environment
from hffsl.workspace.paths import Workspace


@dataclass(frozen=True)
class DvcRunner:
    """Runs DVC in `workspace`, with `environment` added to this process's."""

    workspace: Workspace
    environment: Mapping[str, str]
    log: Callable[[str], None] | None
    """Receives each output line. With None, output goes to stdout and stderr, secrets masked."""

    def run(self, subcommand: str) -> None:
        """Run `dvc SUBCOMMAND`. DVC and its stages end with this process."""
        command = build_tool_command("dvc", subcommand)
        exit_code, errors = self._run_logged(command, self.log) if self.log else self._run(command)
        if exit_code:
            cause = errors[0] if errors else "see its output"  # A stage's error precedes DVC's.
            raise HffslError(f"`dvc {subcommand}` failed: {cause}")

    def has_remote(self) -> bool:
        """Return whether the workspace has a default DVC remote."""
        return bool(Config(str(self.workspace.root / ".dvc"))["core"].get("remote"))

    def _run(self, command: list[str]) -> tuple[int, list[str]]:
        root = self.workspace.root
        with start_masked_process(command, root, self.environment, new_session=False) as process:
            try:
                return process.wait(), []
            except KeyboardInterrupt:  # The stage has received Ctrl-C too, and is cleaning up.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                raise

    def _run_logged(self, command: list[str], log: Callable[[str], None]) -> tuple[int, list[str]]:
        """Return the exit status and the error messages in the output."""
        errors = []
        with start_watchdog() as marker:
            process = subprocess.Popen(
                command,
                cwd=self.workspace.root,
                env=build_tool_environment(**self.environment, **marker),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            for line in filter(None, map(str.strip, process.stdout or [])):
                log(line)
                if line.lower().startswith("error: "):
                    errors.append(line.partition(" ")[2])
            process.communicate()
        return process.returncode, errors

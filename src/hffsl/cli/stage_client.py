"""Sends `hffsl stage` to the stage server, which has imported the stages' libraries already.

The server belongs to one process and ends with it: DVC, `hffsl run` or `hffsl up`.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hffsl.errors import HffslError
from hffsl.utils.hashing import get_file_signature
from hffsl.workspace.paths import Workspace

ADDRESS_VARIABLE = "HFFSL_STAGE_SERVER"
# DVC sets it for the command of a stage.
DVC_STAGE_VARIABLE = "DVC_STAGE"
PRIVATE_DIRECTORY_MODE = 0o40700
# Under a plain `dvc repro` they run, and import Great Expectations, while the server starts.
LOCAL_STAGES = ("preflight", "validate")


@contextmanager
def run_shared_server(workspace: Workspace) -> Iterator[None]:
    """Run a server for all stages of the `dvc repro` commands that start during the block."""
    server, address = None, Path()
    if sys.platform == "linux":
        address = _get_address(psutil.Process())
        server = _start_server(address, os.getpid(), workspace)
        os.environ[ADDRESS_VARIABLE] = str(address)
    try:
        yield
    finally:
        if server:  # By itself, it would end only after this process.
            _kill_server(server)
            shutil.rmtree(address.parent, ignore_errors=True)


def _kill_server(server: subprocess.Popen[bytes]) -> None:
    """Return once `server` and any stage that it runs have exited."""
    stages = psutil.Process(server.pid).children(recursive=True)
    os.killpg(server.pid, signal.SIGKILL)
    server.wait()
    for stage in stages:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            while os.getpgid(stage.pid) == server.pid and stage.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


def run_on_server(stage_name: str, workspace: Workspace) -> int | None:
    """Return the exit status of the stage on the server, or None if this process must run it."""
    # Elsewhere, forking a process that has loaded these libraries is unsafe.
    if sys.platform != "linux" or not (dvc := _find_dvc_process()):
        return None
    # A command with a prefix, such as `nice`, configures its own process.
    command = rf"^\s*cmd: hffsl stage {re.escape(stage_name)}\s*$".encode()
    if not re.search(command, workspace.pipeline_file.read_bytes(), re.MULTILINE):
        return None
    if shared_address := os.environ.get(ADDRESS_VARIABLE):
        return _send_stage(Path(shared_address), stage_name)
    address = _get_address(dvc)
    # preflight and promote also run if nothing has changed.
    if stage_name not in ("preflight", "promote") or _has_new_data(workspace):
        _start_server(address, dvc.pid, workspace, *LOCAL_STAGES)
    return None if stage_name in LOCAL_STAGES else _send_stage(address, stage_name)


def _find_dvc_process() -> psutil.Process | None:
    """Return the DVC process that has started this one for a stage, if there is one."""
    process = psutil.Process()
    with suppress(psutil.Error):
        if DVC_STAGE_VARIABLE in process.environ():
            return next(
                (p for p in process.parents() if DVC_STAGE_VARIABLE not in p.environ()), None
            )
    return None


def _has_new_data(workspace: Workspace) -> bool:
    """DVC updates data.dvc before the first stage, and dvc.lock after each."""
    pointer, lock = map(get_file_signature, (workspace.data_pointer, workspace.lock_file))
    return pointer.modified_ns > lock.modified_ns


def _get_address(owner: psutil.Process) -> Path:
    # Unlike `create_time`, the start time in ticks does not change with the system clock.
    start_ticks = Path(f"/proc/{owner.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return Path(tempfile.gettempdir(), f"hffsl-{owner.pid}-{int(start_ticks)}", "stages")


def _start_server(
    address: Path, owner_pid: int, workspace: Workspace, *skipped_stages: str
) -> subprocess.Popen[bytes] | None:
    """Return None if the server exists, or if `address` is too long for a socket."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        address.parent.mkdir(PRIVATE_DIRECTORY_MODE & 0o777)
        try:
            listener.bind(str(address))
        except OSError:
            address.parent.rmdir()
            raise
        listener.listen()
        arguments = (str(listener.fileno()), str(owner_pid), *skipped_stages)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "hffsl.cli.stage_server", *arguments],
            cwd=workspace.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # A stage gets each signal once, from its client.
        )
    return None


def _send_stage(address: Path, stage_name: str) -> int | None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            status = address.parent.lstat()
            # The request has this process's secrets, so the socket must be this user's.
            if (status.st_uid, status.st_mode & ~0o7000) != (os.getuid(), PRIVATE_DIRECTORY_MODE):
                return None
            connection.connect(str(address))
            socket.send_fds(connection, [b"\0"], [1, 2])
            request = {"stage": stage_name, "cwd": str(Path.cwd()), "environment": dict(os.environ)}
            connection.sendall(json.dumps(request).encode() + b"\n")
            if not connection.recv(1):  # The server confirms that it starts the stage.
                return None
        except OSError:
            return None
        _forward_signals(connection)
        with suppress(ConnectionError):
            if response := connection.recv(1):
                return response[0]
    raise HffslError(f"{stage_name}: the stage server was killed, possibly out of memory")


def _forward_signals(connection: socket.socket) -> None:
    def send_signal(number: int, _frame: object = None) -> None:
        with suppress(OSError):
            connection.send(bytes([number]))

    def suspend(*_: object) -> None:
        send_signal(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        send_signal(signal.SIGCONT)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, suspend if number == signal.SIGTSTP else send_signal)

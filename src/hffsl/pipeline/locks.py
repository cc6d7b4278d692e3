"""Locks that allow one stage at a time in a workspace, and tokens that authorize dispatched stages.

DVC's lock ends with DVC, which a stage can outlive: on a worker, or if only DVC is killed.
"""

import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from platform import node

from filelock import FileLock, Timeout

from hffsl.errors import BusyError, HffslError
from hffsl.pipeline.spec import STAGES
from hffsl.tracking.local_store import get_configured_uri
from hffsl.utils.files import write_atomic
from hffsl.utils.progress import report_progress
from hffsl.workspace.paths import Workspace


def open_workspace(root: str) -> Workspace:
    """Return the workspace at `root`, or raise HffslError if it is not mounted on this machine."""
    workspace = Workspace(Path(root))
    if not workspace.pipeline_file.is_file():
        raise HffslError(f"{node()} has no workspace at {root}: mount it there, at that path")
    return workspace


@contextmanager
def acquire_stage_lock(workspace: Workspace, stage_name: str) -> Iterator[None]:
    """Hold the lock of the running `stage_name`, after waiting for any other holder."""
    lock = FileLock(workspace.stage_lock)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        sys.stderr.write("Waiting for a stage of an earlier run to end\n")
        acquired_lock = lock.acquire()
    with acquired_lock:
        file = workspace.running_stage_file
        write_atomic(file, stage_name)
        try:
            with report_progress(lambda line: write_atomic(file, f"{stage_name}: {line}")):
                yield
        finally:
            workspace.running_stage_file.unlink(missing_ok=True)


def find_running_stage(workspace: Workspace) -> str | None:
    """Return the name of any stage that is running in `workspace`, with its progress."""
    try:
        stage_name = workspace.running_stage_file.read_text()
        with FileLock(workspace.stage_lock, blocking=False):  # The stage was killed.
            workspace.running_stage_file.unlink()
    except Timeout:
        return stage_name
    except OSError:  # There is no such file, or the workspace is read-only.
        pass
    return None


@contextmanager
def acquire_run_lock(workspace: Workspace) -> Iterator[None]:
    """Hold the lock of a retraining run. Raise BusyError if another run or a stage is running."""
    with ExitStack() as stack:
        try:
            stack.enter_context(workspace.get_lock("retrain").acquire(blocking=False))
            with FileLock(workspace.stage_lock, blocking=False):
                pass
        except Timeout as error:
            raise BusyError from error
        yield


@contextmanager
def issue_dispatch_token(workspace: Workspace, stage_name: str) -> Iterator[str]:
    """Yield a token that verifies that a worker mounts `workspace`. Delete the token on exit."""
    token = secrets.token_hex(8)
    write_atomic(workspace.dispatch_token_file, json.dumps({token: _get_stage_setup(stage_name)}))
    try:
        yield token
    finally:
        workspace.dispatch_token_file.unlink(missing_ok=True)


def verify_dispatch_token(workspace: Workspace, stage_name: str, token: str) -> None:
    """Raise unless `token` is valid, and its issuer has this process's setup for `stage_name`.

    A worker with another setup would write outputs that do not match DVC's record of the stage.
    """
    token_file = workspace.dispatch_token_file
    setups = json.loads(token_file.read_bytes()) if token_file.exists() else {}
    if token not in setups:
        raise HffslError(
            f"the dispatch token of this run is not in {workspace.root} on {node()}: "
            "DVC has exited, or that directory is a copy and not a mount of the workspace"
        )
    for name, value in _get_stage_setup(stage_name).items():
        if setups[token][name] != value:
            raise HffslError(f"the worker on {node()} and `dvc repro` need the same {name}")


def _get_stage_setup(stage_name: str) -> dict[str, object]:
    # A server may have several addresses, so only the presence of the URI is compared.
    has_server = stage_name == "promote" and bool(get_configured_uri())
    return {"version of hffsl": STAGES[stage_name].hash_code(), "MLFLOW_TRACKING_URI": has_server}

"""The stage server: imports the stages' libraries once, and forks a process for each stage.

A stage gets the output, environment, working directory and signals of its client, and is killed if
that exits. The server runs no stage itself, so no state passes from one stage to the next.
"""

import ctypes
import gc
import io
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

from hffsl.cli.app import COLLECTION_THRESHOLD, main
from hffsl.cli.stage_client import ADDRESS_VARIABLE
from hffsl.utils.environment import API_URL_VARIABLE, apply_environment_defaults
from hffsl.utils.hashing import FileSignature, find_source_files, get_file_signature
from hffsl.workspace.paths import Workspace

# For each stage, in order: what it or its libraries import inside functions.
MODULES_BY_STAGE = {
    "preflight": [],
    "validate": [],
    "split": ["pyarrow.dataset", "pyarrow.parquet"],
    "imprint": ["hffsl.models.onnx_network"],
    "finetune": ["torch._dynamo"],
    "evaluate": ["matplotlib.backends.backend_agg"],
    "promote": [
        *("mlflow", "mlflow.store.tracking.sqlalchemy_store", "alembic.command"),
        *("hffsl.tracking.gate_runner", "hffsl.tracking.snapshots", "hffsl.tracking.queries"),
        *("hffsl.tracking.runs", "hffsl.tracking.run_stream", "hffsl.evaluation.gate.inspector"),
    ],
}
PREFECT_MODULES = ("hffsl.flows.deployments", "hffsl.orchestration.dispatch", "prefect.flow_engine")
PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.05


class Preloader:
    """Imports the stages, except `skipped_stages`, in steps between which a stage can start."""

    def __init__(self, skipped_stages: list[str]) -> None:
        self._stages = [name for name in MODULES_BY_STAGE if name not in skipped_stages]
        self._steps, self._loaded_stages = self._import_modules(), set[str]()

    def run_step(self) -> bool:
        """Import one module, and return whether there was one."""
        with suppress(Exception):  # The stage that needs a broken module reports it.
            return next(self._steps, False)
        return False

    def load_stage(self, name: str) -> None:
        """Import everything up to the modules of the stage `name`."""
        name = "finetune" if name == "pretrain" else name  # They have the same libraries.
        while name not in self._loaded_stages and self.run_step():
            pass
        gc.freeze()  # A collection in a stage would copy every page of the server.

    def _import_modules(self) -> Iterator[bool]:
        if os.environ.get(API_URL_VARIABLE):
            from hffsl.orchestration.services.embedded_prefect import reload_client_settings

            reload_client_settings(Workspace.find())
            yield from (bool(import_module(name)) for name in PREFECT_MODULES)
        import_module("hffsl.cli.workers")
        for spec in import_module("hffsl.pipeline.spec").STAGES.values():
            spec.hash_code()  # It caches the syntax trees.
        for stage in self._stages:
            for name in (*MODULES_BY_STAGE[stage], f"hffsl.pipeline.stages.{stage}"):
                yield True
                import_module(name)
            self._loaded_stages.add(stage)


def serve_stages(listener: socket.socket, owner_pid: int, preloader: Preloader) -> NoReturn:
    """Run the stage of each client of `listener` in turn, until the process `owner_pid` exits."""
    directory = Path(listener.getsockname()).parent
    signal.signal(signal.SIGTERM, lambda *_: _shut_down(directory))
    threading.Thread(target=_exit_with_owner, args=(owner_pid, directory), daemon=True).start()
    gc.set_threshold(COLLECTION_THRESHOLD)
    signatures = _get_code_signatures()
    while True:
        _wait_while_preloading([listener], preloader)
        if _get_code_signatures() != signatures:  # The client stays in the listener's queue.
            listener.set_inheritable(True)
            os.execv(sys.executable, sys.orig_argv)  # noqa: S606
        with listener.accept()[0] as connection, suppress(OSError, ValueError):
            _serve_client(connection, listener, preloader)


def _wait_while_preloading(sources: list[socket.socket | int], preloader: Preloader) -> list[Any]:
    """Return those of `sources` that are readable, once there is one."""
    while not wait(sources, timeout=0) and preloader.run_step():
        pass
    return wait(sources)


def _get_code_signatures() -> list[FileSignature]:
    """Installing or removing any package changes the directory of packages."""
    paths = [Path(sysconfig.get_path("purelib")), *find_source_files("*")]
    return [*map(get_file_signature, paths)]


def _serve_client(connection: socket.socket, listener: socket.socket, preloader: Preloader) -> None:
    _, output_fds, _, _ = socket.recv_fds(connection, 1, 2)
    try:
        with connection.makefile("rb") as stream:
            request = json.loads(stream.readline())
        preloader.load_stage(request["stage"])
        connection.sendall(b"\0")
        arguments = (request, output_fds, [connection, listener])
        process = multiprocessing.get_context("fork").Process(target=_run_stage, args=arguments)
        process.start()
    finally:
        for descriptor in output_fds:
            os.close(descriptor)
    try:
        while process.sentinel not in _wait_while_preloading(
            [process.sentinel, connection], preloader
        ):
            os.kill(process.pid or 0, (connection.recv(1) or [signal.SIGKILL])[0])
    except OSError:  # The client has exited.
        process.kill()
    process.join()
    exit_code = process.exitcode or 0
    connection.sendall(bytes([exit_code if exit_code >= 0 else 128 - exit_code]))


def _run_stage(
    request: dict[str, Any], output_fds: list[int], inherited: list[socket.socket]
) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for inherited_socket in inherited:
        inherited_socket.close()
    for descriptor, stream in zip(output_fds, (sys.stdout, sys.stderr), strict=True):
        os.dup2(descriptor, stream.fileno())
        os.close(descriptor)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.environ.pop(ADDRESS_VARIABLE, None)
    sys.argv[1:] = ["stage", request["stage"], "--local"]
    main()


def _exit_with_owner(owner_pid: int, directory: Path) -> None:
    with suppress(psutil.Error):
        owner = psutil.Process(owner_pid)
        # A zombie's parent may be waiting for this process.
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    _shut_down(directory)


def _shut_down(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # The server's own group, which has any running stage.


if __name__ == "__main__":
    apply_environment_defaults()
    serve_stages(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), Preloader(sys.argv[3:]))

"""The workspace's own Prefect server, isolated from the user's Prefect settings.

Prefect reads the environment, then .env, prefect.toml and pyproject.toml in the working directory,
then a profile. The server and the workers run in .prefect/, which has none of these files, without
the user's variables. Clients change to that directory while they load their settings.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager

from filelock import Timeout

from hffsl.errors import BusyError
from hffsl.orchestration.services import server
from hffsl.orchestration.services.access import ensure_token
from hffsl.orchestration.services.group import Services
from hffsl.orchestration.watchdog import terminate_processes
from hffsl.utils.environment import ENVIRONMENT_DEFAULTS, LOOPBACK
from hffsl.workspace.paths import Workspace

DEFAULT_PORT = 4200
DIAGNOSTIC_PREFIXES = ("PREFECT_LOGGING_", "PREFECT_DEBUG_MODE")
# Any other PREFECT_ variable is removed, since it may name a shared server, database or broker.
PRESERVED_PREFIXES = (*ENVIRONMENT_DEFAULTS, *DIAGNOSTIC_PREFIXES, "PREFECT_WORKER_")
# A relative URL also works through localhost and a forwarded port.
UI_SETTINGS = {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_STATIC_DIRECTORY": "ui"}
TEMPORARY_SETTINGS = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}


@contextmanager
def start_prefect(
    workspace: Workspace, kind: server.ServerKind, requested_port: int | None = None
) -> Iterator[tuple[Services, int]]:
    """Start the server, and make this process and its children its clients.

    Yields:
        The server's process group and its port. The server may not be responding yet.
    """
    is_temporary, home = kind == "temporary-prefect", workspace.prefect_home
    with _lock_database(workspace, wait=not is_temporary):
        token = ensure_token(workspace)
        # Processes remain if an earlier command was killed together with its watchdog.
        marker = {"HFFSL_SERVICES": str(workspace.root)}
        terminate_processes(marker)
        os.environ.update(marker)
        with closing(Services(home, home / "logs")) as services:
            default_port = 0 if is_temporary else DEFAULT_PORT
            with server.open_listener(requested_port, default_port) as listener:
                port = listener.getsockname()[1]
                configure_client(workspace, f"http://{LOOPBACK}:{port}", token)
                settings = TEMPORARY_SETTINGS if is_temporary else UI_SETTINGS
                environment = settings | {server.TOKEN_VARIABLE: token}
                server.start_server(services, kind, listener, environment)
            reload_client_settings(workspace)
            yield services, port


def configure_client(workspace: Workspace, address: str, token: str) -> None:
    """Replace the Prefect settings in `os.environ` with those for the server at `address`."""
    for name in list(os.environ):
        if name.upper().startswith("PREFECT_") and not name.startswith(PRESERVED_PREFIXES):
            del os.environ[name]
    os.environ.update(
        PREFECT_HOME=str(workspace.prefect_home),
        PREFECT_PROFILES_PATH=str(workspace.prefect_home / "profiles.toml"),
        PREFECT_API_URL=f"{address}/api",
        PREFECT_API_AUTH_STRING=token,
        # The client omits the auth string from the handshake of its WebSockets.
        PREFECT_CLIENT_CUSTOM_HEADERS=json.dumps({"Authorization": f"Bearer {token}"}),
        no_proxy=",".join([LOOPBACK, os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))]),
    )


def reload_client_settings(workspace: Workspace) -> None:
    """In a client of the workspace's own server, load the settings without the user's files."""
    if os.environ.get("PREFECT_HOME") == str(workspace.prefect_home):
        with chdir(workspace.prefect_home):
            from prefect.context import refresh_global_settings_context

            refresh_global_settings_context()


@contextmanager
def _lock_database(workspace: Workspace, *, wait: bool) -> Iterator[None]:
    """One server at a time: `hffsl up` marks the unfinished runs in the database as crashed."""
    lock = workspace.get_lock("prefect")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout as error:
        if not wait:
            raise BusyError from error
        sys.stderr.write("Waiting for `hffsl run` to finish\n")
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield

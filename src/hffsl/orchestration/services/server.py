"""Runs Prefect's or MLflow's application behind `TokenMiddleware`, in a process of its own."""

import os
import socket
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Literal

import uvicorn
from starlette.types import ASGIApp

from hffsl.errors import HffslError
from hffsl.orchestration.services.access import TokenMiddleware
from hffsl.orchestration.services.group import Services
from hffsl.utils.environment import ENVIRONMENT_DEFAULTS, LOOPBACK, apply_environment_defaults

type ServerKind = Literal["prefect", "temporary-prefect", "mlflow"]

# Not command-line arguments, which every user of the machine can read.
TOKEN_VARIABLE = "HFFSL_SERVER_TOKEN"  # noqa: S105
STORE_VARIABLE = "HFFSL_SERVER_STORE_URI"


def open_listener(requested_port: int | None, default_port: int) -> socket.socket:
    """Listen on `requested_port`; if it is None, on `default_port` or else on any free port."""
    for port in [requested_port] if requested_port else [default_port, 0]:
        with suppress(OSError):
            listener = socket.create_server((LOOPBACK, port))
            # Connections inherit this. Otherwise a response's body waits 40 ms for an ACK.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise HffslError(f"port {requested_port} is in use")


def start_server(
    services: Services,
    kind: ServerKind,
    listener: socket.socket,
    environment: Mapping[str, str],
    directory: Path | None = None,
) -> None:
    """Start a server of `kind` in `services`, with `environment`, in the working `directory`.

    The server inherits `listener`, so no other process can bind its port and receive the token.
    """
    command = [sys.executable, "-P", "-m", __name__, kind, str(listener.fileno())]
    services.start(kind, command, environment, directory, [listener.fileno()])


def wait_for_server(services: Services, kind: ServerKind, port: int) -> None:
    """Block until the server of `kind` in `services` responds to HTTP on `port`."""

    def is_responding() -> bool:
        with suppress(OSError), closing(HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
            connection.request("HEAD", "/")
            connection.getresponse()
            return True
        return False

    services.wait_until_ready(kind, is_responding)


def _create_prefect_app(*, is_temporary: bool) -> ASGIApp:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=is_temporary, final=not is_temporary)


def _create_mlflow_app(store_uri: str) -> ASGIApp:
    """Configure the application as `mlflow server` does, but from `store_uri` alone."""
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "_MLFLOW_")) and name not in ENVIRONMENT_DEFAULTS:
            del os.environ[name]
    from mlflow.server import constants
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    artifact_root = "mlflow-artifacts:/"
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store_uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifact_root
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = "./mlartifacts"
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    initialize_backend_stores(store_uri, store_uri, artifact_root)
    app: ASGIApp = create_fastapi_app()
    return app


def _run_server(kind: str, listener_fd: int) -> None:
    if kind == "mlflow":
        app = _create_mlflow_app(os.environ[STORE_VARIABLE])
    else:
        app = _create_prefect_app(is_temporary=kind != "prefect")
    app = TokenMiddleware(app, os.environ[TOKEN_VARIABLE])
    # At the level `info` uvicorn logs each URL, and a browser's first one has the token.
    config = uvicorn.Config(app, lifespan="on", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=listener_fd)])


if __name__ == "__main__":
    apply_environment_defaults()
    _run_server(sys.argv[1], int(sys.argv[2]))

"""Runs the review app: for `hffsl review` in its own process, and as a module for `hffsl up`."""

import gc
import os
import socket
import sys
from contextlib import closing

import typer
import uvicorn

from hffsl.config.io import read_params
from hffsl.errors import mask_secrets
from hffsl.orchestration.services.access import ensure_token, get_login_url
from hffsl.orchestration.services.group import Services, exit_on_stop_signal
from hffsl.orchestration.services.server import open_listener
from hffsl.tracking.local_store import get_configured_uri
from hffsl.utils.environment import apply_environment_defaults
from hffsl.workspace.paths import Workspace

REVIEW_PORT = 8100
SHUTDOWN_TIMEOUT_SECONDS = 3
# A garbage collection over a large catalog would stall requests.
COLLECTION_THRESHOLD = 100_000
# The addresses that the app links to.
LINK_VARIABLES = {"MLflow": "HFFSL_MLFLOW_URL", "Prefect": "HFFSL_PREFECT_URL"}


def serve_review(workspace: Workspace, port: int | None) -> None:
    """Serve the app for `workspace` on `port`, or on a default port, until a stop signal."""
    read_params(workspace.params_file)
    exit_on_stop_signal()
    with open_listener(port, REVIEW_PORT) as listener:
        url = get_login_url(workspace, listener.getsockname()[1])
        _run_app(workspace, listener, f"Review    {url}\nCtrl-C stops it.")


def _run_app(workspace: Workspace, listener: socket.socket, message: str) -> None:
    from hffsl.review.app import create_app

    links = {name: os.environ[key] for name, key in LINK_VARIABLES.items() if key in os.environ}
    if (tracking_uri := get_configured_uri() or "").startswith("http"):
        links.setdefault("MLflow", mask_secrets(tracking_uri).rstrip("/"))
    with closing(Services(workspace.root, workspace.prefect_home / "logs")) as services:
        app = create_app(workspace, ensure_token(workspace), services, links)
        # At the level `info` uvicorn logs each URL, and a browser's first one has the token.
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS
        )
        # Requests then get the interpreter sooner while a large workspace is being read.
        sys.setswitchinterval(0.001)
        gc.set_threshold(COLLECTION_THRESHOLD)
        gc.freeze()
        typer.echo(message)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    apply_environment_defaults()
    _run_app(Workspace.find(), socket.socket(fileno=int(sys.argv[1])), "Started")

"""`hffsl serve`: the HTTP server, with its socket, its timeouts and its shutdown."""

import asyncio
import logging
import os
import socket
import threading
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import typer
import uvicorn
from fastapi import HTTPException, status
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hffsl.curation.inbox import Inbox
from hffsl.errors import HffslError
from hffsl.serving.app import Settings, create_app
from hffsl.serving.error_responses import log
from hffsl.serving.middleware import TOKEN_VARIABLE, Limits
from hffsl.serving.model_watcher import ModelWatcher
from hffsl.serving.monitoring import Monitor
from hffsl.workspace.paths import Workspace

# Exceeds the idle timeout of clients and proxies, so the server never closes a connection in reuse.
KEEP_ALIVE_SECONDS = 620
UPLOAD_IDLE_TIMEOUT_SECONDS = 30
# For requests in progress. Kubernetes sends SIGKILL 30 seconds after SIGTERM.
SHUTDOWN_TIMEOUT_SECONDS = 20
DRIFT_PUBLISH_SECONDS = 2


def serve_model(
    reference: str | None, host: str, port: int, limits: Limits, inbox_bytes: int, *, captures: bool
) -> None:
    """Serve the model at `reference` on `host` and `port` with request `limits`, until Ctrl-C.

    The inbox, of up to `inbox_bytes`, is the workspace's, or else in the working directory.
    """
    # A pooled connection would keep reading an mlflow.db that has since been replaced.
    os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    with _bind_socket(host, port, has_token=bool(token)) as listener:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        watcher, workspace = ModelWatcher(reference), Workspace(Path.cwd())
        with suppress(HffslError):
            workspace = Workspace.find()
        monitor = Monitor(watcher, Inbox(workspace.inbox, inbox_bytes))
        monitor.access_log.start()
        if reference is None:
            arguments = (workspace.drift_file, DRIFT_PUBLISH_SECONDS)
            threading.Thread(target=monitor.publish_drift, args=arguments, daemon=True).start()
        server = Server(create_app(watcher, Settings(limits, token, host, captures), monitor))
        listener.listen()
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        typer.echo(f"POST images to {address}/predict, or see {address}/docs. Ctrl-C stops it.")
        server.run([listener])


def _bind_socket(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Bind before the model is loaded, so that an invalid `host` or `port` fails fast."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = addresses[0]
        if not has_token and not ip_address(address[0]).is_loopback:
            raise HffslError(
                f"--host {host} is open to other machines: set {TOKEN_VARIABLE} to a secret, "
                "which clients then send as a bearer token"
            )
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise HffslError(f"cannot serve on {host}, port {port}: {error.strerror}") from error
    return listener


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT, aborts incomplete uploads and lets the other requests finish."""

    def __init__(self, app: ASGIApp) -> None:
        self._middleware = UploadTimeoutMiddleware(app)
        config = uvicorn.Config(
            self._middleware,
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._middleware.abort_uploads()
        await super().shutdown(sockets)


class UploadTimeoutMiddleware:
    """Fails a request whose body stalls, or is incomplete at shutdown."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._timeouts: set[asyncio.Timeout] = set()
        self._is_shutting_down = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        await self._app(scope, (lambda: self._receive(receive)) if is_http else receive, send)

    def abort_uploads(self) -> None:
        """Fail each request that waits for more of its body, now or later."""
        self._is_shutting_down = True
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    async def _receive(self, receive: Receive) -> Message:
        timeout = asyncio.timeout(0 if self._is_shutting_down else UPLOAD_IDLE_TIMEOUT_SECONDS)
        self._timeouts.add(timeout)
        try:
            async with timeout:
                return await receive()
        except TimeoutError as error:
            code = status.HTTP_408_REQUEST_TIMEOUT
            cause = f"no request body data arrived for {UPLOAD_IDLE_TIMEOUT_SECONDS} seconds"
            if self._is_shutting_down:
                code, cause = status.HTTP_503_SERVICE_UNAVAILABLE, "the server is shutting down"
            raise HTTPException(code, cause, {"Connection": "close"}) from error
        finally:
            self._timeouts.remove(timeout)

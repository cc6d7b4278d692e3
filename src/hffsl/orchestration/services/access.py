"""The workspace's access token, and the middleware that requires it."""

import base64
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from hffsl.utils.environment import LOOPBACK
from hffsl.workspace.paths import Workspace

HOST_NAMES = (LOOPBACK, "localhost")
# After an HTTP redirect from a link on another site, a browser omits a SameSite=Strict cookie.
LOGIN_PAGE = '<script>location.replace("/" + location.hash)</script>'
UNAUTHORIZED_MESSAGE = (
    "Missing or invalid token. Open the URL that the hffsl command printed, or send the "
    "content of the workspace's .prefect/token as a bearer token or a Basic password."
)


def get_token_file(workspace: Workspace) -> Path:
    """Return the path of the file that holds the access token of `workspace`."""
    return workspace.prefect_home / "token"


def ensure_token(workspace: Workspace) -> str:
    """Return the workspace's token. Generate one unless a file private to this user holds it."""
    token_file = get_token_file(workspace)
    token_file.parent.mkdir(exist_ok=True)
    # The temporary file is created with mode 0600, as far as the file system has modes.
    with workspace.get_lock("token"), NamedTemporaryFile(dir=token_file.parent) as new_file:
        expected = os.fstat(new_file.fileno())
        with suppress(FileNotFoundError):
            actual = token_file.stat()
            is_private = (actual.st_mode, actual.st_uid) == (expected.st_mode, expected.st_uid)
            if is_private and (token := token_file.read_text().strip()):
                return token
        token = secrets.token_hex(32)
        new_file.write(token.encode())
        new_file.flush()
        Path(new_file.name).replace(token_file)
        return token


def get_login_url(workspace: Workspace, port: int) -> str:
    """Return the URL that gives a browser access to the server of `workspace` on `port`."""
    return f"http://{LOOPBACK}:{port}/?token={ensure_token(workspace)}"


class TokenMiddleware:
    """Rejects HTTP and WebSocket requests that lack `token`, or have a foreign Host or Origin.

    API clients send the token in the Authorization header. A browser opens `/?token=TOKEN`, and
    gets a cookie.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token
        # Browsers share cookies between ports, so each workspace needs a name of its own.
        self._cookie_name = f"hffsl-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (response := self._intercept(HTTPConnection(scope))):
            app = response if scope["type"] == "http" else WebSocketClose()
        await app(scope, receive, send)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        """Return the response that replaces the application's, or None to pass `request`."""
        host = request.headers.get("host", "")
        if host.partition(":")[0] not in HOST_NAMES:  # Any port: SSH may forward another one.
            return PlainTextResponse(f"Host must be {' or '.join(HOST_NAMES)}", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            return PlainTextResponse("Cross-origin requests are not allowed", 403)
        if self._is_valid(request.query_params.get("token", "")):
            response = HTMLResponse(LOGIN_PAGE, headers={"Referrer-Policy": "no-referrer"})
            response.set_cookie(self._cookie_name, self._token, httponly=True, samesite="strict")
            return response
        header_token = _parse_authorization(request.headers.get("authorization", ""))
        if any(map(self._is_valid, (header_token, request.cookies.get(self._cookie_name, "")))):
            return None
        return PlainTextResponse(UNAUTHORIZED_MESSAGE, 401, {"WWW-Authenticate": "Bearer"})

    def _is_valid(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self._token.encode())


def _parse_authorization(header: str) -> str:
    """Return the bearer token or the Basic password in `header`. The user name is ignored."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().rpartition(":")[2]
    return credentials if scheme.lower() == "bearer" else ""

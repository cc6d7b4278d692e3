import stat

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from hffsl.orchestration.services.access import TokenMiddleware, ensure_token, get_token_file
from hffsl.workspace.paths import Workspace

ADDRESS = "127.0.0.1:4200"
BEARER = {"Authorization": "Bearer s3cret"}
ACCEPTED_HEADERS = [
    BEARER,
    {"Authorization": "Basic dXNlcjpzM2NyZXQ="},  # user:s3cret
    {"Authorization": "Basic czNjcmV0"},  # s3cret
    BEARER | {"Origin": f"http://{ADDRESS}"},
    BEARER | {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
]
REJECTED_HEADERS = [
    ({}, 401),
    ({"Authorization": "Bearer "}, 401),
    ({"Authorization": "Bearer s3cre"}, 401),
    ({"Authorization": "Basic not-base64"}, 401),
    ({"Authorization": "Basic /w=="}, 401),
    (BEARER | {"Host": "localhost.example.org"}, 403),
    (BEARER | {"Origin": "http://127.0.0.1:4201"}, 403),
    (BEARER | {"Origin": "null"}, 403),
]


@pytest.fixture
def client():
    async def send_data(websocket):
        await websocket.accept()
        await websocket.send_text("data")

    routes = [Route("/", lambda _: PlainTextResponse("data")), WebSocketRoute("/", send_data)]
    app = TokenMiddleware(Starlette(routes=routes), "s3cret")
    with TestClient(app, f"http://{ADDRESS}") as client:
        yield client


@pytest.mark.parametrize("headers", ACCEPTED_HEADERS)
def test_middleware_passes_request_with_token(client, headers):
    assert client.get("/", headers=headers).text == "data"
    with client.websocket_connect(f"ws://{ADDRESS}/", headers=dict(headers)) as websocket:
        assert websocket.receive_text() == "data"


@pytest.mark.parametrize(("headers", "expected_status"), REJECTED_HEADERS)
def test_middleware_rejects_request(client, headers, expected_status):
    assert client.get("/", headers=headers).status_code == expected_status
    connection = client.websocket_connect(f"ws://{ADDRESS}/", headers=dict(headers))
    with pytest.raises(WebSocketDisconnect), connection:
        pass


def test_middleware_exchanges_only_valid_token_for_cookie(client):
    assert client.get("/?token=wröng").status_code == 401
    cookie = client.get("/?token=s3cret").headers["set-cookie"]
    assert {"HttpOnly", "SameSite=strict"} <= set(cookie.split("; "))
    assert client.get("/").text == "data"


def test_ensure_token_is_stable_and_differs_between_workspaces(tmp_path_factory):
    first, second = (Workspace(tmp_path_factory.mktemp("workspace")) for _ in range(2))
    assert ensure_token(first) == ensure_token(first) != ensure_token(second)


def test_ensure_token_replaces_token_that_others_could_read(tmp_path):
    workspace = Workspace(tmp_path)
    exposed_token = ensure_token(workspace)
    get_token_file(workspace).chmod(0o644)
    assert ensure_token(workspace) != exposed_token
    assert stat.S_IMODE(get_token_file(workspace).stat().st_mode) == 0o600

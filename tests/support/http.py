"""HTTP clients: of the model server in the test process, and of servers on loopback."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
from starlette.testclient import TestClient

from hffsl.curation.inbox import Inbox
from hffsl.serving.app import Settings, create_app
from hffsl.serving.middleware import Limits
from hffsl.serving.model_watcher import ModelWatcher
from hffsl.serving.monitoring import Monitor


def create_client(workspace, token=None, captures=False, inbox_bytes=10**9):
    """Return a client of a server for the candidate of `workspace`, with its `monitor`."""
    watcher = ModelWatcher(str(workspace.candidate))
    monitor = Monitor(watcher, Inbox(workspace.inbox, inbox_bytes))
    app = create_app(watcher, Settings(Limits(64, 64), token, "localhost", captures), monitor)
    client = TestClient(app, "http://localhost")
    client.monitor, client.watcher = monitor, watcher
    return client


def connect_client(url, auth=None):
    """Return a client that opens a new connection for each request.

    uvicorn closes a connection after 5 idle seconds, and after a response from an exception
    handler, such as Prefect's 503. A request that reused it at that moment would be reset.
    """
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, auth=auth, limits=limits, timeout=60, trust_env=False)


@contextmanager
def start_upload(port, **headers):
    """Yield a connection whose POST /predict is waiting, in the application, for more data."""
    headers |= {
        "Content-Type": "multipart/form-data; boundary=x",
        "Content-Length": "1000",
        "Expect": "100-continue",
    }
    with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("POST", "/predict", b"--x\r\n", headers)
        assert connection.sock.recv(1024).startswith(b"HTTP/1.1 100 ")
        yield connection


def read_response(connection):
    """Return the status code and the JSON body."""
    response = connection.getresponse()
    return response.status, json.load(response)

"""A stage that starts during an outage waits only for a server that the workspace has reached."""

from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from prefect.settings import PREFECT_API_URL, temporary_settings

from hffsl.orchestration.outages import wait_for_known_server
from hffsl.utils.environment import LOOPBACK
from hffsl.workspace.paths import Workspace


@contextmanager
def serve_statuses(statuses):
    """Act as a proxy whose responses have the codes in `statuses`, which it consumes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()

    with HTTPServer((LOOPBACK, 0), Handler) as server, ExitStack() as stack:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        with temporary_settings({PREFECT_API_URL: f"http://{LOOPBACK}:{server.server_port}/api"}):
            yield


def test_wait_for_known_server_waits_only_after_first_contact(tmp_path, monkeypatch):
    monkeypatch.setattr("hffsl.orchestration.outages.POLL_SECONDS", 0)
    statuses = []
    with serve_statuses(statuses):
        for responses in ([502], [200], [502, 503, 200]):
            statuses[:] = [*responses, 200]
            wait_for_known_server(Workspace(tmp_path))
            assert statuses == [200]

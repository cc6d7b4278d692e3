"""The documented `mlflow server` command accepts the headers that a reverse proxy forwards."""

import re
import secrets
import subprocess

import httpx
import pytest

from hffsl.utils.environment import LOOPBACK
from tests.support.commands import REPOSITORY, start_process, wait_until
from tests.support.ports import find_free_ports, is_listening
from tests.support.remote_services import start_postgresql

pytestmark = pytest.mark.team

DOCUMENTATION = (REPOSITORY / "docs/operations.md").read_text()
PUBLIC_URL = re.search(r"export MLFLOW_TRACKING_URI=(\S+)", DOCUMENTATION)[1]
PUBLIC_HOST = httpx.URL(PUBLIC_URL).host


@pytest.fixture(scope="module")
def api_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    database_port, port = find_free_ports(2)
    command = re.search(r"^MLFLOW_BACKEND_STORE_URI=(?:.*\\\n)*.*", DOCUMENTATION, re.MULTILINE)[0]
    with start_postgresql(database_port, secrets.token_hex(8)) as database:
        command = command.replace("USER:PASSWORD@HOST", database)
        command = command.replace("s3://BUCKET", str(directory)) + f" --port {port} --workers 1"
        with start_process(directory, "sh", "-c", command, stdout=subprocess.DEVNULL) as server:
            wait_until(lambda: is_listening(port) or server.poll() is not None)
            yield f"http://{LOOPBACK}:{port}/ajax-api/2.0/mlflow"


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": PUBLIC_HOST}, 200),
        ({"Host": PUBLIC_HOST, "Origin": PUBLIC_URL}, 200),
        ({"Origin": PUBLIC_URL}, 200),  # A proxy may send the upstream address as Host.
        ({"Host": "other.example.org"}, 403),
        ({"Host": PUBLIC_HOST, "Origin": "https://other.example.org"}, 403),
    ],
)
def test_server_accepts_only_public_host_and_origin(headers, expected_status, api_url):
    url = f"{api_url}/experiments/search"
    response = httpx.post(
        url, json={"max_results": 1}, headers=headers, timeout=60, trust_env=False
    )
    assert response.status_code == expected_status

"""Waiting for a Prefect server that is restarting.

Prefect's client retries for about a minute, and not at all if it has yet to connect.
"""

import sys
import time
from contextlib import AbstractContextManager, suppress

import httpx
from prefect import get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace

OUTAGE_TIMEOUT_SECONDS = 600
POLL_SECONDS = 1
# What a reverse proxy returns while the server is down.
GATEWAY_STATUS_CODES = (502, 503, 504)


def is_outage(error: Exception | None) -> bool:
    """Return whether `error` means that the server is down, rather than a rejected request."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in GATEWAY_STATUS_CODES
    return isinstance(error, httpx.TransportError)


def disable_client_retries() -> AbstractContextManager[object]:
    """Return a context manager in which Prefect's client does not retry requests."""
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0})


def wait_until_reachable() -> bool:
    """Return whether the server responds within `OUTAGE_TIMEOUT_SECONDS`."""
    if _is_reachable():
        return True
    sys.stderr.write(f"Prefect is unreachable; waiting up to {OUTAGE_TIMEOUT_SECONDS} s for it\n")
    deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        if _is_reachable():
            return True
    return False


def wait_for_known_server(workspace: Workspace) -> None:
    """Wait only for a server that `workspace` has reached, so that an invalid URL fails fast."""
    marker = workspace.cache / "prefect-server.txt"
    url_digest = compute_digest([str(get_current_settings().api.url)])
    if marker.exists() and marker.read_text() == url_digest:
        wait_until_reachable()
    elif _is_reachable():
        with suppress(OSError):
            marker.parent.mkdir(exist_ok=True)
            marker.write_text(url_digest)


def _is_reachable() -> bool:
    with disable_client_retries(), get_client(sync_client=True) as client:
        return not is_outage(client.api_healthcheck())

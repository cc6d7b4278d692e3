"""A shared MLflow store: a connection check with a timeout, and log records without secrets."""

import logging
import socket
import traceback
from queue import Empty, SimpleQueue
from threading import Thread

from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request
from sqlalchemy import NullPool, create_engine, make_url

from hffsl.errors import HffslError, mask_secrets

# With the imports of torch and MLflow, a command fails within 10 s.
CONNECT_TIMEOUT_SECONDS = 4
HTTP_SCHEMES = ("http://", "https://")
DATABASE_SCHEMES = ("postgresql", "mysql", "mssql")
# Unlike /health, this also waits for the server's database.
PROBE_ENDPOINT = "/api/2.0/mlflow/experiments/get?experiment_id=0"


def check_reachable(uri: str, variable: str) -> None:
    """Raise unless the server at `uri`, from the environment `variable`, responds in time.

    MLflow itself retries a database for 100 s, and waits 120 s for each HTTP attempt.
    """
    if not uri.startswith((*HTTP_SCHEMES, *DATABASE_SCHEMES)):
        return
    results: SimpleQueue[str | None] = SimpleQueue()
    # In a thread, because socket timeouts cover neither DNS nor the sum over a host's addresses.
    Thread(target=lambda: results.put(_probe_server(uri)), daemon=True).start()
    try:
        cause = results.get(timeout=CONNECT_TIMEOUT_SECONDS)
    except Empty:
        cause = f"no response in {CONNECT_TIMEOUT_SECONDS} s"
    if cause is not None:
        raise HffslError(f"MLflow at {uri}: cannot be reached ({cause}); check it and {variable}")


def _probe_server(uri: str) -> str | None:
    """Return why the connection failed, or None. An HTTP error status is left to the client."""
    timeout = CONNECT_TIMEOUT_SECONDS + 1  # It only ends the thread.
    try:
        if uri.startswith(HTTP_SCHEMES):
            # The retry is for a keep-alive connection that the server has closed.
            credentials = get_default_host_creds(uri)
            http_request(
                credentials, PROBE_ENDPOINT, "GET", max_retries=1, retry_codes=(), timeout=timeout
            )
        else:
            url = make_url(uri)
            if url.get_backend_name() == "postgresql":
                url = url.update_query_dict({"connect_timeout": str(timeout)})
            create_engine(url, poolclass=NullPool).connect().close()
    except Exception as error:  # Each driver has its own types, also for a malformed URI.
        return str(find_network_error(error) or error).partition("\n")[0]
    return None


def find_network_error(error: BaseException) -> BaseException | None:
    """Return the root cause of `error`, if that is a failed connection."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error if isinstance(error, ConnectionError | TimeoutError | socket.gaierror) else None


def mask_secrets_in_logs() -> None:
    """Mask secrets in the records of MLflow's log handler, and in urllib3's retry warnings."""
    logging.getLogger("urllib3.connectionpool").addFilter(_mask_record)
    for handler in logging.getLogger("mlflow").handlers:
        handler.addFilter(_mask_record)


def _mask_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + "".join(traceback.format_exception(*record.exc_info)).rstrip()
    record.msg, record.args, record.exc_info = mask_secrets(message), None, None
    return True

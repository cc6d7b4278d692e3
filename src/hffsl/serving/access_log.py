"""A request ID, and a line of JSON on stdout, for each request."""

import atexit
import json
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
REQUEST_ID_HEADER = b"x-request-id"
MAX_PATH_LENGTH = 200
FLUSH_SECONDS = 0.2
# If nothing reads stdout, the oldest records are dropped, and no request waits.
MAX_PENDING_RECORDS = 50_000
EXIT_TIMEOUT_SECONDS = 2


class AccessLog:
    """Writes `records`, each with a Unix `time`, from a thread of its own."""

    def __init__(self) -> None:
        self.records = deque[dict[str, Any]]((), MAX_PENDING_RECORDS)
        self._is_exiting = threading.Event()

    def start(self) -> None:
        """Write from now until the process exits."""
        thread = threading.Thread(target=self._write_records, daemon=True)
        thread.start()
        atexit.register(thread.join, EXIT_TIMEOUT_SECONDS)
        atexit.register(self._is_exiting.set)  # The last one registered runs first.

    def _write_records(self) -> None:
        # Unlike sys.stdout, this stream has no lock that a blocked write would hold at exit.
        with suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            is_last = False
            while not is_last:
                is_last = self._is_exiting.wait(FLUSH_SECONDS)
                for record in [self.records.popleft() for _ in range(len(self.records))]:
                    record["time"] = datetime.fromtimestamp(record["time"], UTC).isoformat()
                    stream.write(json.dumps(record).encode() + b"\n")
                stream.flush()


class AccessLogMiddleware:
    """Calls `record` with the fields of each request. A route may add some to `scope["log"]`."""

    def __init__(self, app: ASGIApp, record: Callable[[dict[str, Any]], None]) -> None:
        self._app, self._record = app, record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, request_id = time.perf_counter(), dict(scope["headers"]).get(REQUEST_ID_HEADER, b"")
        if not REQUEST_ID.fullmatch(request_id):
            request_id = os.urandom(8).hex().encode()
        fields = scope["log"] = {
            "time": time.time(),
            "request_id": request_id.decode(),
            "method": scope["method"],
            "path": scope["path"][:MAX_PATH_LENGTH],
            "status": 500,
        }

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            fields["duration_ms"] = round(1000 * (time.perf_counter() - start), 2)
            self._record(fields)

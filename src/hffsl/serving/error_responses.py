"""JSON responses for invalid requests and for errors in the server."""

import asyncio
import logging
import re
import traceback
from typing import Any

from fastapi import Request, Response, status
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

# torch (CPU, CUDA and MPS) and ONNX Runtime have no exception class in common for this.
OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|failed to) allocate|bad_alloc|alloc_failed", re.IGNORECASE
)
RETRY_AFTER_SECONDS = 5

log = logging.getLogger("hffsl.serving")


def describe_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, which may be empty."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


def create_error_response(error: BaseException) -> JSONResponse:
    """Log `error`. Return status 503 if the request may succeed later, and otherwise 500."""
    code, headers = status.HTTP_503_SERVICE_UNAVAILABLE, {"Retry-After": str(RETRY_AFTER_SECONDS)}
    if isinstance(error, asyncio.CancelledError):
        cause = "the server is shutting down"
    elif isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        cause = f"the server is out of memory ({describe_error(error)})"
        log.error("Request failed: %s", cause)
    else:
        code, headers, cause = status.HTTP_500_INTERNAL_SERVER_ERROR, {}, describe_error(error)
        log.error("Request failed", exc_info=error)
    # Release the images and tensors in the frames without waiting for the garbage collector.
    traceback.clear_frames(error.__traceback__)
    return JSONResponse({"detail": cause}, code, headers)


async def handle_http_error(request: Request, error: HTTPException) -> Response:
    """Return the response for `error`. FastAPI wraps even a parser MemoryError as status 400."""
    if isinstance(error.__cause__, MemoryError):
        return create_error_response(error.__cause__)
    return await http_exception_handler(request, error)


async def handle_validation_error(_request: Request, error: RequestValidationError) -> Response:
    """Return status 422 with the first item of `error` in one line, without echoing the upload."""
    first_error = error.errors()[0]
    cause = "send the images as the files of a multipart form, in the field `files`"
    if first_error["loc"][0] == "query" or first_error["loc"][1:2] == ("label",):
        cause = f"{first_error['loc'][1]}: {first_error['msg']}"
    return JSONResponse({"detail": cause}, status.HTTP_422_UNPROCESSABLE_CONTENT)


EXCEPTION_HANDLERS: dict[Any, Any] = {
    RequestValidationError: handle_validation_error,
    HTTPException: handle_http_error,
}

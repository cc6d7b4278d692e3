"""Access control and size limits, enforced before a body is read or an image is decoded."""

import re
import secrets
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from fastapi import HTTPException, Request, status
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hffsl.imaging.decode import OversizedImageError, count_pixels

TOKEN_VARIABLE = "HFFSL_TOKEN"  # noqa: S105 (the name, not the secret)
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
MAX_FILES = 1000
# The pixel limit of a request, as a multiple of the pixel limit of an image.
REQUEST_PIXEL_FACTOR = 10


class Upload(NamedTuple):
    file: BinaryIO
    pixel_count: int
    """The number of pixels to decode: 0 if the file is rejected or is not an image."""
    error: OversizedImageError | None = None


@dataclass(frozen=True)
class Limits:
    megabytes: int
    """The maximum size of a request body."""
    megapixels: int
    """The maximum size of an image."""

    @property
    def max_request_bytes(self) -> int:
        """`megabytes` in bytes."""
        return self.megabytes * 10**6

    def validate_image_sizes(self, files: list[BinaryIO]) -> list[Upload]:
        """Return an upload for each of `files`. Raise status 413 if their total size is too large.

        Only the headers are read, because a few kilobytes can decode to gigabytes.
        """
        uploads = [
            Upload(file, count) if count <= self.megapixels * 10**6 else self._reject_upload(file)
            for file, count in zip(files, map(count_pixels, files), strict=True)
        ]
        total = sum(upload.pixel_count for upload in uploads) / 10**6
        if total > (limit := REQUEST_PIXEL_FACTOR * self.megapixels):
            cause = f"the images have {total:,.0f} total megapixels, over the limit of {limit:,}"
            raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE, cause)
        return uploads

    def _reject_upload(self, file: BinaryIO) -> Upload:
        cause = f"over the limit of {self.megapixels} megapixels"
        return Upload(file, 0, OversizedImageError("image", cause))


@dataclass(frozen=True)
class AccessMiddleware:
    """Rejects a request by its headers. FastAPI dependencies run only after the body is read."""

    app: ASGIApp
    token: str | None
    host: str
    limits: Limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self.app)(scope, receive, send)

    def _check_request(self, request: Request) -> JSONResponse | None:
        """Return the error response for `request`, or None if it is accepted."""
        # Prevents DNS rebinding, by which a web page could read the responses.
        host_name = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if not self.token and host_name not in (*LOOPBACK_NAMES, self.host.lower()):
            cause = f"the Host header is not a loopback name; set {TOKEN_VARIABLE} on the server"
            return JSONResponse({"detail": cause}, status.HTTP_400_BAD_REQUEST)
        # A web page could otherwise fill the inbox, though it cannot read a response.
        origin = request.headers.get("origin")
        if not self.token and origin and origin.partition("://")[2] != request.headers.get("host"):
            cause = f"a request from a web page of another origin needs {TOKEN_VARIABLE}"
            return JSONResponse({"detail": cause}, status.HTTP_403_FORBIDDEN)
        if self.token and request.scope["path"] not in PUBLIC_PATHS:
            scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
            is_valid = secrets.compare_digest(credentials.strip().encode(), self.token.encode())
            if scheme.lower() != "bearer" or not is_valid:
                cause = "the header `Authorization: Bearer TOKEN` is missing or invalid"
                challenge = {"WWW-Authenticate": "Bearer"}
                return JSONResponse({"detail": cause}, status.HTTP_401_UNAUTHORIZED, challenge)
        if int(request.headers.get("content-length", 0)) > self.limits.max_request_bytes:
            cause = f"the request is over the limit of {self.limits.megabytes} MB"
            return JSONResponse({"detail": cause}, status.HTTP_413_CONTENT_TOO_LARGE)
        return None

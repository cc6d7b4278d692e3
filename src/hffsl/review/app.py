"""The ASGI application: access control, error responses, and the routes of the other modules."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp

from hffsl.curation.editor import Editor
from hffsl.curation.overview import Overview
from hffsl.errors import HffslError
from hffsl.orchestration.services.access import TokenMiddleware
from hffsl.orchestration.services.group import Services
from hffsl.review import actions, pages, thumbnails
from hffsl.review.context import Context, render
from hffsl.workspace.paths import Workspace

MAX_UPLOAD_MEGABYTES = 512
MAX_FORM_ITEMS = 5000
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # Pages on other ports of this host get the cookie too.
    "Cross-Origin-Resource-Policy": "same-origin",
}


def create_app(
    workspace: Workspace, token: str, services: Services, links: dict[str, str]
) -> ASGIApp:
    """Return the app for `workspace`, which requires `token`.

    Args:
        workspace: The workspace to show and to edit.
        token: Its secret.
        services: Owns the training runs that the app starts.
        links: The addresses of MLflow and Prefect, by those names, if they are known.
    """
    errors = (HffslError, OSError, HTTPException, RequestValidationError)
    app = FastAPI(
        openapi_url=None,
        form_limits={"max_files": MAX_FORM_ITEMS, "max_fields": MAX_FORM_ITEMS},
        exception_handlers=dict.fromkeys(errors, _handle_error),
    )
    app.state.context = Context(Overview(Editor(workspace)), services, links)
    for module in (pages, actions, thumbnails):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.add_middleware(RequestBodyLimitMiddleware, MAX_UPLOAD_MEGABYTES * 10**6)

    @app.middleware("http")
    async def add_headers(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response = await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-cache")
        return response

    return TokenMiddleware(app, token)


async def _handle_error(request: Request, error: Exception) -> Response:
    """An action gets JSON for the page's script, and a page gets a page."""
    status_code, message = 409, str(error)
    if isinstance(error, HTTPException):
        status_code, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status_code, message = 422, f"{error.errors()[0]['loc'][-1]} is missing or invalid"
    if request.method == "GET":
        return render(request, "error", status_code, message=message)
    return JSONResponse({"message": message}, status_code)

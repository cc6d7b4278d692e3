"""The HTTP interface: POST /predict and /feedback; GET /classes, /health, /metrics and /docs."""

import asyncio
from collections.abc import Awaitable
from importlib.metadata import version
from importlib.resources import files as package_files
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, FastAPI, File, Form, Query, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from hffsl.imaging.decode import OversizedImageError
from hffsl.inference.predictor import NO_INDEX_MESSAGE
from hffsl.inference.results import DEFAULT_TOP, Prediction, PredictionResult, Row, to_row
from hffsl.serving.access_log import AccessLogMiddleware
from hffsl.serving.batcher import Batcher, Options
from hffsl.serving.error_responses import EXCEPTION_HANDLERS, create_error_response
from hffsl.serving.feedback import Collector, parse_label
from hffsl.serving.middleware import MAX_FILES, AccessMiddleware, Limits
from hffsl.serving.model_watcher import ModelWatcher
from hffsl.serving.monitoring import Monitor
from hffsl.serving.scheduler import Scheduler
from hffsl.serving.schemas import (
    ClassesResponse,
    ErrorResponse,
    FeedbackResponse,
    HealthResponse,
    PredictResponse,
)

DOCS_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
MAX_TOP = 100
NEIGHBORS_HELP = "Most similar support images to list."
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": ErrorResponse, "description": description}
    for status_code, description in {
        400: f"Not a multipart form of up to {MAX_FILES:,} files",
        401: "The token is missing or invalid",
        403: "The request is from a web page of another origin",
        408: "The upload timed out",
        413: "Too many bytes or pixels",
        422: "No file could be read, or a parameter is invalid",
        500: "An unexpected error in the server",
        503: "The server is out of memory, or is shutting down",
    }.items()
}


class Settings(NamedTuple):
    limits: Limits
    token: str | None
    """The required bearer token, or None to accept only loopback Host headers and `host`."""
    host: str
    captures: bool = False
    """Whether unknown and uncertain uploads are kept in the inbox."""


def create_app(watcher: ModelWatcher, settings: Settings, monitor: Monitor) -> FastAPI:
    """Return the ASGI application, which serves the model of `watcher` and reports to `monitor`."""
    limits, token = settings.limits, settings.token
    app = FastAPI(
        title="hffsl",
        version=version("hffsl"),
        docs_url=None,  # FastAPI's own pages load scripts from a CDN.
        redoc_url=None,
        form_limits={"max_files": MAX_FILES},
        exception_handlers=EXCEPTION_HANDLERS,
    )
    # For a body without Content-Length. AccessMiddleware runs first, and reports the limit.
    app.add_middleware(RequestBodyLimitMiddleware, limits.max_request_bytes)
    app.add_middleware(AccessMiddleware, token, settings.host, limits)
    app.add_middleware(AccessLogMiddleware, monitor.record_request)
    # Only for the OpenAPI description: AccessMiddleware has already verified the token.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    _add_upload_routes(app, watcher, settings, monitor, security)
    docs_page = package_files("hffsl.serving").joinpath("docs.html").read_text("utf-8")

    @app.get("/classes", dependencies=security)
    async def get_classes() -> ClassesResponse:
        """List the classes of the model that is currently served."""
        model, name, number = watcher.current
        return ClassesResponse(model=name, version=number, classes=model.classes)

    @app.get("/health")
    async def get_health() -> HealthResponse:
        """Describe the model that is currently served."""
        model, name, number = watcher.current
        state = "stale" if watcher.reload_error else "ok"
        return HealthResponse(status=state, model=name, version=number, classes=len(model.classes))

    @app.get("/metrics", include_in_schema=False)
    def get_metrics() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/docs", include_in_schema=False)
    async def get_docs() -> HTMLResponse:
        headers = {"Content-Security-Policy": DOCS_CONTENT_SECURITY_POLICY}
        return HTMLResponse(docs_page, headers=headers)

    return app


def _add_upload_routes(
    app: FastAPI, watcher: ModelWatcher, settings: Settings, monitor: Monitor, security: list[Any]
) -> None:
    scheduler = Scheduler(settings.limits, Batcher(monitor.batch_sizes.observe))
    collector = Collector(monitor.inbox)

    @app.post(
        "/predict", response_model=PredictResponse, responses=ERROR_RESPONSES, dependencies=security
    )
    async def predict(
        request: Request,
        files: Annotated[list[UploadFile], File(description="The images.")],
        top: Annotated[int, Query(ge=1, le=MAX_TOP, description="Classes to list.")] = DEFAULT_TOP,
        neighbors: Annotated[int, Query(ge=0, le=MAX_TOP, description=NEIGHBORS_HELP)] = 0,
    ) -> JSONResponse:
        """Classify images. Each file gets a prediction, or an error if it is unreadable."""
        served, streams = watcher.current, [file.file for file in files]
        if neighbors and served.model.support_index is None:
            raise HTTPException(422, NO_INDEX_MESSAGE)
        results = await _run_prediction(
            scheduler.predict(served.model, streams, Options(top, neighbors))
        )
        if isinstance(results, JSONResponse):
            return results
        request.scope["log"] |= monitor.record_predictions(served, results)
        if settings.captures:
            await collector.capture(streams, results)
        rows = [{"file": x.filename, **to_row(y)} for x, y in zip(files, results, strict=True)]
        body = {"model": served.name, "version": served.version, "predictions": rows}
        return _create_response(body, rows, results)

    responses = ERROR_RESPONSES | {
        507: {"model": ErrorResponse, "description": "The inbox is full"}
    }

    @app.post(
        "/feedback", response_model=FeedbackResponse, responses=responses, dependencies=security
    )
    async def add_feedback(
        files: Annotated[list[UploadFile], File(description="The images.")],
        label: Annotated[str, Form(description="Their existing or new class.")],
    ) -> JSONResponse:
        """Store images and their label in the inbox, until a person accepts them."""
        label, streams = parse_label(label), [file.file for file in files]
        results = await _run_prediction(
            scheduler.predict(watcher.current.model, streams, Options(1))
        )
        if isinstance(results, JSONResponse):
            return results
        readable = [x for x, y in zip(streams, results, strict=True) if isinstance(y, Prediction)]
        ids = iter(await collector.store_feedback(readable, label) if readable else [])
        rows = [
            {"file": x.filename, **({"id": next(ids)} if isinstance(y, Prediction) else to_row(y))}
            for x, y in zip(files, results, strict=True)
        ]
        return _create_response({"label": label, "files": rows}, rows, results)


async def _run_prediction(
    task: Awaitable[list[PredictionResult]],
) -> list[PredictionResult] | JSONResponse:
    try:
        return await task
    except HTTPException:
        raise
    except (Exception, asyncio.CancelledError) as error:  # Cancelled by the shutdown timeout.
        return create_error_response(error)


def _create_response(
    body: dict[str, Any], rows: list[Row], results: list[PredictionResult]
) -> JSONResponse:
    """The status is an error only if no file was readable."""
    if any(isinstance(result, Prediction) for result in results):
        return JSONResponse(body)
    status_code = 413 if isinstance(results[0], OversizedImageError) else 422
    return JSONResponse({"detail": "{file}: {error}".format_map(rows[0]), **body}, status_code)

"""What every route has: the state of the workspace, and the templates."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

import jinja2
from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from hffsl.curation.catalog import Catalog
from hffsl.curation.overview import Overview
from hffsl.orchestration.services.group import Services
from hffsl.reporting.accuracy_sections import format_rate
from hffsl.utils.text import format_count

TRAINING_PROCESS = "review-training"


def get_class_url(label: str) -> str:
    return f"/class?{urlencode({'name': label})}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "count": format_count,
    "rate": format_rate,
    "time": lambda seconds: time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)),
    "class_url": get_class_url,
}


@dataclass(frozen=True)
class Context:
    overview: Overview
    services: Services
    links: dict[str, str]


def get_context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


def get_fresh_overview(request: Request) -> Overview:
    (overview := get_context(request).overview).refresh()
    return overview


def get_catalog(request: Request) -> Catalog | None:
    """Return the same catalog throughout `request`, though a scan may replace it meanwhile."""
    catalog: Catalog | None = request.scope.setdefault(
        "catalog", get_context(request).overview.catalog
    )
    return catalog


ContextParameter = Annotated[Context, Depends(get_context)]
OverviewParameter = Annotated[Overview, Depends(get_fresh_overview)]


class Page[Item](NamedTuple):
    """A part of a long list."""

    items: Sequence[Item]
    number: int
    page_count: int
    item_count: int


def select_page[Item](items: Sequence[Item], number: int, size: int) -> Page[Item]:
    """Return the page `number` of `items`, from 1, or the nearest that exists."""
    page_count = max(1, math.ceil(len(items) / size))
    number = max(1, min(number, page_count))
    return Page(items[(number - 1) * size : number * size], number, page_count, len(items))


def render(request: Request, name: str, status_code: int = 200, **values: object) -> HTMLResponse:
    """Return the template `name` with `values`, and with those that the layout needs."""
    context = get_context(request)
    overview = context.overview
    values |= {"request": request, "overview": overview, "links": context.links}
    values |= {"catalog": (catalog := get_catalog(request)), "champion": overview.champion}
    values |= {"findings": overview.get_open_findings(catalog), "inbox": overview.get_inbox()}
    return HTMLResponse(_templates.get_template(f"{name}.html").render(values), status_code)

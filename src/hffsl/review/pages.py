"""The pages. None changes anything."""

import re
from collections import Counter
from itertools import islice

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse

from hffsl.auditing.findings import NOUNS
from hffsl.curation.drift import DriftReport
from hffsl.pipeline.locks import find_running_stage
from hffsl.pipeline.runner import read_stage_error
from hffsl.review.context import (
    TRAINING_PROCESS,
    ContextParameter,
    OverviewParameter,
    get_catalog,
    render,
    select_page,
)

CLASSES_PER_PAGE = 48
IMAGES_PER_PAGE = 120
ROWS_PER_PAGE = 30
SUGGESTION_COUNT = 20
WEAKEST_COUNT = 4

router = APIRouter()


@router.get("/")
def show_overview(
    request: Request, context: ContextParameter, overview: OverviewParameter
) -> HTMLResponse:
    workspace, champion = overview.workspace, overview.champion
    drift = DriftReport.read(workspace.drift_file)
    progress = find_running_stage(workspace)
    if not progress and context.services.is_running(TRAINING_PROCESS):
        progress = "preparing"
    error = read_stage_error(workspace) or context.services.find_error(TRAINING_PROCESS)
    is_current = drift and champion and drift.version == champion.number
    classes = catalog.classes if (catalog := get_catalog(request)) else {}
    results = champion.class_results.values() if champion else []
    weak_labels = (x.label for x in results if x.recall < 100 and x.label in classes)
    return render(
        request,
        "overview",
        drift=drift if is_current else None,
        progress=progress,
        percentage=next(iter(re.findall(r"(\d+)%", progress or "")), None),
        error=error,
        weakest=[*islice(weak_labels, WEAKEST_COUNT)],
    )


@router.get("/classes")
def list_classes(
    request: Request, overview: OverviewParameter, q: str = "", page: int = 1
) -> HTMLResponse:
    """Classes with a result come first, weakest first."""
    classes = catalog.classes if (catalog := get_catalog(request)) else {}
    results = overview.champion.class_results if overview.champion else {}
    labels = [*(x for x in results if x in classes), *(x for x in classes if x not in results)]
    words = q.casefold().split()
    labels = [label for label in labels if all(word in label.casefold() for word in words)]
    return render(request, "classes", page=select_page(labels, page, CLASSES_PER_PAGE), q=q)


@router.get("/class")
def show_class(
    request: Request, overview: OverviewParameter, name: str, page: int = 1
) -> HTMLResponse:
    catalog, champion = get_catalog(request), overview.champion
    if catalog and name not in catalog.classes:
        raise HTTPException(
            404, f"There is no class “{name}”. It may have been renamed or retired."
        )
    return render(
        request,
        "class",
        label=name,
        page=select_page(catalog.classes[name] if catalog else [], page, IMAGES_PER_PAGE),
        result=champion.class_results.get(name) if champion else None,
        confusions=champion.find_confusions(name) if champion else [],
    )


@router.get("/class-names")
def suggest_classes(context: ContextParameter, q: str = "") -> list[str]:
    labels = context.overview.catalog.classes if context.overview.catalog else {}
    return [*islice((x for x in labels if q.casefold() in x.casefold()), SUGGESTION_COUNT)]


@router.get("/try")
def show_upload_form(request: Request, _overview: OverviewParameter) -> HTMLResponse:
    return render(request, "try")


@router.get("/findings")
def list_findings(
    request: Request, overview: OverviewParameter, kind: str = "", page: int = 1
) -> HTMLResponse:
    findings = overview.get_open_findings(get_catalog(request))
    counts = Counter(item.finding.kind for item in findings)
    selected = [item for item in findings if kind in ("", item.finding.kind)]
    rows = select_page(selected, page, ROWS_PER_PAGE)
    return render(request, "findings", page=rows, kind=kind, counts=counts, nouns=NOUNS)


@router.get("/inbox")
def list_inbox(request: Request, overview: OverviewParameter, page: int = 1) -> HTMLResponse:
    inbox = overview.get_inbox()
    rows = [*inbox.groups, *([item] for item in inbox.feedback + inbox.others)] if inbox else []
    return render(request, "inbox", page=select_page(rows, page, ROWS_PER_PAGE))


@router.get("/versions")
def list_versions(request: Request, _overview: OverviewParameter) -> HTMLResponse:
    return render(request, "versions")


@router.get("/history")
def list_actions(request: Request, overview: OverviewParameter, page: int = 1) -> HTMLResponse:
    journal = overview.editor.journal
    ids = select_page(journal.list_ids(), page, ROWS_PER_PAGE)
    return render(request, "history", page=ids, actions=map(journal.read_action, ids.items))

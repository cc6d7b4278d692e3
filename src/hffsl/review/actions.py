"""The forms' targets. Each returns a `message`, and where possible how to `undo` it."""

from typing import Annotated

from fastapi import APIRouter, Depends, File, Form, Request, UploadFile
from fastapi.responses import HTMLResponse

from hffsl.curation.editor import Editor, resolve_label
from hffsl.curation.journal import Action
from hffsl.curation.overview import Overview
from hffsl.errors import HffslError
from hffsl.inference.results import DEFAULT_TOP
from hffsl.pipeline.locks import find_running_stage
from hffsl.review.context import TRAINING_PROCESS, ContextParameter, get_class_url, render
from hffsl.review.thumbnails import encode_data_url
from hffsl.tracking.summary import read_registry_status
from hffsl.tracking.versions import change_champion
from hffsl.utils.environment import build_tool_command

NEIGHBOR_COUNT = 6

type Result = dict[str, str]

router = APIRouter()


def get_editor(context: ContextParameter) -> Editor:
    return context.overview.editor


def read_uploads(photos: Annotated[list[UploadFile], File()]) -> list[tuple[str, bytes]]:
    return [(photo.filename or "photo", photo.file.read()) for photo in photos]


EditorParameter = Annotated[Editor, Depends(get_editor)]
Uploads = Annotated[list[tuple[str, bytes]], Depends(read_uploads)]
Text = Annotated[str, Form()]
Texts = Annotated[list[str], Form(default_factory=list)]


def _describe(action: Action, location: str = "") -> Result:
    """`location` is the page to show next."""
    return {"message": action.description, "undo": f"/undo/{action.id}", "location": location}


def _get_class_url(editor: Editor, text: str) -> str:
    return get_class_url(resolve_label(editor.catalog, text))


@router.post("/classes/create")
def create_class(editor: EditorParameter, label: Text, photos: Uploads) -> Result:
    return _describe(editor.add_images(label, photos, is_new=True), _get_class_url(editor, label))


@router.post("/classes/rename")
def rename_class(editor: EditorParameter, name: Text, label: Text) -> Result:
    return _describe(editor.rename_class(name, label), _get_class_url(editor, label))


@router.post("/classes/merge")
def merge_classes(editor: EditorParameter, name: Text, label: Text) -> Result:
    return _describe(editor.rename_class(name, label, merges=True), _get_class_url(editor, label))


@router.post("/classes/retire")
def retire_class(editor: EditorParameter, name: Text) -> Result:
    return _describe(editor.retire_class(name), "/classes")


@router.post("/images/add")
def add_images(editor: EditorParameter, label: Text, photos: Uploads) -> Result:
    return _describe(editor.add_images(label, photos))


@router.post("/images/relabel")
def relabel_images(editor: EditorParameter, file: Texts, label: Text) -> Result:
    return _describe(editor.relabel_images(file, label))


@router.post("/images/remove")
def remove_images(editor: EditorParameter, file: Texts) -> Result:
    return _describe(editor.remove_images(file))


@router.post("/findings/dismiss")
def dismiss_finding(context: ContextParameter, key: Text) -> Result:
    for item in context.overview.get_open_findings(context.overview.catalog):
        if item.key == key:
            return _describe(context.overview.editor.dismiss_finding(key, item.describe()))
    raise HffslError("this finding has been decided on already")


@router.post("/inbox/accept")
def accept_items(editor: EditorParameter, digest: Texts, label: Text) -> Result:
    return _describe(editor.accept_items(digest, label))


@router.post("/inbox/discard")
def discard_items(editor: EditorParameter, digest: Texts) -> Result:
    return _describe(editor.discard_items(digest))


@router.post("/undo/{action_id}")
def undo_action(editor: EditorParameter, action_id: str) -> Result:
    return {"message": f"Undone: {editor.undo(action_id).description}"}


@router.post("/promote/{number}")
def promote_version(context: ContextParameter, number: int) -> Result:
    previous, current = _change_champion(context.overview, number)
    undo = "/undo-promotion" if previous not in (None, current) else ""
    return {"message": f"Version {current} is the champion", "undo": undo}


@router.post("/rollback")
def roll_back(context: ContextParameter) -> Result:
    previous, current = _change_champion(context.overview, None)
    return {"message": f"Version {current} is the champion", "undo": f"/promote/{previous}"}


@router.post("/undo-promotion")
def undo_promotion(context: ContextParameter) -> Result:
    """A rollback restores the history of champions, and the promotion then ends its hold."""
    _, current = _change_champion(context.overview, None)
    _change_champion(context.overview, current)
    return {"message": f"Undone: version {current} is the champion"}


def _change_champion(overview: Overview, number: int | None) -> tuple[int | None, int | None]:
    """Return the champion's number before and after `change_champion`."""

    def read_number() -> int | None:
        status = read_registry_status(overview.workspace)
        return int(status.champion.number) if status and status.champion else None

    previous = read_number()
    change_champion(overview.workspace, number)
    overview.read_registry()
    return previous, read_number()


@router.post("/train")
def start_training(context: ContextParameter) -> Result:
    if context.services.is_running(TRAINING_PROCESS) or find_running_stage(
        context.overview.workspace
    ):
        raise HffslError("a training is running already")
    context.services.start(TRAINING_PROCESS, build_tool_command("hffsl", "run"))
    return {"message": "Training has started"}


@router.post("/try")
def predict_photo(request: Request, context: ContextParameter, photos: Uploads) -> HTMLResponse:
    if (champion := context.overview.champion) is None:
        raise HffslError("there is no champion yet")
    (name, content), model = photos[0], champion.model
    count = NEIGHBOR_COUNT if model.support_index else 0
    pixels = model.backend.preprocessing.decode(content, name)
    [prediction] = model.create_batch_predictor(DEFAULT_TOP, count)([pixels])
    return render(request, "prediction", prediction=prediction, photo=encode_data_url(content))

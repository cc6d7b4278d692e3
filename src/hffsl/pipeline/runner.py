"""Runs a stage. Only its own module is imported, since each needs seconds for its libraries."""

from contextlib import nullcontext, suppress
from importlib import import_module

from hffsl.config.effects import describe_unused_settings
from hffsl.config.io import read_params
from hffsl.config.schema import Params, flatten_keys
from hffsl.errors import HffslError, mask_secrets
from hffsl.pipeline.spec import STAGES, StageResult
from hffsl.tracking.live import track_stage
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import read_previous_params


def run_stage(name: str, workspace: Workspace) -> StageResult:
    """Run the stage `name` with the workspace's settings, in several processes if they say so."""
    workspace.stage_error_file.unlink(missing_ok=True)
    try:
        return _run_tracked(name, workspace)
    except HffslError as error:
        with suppress(OSError):
            write_atomic(workspace.stage_error_file, mask_secrets(str(error)))
        raise


def read_stage_error(workspace: Workspace) -> str:
    """Return the error of the last stage that ran in `workspace`, or "" if it succeeded."""
    with suppress(FileNotFoundError):
        return workspace.stage_error_file.read_text("utf-8")
    return ""


def _run_tracked(name: str, workspace: Workspace) -> StageResult:
    params = read_params(workspace.params_file)
    trains_network = name == "pretrain" or (name, params.finetune.tune) == ("finetune", "network")
    if trains_network and params.workers.processes > 1:
        from hffsl.pipeline.launcher import launch_stage

        with track_stage(workspace, params, name):
            return launch_stage(name, workspace, params)
    import_module(f"hffsl.pipeline.stages.{name}")  # Its imports do not make it a slow stage.
    with track_stage(workspace, params, name) if name in STAGES else nullcontext():
        return run_in_process(name, workspace, params)


def run_in_process(name: str, workspace: Workspace, params: Params) -> StageResult:
    """Run the stage `name` in this process."""
    try:
        result: StageResult = import_module(f"hffsl.pipeline.stages.{name}").run(workspace, params)
    except OSError as error:  # Such as a full disk, for which there is no file name.
        path = error.filename or workspace.root
        raise HffslError(f"{name}: {path}: {error.strerror or error}") from error
    return result


def find_unused_changes(name: str, workspace: Workspace) -> list[str]:
    """Return a message for each changed setting of the section `name` that has no effect."""
    params = read_params(workspace.params_file)
    previous = dict(flatten_keys(read_previous_params(workspace, name)))
    settings = params.get_model_settings().items()
    changed = [k for k, value in settings if k.startswith(name) and previous.get(k, value) != value]
    has_base_classes = True
    if changed and name not in ("validate", "split"):
        import pandas as pd

        has_base_classes = not pd.read_parquet(workspace.base_support).empty
    return describe_unused_settings(params, changed, has_base_classes)

"""The output of `hffsl status`, and the suggested commands after `hffsl run`."""

import os
import shlex
import shutil
import sysconfig
from functools import partial
from pathlib import Path

import typer

from hffsl.pipeline.locks import find_running_stage
from hffsl.tracking.status import get_status_rows
from hffsl.tracking.summary import read_registry_status
from hffsl.utils.text import escape_controls
from hffsl.workspace.dvc_files import repair_dvc_files
from hffsl.workspace.paths import Workspace


def print_status(workspace: Workspace) -> None:
    """Print the status of `workspace`, after repairing any truncated DVC file."""
    repair_dvc_files(workspace, partial(typer.echo, err=True))
    rows = get_status_rows(workspace)
    if stage_name := find_running_stage(workspace):
        rows["Running"] = stage_name
    for title, text in rows.items():
        typer.echo(f"{typer.style(f'{title:<12}', bold=True)} {escape_controls(text)}")


def print_next_steps(workspace: Workspace) -> None:
    """Print example commands for `workspace`, if it has a champion."""
    if not ((status := read_registry_status(workspace)) and status.champion):
        return
    samples = shlex.quote(os.path.relpath(workspace.samples))
    steps = {
        f"hffsl predict {samples} --top 2": "classify some held-out images",
        "hffsl serve": "serve predictions over HTTP",
        "dvc exp run --temp -S finetune.head_lr=0.002": "try another setting",
        "hffsl ui": "compare runs, see the plots and the registry",
        "hffsl up": "retrain whenever classes are added",
        "hffsl init DIR --from SOURCE": "start from your own photos",
        "hffsl init DIR --preset omniglot": "set up the paper's benchmark",
    }
    activate = Path(sysconfig.get_path("scripts"), "activate")
    if shutil.which("hffsl") is None and activate.exists():
        command = f"source {shlex.quote(os.path.relpath(activate))}"
        steps = {command: "put hffsl and dvc on the PATH", **steps}
    width = max(map(len, steps))
    typer.echo("\nNext:")
    for command, purpose in steps.items():
        typer.echo(f"  {command:<{width}}  # {purpose}")

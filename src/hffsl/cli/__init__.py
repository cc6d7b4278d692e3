"""The command line. Heavy imports wait until a command needs them."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from hffsl.cli.formats import Format
from hffsl.environment import tool_command
from hffsl.errors import HffslError
from hffsl.text import terminal_safe
from hffsl.workspace import Workspace

app = typer.Typer(
    help="Recognise thousands of image classes from a few images each.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Preset = Annotated[str, typer.Option(help="Settings and data source: glyphs or omniglot.")]
Source = Annotated[
    Path | None, typer.Option("--from", help="Take the data from this folder or archive.")
]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    preset: Preset = "glyphs",
    source: Source = None,
) -> None:
    """Make a new workspace, and fill its data/ unless that has files already."""
    import shlex

    from hffsl.scaffold import create_workspace

    create_workspace(folder, preset, source)
    typer.echo(f"The workspace is ready. Next:\n  cd {shlex.quote(str(folder))} && dvc repro")


@app.command()
def run() -> None:
    """Bring the champion up to date, as one run of the retrain flow."""
    from hffsl.cli.report import print_next_steps, print_status
    from hffsl.flows.outcome import run_flow
    from hffsl.flows.retrain import retrain
    from hffsl.stages import run_stage

    workspace = Workspace.find()
    run_stage("preflight", workspace)  # A mistake should not wait for a server to start.
    typer.echo("Starting the retrain flow")
    run_flow(retrain, workspace)
    typer.echo()
    print_status(workspace)
    print_next_steps(workspace)


@app.command()
def status() -> None:
    """Show the champion, its accuracy and the last decision."""
    from hffsl.cli.report import print_status

    print_status(Workspace.find())


@app.command()
def predict(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Images, folders or archives.")
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="REF", help="A model folder or MLflow URI; else the champion."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to list.")] = 5,
    output: Annotated[Format, typer.Option("--format")] = Format.TABLE,
) -> None:
    """Classify images."""
    from hffsl.cli.predict import print_predictions

    print_predictions(paths, model, top, output)


@app.command()
def ui(port: int = 5000) -> None:
    """Serve the MLflow UI for this workspace, on loopback, until Ctrl-C."""
    from hffsl.params_file import read_model_name
    from hffsl.tracking.location import configured_uri, tracking_uri
    from hffsl.tracking.store import runs_page

    address = configured_uri() or ""
    if address.startswith("http"):
        raise HffslError("MLFLOW_TRACKING_URI names a server, which has its own UI")
    workspace = Workspace.find()
    page = runs_page(workspace, read_model_name(workspace.params_file))
    typer.echo(f"The MLflow UI is starting at http://127.0.0.1:{port}/{page}")
    store = ("--backend-store-uri", tracking_uri(workspace))
    where = ("--host", "127.0.0.1", "--port", str(port), "--workers", "1")
    os.execv(sys.executable, tool_command("mlflow", "ui", *store, *where))  # noqa: S606


@app.command(hidden=True)
def fill(preset: Preset = "glyphs") -> None:
    """Fill the empty data/ of a workspace that came from git; `make run` calls this."""
    from hffsl.scaffold import fill_data

    fill_data(Workspace.find(), preset, None)


@app.command(hidden=True)
def stage(name: str) -> None:
    """Run one stage; dvc.yaml calls this. With a Prefect server at hand, it runs as its flow."""
    from hffsl.stages import STAGES, run_stage

    if name not in ("preflight", *STAGES):
        raise HffslError(f"there is no stage {name!r}")
    workspace = Workspace.find()
    if os.environ.get("PREFECT_API_URL") and name in STAGES:
        from hffsl.flows.outcome import run_flow
        from hffsl.flows.stages import STAGE_FLOWS

        summary = run_flow(STAGE_FLOWS[name], workspace)
    else:
        summary = run_stage(name, workspace)
    typer.echo(f"{name}: {summary}")


def main() -> None:
    try:
        app(prog_name="hffsl")
    except (HffslError, OSError) as error:
        typer.echo(f"error: {terminal_safe(str(error))}", err=True)
        sys.exit(1)

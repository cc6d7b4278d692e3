"""The Typer application. Each command imports its heavy dependencies when it runs."""

import atexit
import gc
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from hffsl.cli.output import OutputFormat, print_rows
from hffsl.errors import HffslError
from hffsl.utils.environment import LOOPBACK, apply_environment_defaults, configure_allocator
from hffsl.utils.text import escape_controls, format_count, format_list
from hffsl.workspace.paths import Workspace

app = typer.Typer(
    help="Recognize thousands of image classes from a few images each.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# At the default of 2,000 allocations, collections take a fifth of the time of large imports.
COLLECTION_THRESHOLD = 100_000
PRESET_HELP = (
    "photos (the default with --from), drawings, glyphs, omniglot, omniglot-quick, "
    "omniglot-best, omniglot-paper, tiny-imagenet, imagenet64 or fungi."
)
MODEL_HELP = "A model directory, model.onnx or MLflow URI; by default, the champion."
EXPORT_MODEL_HELP = "A model directory or MLflow URI; by default, the champion."
FILE_NAMES_HELP = "Include the file names of the support images, for --neighbors."
NEIGHBORS_HELP = "Number of most similar support images to list."
REPORT_HELP = "Also write a self-contained report with thumbnails."
CAPTURE_HELP = "Keep unknown and uncertain uploads in the inbox, for `hffsl review`."
STUDY_HELP = "comparison, ablation, sensitivity or hallucination."
STUDY_SEEDS_HELP = "Runs of each trial; by default, 3 for the ablation and 1 otherwise."

Directory = Annotated[Path, Argument(metavar="DIR")]
VersionNumber = Annotated[int, Argument(metavar="VERSION")]
Port = Annotated[int | None, Option(min=1, max=65535, show_default=False)]
ModelReference = Annotated[str | None, Option(metavar="REF", help=MODEL_HELP)]


@app.command("init")
def initialize_workspace(
    directory: Directory,
    preset: Annotated[str | None, Option(help=PRESET_HELP)] = None,
    source: Annotated[Path | None, Option("--from", help="Data directory or archive.")] = None,
) -> None:
    """Create a workspace, and populate its data/ if that is empty."""
    from hffsl.pipeline.scaffold import create_workspace, describe_data

    create_workspace(directory, preset or ("photos" if source else "glyphs"), source)
    typer.echo(escape_controls(describe_data(Workspace(directory))))
    typer.echo(f"The workspace is ready. Next:\n  cd {shlex.quote(str(directory))}")
    typer.echo("  dvc repro    # train once, on the images in data/")
    typer.echo("  hffsl up     # or retrain whenever classes are added")


@app.command("run")
def run_retraining() -> None:
    """Update the champion, in one run of the retrain flow."""
    from hffsl.cli.services import run_retrain_flow

    workspace = Workspace.find()
    run_retrain_flow(workspace)
    from hffsl.cli.status import print_next_steps, print_status

    typer.echo()
    print_status(workspace)
    print_next_steps(workspace)


@app.command("up")
def start_services(
    prefect_port: Port = None, mlflow_port: Port = None, review_port: Port = None
) -> None:
    """Retrain on new data: Prefect, its workers, MLflow and the review app, until Ctrl-C."""
    from hffsl.cli.services import run_services

    run_services(Workspace.find(), prefect_port, mlflow_port, review_port)


@app.command("review")
def start_review_app(port: Port = None) -> None:
    """Serve the web app for the catalog, its findings and its inbox, on loopback, until Ctrl-C."""
    from hffsl.review.server import serve_review

    serve_review(Workspace.find(), port)


@app.command("worker")
def start_worker(pool: Annotated[str, Argument(metavar="POOL")]) -> None:
    """Run the flows of a work pool of the server at PREFECT_API_URL, until Ctrl-C."""
    from hffsl.cli.workers import run_worker

    raise typer.Exit(run_worker(pool))


@app.command("deploy")
def deploy_workspace() -> None:
    """Deploy this workspace's flows and its schedule to the server at PREFECT_API_URL."""
    from hffsl.cli.workers import deploy_schedule

    typer.echo(deploy_schedule(Workspace.find()))


@app.command("status")
def show_status() -> None:
    """Show the champion, its data version, the classes that it lacks and the last decision."""
    from hffsl.cli.status import print_status

    print_status(Workspace.find())


@app.command("rollback")
def roll_back_champion() -> None:
    """Restore the previous champion, and suspend promotions until `hffsl promote`."""
    from hffsl.tracking.versions import change_champion

    typer.echo(change_champion(Workspace.find(), None))


@app.command("promote")
def promote_version(version: VersionNumber) -> None:
    """Make a version the champion regardless of the gate, and end any hold."""
    from hffsl.tracking.versions import change_champion

    typer.echo(change_champion(Workspace.find(), version))


@app.command("restore")
def restore_data(version: VersionNumber, output_directory: Directory) -> None:
    """Write the images and settings of a registered version to a new directory."""
    from hffsl.tracking.snapshots import restore_version

    files = format_count(restore_version(Workspace.find(), version, output_directory), "file")
    data_directory = escape_controls(str(output_directory / "data"))
    typer.echo(f"{data_directory} holds the {files} of version {version}")


@app.command("predict")
def predict_images(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, directories, archives.")],
    model: ModelReference = None,
    top: Annotated[int, Option(min=1, help="Number of classes to list.")] = 5,
    neighbors: Annotated[int, Option(min=0, metavar="K", help=NEIGHBORS_HELP)] = 0,
    output_format: Annotated[OutputFormat, Option("--format")] = OutputFormat.TABLE,
) -> None:
    """Classify images."""
    from hffsl.data.inputs import read_path
    from hffsl.loading import load_model

    images = (image for path in paths for image in read_path(path))
    batches = load_model(model).predict_batches(images, top, neighbors)
    print_rows(batches, output_format, has_neighbors=neighbors > 0)


@app.command("evaluate")
def evaluate_model(
    path: Annotated[Path, Argument(metavar="PATH", help="A labeled directory or archive.")],
    model: ModelReference = None,
    output_format: Annotated[Literal["table", "json"], Option("--format")] = "table",
    report: Annotated[Path | None, Option(metavar="FILE.html", help=REPORT_HELP)] = None,
) -> None:
    """Measure a model's accuracy on labeled images, overall and for each class."""
    from hffsl.cli.reports import print_report
    from hffsl.evaluating import score_source
    from hffsl.loading import load_model

    result = score_source(load_model(model), path, report, _find_zip_encoding())
    print_report(result, as_json=output_format == "json")


@app.command("audit")
def audit_data(
    output_format: Annotated[OutputFormat, Option("--format")] = OutputFormat.TABLE,
) -> None:
    """List the images and classes in data/ that are probably wrong. No file is changed."""
    from hffsl.config.io import read_params

    workspace = Workspace.find()
    params = read_params(workspace.params_file)
    from hffsl.cli.reports import print_findings
    from hffsl.pipeline.audit import audit_workspace

    findings, rejected = audit_workspace(workspace, params)
    print_findings(findings, output_format)
    if causes := [f"{file}: {reason}" for file, reason in rejected]:
        _log_line(f"warning: not used in training: {format_list(causes)}")


@app.command("serve")
def start_model_server(
    model: ModelReference = None,
    host: Annotated[str, Option(help="A non-loopback address requires HFFSL_TOKEN.")] = LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    max_megabytes: Annotated[int, Option(min=1, help="Size limit per request.")] = 64,
    max_megapixels: Annotated[int, Option(min=1, max=200, help="Size limit per image.")] = 64,
    capture: Annotated[bool, Option("--capture", help=CAPTURE_HELP)] = False,
    inbox_megabytes: Annotated[int, Option(min=1, help="Size limit of the inbox.")] = 1000,
) -> None:
    """Serve POST /predict over HTTP until Ctrl-C. Reload the model when the champion changes."""
    from hffsl.serving.middleware import Limits
    from hffsl.serving.server import serve_model

    limits = Limits(max_megabytes, max_megapixels)
    serve_model(model, host, port, limits, inbox_megabytes * 10**6, captures=capture)


@app.command("export")
def export_classifier(
    output_directory: Directory,
    model: Annotated[str | None, Option(metavar="REF", help=EXPORT_MODEL_HELP)] = None,
    onnx: Annotated[bool, Option("--onnx", help="Add a graph for ONNX Runtime.")] = False,
    file_names: Annotated[bool, Option("--file-names", help=FILE_NAMES_HELP)] = False,
) -> None:
    """Write the model to a self-contained directory."""
    from hffsl.export.exporter import export_model
    from hffsl.loading import load

    classifier = load(model)
    export_model(classifier, output_directory, onnx=onnx, reference=model, file_names=file_names)
    classes = format_count(len(classifier.classes), "class")
    typer.echo(escape_controls(f"{output_directory} holds a model of {classes}"))


@app.command("study")
def start_study(
    name: Annotated[str, Argument(metavar="NAME", help=STUDY_HELP)],
    seeds: Annotated[int | None, Option(min=1, max=100, help=STUDY_SEEDS_HELP)] = None,
) -> None:
    """Reproduce one of the papers' tables or plots on this workspace's data. It is resumable."""
    from hffsl.config.io import read_params
    from hffsl.studies.catalog import run_study

    workspace = Workspace.find()
    typer.echo(run_study(name, workspace, read_params(workspace.params_file), seeds, _log_line))


@app.command("tune")
def tune_settings(
    axes: Annotated[list[str], Argument(metavar="KEY=A,B...", help="As in finetune.epochs=1,3,6.")],
    metric: Annotated[str, Option("--by", help="The metric to rank by.")] = "novel_top1",
    seeds: Annotated[int, Option(min=1, max=100, help="Runs of each combination.")] = 1,
) -> None:
    """Rank settings on held-out classes, or else by cross-validation. No novel query is used."""
    from hffsl.config.io import parse_grid_axis, read_params

    workspace, grid = Workspace.find(), dict(map(parse_grid_axis, axes))
    params = read_params(workspace.params_file)
    from hffsl.studies.search import rank_settings

    typer.echo(rank_settings(workspace, params, grid, metric, seeds, _log_line))


@app.command("ui")
def start_mlflow_ui(port: Port = None) -> None:
    """Serve the MLflow UI for this workspace, on loopback, until Ctrl-C."""
    from hffsl.cli.services import serve_mlflow

    serve_mlflow(Workspace.find(), port)


@app.command("fill", hidden=True)
def populate_data(preset: str = "glyphs") -> None:
    """Populate the empty data/ of a workspace that was cloned with git; `make run` calls this."""
    from hffsl.pipeline.scaffold import fill_data

    fill_data(Workspace.find(), preset, None)


@app.command("stage", hidden=True)
def execute_stage(name: str, is_local: Annotated[bool, Option("--local")] = False) -> None:
    """Run one stage; dvc.yaml calls this. With --local, it does not use the stage server."""
    from hffsl.cli.stage_client import run_on_server

    workspace = Workspace.find()
    if not is_local and (exit_code := run_on_server(name, workspace)) is not None:
        raise typer.Exit(exit_code)
    gc.set_threshold(COLLECTION_THRESHOLD)
    from hffsl.cli.workers import run_or_dispatch_stage
    from hffsl.pipeline.runner import find_unused_changes
    from hffsl.pipeline.spec import STAGES

    if name not in ("preflight", *STAGES):
        raise HffslError(f"there is no stage {name!r}")
    for warning in find_unused_changes(name, workspace) if name in STAGES else []:
        _log_line(f"warning: {warning}")
    typer.echo(f"{name}: {run_or_dispatch_stage(name, workspace)}")


def _find_zip_encoding() -> str | None:
    """Return validate.zip_encoding, if the current directory is in a workspace."""
    from hffsl.config.io import read_params

    with suppress(HffslError):
        return read_params(Workspace.find().params_file).validation.zip_encoding
    return None


def _log_line(line: str) -> None:
    typer.echo(escape_controls(line), err=True)


def _skip_final_collections() -> None:
    """Python's garbage collections at exit traverse all of torch: a fifth of a short command."""
    if "triton" not in sys.modules:  # It prints a leak report if its objects are not collected.
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`. An expected error prints one line and exits with status 1."""
    apply_environment_defaults()
    configure_allocator()
    atexit.register(_skip_final_collections)
    try:
        app(prog_name="hffsl")
    except (HffslError, OSError) as error:
        _log_line(f"error: {error}")
        sys.exit(1)

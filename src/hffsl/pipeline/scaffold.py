"""`hffsl init`: creates a workspace from a preset."""

import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from hffsl.config.io import dump_yaml, load_preset, write_params
from hffsl.config.schema import Params, PromoteParams
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.discovery import walk_images
from hffsl.data.sources.local import list_entries_by_name
from hffsl.data.sources.registry import get_data_source
from hffsl.data.summary import describe_layout
from hffsl.errors import HffslError
from hffsl.pipeline.spec import build_pipeline
from hffsl.utils.environment import build_tool_command
from hffsl.utils.text import format_count
from hffsl.workspace.data_snapshot import mark_data_complete
from hffsl.workspace.paths import Workspace

TEMPLATES = Path(__file__).parent / "templates"
# Under their real names, DVC and git would apply the templates to this package.
TEMPLATE_FILES = {
    "dvcignore": ".dvcignore",
    "dvc-config": ".dvc/config",
    "dvc-gitignore": ".dvc/.gitignore",
    "gitignore": ".gitignore",
}
# With its own author, so that it works before git has a user name.
FIRST_COMMIT = (
    *("-c", "user.name=hffsl", "-c", "user.email=hffsl@localhost", "-c", "commit.gpgsign=false"),
    *("commit", "--quiet", "--no-verify", "--message", "Create the workspace"),
)


def create_workspace(directory: Path, preset: str, source: Path | None) -> None:
    """Create a workspace in `directory`, with the data in `source` or else that of `preset`.

    No existing file is overwritten, and a failure removes what was created.
    """
    workspace = Workspace(directory.resolve())
    name = re.sub(r"[^\w.-]+", "-", workspace.root.name).strip(".-") or "hffsl"
    params = load_preset(preset).model_copy(update={"promote": PromoteParams(model_name=name)})
    for path in (workspace.params_file, workspace.pipeline_file, workspace.root / ".dvc"):
        if path.exists():
            raise HffslError(f"{directory} has a {path.name} already: choose a new directory")
    is_new = not workspace.root.exists()
    workspace.root.mkdir(parents=True, exist_ok=True)
    existing_paths = set(workspace.root.iterdir())
    edited_files = [workspace.root / name for name in TEMPLATE_FILES.values()]
    originals = {file: file.read_bytes() for file in edited_files if file.is_file()}
    try:
        is_user_data = get_data_source(preset).fetch is None
        if should_fill := source or not (is_user_data or _has_data(workspace)):
            fill_data(workspace, preset, source)
        if is_user_data:
            (workspace.data / "novel").mkdir(parents=True, exist_ok=True)
        _write_files(workspace, params)
        _start_versioning(workspace)
        if should_fill:
            mark_data_complete(workspace)  # `dvc add` changes the files' timestamps.
    except BaseException:
        for file, content in originals.items():
            if file.read_bytes() != content:
                file.write_bytes(content)
        for path in [workspace.root] if is_new else set(workspace.root.iterdir()) - existing_paths:
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
        raise


def describe_data(workspace: Workspace) -> str:
    """Return what the validate stage will find in data/, judging by the names of the files."""
    try:
        layout = resolve_layout(list_entries_by_name(workspace.data, "data"))
    except HffslError as error:
        return f"warning: {error}"
    labels = [image.label for image in layout.images if image.label and not image.error]
    counts = f"{format_count(len(labels), 'image')} of {format_count(len(set(labels)), 'class')}"
    if unusable_count := len(layout.images) - len(labels):
        counts += f", {unusable_count:,} missing or without a class"
    return f"data/ has {counts}; {describe_layout(layout)}"


def fill_data(workspace: Workspace, preset: str, source: Path | None) -> None:
    """Atomically fill the empty data/ from `source`, or else with the dataset of `preset`."""
    if _has_data(workspace):
        raise HffslError(f"{workspace.data} is not empty, and was not modified")
    if source is not None and not source.exists():
        raise HffslError(f"{source} does not exist")
    data_source = get_data_source(preset)
    with TemporaryDirectory(prefix=".filling-", dir=workspace.root) as temporary_directory:
        (staging := Path(temporary_directory, "data")).mkdir()
        if source:
            data_source.copy(source, staging)
        elif data_source.fetch:
            data_source.fetch(staging)
        if next(walk_images(staging, "data"), None) is None:
            raise HffslError(f"{source or preset} has no images")
        staging.replace(workspace.data)
    mark_data_complete(workspace)


def _write_files(workspace: Workspace, params: Params) -> None:
    for template, name in TEMPLATE_FILES.items():
        (workspace.root / name).parent.mkdir(exist_ok=True)
        # Appended, since the directory may have a .gitignore of the user's.
        with (workspace.root / name).open("ab") as file:
            file.write((TEMPLATES / template).read_bytes())
    workspace.pipeline_file.write_text(dump_yaml(build_pipeline()), "utf-8")
    # Only the presets for a user's own data may well have no base classes.
    base_paths = workspace.data.glob("base*", case_sensitive=False)
    write_params(params, workspace.params_file, params.split.shots != "all" or any(base_paths))


def _has_data(workspace: Workspace) -> bool:
    return workspace.data.exists() and any(workspace.data.iterdir())


def _start_versioning(workspace: Workspace) -> None:
    """`dvc metrics diff` and `dvc exp run` need a commit. An existing repository gets none."""

    def run_command(*command: str) -> None:
        process = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)
        if process.returncode:
            raise HffslError(f"{workspace.root}: {process.stderr.strip()}")

    has_git = shutil.which("git") is not None
    if is_new_repository := has_git and not (workspace.root / ".git").exists():
        run_command("git", "init", "--quiet")
    if not has_git:
        run_command(*build_tool_command("dvc", "config", "core.no_scm", "true"))
    run_command(*build_tool_command("dvc", "add", "data"))
    if is_new_repository:
        files = ("params.yaml", "dvc.yaml", "data.dvc", *TEMPLATE_FILES.values())
        run_command("git", "add", "--force", *files)
        run_command("git", *FIRST_COMMIT)

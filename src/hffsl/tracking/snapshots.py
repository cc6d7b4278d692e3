"""The data of each registered version: kept under a git tag, and restored to a new directory."""

import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from dvc.exceptions import CheckoutError, DvcException
from dvc.repo import Repo
from mlflow.entities.model_registry import ModelVersion

from hffsl.errors import HffslError
from hffsl.tracking.registry import Registry, open_registry
from hffsl.workspace.paths import Workspace
from hffsl.workspace.vcs import TAG_PREFIX, run_git, try_git

# A run's artifact directory with its data.dvc, dvc.lock and params.yaml.
DVC_ARTIFACT = "dvc"
# What DVC needs besides those files, to treat a directory or a commit as a workspace.
CONFIGURATION_FILES = ("dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore")


def tag_versions(workspace: Workspace, registry: Registry) -> None:
    """Give each registered version a git tag, so that `dvc gc --all-tags` keeps its data.

    A tag's commit has no parent, and is built in a temporary index: the user's branch, index and
    files are not touched.
    """
    git_directory = try_git(workspace, "rev-parse", "--absolute-git-dir").removesuffix("\n")
    if not git_directory and not (shutil.which("git") and (workspace.home / ".git").exists()):
        return
    try:
        existing_tags = set(run_git(workspace, "tag", "--list", f"{TAG_PREFIX}*").split())
        for version in registry.client.search_model_versions(f"name = '{registry.name}'"):
            if _get_tag_name(version) not in existing_tags and _has_snapshot(registry, version):
                _create_tag(workspace, registry, version, git_directory)
    except HffslError as error:  # A git error must not prevent a promotion.
        sys.stderr.write(f"warning: the data of {registry.name} is not tagged: {error}\n")


def restore_version(workspace: Workspace, number: int, output_directory: Path) -> int:
    """Create a workspace with the data and params of version `number`. Return the file count."""
    target = output_directory.expanduser().resolve()
    if target.is_relative_to(workspace.data.resolve()):
        raise HffslError(f"{output_directory} is inside data/: specify a directory outside it")
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise HffslError(f"{output_directory} is not empty: specify an empty or new directory")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".restoring-") as temporary_directory:
        restored = Workspace(Path(temporary_directory, "workspace"))
        with open_registry(workspace, read_only=True) as registry:
            version = registry.get_intact_version(str(number))
            if not _has_snapshot(registry, version):
                raise HffslError(f"the run of {registry.format_version(version)} has no data.dvc")
            _write_snapshot(workspace, registry, version, restored.root)
        try:
            _checkout_data(workspace, restored)
        except DvcException as error:
            cause = "is in neither DVC's cache nor its default remote"
            if not isinstance(error, CheckoutError):
                cause = f"could not be fetched ({error})"
            raise HffslError(f"the data of {registry.format_version(version)} {cause}") from error
        restored.root.replace(target)
    return sum(path.is_file() for path in Workspace(target).data.rglob("*"))


def _get_tag_name(version: ModelVersion) -> str:
    """It includes the run ID, because a recreated registry reuses version numbers."""
    name = re.sub(r"\.{2,}", ".", version.name)  # git allows no consecutive dots.
    return f"{TAG_PREFIX}{name}-v{version.version}-{str(version.run_id)[:8]}"


def _has_snapshot(registry: Registry, version: ModelVersion) -> bool:
    return bool(version.run_id and registry.client.list_artifacts(version.run_id, DVC_ARTIFACT))


def _write_snapshot(
    workspace: Workspace, registry: Registry, version: ModelVersion, directory: Path
) -> None:
    with TemporaryDirectory() as downloads:
        files = registry.client.download_artifacts(str(version.run_id), DVC_ARTIFACT, downloads)
        shutil.copytree(files, directory, copy_function=shutil.copyfile)
    (directory / ".dvc").mkdir()
    for name in CONFIGURATION_FILES:
        if (workspace.root / name).exists():
            shutil.copyfile(workspace.root / name, directory / name)


def _create_tag(
    workspace: Workspace, registry: Registry, version: ModelVersion, git_directory: str
) -> None:
    subdirectory = run_git(workspace, "rev-parse", "--show-prefix").removesuffix("\n")
    # With a fixed author and date, every clone creates the same commit for the same version.
    identity = {"NAME": "hffsl", "EMAIL": "hffsl@localhost"}
    identity["DATE"] = f"@{version.creation_timestamp // 1000} +0000"
    roles = ("AUTHOR", "COMMITTER")
    environment = {f"GIT_{role}_{key}": value for role in roles for key, value in identity.items()}
    with TemporaryDirectory() as temporary_directory:
        work_tree = Path(temporary_directory, "tree")
        _write_snapshot(workspace, registry, version, work_tree / subdirectory)
        environment |= {"GIT_DIR": git_directory, "GIT_WORK_TREE": str(work_tree)}
        environment["GIT_INDEX_FILE"] = str(Path(temporary_directory, "index"))
        run_git(workspace, "-C", str(work_tree), "add", "--force", ".", **environment)
        tree = run_git(workspace, "write-tree", **environment).strip()
        message = f"Data and params of {registry.format_version(version)}"
        commit = run_git(workspace, "commit-tree", "-m", message, tree, **environment).strip()
    run_git(workspace, "update-ref", f"refs/tags/{_get_tag_name(version)}", commit)


def _checkout_data(workspace: Workspace, restored: Workspace) -> None:
    """Copy the files from the cache of `workspace`, which first fetches any that it lacks."""
    (restored.root / ".dvc/config.local").write_text("[core]\n    no_scm = true\n")
    with Repo(str(workspace.root)) as source:
        remote = source.config["core"].get("remote")
        config = {
            "cache": {"dir": source.cache.local_cache_dir, "type": "reflink,copy"},
            "remote": source.config["remote"],
            "core": {"remote": remote} if remote else {},
        }
    # The dataset index holds the ingestion order, which the split depends on.
    targets = [str(restored.data_pointer), str(restored.dataset_index)]
    with Repo(str(restored.root), config=config) as repo:
        repo.checkout(targets, allow_missing=True)
        if remote and not (restored.data.exists() and restored.dataset_index.exists()):
            repo.pull(targets, allow_missing=True)
        repo.checkout(targets[:1])

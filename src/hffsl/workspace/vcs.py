"""Access to the DVC and git metadata of a workspace."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from hffsl.config.io import parse_yaml, read_yaml
from hffsl.data.discovery import Source, find_sources
from hffsl.errors import HffslError
from hffsl.models.serialization import CLASSES
from hffsl.models.transaction import SUPPORT_FILES, SUPPORT_INDEX
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace

# The prefix of the git tags that reference the registered versions' data.
TAG_PREFIX = "hffsl/"


def get_data_hash(workspace: Workspace) -> str:
    """Return the hash in data.dvc, or "" if that file is missing or truncated."""
    with suppress(HffslError, LookupError, TypeError):
        pointer: Any = read_yaml(workspace.data_pointer)
        return str(pointer["outs"][0]["md5"])
    return ""


def check_data_unchanged(workspace: Workspace) -> None:
    """Raise if DVC's hashes of data/ from before and after the validate stage differ.

    In that case, neither hash describes the files in the dataset index.
    """
    for dependency in read_locked_entries(workspace, "validate", "deps"):
        if dependency["path"] == "data" and dependency["md5"] != get_data_hash(workspace):
            raise HffslError("data/ changed while it was being read: run the pipeline again")


def find_versioned_sources(workspace: Workspace, zip_encoding: str | None) -> Iterator[Source]:
    """Return the sources in data/ that .dvcignore does not exclude, with `zip_encoding`.

    Excluded files are not training data, because the data hash must cover all training data.
    """
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    rules = DvcIgnoreFilter(localfs, str(workspace.root))

    def is_ignored(entry: os.DirEntry[str]) -> bool:
        matches_rule = rules.is_ignored_dir if entry.is_dir() else rules.is_ignored_file
        return bool(matches_rule(entry.path))

    sources = find_sources(workspace.data, "data", is_ignored)
    return (source._replace(zip_encoding=zip_encoding) for source in sources)


def run_git(workspace: Workspace, *arguments: str, **environment: str) -> str:
    """Return the standard output of `git ARGUMENTS`, or raise with its error message."""
    if (git := shutil.which("git")) is None:
        raise HffslError("git is not installed")
    command, variables = [git, *arguments], os.environ | environment
    process = subprocess.run(command, cwd=workspace.home, env=variables, capture_output=True)
    if process.returncode:
        cause = os.fsdecode(process.stderr).partition("\n")[0]
        raise HffslError(f"git: {cause}")
    return os.fsdecode(process.stdout)


def try_git(workspace: Workspace, *arguments: str) -> str:
    """Like `run_git`, but return "" where there is no git, no repository or no such object."""
    with suppress(HffslError):
        return run_git(workspace, *arguments)
    return ""


def prune_outdated_weights(workspace: Workspace) -> None:
    """Delete from DVC's cache the class weights that were computed from earlier data.

    Each dataset change adds three sets of weights, and the registry has the models. Weights that
    one of the user's commits references are kept. So are all directory indexes, because
    `dvc gc --all-tags` reads them.
    """
    index_file = workspace.cache / "model-outputs.json"
    # The hash of the training data, by the hash of the model directory.
    data_hashes: dict[str, str] = json.loads(index_file.read_bytes()) if index_file.exists() else {}
    current_hash = get_data_hash(workspace)
    directories = (workspace.imprinted, workspace.finetuned, workspace.candidate)
    data_hashes |= dict.fromkeys(_get_output_hashes(workspace, *directories), current_hash)
    if outdated := {md5 for md5, data_hash in data_hashes.items() if data_hash != current_hash}:
        commits = (f"--exclude=refs/tags/{TAG_PREFIX}*", "--all")
        history = try_git(workspace, "log", *commits, "--patch", "--format=", "--", "dvc.lock")
        outdated = {md5 for md5 in outdated if md5 not in history}
        kept = (data_hashes.keys() - outdated) | _get_output_hashes(workspace, workspace.pretrained)
        referenced = kept | {x for md5 in kept for x in _get_weights_hashes(workspace, md5)}
        for md5 in outdated:
            for weights_hash in _get_weights_hashes(workspace, md5) - referenced:
                _get_cache_path(workspace, weights_hash).unlink(missing_ok=True)
            del data_hashes[md5]
    write_atomic(index_file, json.dumps(data_hashes))


def read_locked_entries(workspace: Workspace, stage_name: str, kind: str) -> list[dict[str, Any]]:
    """Return the entries of `stage_name` in dvc.lock; `kind` is "deps" or "outs"."""
    return list(_read_locked_stages(workspace).get(stage_name, {}).get(kind, []))


def read_previous_params(workspace: Workspace, stage_name: str) -> dict[str, Any]:
    """Return the settings with which `stage_name` last ran, or else those of the last commit."""
    with suppress(KeyError):
        return dict(_read_locked_stages(workspace)[stage_name]["params"]["params.yaml"])
    with suppress(YAMLError, TypeError, ValueError):
        return dict(parse_yaml(try_git(workspace, "show", "HEAD:./params.yaml")))
    return {}


def _read_locked_stages(workspace: Workspace) -> dict[str, Any]:
    lock: Any = read_yaml(workspace.lock_file) if workspace.lock_file.exists() else {}
    return dict(lock.get("stages", {}))


def _get_output_hashes(workspace: Workspace, *paths: Path) -> set[str]:
    """Return the hashes in dvc.lock of the stage outputs at `paths`."""
    stages = _read_locked_stages(workspace).values()
    outputs = (output for stage in stages for output in stage.get("outs", []))
    return {output["md5"] for output in outputs if workspace.root / output["path"] in paths}


def _get_weights_hashes(workspace: Workspace, model_hash: str) -> set[str]:
    """Return the hashes of a cached model's class weights and support index."""
    index_file = _get_cache_path(workspace, model_hash)
    names = (CLASSES, SUPPORT_INDEX, SUPPORT_FILES)
    files = json.loads(index_file.read_bytes()) if index_file.exists() else []
    return {str(file["md5"]) for file in files if file["relpath"] in names}


def _get_cache_path(workspace: Workspace, md5: str) -> Path:
    # A cache that is configured elsewhere may be shared, so it is never modified.
    return workspace.root / ".dvc/cache/files/md5" / md5[:2] / md5[2:]

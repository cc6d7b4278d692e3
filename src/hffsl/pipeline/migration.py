"""Brings the dvc.yaml and params.yaml of an older workspace up to the current format."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from hffsl.config.io import DESCRIPTIONS, dump_yaml, load_editable_yaml, read_params, read_yaml
from hffsl.config.schema import flatten_keys
from hffsl.errors import HffslError
from hffsl.pipeline.spec import WORKSPACE_FORMAT, build_pipeline
from hffsl.utils.files import write_atomic
from hffsl.workspace.paths import Workspace

FORMAT_KEY = "stages.preflight.meta.workspace_format"


def migrate_workspace(workspace: Workspace) -> None:
    """Apply the changes since the workspace's format, keeping the user's edits and comments."""
    version = dict(flatten_keys(read_yaml(workspace.pipeline_file))).get(FORMAT_KEY, 1)
    if version == WORKSPACE_FORMAT:
        return
    templates = Path(__file__).parent / "templates" / f"format-{version}"
    if not templates.is_dir():
        supported = f"this hffsl reads formats 1 to {WORKSPACE_FORMAT}: upgrade it"
        raise HffslError(f"dvc.yaml: workspace_format is {version!r}, but {supported}")
    pipeline = _merge_pipeline(workspace.pipeline_file, read_yaml(templates / "pipeline.yaml"))
    params = _update_params(workspace.params_file, read_yaml(templates / "comments.yaml"))
    # dvc.yaml is last, since it records the format.
    for file, text in ((workspace.params_file, params), (workspace.pipeline_file, pipeline)):
        mode = file.stat().st_mode
        write_atomic(file.resolve(), text)
        file.chmod(mode)
    sys.stderr.write(f"Migrated dvc.yaml and params.yaml to workspace format {WORKSPACE_FORMAT}\n")


def _merge_pipeline(file: Path, old_pipeline: dict[str, Any]) -> str:
    """Three-way merge of the user's `file`, the pipeline generated then, and the current one."""
    document = load_editable_yaml(file.read_text("utf-8-sig"))
    old_values, user_values = dict(flatten_keys(old_pipeline)), dict(flatten_keys(document or {}))
    for key, value in flatten_keys(build_pipeline()):
        old_value, is_edited = old_values.get(key), user_values.get(key) != old_values.get(key)
        if value in (old_value, user_values.get(key)) or (is_edited and key.endswith(".desc")):
            continue
        *parents, name = key.split(".")
        section = document
        for depth, parent in enumerate(parents):
            # A stage that the user has removed stays so. At the end of a stage, a new key would
            # follow a comment that belongs to the next stage.
            if depth >= 2 and isinstance(section, CommentedMap) and parent not in section:
                section.insert(0, parent, {})
            section = section.get(parent) if isinstance(section, dict) else None
        if is_edited or not isinstance(section, dict):
            raise HffslError(
                f"dvc.yaml cannot be migrated, because stage {parents[1]!r} was edited or removed: "
                f"set {key} to {json.dumps(value)}, as `hffsl init` does in a new directory"
            )
        section[name] = value
    return dump_yaml(document)


def _update_params(file: Path, old_comments: dict[str, str]) -> str:
    """Replace the generated comments, and add missing keys with their defaults."""
    values, text = read_params(file).model_dump(by_alias=True), file.read_text("utf-8-sig")
    for key, comment in old_comments.items():
        pattern = rf"# {re.escape(comment)}(?= *$| +#)"
        text = re.sub(pattern, f"# {DESCRIPTIONS[key]}", text, flags=re.MULTILINE)
    document, is_changed = load_editable_yaml(text), False
    for key in DESCRIPTIONS:
        *parents, name = key.split(".")
        section, defaults = document, values
        for parent in parents:
            section, defaults = section[parent], defaults[parent]
        if name not in section:
            section[name], is_changed = defaults[name], True
    return dump_yaml(document) if is_changed else text

"""How a run differs from the champion, as its name and its description."""

from contextlib import suppress
from typing import NamedTuple

import pandas as pd
from mlflow.exceptions import MlflowException

from hffsl.config.schema import Params
from hffsl.data.diff import ClassChange, diff_dataset_indexes, group_changes
from hffsl.data.split import select_served
from hffsl.errors import HffslError
from hffsl.tracking.pending import select_version_images
from hffsl.tracking.registry import CHAMPION, Registry
from hffsl.utils.text import format_code, format_count, format_list, shorten
from hffsl.workspace.paths import Workspace

MAX_TITLE_PARTS = 3
MAX_SETTING_LENGTH = 48
TITLE_TEMPLATES = {
    "new": "+{}",
    "deleted": "-{}",
    "changed": "{} changed",
    "renamed": "{} renamed",
    "moved": "{} moved",
}


class Changes(NamedTuple):
    title: str
    """Such as "+5 classes, finetune.epochs=3"."""
    description: str
    """A list in Markdown."""


def find_changes(registry: Registry, workspace: Workspace, params: Params) -> Changes:
    """Compare the split of `workspace` and `params` with those of the champion."""
    samples = select_served(pd.read_parquet(workspace.split))
    samples = samples[samples["turns"] == 0]
    if (champion := registry.find_by_alias(CHAMPION)) is None:
        classes = format_count(samples["label"].nunique(), "class")
        return Changes(
            f"first model, {classes}", _describe_classes(diff_dataset_indexes(None, samples))
        )
    class_changes, settings, old_settings = [], [], {}
    with suppress(HffslError, MlflowException):  # The gate reports a champion without its files.
        old_settings = registry.client.get_run(str(champion.run_id)).data.params
        images = select_version_images(registry.load_results(champion), samples)
        class_changes = diff_dataset_indexes(images, samples)
    for key, value in params.get_model_settings().items():
        if old_settings.get(key, str(value)) != str(value):
            settings.append((key, old_settings[key], value))
    counts = pd.Series([change.kind for change in class_changes]).value_counts()
    parts = [
        x.format(format_count(counts[k], "class"))
        for k, x in TITLE_TEMPLATES.items()
        if k in counts
    ]
    parts += [shorten(f"{key}={value}", MAX_SETTING_LENGTH) for key, _, value in settings]
    title = ", ".join(parts[:MAX_TITLE_PARTS]) + (" and more" if parts[MAX_TITLE_PARTS:] else "")
    lines = [f"Compared with version {champion.version}:\n", _describe_classes(class_changes)]
    if settings:
        text = ", ".join(f"{key}: {old} to {new}" for key, old, new in settings)
        lines.append(f"- {format_count(len(settings), 'setting')}: {format_code(text)}")
    if not parts:
        lines.append("- The classes, their images and the settings are the same.")
    return Changes(title or "same classes and settings", "\n".join(filter(None, lines)))


def _describe_classes(changes: list[ClassChange]) -> str:
    groups = group_changes(changes).items()
    return "\n".join(f"- {count}: {format_code(format_list(names))}" for count, names in groups)

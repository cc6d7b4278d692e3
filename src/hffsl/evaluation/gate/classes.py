"""The gate's checks of the classes that have changed since the champion."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hffsl.data.index import translate_labels
from hffsl.evaluation.gate.results import Check, VersionResults
from hffsl.utils.text import format_count

if TYPE_CHECKING:
    from hffsl.evaluation.gate.inspector import ClassInspector

type InspectorLoader = Callable[[], "ClassInspector"]

MAX_REMOVED_COUNT = 2
MAX_REMOVED_FRACTION = 0.05
# A class that has kept this fraction of its files has kept its meaning.
MIN_KEPT_FRACTION = 0.5
# The log odds that a class has random labels are modeled as linear in its coherence. These
# constants come from the development classes of benchmarks/gate.py.
NEUTRAL_COHERENCE = 0.8
LOG_ODDS_PER_IMAGE = 7.5
MAX_INDEPENDENT_IMAGES = 5
MIN_LOG_ODDS = 2.5


def check_classes(
    candidate: VersionResults, champion: VersionResults, load_inspector: InspectorLoader
) -> Iterator[Check]:
    """Check removed, replaced, incoherent and copied classes.

    `load_inspector` returns the champion's inspector. It is called only if images must be embedded.
    """
    images, old_images = candidate.select_images(), champion.select_images()
    old_classes = pd.Index(champion.select_unrotated_classes())
    # From here on, `old_names` maps a label to the champion's class that it still means.
    old_names = _match_by_files(old_images, images)
    unmatched = images[~images["label"].isin(old_names.keys())]
    matches = pd.DataFrame(columns=["prediction", "cosine", "known"])
    if len(unmatched):
        matches = load_inspector().recognize_classes(unmatched, list(old_classes))
    missing = set(old_classes).difference(images["label"].unique(), old_names.values())
    # The champion cannot confirm the renames of most of its classes, which may be unrelated.
    can_rename = 2 * len(missing) <= len(old_classes)
    for label, prediction in matches.loc[matches["known"].astype(bool), "prediction"].items():
        is_renamed = can_rename and prediction in missing and label not in old_classes
        if prediction == label or is_renamed:
            old_names[str(label)] = prediction
            missing.discard(prediction)
    matches = matches[~matches.index.isin(old_names.keys())]
    is_replaced = matches.index.isin(old_classes)
    yield _check_removed(sorted(missing), len(old_classes))
    yield _check_replaced(matches[is_replaced])

    if new_count := int((is_new := _find_new_images(images, champion, old_names)).sum()):
        yield _check_coherence(load_inspector().measure_coherence(images, is_new), new_count)
    if len(nearest := matches.loc[~is_replaced, "prediction"]):
        new_labels = {old: label for label, old in old_names.items()}
        copies = load_inspector().find_copies(images, nearest.map(lambda x: new_labels.get(x, x)))
        yield _check_copies(copies, len(nearest))


def check_distinct_images(candidate: VersionResults, inspector: "ClassInspector") -> Check:
    """Fail if most classes look identical to the candidate, which `inspector` has."""
    labels = candidate.select_unrotated_classes()
    no_existing_classes = pd.Series(None, labels, "str")
    evidence = inspector.find_copies(candidate.select_images(), no_existing_classes)
    if 2 * len(evidence) <= len(labels):
        return Check(True, "", {})
    summary = f"{len(evidence):,} of {len(labels):,} classes look identical to another"
    return Check(False, summary, evidence, "check that the images are not blank or copied")


def _match_by_files(old_images: pd.DataFrame, images: pd.DataFrame) -> dict[str, str]:
    """Map each label to its old one, if MIN_KEPT_FRACTION of its old or new files are in both."""
    labels = translate_labels(old_images, images)
    is_kept = old_images["digest"].map(images.set_index("digest")["label"]).astype("str") == labels
    counts = is_kept.groupby([labels, old_images["label"]]).agg(["sum", "size"])
    sizes = images["label"].value_counts().reindex(counts.index.get_level_values(0)).to_numpy()
    is_same_class = counts["sum"] >= MIN_KEPT_FRACTION * np.minimum(counts["size"], sizes)
    return dict(counts.index[is_same_class])


def _find_new_images(
    images: pd.DataFrame, champion: VersionResults, old_names: dict[str, str]
) -> "pd.Series[bool]":
    """Return which `images` the champion did not have in the same class."""
    old_images, classes = champion.select_images(), images["label"].map(old_names).astype("str")
    old_labels = images["digest"].map(old_images.set_index("digest")["label"]).astype("str")
    if not champion.is_complete:  # It also had the other images of its ingestion batches.
        is_earlier = images["arrival"] <= old_images["arrival"].max()
        old_labels = old_labels.fillna(classes[is_earlier])
    return classes != old_labels


def _check_removed(labels: list[str], class_count: int) -> Check:
    limit = max(MAX_REMOVED_COUNT, MAX_REMOVED_FRACTION * class_count)
    passed = len(labels) <= min(limit, class_count / 2)
    summary = f"{len(labels):,} of the champion's {class_count:,} classes removed" if labels else ""
    next_step = "check that data/ is complete and mounted"
    return Check(passed, summary, dict.fromkeys(labels, ""), next_step)


def _check_replaced(matches: pd.DataFrame) -> Check:
    evidence = {
        str(label): f"looks like {prediction!r} (cosine {cosine:.2f})"
        if known
        else "looks like no known class"
        for label, prediction, cosine, known in matches.itertuples()
    }
    classes = format_count(len(evidence), "class")
    summary = f"the champion does not recognize the images of {classes}" if evidence else ""
    return Check(not evidence, summary, evidence, "check for swapped or replaced directories")


def _check_coherence(table: pd.DataFrame, image_count: int) -> Check:
    """Find the set of classes that is most likely mislabeled, given how many sets there are."""
    # The first image does not count, so that one odd image cannot block a version.
    weights = LOG_ODDS_PER_IMAGE * (table["image_count"].clip(upper=MAX_INDEPENDENT_IMAGES) - 1)
    log_odds = (weights * (NEUTRAL_COHERENCE - table["coherence"])).sort_values(ascending=False)
    sizes = np.arange(1, len(table) + 1)
    # The term is the logarithm of the number of sets of each size.
    totals = np.cumsum(log_odds.to_numpy(float) - np.log((len(table) + 1 - sizes) / sizes))
    if totals.max(initial=-math.inf) < MIN_LOG_ODDS:
        return Check(True, f"{format_count(image_count, 'new image')} checked", {})
    failed = table.loc[log_odds.index[log_odds > 0], "coherence"]
    evidence = {str(label): f"has coherence {value:.2f}" for label, value in failed.items()}
    summary = f"the new images of {format_count(len(failed), 'class')} do not resemble their class"
    return Check(False, summary, evidence, "check their labels (random ones have coherence 0.5)")


def _check_copies(evidence: dict[str, str], class_count: int) -> Check:
    if not evidence:
        return Check(True, format_count(class_count, "new class"), {})
    summary = f"{format_count(len(evidence), 'new class')} with copied images"
    return Check(False, summary, evidence, "remove the copies")

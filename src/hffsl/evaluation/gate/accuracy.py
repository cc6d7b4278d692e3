"""The gate's accuracy checks, on the stored results of the images that both versions scored."""

import math
from collections.abc import Iterator

import pandas as pd

from hffsl.data.index import translate_labels
from hffsl.evaluation.gate.results import UNSCORED_RANK, Check, VersionResults
from hffsl.evaluation.intervals import compute_interval, format_accuracy
from hffsl.utils.text import format_count

# The critical value of a one-sided z-test at 99% confidence.
CRITICAL_Z = 2.326


def pair_results(candidate: VersionResults, reference: VersionResults) -> pd.DataFrame:
    """Pair the scored images of each class that both versions have, under any name.

    An image is paired with itself, or if its file has changed, with another of its class. The
    columns of `reference` get the suffix `_reference`. `correct` and `correct_reference` are top-1
    correctness among the classes that both versions have.
    """
    old_images, images = reference.select_images(), candidate.select_images()
    old_images = old_images.assign(label=translate_labels(old_images, images))
    sides = [(candidate, images, old_images), (reference, old_images, images)]
    new, old = (v.select_scored().merge(_assign_pair_keys(own, other)) for v, own, other in sides)
    suffixes = ("", "_reference")
    pairs = new.merge(old, on=["class_key", "image_key", "turns"], suffixes=suffixes)
    common_classes = set(candidate.classes) & set(reference.classes)
    for suffix in suffixes:
        classes = common_classes | set(pairs[f"label{suffix}"])
        rows = zip(pairs[f"rank{suffix}"], pairs[f"beaten_by{suffix}"], strict=True)
        # If the stored list of higher-ranked classes is truncated, the image counts as incorrect.
        is_correct = [rank == len(higher) and classes.isdisjoint(higher) for rank, higher in rows]
        pairs[f"correct{suffix}"] = pd.Series(is_correct, pairs.index, bool)
    return pairs


def is_less_accurate(version: VersionResults, reference: VersionResults) -> bool:
    """Return whether `version` has more errors than `reference` on the images that both scored."""
    pairs = pair_results(version, reference)
    return bool(pairs["correct"].sum() < pairs["correct_reference"].sum())


def check_regression(pairs: pd.DataFrame, reference_name: str, tolerance: float) -> Iterator[Check]:
    """Test that top-1 falls by at most `tolerance` points from the version `reference_name`.

    Each role is tested separately, so that the larger cannot mask a regression on the smaller.
    """
    if pairs.empty:
        yield Check(True, f"no scored image in common with {reference_name}", {})
    for role, images in pairs.groupby("role"):
        candidate, reference = images["correct"], images["correct_reference"]
        # McNemar's test: only the discordant pairs contribute to the variance.
        losses, wins = int((reference & ~candidate).sum()), int((candidate & ~reference).sum())
        excess = losses - wins - tolerance / 100 * len(images)
        accuracy = format_accuracy(100 * candidate.mean(), images["digest"].nunique())
        summary = f"{role} top-1 {accuracy} against {reference.mean():.2%} for {reference_name}"
        passed = not _is_significant(excess - 1, variance=losses + wins)
        evidence = {} if passed else _describe_errors(images["label"], reference & ~candidate)
        yield Check(passed, summary, evidence, "revert the last changes to params.yaml or data/")


def check_new_class_errors(pairs: pd.DataFrame, class_growth: float, tolerance: float) -> Check:
    """Test that a new class causes no more false positives than an existing class does.

    `class_growth` is the relative increase in the class count, and `tolerance` is a percentage.
    """
    is_lost = pairs["correct"] & (pairs["rank"] > 0)
    error_count, champion_errors = int(is_lost.sum()), int((~pairs["correct_reference"]).sum())
    limit = class_growth * champion_errors + (1 + class_growth) * tolerance / 100 * len(pairs)
    if not _is_significant(error_count - limit - 1, variance=error_count):
        return Check(True, "", {})
    counts = pairs.loc[is_lost, "beaten_by"].map(lambda labels: labels[0]).value_counts()
    evidence = {
        str(label): f"takes {format_count(count, 'image')}" for label, count in counts.items()
    }
    summary = f"new classes take {error_count:,} of {len(pairs):,} images from existing classes"
    return Check(False, summary, evidence, "merge or remove the classes that overlap")


def is_above_chance(version: VersionResults) -> bool:
    """Return whether the top-1 of `version` is significantly above that of random predictions."""
    ranks, chance = version.select_images()["rank"], 1 / len(version.classes)
    expected_count = chance * int((ranks != UNSCORED_RANK).sum())
    return _is_significant(
        int((ranks == 0).sum()) - expected_count - 1, expected_count * (1 - chance)
    )


def check_above_chance(candidate: VersionResults) -> Check:
    """Fail if top-1 is not significantly above chance, on enough images to expect that it is."""
    scored, chance = candidate.select_scored(), 100 / len(candidate.classes)
    if scored.empty:
        return Check(True, "no class has an image to score", {})
    is_correct, image_count = scored["rank"] == 0, scored["digest"].nunique()
    top1 = 100 * float(is_correct.mean())
    # With a few images, the interval includes both chance and a useful accuracy.
    is_far_from_perfect = compute_interval(top1, image_count)[1] < (100 + chance) / 2
    summary = f"top-1 {format_accuracy(top1, image_count)} against {chance:.2f}% by chance"
    if is_above_chance(candidate) or not is_far_from_perfect:
        return Check(True, summary, {})
    next_step = "check the labels, and the decoded images in reports/samples"
    return Check(False, summary, _describe_errors(scored["label"], ~is_correct), next_step)


def _assign_pair_keys(images: pd.DataFrame, other_images: pd.DataFrame) -> pd.DataFrame:
    """Return keys for each scored digest: itself if `other_images` has it too, or else a number."""
    scored = images.loc[images["rank"] != UNSCORED_RANK, ["digest", "label"]]
    other_labels = scored["digest"].map(other_images.set_index("digest")["label"]).astype("str")
    is_common = scored["label"] == other_labels
    numbers = scored.groupby(["label", is_common]).cumcount().astype("str")
    keys = {"class_key": scored["label"], "image_key": scored["digest"].where(is_common, numbers)}
    return scored[["digest"]].assign(**keys)


def _describe_errors(labels: "pd.Series[str]", is_lost: "pd.Series[bool]") -> dict[str, str]:
    counts = is_lost.groupby(labels).agg(["sum", "size"]).query("sum > 0")
    rows = counts.sort_values("sum", ascending=False, kind="stable").itertuples()
    return {
        str(label): f"fails on {lost:,} of {format_count(size, 'image')}"
        for label, lost, size in rows
    }


def _is_significant(excess: float, variance: float) -> bool:
    return excess > CRITICAL_Z * math.sqrt(variance)

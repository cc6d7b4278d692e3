"""Recall and precision of the audit on planted faults, beside cleanlab and CleanVision.

DATA has a directory for each class, and FOREIGN has unrelated images, which serve as outliers.
MODEL is a model directory whose network embeds them, such as a workspace's artifacts/imprinted.
Each kind of fault is planted alone, so any other finding of that kind counts as a false alarm.

Usage: python benchmarks/audit.py DATA FOREIGN MODEL [--shots 5 --shots 20] [--cache DIRECTORY]
"""

import io
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from itertools import combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from audit_faults import Planter, Sample
from photos import find_images

import hffsl
from hffsl.auditing.auditor import audit_dataset
from hffsl.auditing.findings import Kind
from hffsl.data.discovery import ImageFile
from hffsl.data.split import Dataset
from hffsl.inference.classifier import Classifier
from hffsl.models.transform import EmbeddingTransform
from hffsl.training.embedding_cache import EmbeddingCache

type Faults = set[frozenset[str]]

# The columns that identify a fault of each kind, other than a single file.
FAULT_COLUMNS = {
    Kind.NEAR_DUPLICATE: ["file", "other"],
    Kind.DUPLICATE_CLASS: ["label", "other"],
    Kind.MIXED_CLASS: ["label"],
}
# cleanlab depends on the inverse penalty of its classifier, so each of these is reported.
LOGISTIC_C = (1, 10, 100, 1000)


def create_dataset(samples: list[Sample], model: Classifier, cache_directory: Path) -> Dataset:
    """Decode `samples` into the cache, as a dataset of novel classes."""
    images = Dataset(pd.DataFrame(), cache_directory).open_images(model.network.preprocessing)
    entries = images.add_files(ImageFile(x.file, (), x.content) for x in samples)
    table = pd.DataFrame(samples)[["file", "label"]].assign(turns=0, role="novel", query=False)
    table["digest"] = [entry.digest for entry in entries]
    table = table[[not entry.error for entry in entries]].drop_duplicates("digest")
    return Dataset(table, cache_directory, file_names=dict(table[["digest", "file"]].to_numpy()))


def select_faults(findings: pd.DataFrame, kind: str) -> Faults:
    rows = findings.loc[findings["kind"] == kind, FAULT_COLUMNS.get(kind, ["file"])]
    return {*map(frozenset, rows.to_numpy())}


def run_cleanlab(dataset: Dataset, embeddings: np.ndarray) -> dict[str, Faults]:
    """Its tutorial's recipe: out-of-sample probabilities from logistic regression."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    labels, results = pd.factorize(dataset.samples["label"])[0], {}
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    # An orthogonal change of basis leaves the regression the same, and may have fewer dimensions.
    left, singular_values, _ = np.linalg.svd(embeddings, full_matrices=False)
    for c in LOGISTIC_C:
        regression, features = LogisticRegression(C=c, max_iter=200), left * singular_values
        probabilities = cross_val_predict(
            regression, features, labels, cv=folds, method="predict_proba"
        )
        files = dataset.samples["file"][find_label_issues(labels, probabilities, n_jobs=1)]
        results[f"cleanlab, C={c}"] = {frozenset([file]) for file in files}
    return results


def run_cleanvision(samples: list[Sample], kind: str) -> Faults:
    """With its default settings."""
    from cleanvision import Imagelab

    issues = ["near_duplicates"] if kind == Kind.NEAR_DUPLICATE else ["blurry", "dark", "light"]
    with (
        TemporaryDirectory() as directory,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        names = {f"{directory}/{index}.jpg": sample.file for index, sample in enumerate(samples)}
        for path, sample in zip(names, samples, strict=True):
            Path(path).write_bytes(sample.content)
        lab = Imagelab(filepaths=[*names])
        lab.find_issues({issue: {} for issue in issues}, n_jobs=1, verbose=False)
    if kind == Kind.NEAR_DUPLICATE:
        groups = [*lab.info["near_duplicates"]["sets"], *lab.info["exact_duplicates"]["sets"]]
        return {frozenset(pair) for x in groups for pair in combinations(map(names.get, x), 2)}
    is_flagged = lab.issues[[f"is_{issue}_issue" for issue in issues]].any(axis="columns")
    return {frozenset([names[path]]) for path in lab.issues.index[is_flagged]}


def count_flagged_images(findings: pd.DataFrame, samples: pd.DataFrame) -> Counter[str]:
    """Count the images that a finding names, and those plus all images of the classes it names."""
    classes = findings[findings["kind"].isin([Kind.DUPLICATE_CLASS, Kind.MIXED_CLASS])]
    is_named = samples["file"].isin([*findings["file"], *findings["other"]])
    is_in_class = samples["label"].isin([*classes["label"], *classes["other"]])
    with_classes = int((is_named | is_in_class).sum())
    return Counter(images=len(samples), named=int(is_named.sum()), with_classes=with_classes)


def run_trials(
    planter: Planter, model: Classifier, cache_directory: Path, with_peers: bool
) -> dict[tuple[str, str], Counter[str]]:
    """Return the counts of one seed, by the kind of fault and the tool."""
    counts = {}
    for kind in ("unmodified", *Kind):
        samples, expected = planter.plant_faults(kind)
        dataset = create_dataset(samples, model, cache_directory)
        cache = EmbeddingCache(dataset, model.network)
        findings = audit_dataset(model, dataset, cache=cache)
        if kind == "unmodified":
            counts[kind, "hffsl"] = count_flagged_images(findings, dataset.samples)
            continue
        results = {"hffsl": select_faults(findings, kind)}
        if with_peers and kind == Kind.LABEL_ERROR:
            embeddings = cache.embed(dataset.samples, EmbeddingTransform(model.transform.views))
            results |= run_cleanlab(dataset, embeddings.numpy())
        if with_peers and kind in (Kind.NEAR_DUPLICATE, Kind.LOW_QUALITY):
            results["CleanVision"] = run_cleanvision(samples, kind)
        for tool, found in results.items():
            counts[kind, tool] = Counter(
                found=len(found & expected),
                missed=len(expected - found),
                false=len(found - expected),
            )
    return counts


def describe_counts(counts: Counter[str]) -> str:
    if total := counts["images"]:
        named, with_classes = (counts[key] / total for key in ("named", "with_classes"))
        return f"{named:.1%} of {total:,} images flagged; {with_classes:.1%} with entire classes"
    found, missed, false = counts["found"], counts["missed"], counts["false"]
    rates = f"recall {found / (found + missed):.1%}, precision {found / max(1, found + false):.1%}"
    return f"{rates}; of {found + missed} planted, {missed} missed; {false} false alarms"


def main(
    data_directory: Path,
    foreign_directory: Path,
    model_directory: Path,
    shots: Annotated[list[int] | None, typer.Option(help="By default, 5 and 20.")] = None,
    seed_count: Annotated[int, typer.Option("--seeds")] = 3,
    with_peers: Annotated[bool, typer.Option("--peers/--no-peers")] = True,
    cache: Annotated[Path | None, typer.Option(help="An existing directory to keep.")] = None,
) -> None:
    model, files_by_class = hffsl.load(model_directory), defaultdict(list)
    for file in find_images(data_directory):
        files_by_class[file.parent.as_posix()].append(data_directory / file)
    foreign_files = [foreign_directory / file for file in find_images(foreign_directory)]
    totals = defaultdict(Counter)
    with TemporaryDirectory() as temporary_directory:
        for shot_count, seed in product(shots or (5, 20), range(seed_count)):
            planter = Planter(files_by_class, foreign_files, shot_count, seed)
            trials = run_trials(planter, model, cache or Path(temporary_directory), with_peers)
            for key, counts in trials.items():
                totals[shot_count, *key].update(counts)
    for (shot_count, kind, tool), counts in totals.items():
        typer.echo(f"{shot_count:>2} shots  {kind:<16} {tool:<17} {describe_counts(counts)}")


if __name__ == "__main__":
    typer.run(main)

"""The `photos` preset with a few images per class: top-1, calibration and unknown classes.

SUPPORT and QUERIES have the same class directories. Each seed samples its support set from SUPPORT
and runs `dvc repro` in a new workspace. Later seeds reuse the cache, so only the first is timed.
With --unknown, each seed trains again without a third of the classes. With --checkout, that
checkout trains the models, from the installation in its .venv.

Usage: python benchmarks/photos.py SUPPORT QUERIES [--shots 5] [--seeds 3] [--unknown]
"""

import random
import re
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import typer
from measure import CHECKOUT, THIS_CHECKOUT, measure_command, update_params
from synthetic import write_directory

import hffsl
from hffsl.data.discovery import ImageFile
from hffsl.data.split import Dataset
from hffsl.evaluation.metrics import compute_auroc, compute_calibration_error
from hffsl.imaging.decode import SUFFIXES
from hffsl.inference.classifier import Classifier
from hffsl.studies.tables import format_mean_and_std
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.workspace.paths import Workspace

SHOTS = 5
UNKNOWN_FOLD_COUNT = 3
KNOWN_RECALL = 0.9


class TrainedModel(NamedTuple):
    model: Classifier
    seconds: float


def find_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the images below `directory`, relative to it."""
    files = (file for file in directory.rglob("*") if file.suffix.lower() in SUFFIXES)
    return sorted(file.relative_to(directory) for file in files)


def get_labels(files: list[Path]) -> list[str]:
    return [file.parent.as_posix() for file in files]


def sample_support(directory: Path, seed: int, shots: int = SHOTS) -> list[Path]:
    """Return `shots` relative paths for each class in `directory`."""
    generator = random.Random(seed)  # noqa: S311
    classes = groupby(find_images(directory), lambda file: file.parent)
    return [file for _, files in classes for file in generator.sample([*files], SHOTS)[:shots]]


def train_model(directory: Path, support: list[Path], seed: int, cache: Path) -> TrainedModel:
    """Return the candidate of a temporary workspace with the files `support` of `directory`."""
    with TemporaryDirectory() as root:
        workspace = Workspace(Path(root))
        write_directory(workspace.data, ((str(x), (directory / x).read_bytes()) for x in support))
        measure_command(workspace.root, "hffsl", "init", ".", "--preset", "photos")
        update_params(workspace.root, {"seed": seed})
        workspace.cache.symlink_to(cache)
        seconds, _, output = measure_command(workspace.root, "dvc", "repro")
        summary = re.findall(r"^imprint: (\d+ classes.*)", output, re.MULTILINE)
        typer.echo(f"seed {seed}: {seconds:.0f} s; {''.join(summary)}")
        return TrainedModel(hffsl.load(workspace.candidate), seconds)


def predict_queries(model: Classifier, directory: Path, cache_directory: Path) -> pd.DataFrame:
    """Return a row for each image. Models with the same network share the embeddings."""
    files, dataset = find_images(directory), Dataset(pd.DataFrame(), cache_directory)
    contents = (ImageFile(str(x), (), (directory / x).read_bytes()) for x in files)
    entries = dataset.open_images(model.network.preprocessing).add_files(contents)
    samples = pd.DataFrame({"digest": [entry.digest for entry in entries], "turns": 0})
    embeddings = EmbeddingCache(dataset, model.network).embed(samples, model.transform).numpy()
    ranking, labels = model.backend.rank_embeddings(embeddings, 1), get_labels(files)
    return pd.DataFrame({
        "label": labels,
        "is_correct": np.array(model.classes)[ranking.class_indices[:, 0]] == labels,
        "score": ranking.probabilities[:, 0],
        "known": ranking.known,
        "familiarity": ranking.open_set_scores,
    })  # fmt: skip


def measure_accuracy(model: Classifier, predictions: pd.DataFrame) -> dict[str, float]:
    """An image of a class that `model` lacks is an error, but does not count in the calibration."""
    served = predictions[predictions["label"].isin(model.classes)]
    error = compute_calibration_error(served["score"].to_numpy(), served["is_correct"].to_numpy())
    return {"top-1": predictions["is_correct"].mean(), "calibration error": error}


def measure_unknown(
    model: Classifier, predictions: pd.DataFrame, withheld: list[str]
) -> dict[str, float]:
    known, unknown = (predictions[predictions["label"].isin(x)] for x in (model.classes, withheld))
    threshold = known["familiarity"].quantile(1 - KNOWN_RECALL)
    return {
        "AUROC": compute_auroc(known["familiarity"], unknown["familiarity"]),
        f"unknown rejected at {KNOWN_RECALL:.0%} recall": unknown["familiarity"]
        .lt(threshold)
        .mean(),
        "known accepted": known["known"].mean(),
        "unknown rejected": 1 - unknown["known"].mean(),
    }


def main(
    support_directory: Path,
    query_directory: Path,
    shots: Annotated[int, typer.Option(min=1, max=SHOTS)] = SHOTS,
    seed_count: Annotated[int, typer.Option("--seeds")] = 3,
    unknown: bool = False,
    checkout: Path = THIS_CHECKOUT,
    cache: Annotated[Path | None, typer.Option(help="An existing directory to keep.")] = None,
) -> None:
    CHECKOUT.set(checkout)
    with TemporaryDirectory() as temporary_directory:
        cache, rows = (cache or Path(temporary_directory)).resolve(), []
        (training_cache := cache / checkout.resolve().name).mkdir(exist_ok=True)
        for seed in range(seed_count):
            support = sample_support(support_directory, seed, shots)
            model, _ = train_model(support_directory, support, seed, training_cache)
            row = measure_accuracy(model, predict_queries(model, query_directory, cache))
            if unknown:
                classes = np.random.default_rng(0).permutation(sorted(model.classes)).tolist()
                withheld = classes[seed % UNKNOWN_FOLD_COUNT :: UNKNOWN_FOLD_COUNT]
                support = [file for file in support if file.parent.as_posix() not in withheld]
                model, _ = train_model(support_directory, support, seed, training_cache)
                predictions = predict_queries(model, query_directory, cache)
                row |= measure_unknown(model, predictions, withheld)
            typer.echo(f"seed {seed}: " + ", ".join(f"{k} {v:.2%}" for k, v in row.items()))
            rows.append(row)
    typer.echo((100 * pd.DataFrame(rows)).agg(format_mean_and_std).to_string())


if __name__ == "__main__":
    typer.run(main)

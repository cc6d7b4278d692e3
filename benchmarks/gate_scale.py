"""The time and the peak memory of the promotion gate, on synthetic cached embeddings.

The model has the dimensions of the `drawings` preset, and each class has five images.

Usage: python benchmarks/gate_scale.py --classes 100000
"""

import resource
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from measure import time_call

from hffsl.config.io import load_preset
from hffsl.data.cache import ArrayCache
from hffsl.data.split import Dataset, get_class_names
from hffsl.evaluation.gate.decision import evaluate_gate
from hffsl.evaluation.gate.inspector import ClassInspector
from hffsl.evaluation.gate.results import UNSCORED_RANK, VersionResults
from hffsl.training.embedding_cache import EmbeddingCache, hash_network
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain

SHOTS = 5
NEW_CLASS_COUNT = 30
CHUNK_CLASS_COUNT = 1000


def create_results(class_count: int) -> pd.DataFrame:
    indices = np.arange(class_count * SHOTS)
    labels = [f"class {index // SHOTS}" for index in indices]
    results = pd.DataFrame({"label": labels, "digest": [f"{index:032}" for index in indices]})
    results = results.assign(role="novel", turns=0, arrival=0, query=indices % SHOTS == 0)
    ranks = np.where(results["query"], 0, UNSCORED_RANK)
    return results.assign(rank=ranks, beaten_by=[np.empty(0, object) for _ in indices])


def write_embeddings(cache: ArrayCache, results: pd.DataFrame, views: tuple[int, ...]) -> None:
    """Each class is a Gaussian cluster."""
    random = np.random.default_rng(0)
    for _, chunk in results.groupby(results.index // (SHOTS * CHUNK_CLASS_COUNT)):
        for view in views:
            centers = random.normal(size=(len(chunk) // SHOTS, *cache.shape)).repeat(SHOTS, axis=0)
            keys = [f"{digest}{view}" for digest in chunk["digest"]]
            cache.add_rows(keys, random.normal(centers, 0.5))


def main(class_count: Annotated[int, typer.Option("--classes")] = 1000) -> None:
    params, extended = load_preset("drawings"), create_results(class_count + NEW_CLASS_COUNT)
    original = extended.head(class_count * SHOTS)
    changes = {
        f"{NEW_CLASS_COUNT} new classes": extended,
        "all names shifted": original.assign(label=np.roll(original["label"], SHOTS)),
    }
    with TemporaryDirectory() as directory:
        dataset = Dataset(original, Path(directory))
        model = pretrain(dataset, params).model
        views = replace(model.transform, views=params.imprint.views).dihedral_transforms
        path = Path(directory, "embeddings", hash_network(model.network))
        write_embeddings(ArrayCache(path, (model.network.dim,), np.float32), extended, views)
        model = imprint(model, dataset, params)
        champion = VersionResults(model.classes, original)

        def load_inspector() -> ClassInspector:
            return ClassInspector(model, EmbeddingCache(dataset, model.network))

        for name, results in changes.items():
            candidate = VersionResults(get_class_names(results), results)
            arguments = (candidate, champion, {"best": champion}, load_inspector, params.promote)
            seconds, decision = time_call(evaluate_gate, *arguments)
            gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            summary = f"passed: {decision.passed}, {seconds:.2f} s, peak so far {gigabytes:.2f} GB"
            typer.echo(f"{name}: {summary}")


if __name__ == "__main__":
    typer.run(main)

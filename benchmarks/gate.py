"""How often the promotion gate, and that of release 0.1.0, blocks each kind of dataset change.

The champions are trained with PRESET. A candidate is the champion's network imprinted from the
changed dataset, or with --retrain a complete training. The gate's constants come from the
--development classes. The others are for reporting.

Usage: python benchmarks/gate.py drawings images_background.zip images_evaluation.zip --classes 1000
       python benchmarks/gate.py photos grocery.zip
"""

import subprocess
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from gate_changes import HARMFUL_CHANGES, ORDINARY_CHANGES, Changes
from gate_data import Catalog, ImagePool, sample_catalog, split_classes
from measure import time_call
from torch.nn.functional import normalize

from hffsl.config.io import load_preset
from hffsl.config.schema import Params
from hffsl.data.index import add_ingestion_order
from hffsl.data.split import Dataset, get_class_names, split_images
from hffsl.evaluation.cross_validation import cross_validate, find_unseen_samples, tabulate_folds
from hffsl.evaluation.evaluator import evaluate, tabulate_results
from hffsl.evaluation.gate.decision import evaluate_first_candidate, evaluate_gate
from hffsl.evaluation.gate.inspector import ClassInspector
from hffsl.evaluation.gate.results import VersionResults
from hffsl.inference.classifier import Classifier
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.finetune import finetune
from hffsl.training.imprint import imprint, refit_model
from hffsl.training.pretrain import pretrain
from hffsl.training.tasks import score_task

RELEASED_GATE = "432d79b:src/hffsl/tracking/gate.py"
type Change = Callable[[Changes], pd.DataFrame]


class Champion:
    """A model that is trained on `catalog`, and the candidates that follow it."""

    def __init__(self, catalog: Catalog, params: Params, cache_directory: Path) -> None:
        self.catalog, self.params, self.index = catalog, params, None
        self.index = self.build_index(catalog.images)
        self.dataset = Dataset(split_images(self.index, params.split, 0), cache_directory)
        self.pretrained = pretrain(self.dataset, params).model
        self.model, self.results = self.train_candidate(self.dataset.samples)
        self.cache = EmbeddingCache(self.dataset, self.model.network)

    def build_index(self, images: pd.DataFrame) -> pd.DataFrame:
        images = images.reset_index(drop=True).astype({"label": "str", "digest": "str"})
        index = images.assign(file=images["digest"], role="novel", error=None)
        return add_ingestion_order(index, self.index)

    def train_candidate(self, samples: pd.DataFrame) -> tuple[Classifier, VersionResults]:
        dataset = replace(self.dataset, samples=samples)
        imprinted = imprint(self.pretrained, dataset, self.params)
        finetuned = finetune(imprinted, dataset, self.params).model
        evaluation = evaluate(imprinted, finetuned, dataset, self.params)
        return evaluation.model, VersionResults(evaluation.model.classes, evaluation.results)

    def imprint_candidate(self, samples: pd.DataFrame) -> tuple[Classifier, VersionResults]:
        settings = self.params.imprint.model_copy(update={"balance": False})
        model = replace(self.model, classes=get_class_names(samples))
        model = refit_model(model, self.cache, samples[~samples["query"]], settings)
        is_tuned = model.network is not self.pretrained.network
        is_unseen = find_unseen_samples(samples, self.params, is_tuned)
        validated = tabulate_folds(cross_validate(model, self.cache, samples, is_unseen, settings))
        results = tabulate_results(samples, score_task(model, self.cache, samples)[0], validated)
        return model, VersionResults(model.classes, results)

    def compute_similarities(self) -> pd.DataFrame:
        images, _, unseen, labels = self.catalog
        samples = pd.concat([images[images["label"].isin(labels)], unseen]).assign(turns=0)
        names = [*labels, *unseen["label"].unique()]
        means = normalize(self.cache.sum_by_class(samples, names, self.model.transform))
        return pd.DataFrame((means @ means[: len(labels)].T).numpy(), names, labels)

    def run_trial(self, change: Change, changes: Changes, retrain: bool) -> dict[str, object]:
        """Apply `change`, and return both gates' decisions."""
        samples = split_images(self.build_index(change(changes)), self.params.split, 0)
        model, candidate = (self.train_candidate if retrain else self.imprint_candidate)(samples)
        settings, released = self.params.promote, load_released_gate()
        if change is Changes.start_with_blank_images:  # The release promotes every first model.
            inspector = ClassInspector(model, self.cache)
            seconds, decision = time_call(evaluate_first_candidate, candidate, lambda: inspector)
            was_blocked = False
        else:
            arguments = (
                candidate,
                self.results,
                {},
                lambda: ClassInspector(self.model, self.cache),
            )
            seconds, decision = time_call(evaluate_gate, *arguments, settings)
            records = [released.Record(c, r[r["query"]]) for c, r in (candidate, self.results)]
            was_blocked = not released.judge(*records, settings).passed
        row = {"change": change.__name__, "blocked": not decision.passed, "released": was_blocked}
        return row | {"seconds": seconds, "reason": decision.describe()}


@cache
def load_released_gate() -> ModuleType:
    command = ["git", "-C", str(Path(__file__).parent), "show", RELEASED_GATE]
    source = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    module = ModuleType("released_gate")
    exec(source.replace("hffsl.config", "hffsl.config.schema"), vars(module))  # noqa: S102
    return module


def run_trials(
    champion: Champion, pool: ImagePool, shots: int, seeds: range, retrain: bool
) -> Iterator[dict[str, object]]:
    """Yield a row for each kind of change and each of `seeds`. Retraining skips harmful ones."""
    similarities = champion.compute_similarities()
    sources = (pool.convert_to_jpeg, pool.noise_digests, pool.blank_digests)
    for change in ORDINARY_CHANGES if retrain else (*HARMFUL_CHANGES, *ORDINARY_CHANGES):
        for seed in seeds:
            random = np.random.default_rng([zlib.crc32(change.__name__.encode()), shots, seed])
            changes = Changes(*champion.catalog, similarities, shots, random, *sources)
            yield {"shots": shots} | champion.run_trial(change, changes, retrain)


def main(
    preset: str,
    archives: list[Path],
    class_count: Annotated[int, typer.Option("--classes")] = 25,
    shots: Annotated[str, typer.Option(help="Images per class.")] = "1,3,5,20",
    champion_count: Annotated[int, typer.Option("--champions")] = 5,
    trial_count: Annotated[int, typer.Option("--trials", help="For each champion.")] = 10,
    development: bool = False,
    retrain: bool = False,
    cache_directory: Annotated[Path | None, typer.Option("--cache")] = None,
    output_file: Annotated[Path | None, typer.Option("--output", help="A CSV of trials.")] = None,
) -> None:
    params, rows = load_preset(preset), []
    with TemporaryDirectory() as directory:
        pool = ImagePool(archives, params, cache_directory := cache_directory or Path(directory))
        development_images, test_images = split_classes(pool.images)
        images = development_images if development else test_images
        filler = development_images.iloc[: 0 if development else None]
        for shot_count in map(int, shots.split(",")):
            for index in range(champion_count):
                random = np.random.default_rng([shot_count, index])
                catalog = sample_catalog(images, filler, class_count, shot_count, random)
                champion = Champion(catalog, params, cache_directory)
                seeds = range(index * trial_count, (index + 1) * trial_count)
                rows += run_trials(champion, pool, shot_count, seeds, retrain)
                if output_file:
                    pd.DataFrame(rows).to_csv(output_file, index=False)
    trials = pd.DataFrame(rows)
    counts = trials.groupby(["change", "shots"], sort=False)[["blocked", "released"]].sum()
    cells = counts["blocked"].astype(str) + " (" + counts["released"].astype(str) + ")"
    typer.echo(
        f"Blocked of {champion_count * trial_count} (by release 0.1.0), by images per class:"
    )
    typer.echo(cells.unstack(sort=False).to_markdown())
    typer.echo(f"Seconds in the gate: {trials['seconds'].describe().round(2).to_dict()}")


if __name__ == "__main__":
    typer.run(main)

"""Runs the library's four steps for one trial, without touching the workspace's outputs.

Pretrained models and results are cached by content, so trials share their pretraining, and an
interrupted study resumes.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from hffsl.config.schema import Params, flatten_keys
from hffsl.data.annotations.resolve import resolve_layout
from hffsl.data.checks import validate_index
from hffsl.data.file_types import TEST_ROLE
from hffsl.data.index import add_ingestion_order, build_dataset_index
from hffsl.data.split import Dataset, select_pretraining_samples, split_images
from hffsl.errors import HffslError
from hffsl.evaluation.cross_validation import NO_FOLD, assign_folds
from hffsl.evaluation.evaluator import evaluate
from hffsl.evaluation.network_selection import select_network
from hffsl.inference.classifier import Classifier
from hffsl.pipeline.artifacts import open_dataset, open_images, read_optional_table
from hffsl.pipeline.checkpoints import open_checkpoint
from hffsl.pipeline.spec import STAGES
from hffsl.pipeline.stages.preflight import hash_backbone
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.finetune import finetune
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain
from hffsl.training.trainer import Curve
from hffsl.utils.files import write_atomic
from hffsl.utils.hashing import compute_digest
from hffsl.workspace.paths import Workspace

type TrialResult = dict[str, Any]
"""`metrics`, as in reports/metrics.json but with each training's time and steps, and `curves`."""


class TrialExecutor:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.fold_seed: int | None = None
        """If set, a trial cross-validates the support set of this seed, and reads no query."""
        self._indexes: dict[object, pd.DataFrame] = {}

    def get_index(self, params: Params) -> pd.DataFrame:
        """Return the validated index of data/, with its history and without test images."""
        if (key := (params.image, params.validation)) not in self._indexes:
            previous = read_optional_table(self.workspace.dataset_index)
            entries = open_images(self.workspace, params).scan_sources()
            index = build_dataset_index(resolve_layout(entries).images, previous)
            validate_index(index, params.validation, "data/")
            index = add_ingestion_order(index, previous)
            self._indexes[key] = index[index["role"] != TEST_ROLE]
        return self._indexes[key]

    def compute_key(self, index: pd.DataFrame, params: Params) -> str:
        """Return a digest of everything that the result of a trial depends on."""
        inputs = [_hash_table(index), hash_backbone(self.workspace, params)]
        settings = json.dumps([params.get_model_settings(), self.fold_seed])
        return compute_digest([*inputs, settings, STAGES["evaluate"].hash_code()])

    def run_trial(self, index: pd.DataFrame, params: Params) -> TrialResult:
        """Train and evaluate on the images in `index`."""
        key = self.compute_key(index, params)
        file = self.workspace.cache / "studies" / "trials" / f"{key}.json"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                seed = params.seed if self.fold_seed is None else self.fold_seed
                samples = split_images(index, params.split, seed)
                dataset = open_dataset(self.workspace, samples)
                write_atomic(file, json.dumps(self._compute_result(dataset, params, key)))
        return dict(json.loads(file.read_bytes()))

    def _compute_result(self, dataset: Dataset, params: Params, key: str) -> TrialResult:
        directory = self._ensure_pretrained(dataset, params)
        pretrain_curve, pretrain_cost = json.loads((directory / "training.json").read_bytes())
        pretrained = Classifier.load(directory, params.workers.device)
        pretrained, _ = select_network(pretrained, dataset, params)
        folds = [dataset] if self.fold_seed is None else _split_folds(dataset, pretrained)
        fold_metrics = []
        for number, fold in enumerate(folds):
            imprinted, start = imprint(pretrained, fold, params), time.perf_counter()
            with open_checkpoint(
                self.workspace, params, "finetune", f"{key}{number}"
            ) as checkpoint:
                finetuned, curve = finetune(imprinted, fold, params, [checkpoint])
            metrics = {"pretrain": pretrain_cost, "finetune": _measure_cost(start, curve)}
            metrics |= evaluate(imprinted, finetuned, fold, params).metrics
            del metrics["candidate"]
            fold_metrics.append(metrics)
        metrics = metrics if self.fold_seed is None else _pool_metrics(fold_metrics)
        return {"metrics": metrics, "curves": {"pretrain": pretrain_curve, "finetune": curve}}

    def _ensure_pretrained(self, dataset: Dataset, params: Params) -> Path:
        """Return a directory with the pretrained model, and its curve and cost in training.json."""
        tables = select_pretraining_samples(dataset.samples, params.pretrain.choose_epoch)
        spec = STAGES["pretrain"]
        inputs = [*map(_hash_table, tables), hash_backbone(self.workspace, params)]
        key = compute_digest([*inputs, spec.format_params(params), spec.hash_code()])
        directory = self.workspace.cache / "studies" / "pretrained" / key
        file, start = directory / "training.json", time.perf_counter()
        with FileLock(directory.with_suffix(".lock")):
            if not file.exists():
                with open_checkpoint(self.workspace, params, "pretrain", key) as checkpoint:
                    model, curve = pretrain(dataset, params, [checkpoint], self.workspace.home)
                    model.save(directory)
                write_atomic(file, json.dumps([curve, _measure_cost(start, curve)]))
        return directory


def _split_folds(dataset: Dataset, pretrained: Classifier) -> list[Dataset]:
    """Return the support set once for each fold, whose novel images are then the queries."""
    support = dataset.support_set
    folds = assign_folds(support, EmbeddingCache(dataset, pretrained.network), "upright")
    folds = folds.where(support["role"] == "novel", NO_FOLD)
    if not (numbers := sorted(set(folds) - {NO_FOLD})):
        needs = "two val classes, six base classes, or a class with two different support images"
        raise HffslError(f"tuning requires {needs}")
    return [replace(dataset, samples=support.assign(query=folds == fold)) for fold in numbers]


def _pool_metrics(fold_metrics: list[dict[str, Any]]) -> dict[str, float]:
    """Average the folds' metrics by their query counts. The result has dotted keys."""
    table = pd.DataFrame([dict(flatten_keys(metrics)) for metrics in fold_metrics], dtype=float)
    table, counts = table.dropna(axis="columns"), table["queries"]
    means = {key: round(float(counts @ table[key] / counts.sum()), 2) for key in table.columns}
    return means | {"queries": float(counts.sum())}


def _measure_cost(start_time: float, curve: Curve) -> dict[str, float]:
    seconds = round(time.perf_counter() - start_time, 1)
    return {"seconds": seconds, "steps": curve[-1]["step"] if curve else 0}


def _hash_table(table: pd.DataFrame) -> str:
    return compute_digest([pd.util.hash_pandas_object(table, index=False).to_numpy().data])

"""Evaluates the imprinted and the fine-tuned model on the queries, and selects the candidate."""

from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.config.schema import ImprintParams, Params
from hffsl.data import split
from hffsl.data.file_types import TEST_ROLE
from hffsl.evaluation.calibration import CalibrationSamples, calibrate, measure_queries
from hffsl.evaluation.cross_calibration import measure_folds
from hffsl.evaluation.cross_validation import cross_validate, find_unseen_samples, tabulate_folds
from hffsl.evaluation.gate.results import UNSCORED_RANK
from hffsl.evaluation.intervals import format_accuracy
from hffsl.inference.classifier import Classifier
from hffsl.models.calibration import Calibration
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.network import Network
from hffsl.models.reference import Summary
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import index_support, refit_model
from hffsl.training.ranking import score_nested_tasks
from hffsl.training.tasks import TaskResult, score_task, score_val_task
from hffsl.utils.text import format_percent


@dataclass(frozen=True)
class EvaluationReport:
    joint: TaskResult
    """Base and novel queries among all served classes, as in production."""
    novel: TaskResult
    """Novel queries among the novel classes, as in the paper."""
    val: TaskResult
    """Val queries among the val classes."""
    calibration: Calibration
    """Fitted on the joint task, or by cross-validation."""
    calibration_metrics: dict[str, float | None]
    confidence: "pd.Series[float]"
    """The `score` of the samples that `calibration` was fitted on, by their index."""

    @property
    def main_task(self) -> TaskResult:
        """The novel task, unless it is trivial or has no queries."""
        return self.novel if len(self.novel.queries) and len(self.novel.classes) > 1 else self.joint

    def summarize_predictions(self) -> Summary | None:
        """Return the reference for drift, or None if there are too few classes with queries."""
        if (known_kept := self.calibration_metrics["known_kept"]) is None:
            return None
        return Summary.from_scores(self.confidence.tolist(), 1 - known_kept / 100)

    def compute_selection_score(self) -> float:
        """Return the harmonic mean, over the roles, of the class-balanced joint top-1."""
        queries = self.joint.queries.assign(is_correct=self.joint.scores.ranks == 0)
        by_role = queries.groupby(["role", "label"])["is_correct"].mean().groupby("role").mean()
        return float(harmonic_mean(by_role.tolist() or [0]))

    def get_metrics(self) -> dict[str, float | None]:
        """Return the percentages of reports/metrics.json. One without queries is None."""
        is_novel, metrics = (self.joint.queries["role"] == "novel").to_numpy(), {}
        for top in (1, 5):
            metrics[f"novel_top{top}"] = self.novel.scores.compute_accuracy(top)
            metrics[f"joint_novel_top{top}"] = self.joint.scores.compute_accuracy(top, is_novel)
            metrics[f"joint_base_top{top}"] = self.joint.scores.compute_accuracy(top, ~is_novel)
            metrics[f"joint_top{top}"] = self.joint.compute_balanced_accuracy(top)
        pair = [x for role in ("novel", "base") if (x := metrics[f"joint_{role}_top1"]) is not None]
        metrics["harmonic_mean"] = harmonic_mean(pair) if len(pair) == 2 else None
        metrics |= {"val_top1": self.val.scores.compute_accuracy(), **self.calibration_metrics}
        return {key: value and round(value, 2) for key, value in metrics.items()}


def score_model(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, unknown_fraction: float
) -> EvaluationReport:
    """Score the queries of `samples`, and calibrate for `unknown_fraction` of unknown images."""
    joint, novel, embeddings = _score_served_tasks(model, cache, split.select_served(samples))
    measured = measure_queries(embeddings, joint.scores, model.head)
    calibration = _calibrate_model(model, measured, joint.queries.index, unknown_fraction)
    return EvaluationReport(joint, novel, score_val_task(model, cache, samples), *calibration)


def _calibrate_model(
    model: Classifier, measured: CalibrationSamples, index: pd.Index, unknown_fraction: float
) -> tuple[Calibration, dict[str, float | None], "pd.Series[float]"]:
    """Return the last fields of a report. `index` is that of the samples that were `measured`."""
    result = calibrate(measured, model.head, model.calibration.scale, unknown_fraction)
    return result.calibration, result.metrics, pd.Series(result.confidence, index).dropna()


def _score_served_tasks(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame
) -> tuple[TaskResult, TaskResult, Tensor]:
    """Return the joint task, the novel task, and the embeddings of the joint task's queries."""
    novel = samples[samples["role"] == "novel"]
    indices = np.sort(split.get_class_indices(novel.drop_duplicates("label"), model.classes))
    classes = [model.classes[index] for index in indices]
    if len(classes) == len(model.classes):
        joint, embeddings = score_task(model, cache, samples)
        return joint, joint, embeddings
    if not isinstance(model.head, CosineHead):  # A baseline's scores depend on the other classes.
        novel_model = replace(
            model, head=model.head.select_classes(indices.tolist()), classes=classes
        )
        joint, embeddings = score_task(model, cache, samples)
        return joint, score_task(novel_model, cache, novel)[0], embeddings
    queries = samples[samples["query"]]
    embeddings = cache.embed(queries, model.transform)
    labels = torch.tensor(split.get_class_indices(queries, model.classes))
    class_sets = [np.arange(len(model.classes)), indices]
    joint_scores, novel_scores = score_nested_tasks(embeddings, labels, model.head, class_sets)
    novel_task = TaskResult(novel[novel["query"]], classes, novel_scores)
    return TaskResult(queries, model.classes, joint_scores), novel_task, embeddings


class Evaluation(NamedTuple):
    model: Classifier
    """The calibrated candidate."""
    selected: str
    reports: dict[str, EvaluationReport]
    """For "imprinted" and "finetuned", one of which is `selected`."""
    metrics: dict[str, Any]
    """The content of reports/metrics.json."""
    results: pd.DataFrame
    """The result of `tabulate_results`, for the promotion gate."""
    caches: dict[Network, EmbeddingCache]
    """For the networks of both models."""

    def describe(self) -> str:
        """Return a one-line summary."""
        tasks = {name: report.main_task for name, report in self.reports.items()}
        top1 = [f"{k} {format_percent(v.scores.compute_accuracy())}" for k, v in tasks.items()]
        task = tasks[self.selected]
        accuracy = format_accuracy(task.scores.compute_accuracy(), task.queries["digest"].nunique())
        if validation := self.metrics.get("cross_validation"):
            accuracy = format_accuracy(validation["top1"], validation["images"])
            accuracy += ", cross-validated"
        if test := self.metrics.get("test"):
            accuracy += f"; test top-1 {format_accuracy(test['top1'], test['images'])}"
        comparison = f"{len(task.classes):,}-way top-1: {', '.join(top1)}"
        return f"{comparison}; the candidate is the {self.selected} model; top-1 {accuracy}"


def evaluate(
    imprinted: Classifier, finetuned: Classifier, dataset: split.Dataset, params: Params
) -> Evaluation:
    """Score both models on the queries of `dataset`, and calibrate the better one.

    With `split.shots: all`, the candidate is then refitted on the queries too.
    """
    models, samples = {"imprinted": imprinted, "finetuned": finetuned}, dataset.samples
    caches = {net: EmbeddingCache(dataset, net) for net in {imprinted.network, finetuned.network}}
    fraction = params.evaluate.unknown_share
    reports = {k: score_model(m, caches[m.network], samples, fraction) for k, m in models.items()}
    # The first name wins a tie: the imprinted model, unless fine-tuning is the main training.
    is_main_training = params.finetune.tune == "network" and split.is_mostly_novel(samples)
    names = reversed(models) if is_main_training and not params.pretrain.pretrained else models
    selected = max(names, key=lambda name: reports[name].compute_selection_score())
    model, served = models[selected], split.select_served(samples)
    cache, is_network_tuned = caches[model.network], model.network is not imprinted.network
    is_unseen = find_unseen_samples(served, params, is_network_tuned)
    folds = cross_validate(model, cache, served, is_unseen, params.imprint)
    validated = tabulate_folds(folds)
    if folds and params.imprint.whiten:
        measured = measure_folds(model, cache, served, folds, params.imprint)
        calibration = _calibrate_model(model, measured, validated.index, fraction)
        for name, report in reports.items():
            if models[name].network is model.network:
                reports[name] = EvaluationReport(
                    report.joint, report.novel, report.val, *calibration
                )
    model = replace(model, calibration=reports[selected].calibration)
    if params.split.shots == "all":
        model = refit_on_all_samples(model, cache, samples, params.imprint)
    model.reference = reports[selected].summarize_predictions()
    imprinted_samples = served if params.split.shots == "all" else split.select_support(served)
    model.support_index = index_support(model, cache, imprinted_samples, dataset)
    metrics: dict[str, Any] = {
        "classes": split.count_classes(samples),
        "queries": len(reports[selected].novel.queries),
    }
    metrics |= {name: report.get_metrics() for name, report in reports.items()}
    if len(ranks := validated["rank"]):
        image_count = served["digest"][ranks.index].nunique()
        metrics["cross_validation"] = _summarize_ranks(ranks, image_count)
    test = samples[(samples["role"] == TEST_ROLE) & samples["label"].isin(model.classes)]
    if len(test):
        ranks = pd.Series(score_task(model, cache, test)[0].scores.ranks)
        metrics["test"] = _summarize_ranks(ranks, len(test))
    results = tabulate_results(served, reports[selected].joint, validated)
    return Evaluation(model, selected, reports, metrics | {"candidate": selected}, results, caches)


def _summarize_ranks(ranks: "pd.Series[int]", image_count: int) -> dict[str, float]:
    accuracies = {f"top{top}": round(100 * float((ranks < top).mean()), 2) for top in (1, 5)}
    return accuracies | {"images": image_count}


def tabulate_results(
    samples: pd.DataFrame, task: TaskResult, validated: pd.DataFrame
) -> pd.DataFrame:
    """Return the served `samples` with `rank` and `beaten_by`.

    A query has its result from `task`, and a support image that from the cross-validation
    `validated`. Any other has UNSCORED_RANK.
    """
    ranks = pd.concat([task.tabulate_ranks(), validated[~samples["query"][validated.index]]])
    return samples.join(ranks).fillna({"rank": UNSCORED_RANK}).astype({"rank": int})


def refit_on_all_samples(
    model: Classifier, cache: EmbeddingCache, samples: pd.DataFrame, params: ImprintParams
) -> Classifier:
    """Return `model` imprinted from all served `samples`, plus what training added to the means."""
    samples = split.select_served(samples)
    if not isinstance(head := model.head, CosineHead):
        return refit_model(model, cache, samples, params)
    residuals, support = head.weights / head.get_norm_scales(), split.select_support(samples)
    residuals -= normalize(cache.sum_by_class(support, model.classes, model.transform)).numpy()
    params = params.model_copy(update={"balance": False, "hubs": 0})
    model = refit_model(replace(model, head=replace(head, balance=0)), cache, samples, params)
    means = replace(cast("CosineHead", model.head), balance=head.balance)
    return replace(model, head=means.replace_directions(residuals + means.weights))

"""Training time to the paper's Omniglot accuracy: hffsl and its peers, in turn, on this machine.

All train on the same base images, and are scored by class means on the same queries. The time is
the CPU time of one thread, from decoded images to a trained network. hffsl's step count increases
until it reaches the paper's accuracy; then each peer gets 50 times that time.

Usage: python benchmarks/race.py run OMNIGLOT_ARCHIVES
       python benchmarks/race.py tune OMNIGLOT_ARCHIVES cosface lr=0.001,0.003 --seconds 60
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import torch
import typer
from omniglot_index import OmniglotIndex
from peers import IMAGE_SIZE, PEERS, LabeledImages, measure_resnet50_throughput, seed_peers

from hffsl.config.io import apply_overrides, load_preset, parse_grid_axis
from hffsl.data.split import Dataset, get_class_indices, get_class_names, select_support
from hffsl.imaging.decode import Preprocessing
from hffsl.studies.definitions.comparison import PUBLISHED
from hffsl.studies.search import create_validation_split
from hffsl.studies.tables import format_mean_and_std
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain
from hffsl.training.tasks import score_task
from hffsl.utils.environment import apply_environment_defaults, configure_allocator

PARAMS = load_preset("omniglot-quick")
PUBLISHED_TOP1 = PUBLISHED.loc["HF-FSL", "Paper: Omniglot"]

app = typer.Typer(add_completion=False)


class TrialResult(NamedTuple):
    seconds: float
    image_count: int
    top1: float


@contextmanager
def open_index(archive_directory: Path) -> Iterator[OmniglotIndex]:
    """Yield the index of the archives in `archive_directory`, with temporary caches."""
    apply_environment_defaults()
    configure_allocator()  # As in every hffsl command. It speeds up the peers too.
    torch.set_num_threads(1)
    with TemporaryDirectory() as directory:
        yield OmniglotIndex.build(archive_directory, Path(directory), PARAMS)


def run_hffsl(index: OmniglotIndex, step_count: int, seed: int) -> TrialResult:
    """Pretrain for `step_count` steps, and score the imprinted novel classes."""
    overrides = {"seed": seed, "pretrain.max_steps": step_count, "pretrain.epochs": step_count}
    params = apply_overrides(PARAMS, overrides)
    dataset = index.create_dataset(params)
    start_time = time.process_time()
    pretrained = pretrain(dataset, params).model
    seconds = time.process_time() - start_time
    novel = replace(dataset, samples=select_role(dataset, "novel"))
    model = imprint(replace(pretrained, classes=[]), novel, params)
    task, _ = score_task(model, EmbeddingCache(novel, model.network), novel.samples)
    image_count = step_count * params.pretrain.batch_size
    return TrialResult(seconds, image_count, task.scores.compute_accuracy())


def run_peer(
    index: OmniglotIndex, name: str, seconds: float, seed: int, **settings: float
) -> TrialResult:
    """Train the peer `name` with `settings` for `seconds`, and score the novel classes."""
    dataset = index.create_dataset(apply_overrides(PARAMS, {"seed": seed}))
    base, novel = select_support(select_role(dataset, "base")), select_role(dataset, "novel")
    seed_peers(seed)
    peer = PEERS[name](load_images(dataset, base, get_class_names(base)), seconds, **settings)
    support = load_images(dataset, select_support(novel), get_class_names(novel))
    queries = load_images(dataset, novel[novel["query"]], get_class_names(novel))
    is_correct = peer.classify(support, queries.pixels) == queries.labels
    return TrialResult(seconds, peer.image_count, 100 * is_correct.float().mean().item())


def select_role(dataset: Dataset, role: str) -> pd.DataFrame:
    """Return the samples of `dataset` whose class has `role`."""
    return dataset.samples[dataset.samples["role"] == role]


def load_images(dataset: Dataset, samples: pd.DataFrame, classes: list[str]) -> LabeledImages:
    """Return `samples` as the peers' input, labeled with their indices in `classes`."""
    cache = dataset.open_images(Preprocessing(IMAGE_SIZE, color=False, fit="pad"))
    pixels = torch.from_numpy(np.stack(cache.get_thumbnails(samples))).permute(0, 3, 1, 2)
    labels = torch.tensor(get_class_indices(samples, classes))
    return LabeledImages((1 - pixels / 255).clone(memory_format=torch.contiguous_format), labels)


def search_budgets(
    name: str, run_trial: Callable[[float, int], TrialResult], budgets: list[float], seed_count: int
) -> TrialResult:
    """Return the mean result at the first of `budgets` that reaches PUBLISHED_TOP1, or the last."""
    for budget in budgets:
        trials = [run_trial(budget, seed) for seed in range(seed_count)]
        result = TrialResult(*map(mean, zip(*trials, strict=True)))
        top1 = format_mean_and_std(pd.Series([trial.top1 for trial in trials]))
        typer.echo(
            f"{name:<13} {result.seconds:7.1f} s {result.image_count:10,.0f} images "
            f"{result.image_count / result.seconds:7,.0f} images/s   top-1 {top1}"
        )
        if result.top1 >= PUBLISHED_TOP1:
            break
    return result


def format_summary(name: str, result: TrialResult, hffsl_seconds: float) -> str:
    """Return a line that compares `result` with PUBLISHED_TOP1 and with `hffsl_seconds`."""
    relation = "reaches" if result.top1 >= PUBLISHED_TOP1 else f"is at {result.top1:.2f}, below"
    duration = f"{result.seconds:.1f} s: {result.seconds / hffsl_seconds:.0f} times hffsl's time"
    return f"{name} {relation} {PUBLISHED_TOP1} in {duration}"


@app.command("run")
def compare_methods(
    archive_directory: Path,
    seed_count: Annotated[int, typer.Option("--seeds")] = 3,
    steps: Annotated[
        str, typer.Option(help="hffsl's step counts.")
    ] = "250,300,350,400,500,600,800",
    multiples: Annotated[str, typer.Option(help="Of hffsl's time, for the peers.")] = "50",
    peers: str = ",".join(PEERS),
) -> None:
    """Measure the training time of hffsl and of each peer."""
    with open_index(archive_directory) as index:
        run_hffsl(index, 2, seed=0)  # torch's optimizers take seconds to import on first use.
        step_counts = [*map(int, steps.split(","))]
        reference = search_budgets("hffsl", partial(run_hffsl, index), step_counts, seed_count)
        budgets = [float(multiple) * reference.seconds for multiple in multiples.split(",")]
        results = {"hffsl": reference} | {
            name: search_budgets(name, partial(run_peer, index, name), budgets, seed_count)
            for name in peers.split(",")
        }
    typer.echo()
    for name, result in results.items():
        typer.echo(format_summary(name, result, reference.seconds))
    throughput = measure_resnet50_throughput()
    ratio = reference.image_count / reference.seconds / throughput
    typer.echo(f"ResNet-50 trains on {throughput:,.0f} images/s; hffsl on {ratio:.0f} times that")


@app.command("tune")
def tune_peer(archive_directory: Path, peer: str, axes: list[str], seconds: float = 60) -> None:
    """Try a peer's settings, as KEY=A,B, on the base alphabets that `hffsl tune` holds out."""
    grid = dict(map(parse_grid_axis, axes))
    with open_index(archive_directory) as index:
        validation_index = index._replace(images=create_validation_split(index.images))
        for values in product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            result = run_peer(validation_index, peer, seconds, seed=0, **settings)
            typer.echo(f"{settings}: top-1 {result.top1:.2f} after {result.image_count:,} images")


if __name__ == "__main__":
    app()

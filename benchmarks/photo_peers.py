"""`photos` beside what a practitioner would write, on the draws of photos.py.

The times are those of the first draw. They include decoding, and loading the pretrained weights.
The two classifiers on DINOv2 share their features, and so their times.

Usage: python benchmarks/photo_peers.py SUPPORT QUERIES [--seeds 3] [--cache EMPTY_DIRECTORY]
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import timm
import torch
import typer
from measure import time_call
from photos import find_images, get_labels, predict_queries, sample_support, train_model
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn
from torchvision import transforms

from hffsl.studies.tables import format_markdown, format_mean_and_std
from hffsl.utils.environment import apply_environment_defaults, configure_allocator

type Predict = Callable[[list[Path]], np.ndarray]

SIZE, BATCH_SIZE, EPOCH_COUNT = 224, 16, 6
TIMED_QUERY_COUNT = 96
TO_TENSOR = [
    transforms.ToTensor(),
    transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
]
CENTER_CROP = transforms.Compose([transforms.Resize(SIZE), transforms.CenterCrop(SIZE), *TO_TENSOR])
AUGMENT = transforms.Compose([
    transforms.RandomResizedCrop(SIZE, (0.25, 1)),
    transforms.RandomHorizontalFlip(),
    transforms.ColorJitter(0.3, 0.3),
    *TO_TENSOR,
])  # fmt: skip

_features_by_file: dict[Path, np.ndarray] = {}


def load_batch(files: list[Path], transform: transforms.Compose) -> Tensor:
    images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    return images.contiguous(memory_format=torch.channels_last)


@torch.inference_mode()
def run_network(network: nn.Module, files: list[Path]) -> Tensor:
    batches = (files[start : start + BATCH_SIZE] for start in range(0, len(files), BATCH_SIZE))
    return torch.cat([network.eval()(load_batch(batch, CENTER_CROP)) for batch in batches])


@cache
def load_dinov2() -> nn.Module:
    return timm.create_model("vit_base_patch14_dinov2.lvd142m", True, img_size=SIZE, num_classes=0)


def embed_files(files: list[Path]) -> np.ndarray:
    """Return L2-normalized DINOv2 features. Each file is embedded once."""
    if missing := [file for file in files if file not in _features_by_file]:
        features = nn.functional.normalize(run_network(load_dinov2(), missing)).numpy()
        _features_by_file.update(zip(missing, features, strict=True))
    return np.stack([_features_by_file[file] for file in files])


def fit_on_dinov2(files: list[Path], labels: list[str]) -> dict[str, Predict]:
    """Each estimator's setting is chosen by cross-validation."""
    neighbors = KNeighborsClassifier(weights="distance")
    estimators = {
        "Logistic regression": GridSearchCV(LogisticRegression(), {"C": [1, 10, 100, 1000]}),
        "Nearest neighbors": GridSearchCV(neighbors, {"n_neighbors": [1, 3, 5]}),
    }

    def predict(estimator: GridSearchCV, queries: list[Path]) -> np.ndarray:
        return estimator.predict(embed_files(queries))

    return {
        f"{name} on DINOv2-B": partial(predict, estimator.fit(embed_files(files), labels))
        for name, estimator in estimators.items()
    }


def finetune_convnext(files: list[Path], labels: list[str]) -> dict[str, Predict]:
    """Train the last stage and a new head, with the other stages frozen."""
    classes, targets = np.unique(labels, return_inverse=True)
    network = timm.create_model("convnext_tiny.fb_in22k", True, num_classes=len(classes))
    network.to(memory_format=torch.channels_last).requires_grad_(False).train()
    parts = [network.stages[-1].requires_grad_(), network.head.requires_grad_()]
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in parts])
    batches = [x for _ in range(EPOCH_COUNT) for x in torch.randperm(len(files)).split(BATCH_SIZE)]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [3e-4, 3e-3], len(batches))
    for rows in batches:
        logits = network(load_batch([files[row] for row in rows], AUGMENT))
        loss = nn.functional.cross_entropy(logits, torch.tensor(targets)[rows], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def predict(queries: list[Path]) -> np.ndarray:
        return classes[run_network(network, queries).argmax(dim=1).numpy()]

    return {"Fine-tuned ConvNeXt-Tiny": predict}


def main(
    support_directory: Path,
    query_directory: Path,
    seed_count: Annotated[int, typer.Option("--seeds")] = 3,
    cache_directory: Annotated[Path | None, typer.Option("--cache")] = None,
) -> None:
    apply_environment_defaults()
    configure_allocator()
    queries = [query_directory / file for file in find_images(query_directory)]
    expected, rows = np.array(get_labels(find_images(query_directory))), []

    def record(method: str, top1: float, training_seconds: float, predict_seconds: float) -> None:
        speed = TIMED_QUERY_COUNT / predict_seconds
        rows.append((method, 100 * top1, round(training_seconds), round(speed, 1)))
        typer.echo(f"{method}: top-1 {top1:.2%}")

    with TemporaryDirectory() as temporary_directory:
        cache_directory = (cache_directory or Path(temporary_directory)).resolve()
        for seed in range(seed_count):
            support = sample_support(support_directory, seed)
            model, seconds = train_model(support_directory, support, seed, cache_directory)
            predict_seconds, _ = time_call(model.predict, queries[:TIMED_QUERY_COUNT])
            predictions = predict_queries(model, query_directory, cache_directory)
            record("hffsl", predictions["is_correct"].mean(), seconds, predict_seconds)
            for fit in (fit_on_dinov2, finetune_convnext):
                torch.manual_seed(seed)
                files = [support_directory / file for file in support]
                seconds, peers = time_call(fit, files, get_labels(support))
                predict_seconds, _ = time_call(
                    next(iter(peers.values())), queries[:TIMED_QUERY_COUNT]
                )
                for name, predict in peers.items():
                    record(name, (predict(queries) == expected).mean(), seconds, predict_seconds)
    table = pd.DataFrame(rows, columns=["Method", "Top-1", "Training (s)", "Images/s"])
    summaries = {"Top-1": format_mean_and_std, "Training (s)": "first", "Images/s": "first"}
    typer.echo(format_markdown(table.groupby("Method", sort=False).agg(summaries).reset_index()))


if __name__ == "__main__":
    typer.run(main)

"""Images per second from files: hffsl against a plain torchvision DataLoader and eager PyTorch.

Both use the same network, views and class weights. An image's class is its directory's path.

Usage: python benchmarks/prediction.py MODEL_DIRECTORY IMAGE_DIRECTORY [--images N]
"""

import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from measure import time_call
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import IMG_EXTENSIONS, default_loader
from torchvision.transforms.functional import to_tensor

import hffsl
from hffsl.imaging.foreground import crop_to_foreground
from hffsl.inference.classifier import Classifier
from hffsl.models.torch_network import TorchNetwork


class FileDataset(Dataset):
    """Decodes and normalizes `files` with torchvision, for `network`."""

    def __init__(self, files: list[Path], network: TorchNetwork) -> None:
        preprocessing = network.preprocessing
        resize = transforms.Resize(preprocessing.size, transforms.InterpolationMode.BICUBIC)
        square = transforms.Compose([resize, transforms.CenterCrop(preprocessing.size)])
        # torchvision has no equivalent.
        if preprocessing.fit == "stretch":
            square = transforms.Resize((preprocessing.size,) * 2, resize.interpolation)
        foreground_crop = partial(crop_to_foreground, size=preprocessing.size)
        modes = preprocessing.resize_modes
        self.crops = [foreground_crop if mode == "ink" else square for mode in modes]
        self.files, self.color_mode = files, "RGB" if preprocessing.color else "L"
        statistics = (values.flatten() / 255 for values in (network.mean, network.std))
        self.normalize = transforms.Normalize(*statistics)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        image = default_loader(str(self.files[index])).convert(self.color_mode)
        return self.normalize(torch.cat([to_tensor(crop(image)) for crop in self.crops]))


def create_baseline(
    model: Classifier, worker_count: int, memory_format: torch.memory_format
) -> Callable[[list[Path]], list[str]]:
    """Return a function from files to the labels that `model` predicts in eager PyTorch."""
    network = TorchNetwork.from_network(model.network).to(memory_format=memory_format)
    batch_size = 256 if network.preprocessing.size < 100 else 16
    # The default start method, forkserver, would add the import of torch to the baseline's time.
    start_method = "fork" if worker_count else None
    loader_options = {"num_workers": worker_count, "multiprocessing_context": start_method}

    def embed_view(images: Tensor, transform: int) -> Tensor:
        rotated = images.rot90(transform % 4, (2, 3))
        view = rotated.flip(3) if transform >= 4 else rotated
        return network.projection(network.backbone(view.contiguous(memory_format=memory_format)))

    @torch.inference_mode()
    def predict_labels(files: list[Path]) -> list[str]:
        labels = []
        for images in DataLoader(FileDataset(files, network), batch_size, **loader_options):
            views = [embed_view(images, t) for t in model.transform.dihedral_transforms]
            cosines = model.head.score(model.transform(torch.stack(views, dim=1)))
            indices = (model.calibration.scale * cosines).softmax(dim=1).topk(5).indices[:, 0]
            labels += [model.classes[index] for index in indices.tolist()]
        return labels

    return predict_labels


def main(
    model_directory: Path,
    image_directory: Path,
    image_count: Annotated[int, typer.Option("--images")] = 10000,
    repeat_count: Annotated[int, typer.Option("--repeats")] = 3,
) -> None:
    model = hffsl.load(model_directory)
    files = sorted(file for file in image_directory.rglob("*") if file.suffix in IMG_EXTENSIONS)
    files = random.Random(0).sample(files, min(image_count, len(files)))  # noqa: S311
    true_labels = [file.parent.relative_to(image_directory).as_posix() for file in files]
    cores = os.cpu_count() or 1
    predictors = {
        "hffsl": lambda files: [prediction.label for prediction in model.predict(files)],
        "plain": create_baseline(model, 0, torch.contiguous_format),
        f"plain, {cores} workers": create_baseline(model, cores, torch.contiguous_format),
        f"plain, {cores} workers, channels-last": create_baseline(
            model, cores, torch.channels_last
        ),
    }
    timings = {name: [] for name in predictors}
    for _ in range(repeat_count):
        for name, predict_labels in predictors.items():
            timings[name].append(time_call(predict_labels, files))

    hffsl_seconds, hffsl_labels = min(timings["hffsl"])
    for name, runs in timings.items():
        seconds, labels = min(runs)
        typer.echo(
            f"{name:<34} {len(files) / seconds:8.2f} images/s  "
            f"hffsl {seconds / hffsl_seconds:5.2f}x  "
            f"top-1 {compute_agreement(labels, true_labels):.2f}%  "
            f"agreement with hffsl {compute_agreement(labels, hffsl_labels):.2f}%"
        )


def compute_agreement(labels: list[str], reference: list[str]) -> float:
    """Return the percentage of `labels` that equal the entry of `reference` at the same index."""
    return 100 * sum(a == b for a, b in zip(labels, reference, strict=True)) / len(labels)


if __name__ == "__main__":
    typer.run(main)

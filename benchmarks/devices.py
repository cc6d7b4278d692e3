"""Time of each training step and of prediction on Omniglot, on each device of one machine.

It needs no DVC, MLflow, Prefect or Great Expectations, so that it runs on a bare GPU host.

Usage: python benchmarks/devices.py OMNIGLOT_ARCHIVES [--preset omniglot] [--devices cuda,cpu]
"""

import json
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from measure import time_call
from omniglot_index import OmniglotIndex

from hffsl.config.io import apply_overrides, load_preset
from hffsl.config.schema import Params
from hffsl.data.discovery import walk_images
from hffsl.data.split import Dataset
from hffsl.evaluation.evaluator import evaluate
from hffsl.training.finetune import finetune
from hffsl.training.imprint import imprint
from hffsl.training.pretrain import pretrain
from hffsl.utils.environment import apply_environment_defaults, configure_allocator

PREDICTED_IMAGE_COUNT = 10_000


def measure_device(dataset: Dataset, images: list[bytes], params: Params) -> dict[str, float]:
    """Return the seconds of each step and of predicting `images`, and the fine-tuned top-1."""
    results = {}
    results["pretrain (s)"], (pretrained, _) = time_call(pretrain, dataset, params)
    results["imprint (s)"], imprinted = time_call(imprint, pretrained, dataset, params)
    results["finetune (s)"], (finetuned, _) = time_call(finetune, imprinted, dataset, params)
    results["evaluate (s)"], evaluation = time_call(evaluate, imprinted, finetuned, dataset, params)
    evaluation.model.predict(images[:1])  # Warm-up.
    results[f"predict {len(images):,} images (s)"], _ = time_call(evaluation.model.predict, images)
    return results | {"novel top-1 (%)": evaluation.metrics["finetuned"]["novel_top1"]}


def main(archive_directory: Path, preset: str = "omniglot", devices: str = "cuda,cpu") -> None:
    apply_environment_defaults()
    configure_allocator()
    params = load_preset(preset)
    with TemporaryDirectory() as directory:
        index = OmniglotIndex.build(archive_directory, Path(directory), params)
        dataset = index.create_dataset(params)
        files = walk_images(index.directory / "data/novel", "novel")
        images = [file.content for file in islice(files, PREDICTED_IMAGE_COUNT)]
        for device in devices.split(","):
            device_params = apply_overrides(params, {"workers.device": device})
            results = measure_device(dataset, images, device_params)
            typer.echo(f"{preset} on {device}: {json.dumps(results, default=float)}")


if __name__ == "__main__":
    typer.run(main)

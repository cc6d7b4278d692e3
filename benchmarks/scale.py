"""Each stage's time and memory, and the latency of a warm prediction, at a large class count.

Each class has five synthetic drawings. The preset is `drawings`, with one resize mode, and only the
class weights are fine-tuned. The network is pretrained on 500 additional classes.

Usage: python benchmarks/scale.py NEW_DIRECTORY [--classes 100000]
"""

from pathlib import Path
from statistics import median
from typing import Annotated

import typer
from measure import measure_command, time_call, update_params
from synthetic import generate_class_files, render_drawing, write_directory, write_zip

import hffsl
from hffsl.pipeline.spec import STAGES

BASE_CLASS_COUNT = 500
IMAGES_PER_CLASS = 5
QUERY_COUNT = 1000
OVERRIDES = {"image.fit": "pad", "pretrain.max_steps": 300, "finetune.tune": "weights"}


def create_scale_workspace(directory: Path, class_count: int, images_per_class: int) -> None:
    """Create a workspace of `class_count` novel classes in `directory`."""
    base, novel = range(class_count, class_count + BASE_CLASS_COUNT), range(class_count)
    write_zip(directory / "data/base/base.zip", generate_class_files(base, 20))
    write_zip(directory / "data/novel/novel.zip", generate_class_files(novel, images_per_class))
    measure_command(directory, "hffsl", "init", ".", "--preset", "drawings")
    update_params(directory, OVERRIDES)


def main(directory: Path, class_count: Annotated[int, typer.Option("--classes")] = 100_000) -> None:
    create_scale_workspace(directory, class_count, IMAGES_PER_CLASS)

    def report_command(name: str, image_count: int, *command: str) -> None:
        seconds, gigabytes, output = measure_command(directory, *command)
        summary = [line for line in output.splitlines() if line.startswith(f"{name}: ")][-1:]
        rate = f"{1000 * seconds / image_count:7.3f} ms/image"
        typer.echo(f"{name:<9} {seconds:6.1f} s {rate} {gigabytes:5.2f} GB  {''.join(summary)}")

    for stage in STAGES:
        # Outside of DVC a stage uses no stage server, so its memory is measured.
        report_command(stage, IMAGES_PER_CLASS * class_count, "hffsl", "stage", stage)
    queries = [
        render_drawing(index % class_count, IMAGES_PER_CLASS + index // class_count)
        for index in range(QUERY_COUNT)
    ]
    write_directory(directory / "queries", ((f"{i}.png", query) for i, query in enumerate(queries)))
    report_command("predict", QUERY_COUNT, "hffsl", "predict", "queries", "--format", "jsonl")

    model = hffsl.load(directory / "artifacts/candidate")
    latencies = sorted(1000 * time_call(model.predict, image)[0] for image in queries[:200])
    p50, p95 = median(latencies), latencies[int(0.95 * len(latencies))]
    typer.echo(f"one warm prediction: median {p50:.1f} ms, 95th percentile {p95:.1f} ms")


if __name__ == "__main__":
    typer.run(main)

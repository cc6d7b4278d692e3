"""The time and memory of `hffsl audit` from cached embeddings, on synthetic drawings.

Usage: python benchmarks/audit_scale.py NEW_DIRECTORY [--images 100000]
"""

import shutil
from pathlib import Path
from typing import Annotated

import typer
from measure import measure_command
from scale import IMAGES_PER_CLASS, create_scale_workspace


def main(directory: Path, image_count: Annotated[int, typer.Option("--images")] = 100_000) -> None:
    create_scale_workspace(directory, image_count // IMAGES_PER_CLASS, IMAGES_PER_CLASS)
    measure_command(directory, "dvc", "repro", "imprint")
    measure_command(directory, "hffsl", "audit")  # It embeds the queries.
    for name in ("quality", "comparisons"):
        shutil.rmtree(directory / ".cache" / name)
    for condition in ("only the embeddings", "also the pixel checks"):
        seconds, gigabytes, output = measure_command(directory, "hffsl", "audit")
        summary = output.splitlines()[-1]
        typer.echo(f"with {condition} cached: {seconds:.1f} s, {gigabytes:.2f} GB; {summary}")


if __name__ == "__main__":
    typer.run(main)

"""Whether every interface gives the champion's predictions, each in batches of another size.

Usage, in a workspace: python benchmarks/agreement.py IMAGE_DIRECTORY [--images 1000]
"""

import json
import random
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import httpx
import pandas as pd
import typer
from measure import measure_command, start_server
from photos import find_images

import hffsl
from hffsl.inference.results import Row, to_row
from hffsl.utils.environment import apply_environment_defaults

FILES_PER_REQUEST = 7


def predict_over_http(files: list[Path]) -> list[Row]:
    """Return the rows of `hffsl serve` for `files`."""
    with start_server(Path()) as url, httpx.Client(base_url=url, timeout=60) as client:
        responses = [
            client.post("/predict", files=[("files", file.read_bytes()) for file in batch]).json()
            for batch in batched(files, FILES_PER_REQUEST, strict=False)
        ]
    return [*chain.from_iterable(response["predictions"] for response in responses)]


def predict_with_export(files: list[Path]) -> dict[str, list[Row]]:
    """Return the rows of the exported pyfunc and of the exported graph for `files`."""
    import mlflow.pyfunc

    with TemporaryDirectory() as directory:
        measure_command(Path(), "hffsl", "export", directory, "--onnx")
        images = pd.DataFrame({"image": [file.read_bytes() for file in files]})
        table = mlflow.pyfunc.load_model(directory).predict(images)
        predictions = hffsl.load_onnx(Path(directory, "model.onnx")).predict(files[::-1])[::-1]
    return {"pyfunc": table.to_dict("records"), "ONNX": [*map(to_row, predictions)]}


def main(
    image_directory: Path, image_count: Annotated[int, typer.Option("--images")] = 1000
) -> None:
    apply_environment_defaults()
    files = [image_directory / file for file in find_images(image_directory)]
    files = random.Random(0).sample(files, min(image_count, len(files)))  # noqa: S311
    output = measure_command(Path(), "hffsl", "predict", "--format", "jsonl", *files).output
    results = {"command line": [*map(json.loads, output.splitlines())]}
    results |= {"HTTP": predict_over_http(files), **predict_with_export(files)}
    expected = pd.DataFrame(map(to_row, hffsl.load().predict(files)))
    for name, rows in results.items():
        actual, columns = pd.DataFrame(rows), ["label", "known"]
        count = (actual[columns] == expected[columns]).all(axis="columns").sum()
        difference = (actual["score"] - expected["score"]).abs().max()
        typer.echo(
            f"{name}: {count:,} of {len(files):,} as in Python; score within {difference:.1g}"
        )


if __name__ == "__main__":
    typer.run(main)

"""The seconds of each feature through each interface, at a small and at a large class count.

The images are synthetic drawings, six per class, and a fifth of the classes are base classes.
Training is limited to a few steps: its time depends on the step count, and race.py measures it.

--baseline names a checkout of another commit, installed in its .venv. The groups of targets.py then
run on both, and the table has the ratios. The group `photos` needs --photos, a directory with
train/ and test/.

Usage: python benchmarks/features.py [--baseline CHECKOUT] [--photos DIRECTORY]
           [--sizes 50,10000]
           [--only arrivals,prediction,photos,evaluation,interfaces,sources,studies]
"""

import time
from functools import partial
from itertools import batched, product
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pandas as pd
import synthetic
import targets
import typer
from measure import CHECKOUT, THIS_CHECKOUT, measure_command, start_server, time_call
from synthetic import generate_class_files, render_drawing, write_directory, write_tar, write_zip
from targets import IMAGES_PER_CLASS, NEW_CLASS_COUNT, Timings, create_workspace, time_command

import hffsl
from hffsl.studies.catalog import STUDIES
from hffsl.studies.tables import format_markdown

FILES_PER_REQUEST = 100
DEFAULT_SIZES = {
    "prediction": "50,2000",
    "photos": "12,76",
    "evaluation": "10000,100000",
    "studies": "50,1000",
}


def time_interfaces(directory: Path, class_count: int) -> Timings:
    """Time export and prediction in a new workspace in `directory`."""
    create_workspace(directory, class_count)
    measure_command(directory, "dvc", "repro")
    yield time_command(directory, "dvc repro", ", idle")
    queries = [render_drawing(label, IMAGES_PER_CLASS) for label in range(class_count)]
    write_directory(directory / "all", ((f"{i}.png", query) for i, query in enumerate(queries)))
    yield time_command(directory, "hffsl predict all/0.png")
    yield time_command(directory, "hffsl export model --onnx")
    yield time_command(directory, "hffsl predict all --format csv")
    yield time_command(directory, "hffsl predict all --format csv --model model/model.onnx")
    yield from time_python_api(directory / "model", queries)
    yield from time_http_api(directory, queries)


def time_python_api(model_directory: Path, images: list[bytes]) -> Timings:
    """Time the export in `model_directory` on `images`, with both backends."""
    model, onnx_model = hffsl.load(model_directory), hffsl.load_onnx(model_directory / "model.onnx")
    for name, predictor in (("Python", model), ("ONNX", onnx_model)):
        yield f"{name}: all images", time_call(predictor.predict, images)[0]
        yield f"{name}: one image", time_call(predictor.predict, images[0])[0]
    classes = {f"new {index}": images[index : index + 5] for index in range(NEW_CLASS_COUNT)}
    yield f"Python: `add_classes`, {NEW_CLASS_COUNT}", time_call(model.add_classes, classes)[0]


def time_http_api(directory: Path, images: list[bytes]) -> Timings:
    """Time `hffsl serve` in the workspace `directory` on `images`."""
    start_time = time.perf_counter()
    with start_server(directory) as url, httpx.Client(base_url=url, timeout=60) as client:

        def post_images(contents: list[bytes]) -> None:
            for batch in batched(contents, FILES_PER_REQUEST, strict=False):
                files = [("files", content) for content in batch]
                client.post("/predict", files=files).raise_for_status()

        post_images(images[:1])
        yield "`hffsl serve`, to the first response", time.perf_counter() - start_time
        seconds, _ = time_call(post_images, images)
        yield f"HTTP: all images, {FILES_PER_REQUEST} per request", seconds
        yield "HTTP: one image", time_call(post_images, images[:1])[0]


def time_sources(directory: Path, class_count: int) -> Timings:
    """Time `hffsl init --from` and the validate stage for each dataset format."""
    images = [*generate_class_files(range(class_count), IMAGES_PER_CLASS)]
    # Name: the preset, the writer, the source's file name, and the conversion of `images`.
    formats = {
        "class directories": ("drawings", write_directory, "classes", iter),
        "a zip": ("drawings", write_zip, "images.zip", iter),
        "a tar.gz": ("drawings", write_tar, "images.tar.gz", iter),
        "labels.csv": ("drawings", write_directory, "flat", synthetic.convert_to_labels_csv),
        "Tiny ImageNet": (
            "tiny-imagenet",
            write_zip,
            "tiny.zip",
            synthetic.convert_to_tiny_imagenet,
        ),
        "ImageNet64": ("imagenet64", write_directory, "batches", synthetic.convert_to_imagenet64),
        "Fungi": ("fungi", write_zip, "fungi.zip", synthetic.convert_to_fungi),
    }
    for name, (preset, write_source, file_name, convert) in formats.items():
        source, root = write_source(directory / file_name, convert(images)), directory / name
        command = ("hffsl", "init", root, "--preset", preset, "--from", source)
        seconds = measure_command(directory, *command).seconds
        seconds += measure_command(root, "dvc", "repro", "validate").seconds
        yield f"`init` and validate: {name}", seconds


def time_studies(directory: Path, class_count: int) -> Timings:
    """Time each study with one seed, and the last one again with its cached results."""
    create_workspace(directory, class_count)
    for name in STUDIES:
        command = ("hffsl", "study", name, "--seeds", "1")
        yield f"`hffsl study {name}`", measure_command(directory, *command).seconds
    yield "the last one again", measure_command(directory, *command).seconds


def main(
    only: str = "arrivals,prediction,photos,evaluation,interfaces,sources,studies",
    sizes: str | None = None,
    baseline: Path | None = None,
    photos: Path | None = None,
) -> None:
    comparable = {
        "arrivals": targets.time_arrivals,
        "prediction": targets.time_prediction,
        "photos": partial(targets.time_photos, photo_directory=photos),
        "evaluation": targets.time_evaluation,
    }
    groups = comparable | {
        "interfaces": time_interfaces,
        "sources": time_sources,
        "studies": time_studies,
    }
    rows: dict[tuple[str, int], dict[str, float]] = {}
    for group in (name for name in only.split(",") if photos or name != "photos"):
        checkouts = {"Baseline": baseline.resolve()} if baseline and group in comparable else {}
        checkouts["Current"] = THIS_CHECKOUT
        class_counts = map(int, (sizes or DEFAULT_SIZES.get(group, "50,10000")).split(","))
        for class_count, (column, checkout) in product(class_counts, checkouts.items()):
            with TemporaryDirectory() as directory, CHECKOUT.set(checkout):
                for job, cost in groups[group](Path(directory), class_count):
                    rows.setdefault((job, class_count), {})[column] = cost
                    typer.echo(f"{column:<8} {class_count:7,} classes {cost:8.3f}  {job}", err=True)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["Job", "Classes"])
    if "Baseline" in table:
        table["Ratio"] = table["Baseline"] / table["Current"]
    typer.echo(format_markdown(table.map("{:.3g}".format, na_action="ignore").reset_index()))


if __name__ == "__main__":
    typer.run(main)

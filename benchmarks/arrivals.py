"""Nine batches of 47 Omniglot characters added to 1,200, with the `drawings` preset.

Usage: python benchmarks/arrivals.py OMNIGLOT_ARCHIVES NEW_WORKSPACE PLOT.png
"""

import json
import zipfile
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import pandas as pd
import typer
from matplotlib.figure import Figure
from measure import measure_command
from synthetic import write_directory

import hffsl

BASE_CLASS_COUNT, BATCH_COUNT, CLASSES_PER_BATCH = 1200, 9, 47
# Drawings 6 to 10 were used to select the preset's settings, so they are not scored.
SUPPORT_SLICE, QUERY_SLICE = slice(0, 5), slice(10, 20)


def main(archive_directory: Path, directory: Path, plot_file: Path) -> None:
    characters = read_characters(archive_directory)
    names = list(characters)
    measure_command(Path(), "hffsl", "init", directory, "--preset", "drawings")
    rows, class_count = [], 0
    for batch_index in range(BATCH_COUNT + 1):
        old_count, class_count = class_count, BASE_CLASS_COUNT + batch_index * CLASSES_PER_BATCH
        files = (
            (f"{name}/{index}.png", image)
            for name in names[old_count:class_count]
            for index, image in enumerate(characters[name][SUPPORT_SLICE])
        )
        write_directory(directory / "data" / ("novel" if batch_index else "base"), files)
        seconds, _, output = measure_command(directory, "dvc", "repro")
        typer.echo(next(line for line in output.splitlines() if line.startswith("promote:")))
        queries = {name: characters[name][QUERY_SLICE] for name in names[:class_count]}
        top1 = compute_class_accuracies(directory, queries)
        means = {"old": top1[:old_count].mean(), "new": top1[old_count:].mean(), "all": top1.mean()}
        rows.append({"classes": class_count, "seconds": seconds, **means})
        typer.echo(json.dumps({key: round(value, 2) for key, value in rows[-1].items()}))
    plot_accuracies(pd.DataFrame(rows), plot_file)


def read_characters(archive_directory: Path) -> dict[str, list[bytes]]:
    """Return the 20 images of each character, by "alphabet/character"."""
    characters = defaultdict(list)
    for subset in ("images_background", "images_evaluation"):
        with zipfile.ZipFile(archive_directory / f"{subset}.zip") as archive:
            for member in sorted(name for name in archive.namelist() if name.endswith(".png")):
                characters["/".join(member.split("/")[1:3])].append(archive.read(member))
    return characters


def compute_class_accuracies(directory: Path, queries: dict[str, list[bytes]]) -> pd.Series[float]:
    """Return the top-1 in percent of the champion of `directory` on each class of `queries`."""
    with chdir(directory):
        model = hffsl.load()
    labels = pd.Series([name for name, images in queries.items() for _ in images])
    predictions = model.predict((image for images in queries.values() for image in images), top=1)
    is_correct = labels == [prediction.label for prediction in predictions]
    return 100 * is_correct.groupby(labels, sort=False).mean()


def plot_accuracies(table: pd.DataFrame, file: Path) -> None:
    """Plot the columns `old`, `new` and `all` of `table` against `classes`, into `file`."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    batches = table[1:]
    axes.plot(batches["classes"], batches["new"], "o:", label="the 47 new classes")
    axes.plot(batches["classes"], batches["old"], "s--", label="the old classes")
    axes.plot(table["classes"], table["all"], ".-", color="black", label="all classes")
    axes.set(xlabel="Classes served", ylabel="Top-1 (%)", xticks=table["classes"])
    axes.set_title("The champion after each batch of new classes")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    typer.run(main)

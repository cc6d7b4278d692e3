"""The three plots of a run. Each is written even if there are no queries."""

import io
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hffsl.data.image_cache import ImageCache
from hffsl.data.split import select_support
from hffsl.evaluation.metrics import compute_subset_accuracy
from hffsl.imaging.decode import Pixels
from hffsl.training.tasks import TaskResult
from hffsl.utils.files import write_atomic

PAIR_COUNT = 12
THUMBNAIL_COUNT = 3
MAX_LABEL_LENGTH = 44


def compute_accuracy_curves(tasks: dict[str, TaskResult]) -> pd.DataFrame:
    """Return class counts in the column `classes`, and each task's top-1 among that many."""
    task = next(iter(tasks.values()))
    max_count = len(task.classes)
    counts = sorted({round(n) for n in np.geomspace(2, max_count, 24 if len(task.queries) else 0)})
    curves = {k: [compute_subset_accuracy(v.scores, n) for n in counts] for k, v in tasks.items()}
    return pd.DataFrame({"classes": counts, **curves}).round(2)


def plot_accuracy(curves: pd.DataFrame, file: Path) -> None:
    """Plot the result of `compute_accuracy_curves` to `file`."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in curves.columns.drop("classes"):
        axes.plot(curves["classes"], curves[name], marker=".", label=name)
    if len(curves):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Number of randomly sampled classes", ylabel="Top-1 (%)")
    axes.set_title("Accuracy against the number of classes")
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, file)


def plot_cosines(tasks: dict[str, TaskResult], file: Path) -> None:
    """Plot histograms of each task's positive and negative scores to `file`."""
    figure = Figure(figsize=(6.4, 5), layout="constrained")
    panels = figure.subplots(len(tasks), sharex=True, sharey=True)
    # A class with few images may have a weight norm above 1.
    max_score = max(float(task.scores.positive_scores.max(initial=1)) for task in tasks.values())
    bins = np.linspace(-1, max_score, 121)
    for axes, (name, task) in zip(panels, tasks.items(), strict=True):
        for label, cosines, color in (
            ("a random other class", task.scores.random_scores, "tab:gray"),
            ("the nearest other class", task.scores.negative_scores[:, 0], "tab:red"),
            ("its own class", task.scores.positive_scores, "tab:blue"),
        ):
            axes.hist(cosines, bins, histtype="stepfilled", label=label, color=color, alpha=0.55)
        axes.set(title=name, ylabel="Queries", xlim=(-0.5, max_score))
    panels[0].legend(title="Cosine of a query with", fontsize="small")
    panels[-1].set_xlabel("Cosine: errors come from where red and blue overlap")
    save_figure(figure, file)


def plot_confused_pairs(
    task: TaskResult, samples: pd.DataFrame, images: ImageCache, file: Path
) -> None:
    """Plot support images of the class pairs that `task` confuses most often to `file`."""
    is_error, support = task.scores.ranks > 0, select_support(samples)
    errors = np.stack([task.scores.labels, task.scores.negative_indices[:, 0]], axis=1)[is_error]
    pairs = Counter(map(tuple, np.sort(errors).tolist())).most_common(PAIR_COUNT)

    figure = Figure(figsize=(10, 0.6 + 1.5 * ((len(pairs) + 1) // 2)), layout="constrained")
    figure.suptitle("The most confused pairs of classes" if pairs else "No class was confused")
    for position, (pair, count) in enumerate(pairs):
        names = [task.classes[index] for index in pair]
        rows = [support[support["label"] == name].head(THUMBNAIL_COUNT) for name in names]
        axes = figure.add_subplot((len(pairs) + 1) // 2, 2, position + 1)
        _draw_pair(axes, [images.get_thumbnails(row) for row in rows], names, count)
    save_figure(figure, file)


def _draw_pair(axes: Axes, thumbnails: list[list[Pixels]], names: list[str], count: int) -> None:
    for left, images in zip((0, THUMBNAIL_COUNT + 0.4), thumbnails, strict=True):
        for offset, image in enumerate(images):
            extent = (left + offset, left + offset + 0.95, 0, 0.95)
            axes.imshow(np.broadcast_to(image, (*image.shape[:2], 3)), extent=extent)
    labels = [n if len(n) <= MAX_LABEL_LENGTH else f"…{n[-MAX_LABEL_LENGTH:]}" for n in names]
    title = f"{labels[0]}\nand {labels[1]}: confused {count}x"
    axes.set_title(title, fontsize=9, loc="left", parse_math=False)
    axes.axvline(THUMBNAIL_COUNT + 0.175, color="tab:red")
    axes.set(xlim=(0, 2 * THUMBNAIL_COUNT + 0.4), ylim=(0, 0.95))
    axes.set_axis_off()


def save_figure(figure: Figure, file: Path) -> None:
    """Atomically write `figure` to `file` as a PNG."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A class name may be in a script that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="png", dpi=110)
    write_atomic(file, content.getbuffer())

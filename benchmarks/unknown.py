"""`known` and `score` through `predict`, with each tenth of the novel classes removed in turn.

Usage, in a workspace of the `omniglot` preset:
    python benchmarks/unknown.py [--model-directory DIRECTORY]
"""

from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
from PIL import Image

import hffsl
from hffsl.data.discovery import walk_images
from hffsl.data.entries import create_entry
from hffsl.evaluation.metrics import compute_auroc, compute_calibration_error
from hffsl.inference.classifier import Classifier
from hffsl.workspace.paths import Workspace

KNOWN_QUERY_COUNT, UNKNOWN_QUERY_COUNT = 2000, 1000
FOLD_COUNT = 10


def predict_queries(
    model: Classifier, queries: pd.DataFrame, contents: dict[str, bytes]
) -> pd.DataFrame:
    """Return the prediction for each of `queries`, its highest `cosine`, and `is_correct`.

    `contents` maps the digest of each image to its file content.
    """
    images = [
        Image.open(BytesIO(contents[digest])).rotate(90 * rotation_count)
        for digest, rotation_count in zip(queries["digest"], queries["turns"], strict=True)
    ]
    table = pd.DataFrame(map(vars, model.predict(images, top=1)))
    cosine_model = replace(
        model, calibration=model.calibration._replace(contrast=0, compactness_weight=0)
    )
    return table.assign(
        cosine=[prediction.familiarity for prediction in cosine_model.predict(images)],
        is_correct=table["label"] == queries["label"].to_numpy(),
    )


def main(model_directory: Path = Path("artifacts/candidate")) -> None:
    workspace, full_model = Workspace.find(), hffsl.load(model_directory)
    files = walk_images(workspace.data, "data")
    contents = {create_entry(file).digest: file.content for file in files}
    queries = pd.read_parquet(workspace.split).query("role == 'novel' and query")
    # A character is removed with all its rotations.
    characters = queries["label"].str.replace(r"@\d+$", "", regex=True)
    shuffled = np.random.default_rng(0).permutation(characters.unique().tolist())
    tables = []
    for seed, fold in enumerate(np.array_split(shuffled, FOLD_COUNT)):
        is_removed, model = characters.isin(fold), replace(full_model)
        model.remove_classes(queries.loc[is_removed, "label"])
        known_queries = queries[~is_removed].sample(KNOWN_QUERY_COUNT, random_state=seed)
        unknown_queries = queries[is_removed].sample(UNKNOWN_QUERY_COUNT, random_state=seed)
        tables.append(predict_queries(model, pd.concat([known_queries, unknown_queries]), contents))

    known = pd.concat(table[:KNOWN_QUERY_COUNT] for table in tables)
    unknown = pd.concat(table[KNOWN_QUERY_COUNT:] for table in tables)
    for column in ("familiarity", "cosine"):
        auroc = compute_auroc(*(torch.tensor(part[column].to_numpy()) for part in (known, unknown)))
        typer.echo(f"AUROC of `{column}`: {auroc:.2%}")
    accepted, rejected = known["known"].mean(), 1 - unknown["known"].mean()
    typer.echo(f"known accepted {accepted:.2%}, unknown rejected {rejected:.2%}")
    error = compute_calibration_error(known["score"].to_numpy(), known["is_correct"].to_numpy())
    typer.echo(f"calibration error {error:.2%} at top-1 {known['is_correct'].mean():.2%}")


if __name__ == "__main__":
    typer.run(main)

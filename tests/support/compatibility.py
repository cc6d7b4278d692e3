"""Access to the files that release 0.1.0 stored: see tests/fixtures/v1/generate.py."""

import json
import tarfile
from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())
TOLERANCE = 1e-3


def extract_fixture(name, directory):
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="tar")
    return directory / name


def assert_rows_match(rows, expected):
    """Compare rows with `label`, `known` and `top`, in the order of the query file names."""
    for row, recorded in zip(rows, expected["predictions"].values(), strict=True):
        assert (row["label"], row["known"]) == (next(iter(recorded["top"])), recorded["known"])
        scores = {entry["label"]: entry["score"] for entry in row["top"][:3]}
        assert scores == pytest.approx(recorded["top"], abs=TOLERANCE)


def assert_model_matches(model, images_directory, expected):
    """Compare a model, through the documented Python API, with what the release recorded."""
    assert model.classes == expected["classes"]
    files = [images_directory / "queries" / name for name in expected["predictions"]]
    results = zip(model.predict(files, top=3), model.embed(files), strict=True)
    for (prediction, embedding), recorded in zip(
        results, expected["predictions"].values(), strict=True
    ):
        assert prediction.label == next(iter(recorded["top"]))
        assert prediction.known == recorded["known"]
        assert dict(prediction.top) == pytest.approx(recorded["top"], abs=TOLERANCE)
        assert prediction.familiarity == pytest.approx(recorded["familiarity"], abs=TOLERANCE)
        assert embedding[:4] == pytest.approx(recorded["embedding_prefix"], abs=TOLERANCE)

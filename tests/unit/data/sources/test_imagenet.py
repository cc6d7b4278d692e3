import pickle
import tracemalloc

import numpy as np
import pytest

from hffsl.data.discovery import walk_images
from hffsl.data.sources.imagenet import copy_imagenet
from hffsl.errors import HffslError
from tests.support.datasets import (
    archive_directory,
    serve_class_map,
    write_imagenet64,
    write_noise_image,
    write_tiny_imagenet,
)

ROWS = np.zeros((2, 12288), np.uint8)


@pytest.fixture(autouse=True)
def server_directory(tmp_path):
    with serve_class_map(tmp_path / "server") as directory:
        yield directory


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_copy_imagenet_reports_line_of_invalid_annotation(source, data_directory):
    write_tiny_imagenet(source)
    (source / "val/val_annotations.txt").write_text("\nval_0.JPEG\tteapot\n")
    with pytest.raises(HffslError, match=r"source/val/val_annotations\.txt, line 2"):
        copy_imagenet(source, data_directory)


def test_copy_imagenet_rejects_nested_archives(source, data_directory):
    write_noise_image(source / "all/n01440764/0.JPEG")
    archive_directory(source / "all/n01440764", source / "all/n01440764", "tar")
    outer_archive = archive_directory(source / "all", source / "all", "tar")
    with pytest.raises(HffslError, match=r"n01440764\.tar: .* extract the outer archive"):
        copy_imagenet(outer_archive, data_directory)


def test_copy_imagenet_rejects_pickled_batch(source, data_directory):
    (source / "train_data_batch_1").write_bytes(pickle.dumps({"labels": [1]}))
    with pytest.raises(HffslError, match=r"train_data_batch_1: a pickled batch.* npz form"):
        copy_imagenet(source, data_directory)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": ROWS}, "data or labels is missing"),
        ({"data": ROWS, "labels": [0, 1]}, "label 0 is not in .* start at 1"),
        ({"data": ROWS, "labels": [1]}, r"\(2, 12288\); expected uint8 \(1, 12288\)"),
        ({"data": ROWS, "labels": ["a", "b"]}, "integer array"),
        ({"data": ROWS, "labels": np.array([1, 2], object)}, "Object arrays cannot be loaded"),
        ({"data": ROWS.astype(object), "labels": [1, 2]}, "data is object"),
        ({"data": ROWS / 255, "labels": [1, 2]}, "data is float64"),
        ({"data": np.asfortranarray(ROWS), "labels": [1, 2]}, "column-major"),
    ],
    ids=[
        *("no labels", "label 0", "row count", "string labels"),
        *("object labels", "object data", "float data", "Fortran order"),
    ],
)
def test_copy_imagenet_reports_invalid_batch(arrays, message, source, data_directory):
    write_imagenet64(source)
    np.savez(source / "val_data.npz", **arrays)
    with pytest.raises(HffslError, match=rf"^\S*source/val_data\.npz: .*{message}"):
        copy_imagenet(source, data_directory)


def test_walk_images_streams_imagenet64_batch(source):
    rows = np.zeros((1000, 12288), np.uint8)
    np.savez_compressed(source / "val_data.npz", data=rows, labels=[1] * 1000)
    tracemalloc.start()
    try:
        image_count = sum(1 for _ in walk_images(source, "source"))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert image_count == 1000
    assert peak_bytes < rows.nbytes / 4

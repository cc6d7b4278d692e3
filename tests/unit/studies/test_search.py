"""The validation split of `hffsl tune`, in which held-out classes replace the novel classes."""

import pandas as pd
import pytest

from hffsl.studies.search import create_validation_split

BASE_LABELS = [f"alphabet {group}/letter {index}" for group in range(9) for index in range(3)]


@pytest.fixture
def images():
    return pd.DataFrame({"label": [*BASE_LABELS, "new"], "role": ["base"] * 27 + ["novel"]})


def test_validation_split_drops_novel_classes_and_holds_out_entire_directories(images):
    held_out_labels = create_validation_split(images).query("role == 'novel'")["label"]
    assert held_out_labels.str.split("/").str[0].value_counts().tolist() == [3, 3, 3]


def test_validation_split_holds_out_val_classes_if_there_are_two(images):
    images.loc[:1, "role"] = "val"
    held_out_labels = create_validation_split(images).query("role == 'novel'")["label"]
    assert held_out_labels.tolist() == BASE_LABELS[:2]


@pytest.mark.parametrize("base_count", [0, 2])
def test_validation_split_holds_out_nothing_with_too_few_classes(base_count, images):
    assert "novel" not in set(create_validation_split(images.tail(1 + base_count))["role"])

from collections import Counter
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hffsl.config.schema import SplitParams
from hffsl.data.index import add_ingestion_order
from hffsl.data.split import count_classes, get_class_names, split_images
from hffsl.errors import HffslError

CLASS_SIZES = st.dictionaries(
    st.sampled_from(["b1", "b2", "n1", "n2", "n3"]), st.integers(1, 25), min_size=1
)
SPLIT_PARAMS = st.builds(SplitParams, shots=st.sampled_from([1, 5, "all"]), rotations=st.booleans())


def make_dataset_index(class_sizes, previous_index=None):
    """A label that starts with `b` has the role `base`, and any other has `novel`."""
    rows = [
        (label, "base" if label.startswith("b") else "novel", f"{label}:{index}")
        for label, image_count in class_sizes.items()
        for index in range(image_count)
    ]
    images = pd.DataFrame(rows, columns=["label", "role", "digest"])
    return add_ingestion_order(images.assign(file=images["digest"], error=None), previous_index)


def get_query_flags(split):
    return dict(zip(split["digest"], split["query"], strict=True))


def test_split_images_keeps_shots_of_novel_classes_and_holds_out_fraction_of_base_classes():
    images = make_dataset_index({"b1": 30, "b2": 1, "n1": 20, "n2": 3})
    query_counts = split_images(images, SplitParams(), 0).groupby("label")["query"].sum()
    assert query_counts.to_dict() == {"b1": 3, "b2": 0, "n1": 15, "n2": 0}


def test_split_images_with_rotations_makes_four_classes_with_same_query_flags():
    split = split_images(make_dataset_index({"b1": 20, "n1": 20}), SplitParams(rotations=True), 0)
    assert count_classes(split) == {"base": 4, "novel": 4, "val": 0}
    rotations = dict(zip(split["label"], split["turns"], strict=True))
    assert [rotations[name] for name in ("n1", "n1@90", "n1@180", "n1@270")] == [0, 1, 2, 3]
    assert (split.groupby("digest")["query"].nunique() == 1).all()


def test_split_images_rejects_label_that_collides_with_rotated_class():
    with pytest.raises(HffslError, match="n1@90"):
        split_images(make_dataset_index({"n1": 2, "n1@90": 2}), SplitParams(rotations=True), 0)


def test_split_images_depends_on_seed():
    images = make_dataset_index({"n1": 20})
    first, second = (split_images(images, SplitParams(), seed) for seed in (0, 1))
    assert get_query_flags(first) != get_query_flags(second)


def test_get_class_names_appends_val_class_that_becomes_novel():
    images = make_dataset_index({"n1": 2, "n2": 2})[["file", "role", "label", "digest"]].assign(
        error=None
    )
    first = add_ingestion_order(images[:2].assign(role="val"), None)
    second = add_ingestion_order(images.assign(role=["val", "val", "novel", "novel"]), first)
    split = split_images(add_ingestion_order(images, second), SplitParams(), 0)
    assert get_class_names(split) == ["n2", "n1"]


@given(st.lists(CLASS_SIZES, min_size=2, max_size=3), SPLIT_PARAMS)
def test_split_images_preserves_query_flags_and_class_order_when_data_is_added(additions, params):
    class_sizes, images, splits = Counter(), None, []
    for added_sizes in additions:
        class_sizes.update(added_sizes)
        images = make_dataset_index(class_sizes, images)
        splits.append(split_images(images, params, 0))
    for before, after in pairwise(splits):
        assert get_query_flags(before).items() <= get_query_flags(after).items()
        assert get_class_names(after)[: len(get_class_names(before))] == get_class_names(before)


@given(CLASS_SIZES, CLASS_SIZES, SPLIT_PARAMS)
def test_split_images_query_counts_are_independent_of_history(previous_sizes, class_sizes, params):
    splits = [
        split_images(make_dataset_index(class_sizes, previous_index), params, 0)
        for previous_index in (None, make_dataset_index(previous_sizes))
    ]
    initial_flags, updated_flags = (split.groupby("label")["query"] for split in splits)
    assert updated_flags.sum().equals(initial_flags.sum())
    assert not updated_flags.all().any()


@given(CLASS_SIZES, SPLIT_PARAMS, st.integers(0, 9), st.randoms(use_true_random=False))
def test_split_images_assigns_each_image_once_in_any_file_order(class_sizes, params, seed, rng):
    images = make_dataset_index(class_sizes)
    split = split_images(images, params, seed)
    shuffled = images.sample(frac=1, random_state=rng.randrange(99))
    assert split_images(shuffled, params, seed).equals(split)
    by_image = split.groupby("digest")["query"]
    assert (by_image.nunique() == 1).all()
    assert by_image.size().to_dict() == dict.fromkeys(images["digest"], 1 + 3 * params.rotations)
    if params.shots != "all":
        support = split[(split["role"] == "novel") & (split["turns"] == 0) & ~split["query"]]
        expected = {
            label: min(size, params.shots) for label, size in class_sizes.items() if label[0] == "n"
        }
        assert support["label"].value_counts().to_dict() == expected

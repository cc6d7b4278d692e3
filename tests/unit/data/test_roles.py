import lzma
import math
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hffsl.config.schema import SplitParams
from hffsl.data.roles import assign_roles
from hffsl.data.split import split_images
from hffsl.data.wordnet import HYPERNYMS_PATH, get_ancestors
from hffsl.errors import HffslError

ENTITY, ARTIFACT, LIVING_THING = "n00001740", "n00021939", "n00004258"
ANIMAL, DOMESTIC_ANIMAL, CANINE, DOG = "n00015388", "n01317541", "n02083346", "n02084071"
CARNIVORE, TENCH, TEAPOT, PIZZA = "n02075296", "n01440764", "n04398044", "n07873807"
CHORDATE, PHYSICIST, EINSTEIN = "n01466257", "n10428004", "n10954498"
FUNGI_ROLE_COUNTS = {"base": 632, "novel": 674, "val": 88}


def make_index(labels, batch_index=0):
    return pd.DataFrame({"label": list(labels), "role": "val", "arrival": batch_index})


def make_labels(class_count, start=0):
    return [f"species {index}" for index in range(start, start + class_count)]


def get_roles(dataset_index, seed=0, **split_params):
    result = assign_roles(dataset_index, SplitParams(**split_params), seed)
    return dict(zip(result["label"], result["role"], strict=True))


def get_wordnet_roles(*labels, **roots):
    return list(get_roles(make_index(labels), roles="wordnet", wordnet=roots).values())


def test_assign_roles_keeps_directory_roles_by_default():
    assert get_roles(make_index("ab")) == {"a": "val", "b": "val"}


def test_wordnet_roles_default_to_base_artifacts_and_novel_living_things():
    roles = get_wordnet_roles(TEAPOT, f"fish/{TENCH}", PIZZA, ARTIFACT)
    assert roles == ["base", "novel", "val", "base"]


def test_wordnet_roles_use_configured_roots():
    roles = get_wordnet_roles(TEAPOT, TENCH, base=LIVING_THING, novel=ARTIFACT)
    assert roles == ["novel", "base"]


def test_wordnet_roles_follow_instance_hypernyms_and_multiple_parents():
    roles = get_wordnet_roles(EINSTEIN, DOG, base=PHYSICIST, novel=DOMESTIC_ANIMAL)
    assert roles == ["base", "novel"]
    assert get_wordnet_roles(DOG, base=CANINE, novel=ARTIFACT) == ["base"]


def test_wordnet_roles_prefer_inner_nested_root_regardless_of_distance():
    assert get_ancestors(DOG)[ANIMAL] < get_ancestors(DOG)[CHORDATE]
    assert get_wordnet_roles(DOG, base=CHORDATE, novel=ANIMAL) == ["base"]
    assert get_wordnet_roles(DOG, TEAPOT, base=ENTITY, novel=CHORDATE) == ["novel", "base"]


def test_wordnet_roles_prefer_nearest_root_and_break_ties_as_novel():
    assert get_wordnet_roles(DOG, base=DOMESTIC_ANIMAL, novel=CARNIVORE) == ["base"]
    assert get_wordnet_roles(DOG, base=DOMESTIC_ANIMAL, novel=CANINE) == ["novel"]
    assert get_wordnet_roles(DOG, base=CANINE, novel=DOMESTIC_ANIMAL) == ["novel"]


@pytest.mark.parametrize(
    ("label", "roots", "message"),
    [
        ("Fruit/Apple", {}, "class Fruit/Apple: .* end in a WordNet ID"),
        ("n99999999", {}, "class n99999999: .* not a WordNet 3.0 noun"),
        (DOG, {"base": "n00000001"}, r"split\.wordnet\.base=n00000001 is not a WordNet 3.0 noun"),
        (DOG, {"base": LIVING_THING}, "must differ"),
    ],
    ids=["malformed label", "unknown label", "unknown root", "equal roots"],
)
def test_wordnet_roles_reject_invalid_label_or_root(label, roots, message):
    with pytest.raises(HffslError, match=message):
        get_wordnet_roles(label, **roots)


def test_split_images_rejects_roles_with_fewer_than_two_served_classes():
    with pytest.raises(HffslError, match=r"fewer than two .* change split\.wordnet"):
        split_images(make_index([PIZZA, DOG]), SplitParams(roles="wordnet"), 0)


def test_wordnet_roles_match_recursive_reference_on_table_sample():
    with lzma.open(HYPERNYMS_PATH, "rt", encoding="ascii") as table:
        rows = [[f"n{offset}" for offset in line.split()] for line in table]
    parents = {row[0]: row[1:] for row in rows}

    def measure_distance(wnid, root):
        if wnid == root:
            return 0
        distances = [measure_distance(parent, root) for parent in parents[wnid]]
        return 1 + min(distances, default=math.inf)

    def compute_role(wnid):
        base_distance = measure_distance(wnid, ARTIFACT)
        novel_distance = measure_distance(wnid, LIVING_THING)
        if base_distance == novel_distance == math.inf:
            return "val"
        return "base" if base_distance < novel_distance else "novel"

    wnids = [wnid for index, wnid in enumerate(parents) if index % 40 == 0 or parents[wnid][1:]]
    expected_roles = [compute_role(wnid) for wnid in wnids]
    assert set(expected_roles) == {"base", "novel", "val"}
    assert get_wordnet_roles(*wnids) == expected_roles


def test_wordnet_roles_give_published_counts_for_ilsvrc_classes():
    from timm.data import ImageNetInfo

    roles = get_wordnet_roles(*ImageNetInfo("imagenet-1k").label_names())
    assert Counter(roles) == {"base": 522, "novel": 410, "val": 68}


def test_random_roles_give_published_counts_and_depend_only_on_seed():
    labels = make_labels(1394)
    roles = get_roles(make_index(labels), roles="random")
    assert Counter(roles.values()) == FUNGI_ROLE_COUNTS
    assert roles == get_roles(make_index(reversed(labels)), roles="random")
    assert roles != get_roles(make_index(labels), seed=1, roles="random")


@given(st.integers(0, 300), st.integers(0, 50), st.integers(1, 50), st.integers(0, 50))
def test_random_roles_are_proportional_to_weights(
    class_count, base_weight, novel_weight, val_weight
):
    weights = {"base": base_weight, "novel": novel_weight, "val": val_weight}
    roles = get_roles(make_index(make_labels(class_count)), roles="random", random=weights)
    role_counts = Counter(roles.values())
    for role, weight in weights.items():
        assert abs(role_counts[role] - class_count * weight / sum(weights.values())) < 1


@given(st.integers(1, 1393))
def test_random_roles_of_existing_classes_are_stable_when_classes_are_added(initial_count):
    initial = make_index(make_labels(initial_count))
    added = make_index(make_labels(1394 - initial_count, start=initial_count), batch_index=1)
    roles = get_roles(pd.concat([initial, added]), roles="random")
    assert get_roles(initial, roles="random").items() <= roles.items()
    assert Counter(roles.values()) == FUNGI_ROLE_COUNTS

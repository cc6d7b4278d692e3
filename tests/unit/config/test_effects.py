import pytest

from hffsl.config.effects import describe_unused_settings, find_unused_settings
from hffsl.config.io import apply_overrides
from hffsl.config.schema import Params, describe_settings

WEIGHT_TUNING = {"finetune.tune": "weights"}
LINEAR_HEAD = {"pretrain.method": "cross-entropy"}
BASELINE = {"pretrain.method": "pn"}
PRETRAINED = {"pretrain.backbone": "resnet18", "pretrain.pretrained": True}
# A key, overrides with which it has no effect, the condition, and overrides with which it has one.
CASES = [
    ("split.wordnet.base", {}, "with split.roles: folders", {"split.roles": "wordnet"}),
    ("split.random.val", {}, "with split.roles: folders", {"split.roles": "random"}),
    ("pretrain.lr", {"pretrain.epochs": 0}, "with pretrain.epochs: 0", {}),
    ("pretrain.augment.flip", {"pretrain.epochs": 0}, "with pretrain.epochs: 0", {}),
    (
        "pretrain.embedding_dim",
        PRETRAINED | {"pretrain.epochs": 0},
        "with pretrain.epochs: 0",
        {"pretrain.epochs": 0},
    ),
    ("pretrain.width", PRETRAINED, "unless the backbone is compact", {}),
    ("pretrain.gor", BASELINE, "with pretrain.method: pn", LINEAR_HEAD),
    ("finetune.epochs", BASELINE, "with pretrain.method: pn", {"finetune.epochs": 0}),
    ("pretrain.episode.shots", {}, "with pretrain.method: am-softmax", BASELINE),
    ("finetune.margin", LINEAR_HEAD, "with pretrain.method: cross-entropy", {}),
    (
        "pretrain.shrink_weight",
        LINEAR_HEAD,
        "with pretrain.shrink: none",
        LINEAR_HEAD | {"pretrain.shrink": "l2"},
    ),
    ("finetune.head_lr", {"finetune.epochs": 0}, "with finetune.epochs: 0", WEIGHT_TUNING),
    ("finetune.lr", WEIGHT_TUNING, "with finetune.tune: weights", {}),
    ("finetune.augment.rotate", WEIGHT_TUNING, "with finetune.tune: weights", {}),
    ("finetune.hallucinate.count", {}, "with finetune.tune: network", WEIGHT_TUNING),
    (
        "finetune.hallucinate.steps",
        WEIGHT_TUNING,
        "with finetune.hallucinate.count: 0",
        WEIGHT_TUNING | {"finetune.hallucinate.count": 8},
    ),
]


def describe_keys(keys, overrides, has_base_classes=True):
    return describe_unused_settings(apply_overrides(Params(), overrides), keys, has_base_classes)


@pytest.mark.parametrize(
    ("key", "disabling", "condition", "enabling"), CASES, ids=[case[0] for case in CASES]
)
def test_setting_is_reported_only_under_its_condition(key, disabling, condition, enabling):
    assert describe_keys([key, "seed"], disabling) == [f"{key} has no effect {condition}"]
    assert describe_keys([key], enabling) == []


def test_pretraining_and_replay_are_unused_without_base_classes():
    unused_keys = ["pretrain.epochs", "pretrain.lr", "imprint.base_weights", "finetune.replay"]
    keys = [*unused_keys, "pretrain.backbone", "pretrain.width", "finetune.lr"]
    expected = [f"{key} has no effect without base classes" for key in unused_keys]
    assert describe_keys(keys, {}, has_base_classes=False) == expected
    assert describe_keys(keys, {}) == []


def test_condition_of_subsection_takes_precedence_over_that_of_its_key():
    [message] = describe_keys(["finetune.hallucinate.steps"], {})
    assert message.endswith("with finetune.tune: network")


@pytest.mark.parametrize("has_base_classes", [True, False])
def test_find_unused_settings_returns_only_keys_of_schema(has_base_classes):
    for _, overrides, _, _ in CASES:
        unused = find_unused_settings(apply_overrides(Params(), overrides), has_base_classes)
        assert unused.keys() <= describe_settings().keys()

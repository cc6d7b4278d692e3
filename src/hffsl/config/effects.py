"""Which settings have no effect on the model, given the other settings."""

from collections.abc import Iterable

from hffsl.config.schema import CLASSIFICATION_METHODS, FinetuneParams, Params, TrainingParams


def find_unused_settings(params: Params, has_base_classes: bool) -> dict[str, str]:
    """Return the dotted key of each setting or subsection that has no effect, and the condition."""
    pretrain, finetune, roles = params.pretrain, params.finetune, params.split.roles
    is_baseline, method = pretrain.method not in CLASSIFICATION_METHODS, pretrain.method
    pretraining = [f"pretrain.{key}" for key in TrainingParams.model_fields]
    pretraining += ["pretrain.choose_epoch", "pretrain.episode", "imprint.base_weights"]
    pretraining += ["pretrain.shrink", "pretrain.shrink_weight"]
    pretraining += ["pretrain.embedding_dim"] if pretrain.pretrained else []
    finetuning = [f"finetune.{key}" for key in FinetuneParams.model_fields]
    replaying = [f"finetune.{key}" for key in ("replay", "touch_up_steps", "touch_up_lr_factor")]
    tune = finetune.tune
    network_only = ("lr", "gor", "frozen", "class_poses", "augment", "reimprint", "restrain")
    generator = [f"finetune.hallucinate.{k}" for k in ("centroids", "pairs", "steps", "mse_weight")]
    by_method = f"with pretrain.method: {method}"
    imprint = params.imprint.model_copy(update={"network": "auto"})
    is_selectable = params.model_copy(update={"imprint": imprint}).allows_network_selection()
    # Each rule has a condition, whether that holds, and the keys that it leaves without effect.
    rules = [
        (f"with split.roles: {roles}", roles != "wordnet", ["split.wordnet"]),
        (f"with split.roles: {roles}", roles != "random", ["split.random"]),
        ("without base classes", not has_base_classes, [*pretraining, *replaying]),
        ("with pretrain.epochs: 0", not pretrain.epochs, pretraining[1:]),
        ("unless the backbone is compact", pretrain.backbone != "compact", ["pretrain.width"]),
        ("with the compact backbone", pretrain.backbone == "compact", ["pretrain.pooling"]),
        (by_method, is_baseline, ["pretrain.gor", "pretrain.balance", "imprint.base_weights"]),
        (by_method, True, finetuning if is_baseline else ["pretrain.episode"]),
        (by_method, method != "am-softmax", ["pretrain.margin", "finetune.margin"]),
        ("with pretrain.shrink: none", pretrain.shrink == "none", ["pretrain.shrink_weight"]),
        ("with finetune.epochs: 0", not finetune.epochs, finetuning[1:]),
        ("with finetune.tune: weights", tune == "weights", [f"finetune.{k}" for k in network_only]),
        ("with finetune.tune: network", tune == "network", ["finetune.hallucinate"]),
        ("with finetune.hallucinate.count: 0", not finetune.hallucinate.count, generator),
        ("unless a pretrained network stays frozen", not is_selectable, ["imprint.network"]),
    ]
    # Reversed, so that the first rule for a key takes precedence.
    return {key: text for text, holds, keys in reversed(rules) if holds for key in keys}


def describe_unused_settings(
    params: Params, keys: Iterable[str], has_base_classes: bool
) -> list[str]:
    """Return a message for each of the dotted `keys` that has no effect under `params`."""
    unused = find_unused_settings(params, has_base_classes)
    conditions = {key: unused.get(key.rpartition(".")[0]) or unused.get(key) for key in keys}
    return [f"{key} has no effect {text}" for key, text in conditions.items() if text]

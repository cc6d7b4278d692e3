"""`dvc exp run -S KEY=VALUE` can set every key in the params.yaml of a new workspace."""

import json

import pytest
from dvc.exceptions import InvalidArgumentError
from dvc.utils.cli_parse import to_path_overrides
from dvc.utils.hydra import apply_overrides

from hffsl.config.io import load_preset, read_params, read_yaml, write_params
from hffsl.config.schema import flatten_keys


def flatten_params(params):
    return dict(flatten_keys(params.model_dump(by_alias=True)))


def apply_dvc_overrides(file, values):
    options = [f"{key}={json.dumps(value)}" for key, value in values.items()]
    apply_overrides(file, to_path_overrides(options)["params.yaml"])


@pytest.mark.parametrize(
    ("preset", "has_base_classes", "other_preset"),
    [("photos", False, "glyphs"), ("photos", True, "glyphs"), ("glyphs", True, "photos")],
)
def test_dvc_overrides_every_key_and_result_reads_back(
    preset, has_base_classes, other_preset, tmp_path
):
    file = tmp_path / "params.yaml"
    write_params(load_preset(preset), file, has_base_classes)
    values = flatten_params(load_preset(other_preset)) | {
        # These keys are in flow-style mappings.
        "split.wordnet.base": "n02084071",
        "split.random.val": 3,
        "pretrain.episode.confusable": True,
        "pretrain.augment.rotate": 1.5,
        "finetune.augment.flip": True,
        "finetune.hallucinate.steps": 7,
        "study.budget.pretrain.max_steps": 9,
    }
    assert dict(flatten_keys(read_yaml(file))).keys() == values.keys()
    apply_dvc_overrides(file, values)
    assert flatten_params(read_params(file)) == values

    with pytest.raises(InvalidArgumentError):
        apply_dvc_overrides(file, {"pretrain.epoch": 1})

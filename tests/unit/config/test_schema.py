import pytest
from pydantic import ValidationError

from tests.support.workspaces import make_params


def test_study_budget_flattens_nested_sections():
    params = make_params(study={"budget": {"pretrain": {"max_steps": 6}, "image.size": 16}})
    assert params.study.budget == {"pretrain.max_steps": 6, "image.size": 16}


def test_params_reject_two_resize_modes_without_compact_backbone():
    with pytest.raises(ValidationError, match=r"needs pretrain\.backbone: compact"):
        make_params(image={"fit": "ink+pad"}, pretrain={"backbone": "resnet18"})

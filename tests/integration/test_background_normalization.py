"""A model decodes as it was trained: new ones normalize the background, and stored ones do not."""

import numpy as np
import pytest
from PIL import ImageOps

import hffsl
from hffsl.export.onnx import write_onnx_graph
from tests.support.compatibility import extract_fixture
from tests.support.images import make_drawing

DRAWINGS = [make_drawing("a", 0), ImageOps.invert(make_drawing("a", 0))]


def is_invariant_to_polarity(model):
    return np.allclose(*model.embed(DRAWINGS), atol=1e-5)


def test_new_drawings_model_is_invariant_to_polarity_after_saving_and_export(tmp_path):
    classes = {name: [make_drawing(name, index) for index in range(3)] for name in "ab"}
    hffsl.fit(classes, "drawings", {"finetune.max_steps": 2}).save(tmp_path / "model")
    model = hffsl.load(tmp_path / "model")
    assert is_invariant_to_polarity(model)
    write_onnx_graph(model, tmp_path / "graph.onnx")
    assert is_invariant_to_polarity(hffsl.load_onnx(tmp_path / "graph.onnx"))


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_released_ink_model_keeps_polarity(is_saved_again, tmp_path):
    directory = extract_fixture("ink_pad", tmp_path)
    if is_saved_again:
        hffsl.load(directory).save(directory)
    assert not is_invariant_to_polarity(hffsl.load(directory))

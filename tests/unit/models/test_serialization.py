"""The model directory: save and load round trips, and corrupt or incompatible files."""

import json
import unicodedata
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hffsl
from hffsl.models.calibration import Calibration
from hffsl.models.heads.cosine import CosineHead
from hffsl.models.serialization import CLASSES, MANIFEST, NETWORK
from hffsl.models.transform import Whitening
from hffsl.utils.hashing import hash_directory
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier
from tests.support.strategies import RAW_CLASS_NAMES

ARCHITECTURE = {"backbone": "timm/resnet18", "width": 8, "embedding_dim": 16}
VALID_CLASS_NAMES = RAW_CLASS_NAMES.map(lambda name: unicodedata.normalize("NFC", name)).filter(
    str.strip
)


@cache
def get_template_model(views):
    return make_classifier(views=views)


@st.composite
def draw_model(draw):
    model = get_template_model(draw(st.sampled_from(["turns", "upright"])))
    class_names = draw(st.lists(VALID_CLASS_NAMES, min_size=1, max_size=20, unique=True))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    dim = model.backend.embedding_dim
    weights, center, matrix = (
        torch.randn(*leading_shape, dim, generator=generator)
        for leading_shape in ([len(class_names)], [], [dim])
    )
    counts = torch.randint(1, 1000, [len(class_names)], generator=generator)
    sum_norms = counts * torch.rand(len(counts), generator=generator)
    head = CosineHead(
        torch.nn.functional.normalize(weights).numpy(),
        balance=draw(st.floats(0, 8)),
        statistics=torch.stack([counts, sum_norms], dim=1).numpy(),
    )
    whitening = Whitening(center.numpy() / 10, matrix.numpy()) if draw(st.booleans()) else None
    open_set_settings = [draw(st.floats(-1, 1)) for _ in range(3)]
    return replace(
        model,
        transform=replace(model.transform, whitening=whitening),
        head=head,
        calibration=Calibration(draw(st.floats(0.1, 100)), *open_set_settings),
        classes=class_names,
    )


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        ("compact", 17),
        ("compact", 100),
        ("resnet50", 32),
        ("timm/vit_tiny_patch16_224", 32),
        ("torchvision/resnet50", 32),
        ("torchvision/googlenet", 32),
        ("squeezenet1_1", 32),
    ],
)
def test_load_restores_classes_and_embeddings_for_each_backbone(backbone, size, tmp_path):
    model = make_classifier(backbone, size, views="mirror")
    model.save(tmp_path)
    loaded_model = hffsl.load(tmp_path)
    assert loaded_model.classes == CLASS_NAMES
    assert loaded_model.embed(CLASS_IMAGES) == pytest.approx(model.embed(CLASS_IMAGES), abs=1e-3)


@given(draw_model())
def test_save_and_load_preserve_predictions_and_file_contents(model):
    with TemporaryDirectory() as root:
        first_directory, second_directory = Path(root, "first"), Path(root, "second")
        model.save(first_directory)
        loaded_model = hffsl.load(first_directory)
        assert loaded_model.classes == model.classes
        assert loaded_model.predict(CLASS_IMAGES) == model.predict(CLASS_IMAGES)
        loaded_model.save(second_directory)
        assert hash_directory(second_directory) == hash_directory(first_directory)


@pytest.mark.parametrize("manifest", [{"format": "layers-model"}, {"format_version": 99}])
def test_save_does_not_overwrite_manifest_of_unknown_format(manifest, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(hffsl.HffslError, match=r"model\.json"):
        make_classifier().save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text()) == manifest


@given(draw_model(), st.sampled_from([MANIFEST, NETWORK, CLASSES]), st.floats(0, 0.99))
def test_load_rejects_truncated_file(model, file_name, kept_fraction):
    with TemporaryDirectory() as model_directory:
        model.save(model_directory)
        path = Path(model_directory, file_name)
        content = path.read_bytes()
        path.write_bytes(content[: int(kept_fraction * len(content))])
        with pytest.raises(hffsl.HffslError, match="corrupt"):
            hffsl.load(model_directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 99}, "has format 99"),
        ({"classes": ["one"]}, r"shape \(4, 16\); expected \(1, 16\)"),
        ({"architecture": {}}, "corrupt"),
        ({"architecture": ARCHITECTURE | {"backbone": "hf-hub:some/model"}}, "external reference"),
        (
            {"architecture": ARCHITECTURE | {"options": [{"checkpoint_path": "weights.pickle"}]}},
            "multiple values for keyword argument 'checkpoint_path'",
        ),
    ],
)
def test_load_rejects_newer_or_invalid_manifest(overrides, message, tmp_path):
    make_classifier().save(tmp_path)
    manifest_path = tmp_path / "model.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | overrides))
    with pytest.raises(hffsl.HffslError, match=message):
        hffsl.load(tmp_path)


def test_load_error_names_each_missing_manifest_key(tmp_path):
    model = get_template_model("turns")
    model.save(tmp_path)
    manifest = json.loads((tmp_path / MANIFEST).read_bytes())
    # Older models lack these.
    optional_keys = {"method", "image_counts", "augmented_copies", "compactness_weight"}
    required_keys = sorted(manifest.keys() - optional_keys)
    assert "classes" in required_keys
    for missing_key in required_keys:
        incomplete = {key: value for key, value in manifest.items() if key != missing_key}
        (tmp_path / MANIFEST).write_text(json.dumps(incomplete))
        with pytest.raises(hffsl.HffslError, match=f"'{missing_key}'"):
            hffsl.load(tmp_path)

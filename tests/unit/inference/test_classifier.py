"""`add_classes`, `add_images` and `remove_classes`."""

import json
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hffsl
from hffsl.models.arrays import normalize_rows
from hffsl.models.calibration import Calibration
from hffsl.models.heads.baselines import BASELINES
from hffsl.models.heads.cosine import DEFAULT_IMAGE_COUNT
from hffsl.models.heads.support import MAX_SHOTS
from tests.support.images import encode_image, make_drawing
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier
from tests.support.strategies import RAW_CLASS_NAMES

NEW_CLASSES = {
    "café": [make_drawing("café", index) for index in range(3)],
    "one": encode_image(make_drawing("one", 0)),
}
# From different classes, so that each image has a large effect on the mean embedding.
DIVERSE_IMAGES = [make_drawing(str(index), 0) for index in range(7)]


@pytest.fixture(scope="module")
def template_model():
    return make_classifier()


def test_add_classes_persists_after_saving_to_source_directory(tmp_path):
    make_classifier().save(tmp_path)
    model = hffsl.load(tmp_path)
    initial_weights = model.head.weights.copy()
    model.add_classes(
        {unicodedata.normalize("NFD", name): images for name, images in NEW_CLASSES.items()}
    )
    model.save(tmp_path)

    loaded_model = hffsl.load(tmp_path)
    assert loaded_model.classes == [*CLASS_NAMES, "café", "one"]
    assert np.array_equal(loaded_model.head.weights[:4], initial_weights)
    predictions = loaded_model.predict([*CLASS_IMAGES, NEW_CLASSES["café"][0], NEW_CLASSES["one"]])
    assert [prediction.label for prediction in predictions] == loaded_model.classes
    assert len(list(tmp_path.iterdir())) == 3


def test_remove_classes_preserves_order_and_predictions_of_remaining_classes():
    model = make_classifier()
    model.remove_classes("NA")
    model.remove_classes(["007"])
    predicted_labels = [prediction.label for prediction in model.predict(CLASS_IMAGES[2:])]
    assert model.classes == predicted_labels == CLASS_NAMES[2:]


def test_add_classes_succeeds_after_all_classes_are_removed(tmp_path):
    model = make_classifier()
    model.remove_classes(model.classes)
    model.save(tmp_path)
    model = hffsl.load(tmp_path)
    with pytest.raises(hffsl.HffslError, match="no classes"):
        model.predict(CLASS_IMAGES)
    model.add_classes({"only": CLASS_IMAGES})
    assert model.predict(CLASS_IMAGES[0])[0].top == [("only", 1)]


@pytest.mark.parametrize(
    ("method_name", "argument", "message"),
    [
        ("add_classes", NEW_CLASSES | {"NA": CLASS_IMAGES}, "'NA' already exists"),
        ("add_classes", NEW_CLASSES | {"cafe\u0301": CLASS_IMAGES}, "'café' already exists"),
        ("add_classes", NEW_CLASSES | {"bad": ["missing.png"]}, "'bad': missing.png: No such file"),
        ("add_classes", NEW_CLASSES | {"empty": []}, "'empty' has no images"),
        ("add_classes", NEW_CLASSES | {7: CLASS_IMAGES}, "should be a nonempty string, not 7"),
        ("add_classes", {"caf\udce9": CLASS_IMAGES}, "should be a nonempty string"),
        ("add_classes", {"none": None}, "'none': image 0: should be a path"),
        ("add_classes", CLASS_IMAGES, "expected a mapping"),
        (
            "add_images",
            {"NA": CLASS_IMAGES, "007": [CLASS_IMAGES[0], b"?"]},
            "'007': image 1: not a",
        ),
        ("add_images", NEW_CLASSES | {"007": CLASS_IMAGES, "NA": []}, "'NA' has no images"),
        ("add_images", {"NA": CLASS_IMAGES, " ": CLASS_IMAGES}, "should be a nonempty string"),
        ("add_images", CLASS_IMAGES, "expected a mapping"),
        ("remove_classes", ["NA", "typo"], "no class 'typo'"),
    ],
)
def test_invalid_class_edit_raises_and_leaves_model_unchanged(method_name, argument, message):
    model = make_classifier()
    manifest, weights = model.format_manifest(), model.head.weights.copy()
    with pytest.raises(hffsl.HffslError, match=message):
        getattr(model, method_name)(argument)
    assert model.classes == CLASS_NAMES
    assert model.format_manifest() == manifest
    assert np.array_equal(model.head.weights, weights)


@pytest.mark.parametrize(
    ("method_name", "argument"),
    [
        ("remove_classes", CLASS_NAMES[1]),
        ("add_classes", NEW_CLASSES | {"a": CLASS_IMAGES, "b": CLASS_IMAGES}),
    ],
)
def test_class_edit_resets_contrast_when_class_count_diverges_from_fitted_count(
    method_name, argument, tmp_path
):
    calibration = Calibration(scale=20, contrast=0.5, cosine_threshold=0.6, fitted_classes=4)
    model = replace(make_classifier(), calibration=calibration)
    model.threshold = np.float32(0.25)
    model.save(tmp_path)
    model = hffsl.load(tmp_path)
    model.remove_classes(CLASS_NAMES[0])
    assert (model.calibration.contrast, model.threshold) == (0.5, 0.25)
    getattr(model, method_name)(argument)
    assert (model.calibration.contrast, model.threshold) == (0, 0.6)


@given(edits=st.lists(st.tuples(st.booleans(), RAW_CLASS_NAMES), max_size=8))
def test_class_edit_sequence_matches_dictionary_of_weights(template_model, edits):
    model = replace(template_model)
    expected = dict(zip(model.classes, model.head.weights, strict=True))
    for is_addition, raw_name in edits:
        name, image = unicodedata.normalize("NFC", raw_name), make_drawing(raw_name, 0)
        edit_classes = model.add_classes if is_addition else model.remove_classes
        if not name.strip() or is_addition == (name in expected):
            with pytest.raises(hffsl.HffslError):
                edit_classes({raw_name: [image]})
        else:
            edit_classes({raw_name: [image]})
            if is_addition:
                expected[name] = model.embed([image])[0]
            else:
                del expected[name]
        assert model.classes == list(expected)
        torch.testing.assert_close(list(model.head.weights), list(expected.values()))


def compute_embedding_sum(model, images):
    return model.embed(images).sum(axis=0)


@pytest.mark.parametrize("is_reloaded", [False, True], ids=["in memory", "reloaded"])
@pytest.mark.parametrize("balance", [0, 3])
def test_add_images_in_steps_equals_imprinting_all_images(balance, is_reloaded, tmp_path):
    model = make_classifier(views="mirror")
    model.head = replace(model.head, balance=balance)
    reference = replace(model)
    reference.add_classes({"new": DIVERSE_IMAGES})
    for images in (DIVERSE_IMAGES[:2], DIVERSE_IMAGES[2], DIVERSE_IMAGES[3:]):
        model.add_images({"new": images})
        if is_reloaded:
            model.save(tmp_path)
            model = hffsl.load(tmp_path)

    assert model.classes == [*CLASS_NAMES, "new"]
    direction = normalize_rows(compute_embedding_sum(model, DIVERSE_IMAGES))
    torch.testing.assert_close(model.head.weights[-1], direction * (1 + balance / 7) ** 0.5)
    torch.testing.assert_close(model.head.weights, reference.head.weights)
    assert json.loads(model.format_manifest())["image_counts"] == [1, 1, 1, 1, 7]


def test_add_images_changes_only_named_classes_and_appends_new_ones():
    model = make_classifier()
    original = replace(model)
    initial_weights = model.head.weights.copy()
    model.add_images({"new": DIVERSE_IMAGES[0], "NA": DIVERSE_IMAGES[1:]})
    assert model.classes == [*CLASS_NAMES, "new"]
    is_unchanged = (model.head.weights[:4] == initial_weights).all(axis=1)
    assert is_unchanged.tolist() == [name != "NA" for name in CLASS_NAMES]
    assert original.classes == CLASS_NAMES
    assert np.array_equal(original.head.weights, initial_weights)


def test_add_images_merges_names_that_differ_in_unicode_normalization():
    model, reference = make_classifier(), make_classifier()
    model.add_images({"caf\u00e9": DIVERSE_IMAGES[:2], "cafe\u0301": DIVERSE_IMAGES[2:]})
    reference.add_classes({"caf\u00e9": DIVERSE_IMAGES})
    assert model.classes == reference.classes
    torch.testing.assert_close(model.head.weights, reference.head.weights)


def test_add_images_keeps_learned_weight_norm():
    model = make_classifier()
    model.head.weights[1] *= 0.8
    model.add_images({CLASS_NAMES[1]: DIVERSE_IMAGES})
    assert np.linalg.norm(model.head.weights, axis=1) == pytest.approx([1, 0.8, 1, 1])


def test_add_images_uses_image_counts_of_remaining_classes_after_removal():
    model = make_classifier()
    model.add_classes({"new": DIVERSE_IMAGES[:4]})
    model.remove_classes(CLASS_NAMES[:2])
    model.add_images({"new": DIVERSE_IMAGES[4:]})
    expected = normalize_rows(compute_embedding_sum(model, DIVERSE_IMAGES))
    torch.testing.assert_close(model.head.weights[-1], expected)


def test_add_images_assumes_default_count_if_manifest_has_no_image_counts(tmp_path):
    make_classifier().save(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_bytes())
    del manifest["image_counts"], manifest["sum_norms"]
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    model = hffsl.load(tmp_path)
    expected = model.head.weights.copy()
    added_sum = compute_embedding_sum(model, DIVERSE_IMAGES)
    expected[1] = normalize_rows(DEFAULT_IMAGE_COUNT * expected[1] + added_sum)
    model.add_images({CLASS_NAMES[1]: DIVERSE_IMAGES})
    torch.testing.assert_close(model.head.weights, expected)


@pytest.mark.parametrize("method", BASELINES)
def test_add_images_to_baseline_equals_imprinting_all_images(method, tmp_path):
    model, reference = (make_classifier(views="mirror", method=method) for _ in range(2))
    initial_support = model.head.weights.copy()
    reference.add_classes({"new": DIVERSE_IMAGES})
    model.add_classes({"new": DIVERSE_IMAGES[:3]})
    model.predict(CLASS_IMAGES)  # Caches the scoring function, which must not be reused.
    model.add_images({"new": DIVERSE_IMAGES[3:]})
    model.save(tmp_path)

    expected = pytest.approx(reference.predict_proba(CLASS_IMAGES), abs=1e-5)
    assert model.predict_proba(CLASS_IMAGES) == expected
    assert hffsl.load(tmp_path).predict_proba(CLASS_IMAGES) == expected
    assert model.head.weights.any(axis=2).sum(axis=1).tolist() == [1, 1, 1, 1, 7]
    assert np.array_equal(model.head.weights[:4, :1], initial_support)


def test_add_images_to_baseline_keeps_newest_images_up_to_limit():
    model = make_classifier(method="pn")
    model.add_classes({"new": [DIVERSE_IMAGES[0]] * MAX_SHOTS})
    model.add_images({"new": DIVERSE_IMAGES[1:3]})
    expected = model.embed(DIVERSE_IMAGES[1:3] + [DIVERSE_IMAGES[0]] * (MAX_SHOTS - 2))
    assert normalize_rows(model.head.weights[-1]) == pytest.approx(expected, abs=1e-5)

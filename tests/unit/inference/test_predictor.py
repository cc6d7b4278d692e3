"""`predict`, `predict_proba` and `embed`: results, batching and errors."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from hffsl import HffslError
from hffsl.models.heads.baselines import BASELINES
from tests.support.images import encode_image, make_drawing
from tests.support.models import CLASS_IMAGES, CLASS_NAMES, make_classifier


@pytest.fixture
def two_torch_threads():
    """With the suite's single thread, a thread count that is not restored is undetectable."""
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


@pytest.mark.parametrize(("views", "dim"), [("upright", 16), ("turns", 64), ("all", 128)])
def test_embed_returns_unit_vectors(views, dim):
    embeddings = make_classifier(views=views).embed(CLASS_IMAGES)
    assert embeddings.shape == (4, dim)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1)


def test_predict_gives_same_result_for_path_bytes_and_pil_image(tmp_path):
    model, image, path = make_classifier(), CLASS_IMAGES[2], tmp_path / "image.png"
    image.save(path)
    sources = (path, str(path), encode_image(image), image)
    predictions = [model.predict([source], top=9)[0] for source in sources]
    prediction = predictions[0]
    assert predictions == [prediction] * 4
    assert model.predict(str(path), top=9) == [prediction]
    scores = [class_score.score for class_score in prediction.top]
    assert (prediction.label, prediction.score) == prediction.top[0]
    assert prediction.top[0] == (CLASS_NAMES[2], max(scores))
    assert sum(scores) == pytest.approx(1)


def test_predict_marks_image_below_threshold_as_unknown():
    model = make_classifier()
    model.threshold = 0.99999
    predictions = model.predict([CLASS_IMAGES[0], make_drawing("?", 0)])
    assert [prediction.known for prediction in predictions] == [True, False]


@pytest.mark.usefixtures("two_torch_threads")
def test_predict_preserves_order_across_batches_and_restores_thread_count():
    model = make_classifier(views="turns")
    class_indices = np.random.default_rng(0).integers(4, size=1500)
    predictions = model.predict(
        encode_image(CLASS_IMAGES[index]) if index % 2 else CLASS_IMAGES[index]
        for index in class_indices
    )
    expected = [CLASS_NAMES[index] for index in class_indices]
    assert [prediction.label for prediction in predictions] == expected
    with ThreadPoolExecutor() as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_predict_batches_yields_predictions_before_input_is_exhausted():
    infinite_images = itertools.repeat(encode_image(CLASS_IMAGES[0]))
    first_batch = next(make_classifier().predict_batches(infinite_images, top=1))
    assert first_batch[0]["label"] == CLASS_NAMES[0]


def test_empty_input_gives_empty_results():
    model = make_classifier()
    assert model.predict([]) == []
    assert model.embed([]).shape == (0, 16)
    assert model.predict_proba([]).shape == (0, 4)


def test_predict_error_has_index_and_type_of_unsupported_input():
    with pytest.raises(HffslError, match=r"image 1: should be a path.* not float"):
        make_classifier().predict([CLASS_IMAGES[0], 0.5])


def test_predict_error_has_name_of_missing_file():
    with pytest.raises(HffslError, match=r"missing\.png: No such file"):
        make_classifier().predict(["missing.png"])


def test_predict_reads_current_frame_of_pil_image_and_rejects_closed_image(tmp_path):
    model, path = make_classifier(), tmp_path / "frames.tif"
    first_frame, *other_frames = (image.copy() for image in CLASS_IMAGES)
    first_frame.save(path, save_all=True, append_images=other_frames)
    with Image.open(path) as image:
        predictions = model.predict(ImageSequence.Iterator(image))
    assert [prediction.label for prediction in predictions] == CLASS_NAMES
    with Image.open(path) as closed_image:
        pass
    with pytest.raises(HffslError, match=r"image 0: .*closed"):
        model.predict(closed_image)


def test_predict_proba_has_row_for_each_image_and_column_for_each_class():
    model, class_indices = make_classifier(), [2, 0, 3, 1, 2]
    images = [CLASS_IMAGES[index] for index in class_indices]
    probabilities = model.predict_proba(images)
    assert (probabilities.shape, probabilities.dtype) == ((5, 4), np.float32)
    assert probabilities.argmax(axis=1).tolist() == class_indices
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert model.predict_proba(images[0]) == pytest.approx(probabilities[:1], abs=1e-5)


@pytest.mark.parametrize("method", ["am-softmax", *BASELINES])
def test_predict_proba_matches_scores_of_predict_after_class_edits(method):
    model = make_classifier(views="mirror", method=method)
    model.remove_classes(CLASS_NAMES[1])
    model.add_classes({"0 sorts first": make_drawing("new", 0)})
    images = [make_drawing(name, 1) for name in CLASS_NAMES]
    for row, prediction in zip(model.predict_proba(images), model.predict(images), strict=True):
        assert dict(zip(model.classes, row, strict=True)) == pytest.approx(dict(prediction.top))
        assert model.classes[row.argmax()] == prediction.label


def test_predict_proba_preserves_order_across_batches(monkeypatch):
    model = make_classifier()
    expected = np.tile(model.predict_proba(CLASS_IMAGES), (5, 1))
    monkeypatch.setattr("hffsl.utils.concurrency.BATCH_PIXELS", 3 * 32 * 32)
    assert model.predict_proba(CLASS_IMAGES * 5) == pytest.approx(expected, abs=1e-5)

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hffsl.config.schema import ImprintParams, Params
from hffsl.data.discovery import ImageFile
from hffsl.data.split import Dataset, get_class_names
from hffsl.evaluation import cross_validation
from hffsl.evaluation.cross_calibration import measure_folds
from hffsl.evaluation.cross_validation import NO_FOLD, assign_folds, cross_validate, tabulate_folds
from hffsl.training.embedding_cache import EmbeddingCache
from hffsl.training.imprint import refit_model
from tests.support.images import encode_image, make_drawing
from tests.support.models import make_classifier


def make_inputs(files, cache_directory):
    """Return an untrained model, its cache, and the samples of the (label, content) `files`."""
    model, dataset = make_classifier(), Dataset(pd.DataFrame(), cache_directory)
    images = dataset.open_images(model.network.preprocessing)
    entries = images.add_files(ImageFile("a.png", (label,), content) for label, content in files)
    samples = pd.DataFrame(entries)[["label", "digest", "role"]].assign(turns=0, query=False)
    model.classes = get_class_names(samples)
    return model, EmbeddingCache(dataset, model.network), samples


def make_random_images(class_count, image_count):
    """Return (label, image) pairs of coarse noise, whose labels cannot be predicted."""
    shape = (class_count * image_count, 4, 4)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    images = [Image.fromarray(array).resize((48, 48)) for array in pixels]
    return [(str(index // image_count), image) for index, image in enumerate(images)]


def compute_ranks(files, cache_directory):
    model, cache, samples = make_inputs(files, cache_directory)
    is_unseen, params = pd.Series(True, samples.index), ImprintParams(whiten=True)
    return tabulate_folds(cross_validate(model, cache, samples, is_unseen, params))["rank"]


def test_cross_validate_scores_each_image_once(tmp_path):
    files = [(c, encode_image(make_drawing(c, i))) for c in "abcdefgh" for i in range(7)]
    ranks = compute_ranks(files, tmp_path)
    assert sorted(ranks.index) == list(range(56))
    assert (ranks == 0).mean() > 0.9


@pytest.mark.parametrize("image_formats", [["PNG"], ["PNG", "JPEG"]])
def test_cross_validate_is_at_chance_on_random_labels_even_with_copies(image_formats, tmp_path):
    images = make_random_images(class_count=10, image_count=3)
    files = [(label, encode_image(x, name)) for label, x in images for name in image_formats]
    ranks = compute_ranks(files, tmp_path)
    assert len(ranks) == len(files)
    assert (ranks == 0).mean() < 0.25


def test_assign_folds_keeps_copies_and_rotations_together_and_skips_single_images(tmp_path):
    images = [*make_random_images(class_count=3, image_count=3), ("one", make_drawing("one", 0))]
    files = [(label, encode_image(x, name)) for label, x in images for name in ("PNG", "JPEG")]
    _, cache, samples = make_inputs(files, tmp_path)
    rotated = samples.assign(turns=1, label=samples["label"] + "@90")
    folds = assign_folds(pd.concat([samples, rotated], ignore_index=True), cache, "upright")
    assert folds.tolist() == ([0, 0, 1, 1, 2, 2] * 3 + [NO_FOLD] * 2) * 2


@pytest.mark.parametrize(
    ("sections", "is_network_tuned", "expected"),
    [
        ({}, False, [False, True, True, True]),
        ({"pretrain": {"epochs": 0}}, False, [True] * 4),
        ({}, True, [False] * 4),
        ({"pretrain": {"method": "r2d2"}}, False, [False] * 4),
        ({"split": {"shots": 5}}, False, [False] * 4),
    ],
)
def test_find_unseen_samples_excludes_training_images(sections, is_network_tuned, expected):
    samples = pd.DataFrame({"role": ["base", "base", "novel", "novel"], "query": [False, True] * 2})
    params = Params.model_validate({"split": {"shots": "all"}} | sections)
    is_unseen = cross_validation.find_unseen_samples(samples, params, is_network_tuned)
    assert is_unseen.tolist() == expected


def test_left_out_classes_score_as_classes_that_model_never_had(tmp_path):
    labels = [str(index) for index in range(10)]
    files = [(x, encode_image(make_drawing(x, index))) for x in labels for index in range(6)]
    model, cache, samples = make_inputs(files, tmp_path)
    params = ImprintParams(whiten=True)
    folds = cross_validate(model, cache, samples, pd.Series(True, samples.index), params)
    measured = measure_folds(model, cache, samples, folds, params)
    queries = pd.concat(fold.task.queries for fold in folds)
    is_left_out, others = (
        queries["label"].isin(["2", "7"]),
        samples.query("label not in ['2', '7']"),
    )
    model = refit_model(replace(model, classes=get_class_names(others)), cache, others, params)
    expected = model.head.score(cache.embed(queries[is_left_out], model.transform)).amax(dim=1)
    assert len(expected) == 12
    np.testing.assert_allclose(measured.unknown.numpy()[is_left_out, 0], expected, atol=1e-5)

"""The generator of hallucinated features."""

import pytest
import torch

from hffsl.config.schema import Params
from hffsl.training.hallucination.generator import train_generator


@pytest.fixture(scope="module")
def trained_generator():
    """The generator, its centroids (200 classes of 4), and the 4 offsets that all classes share."""
    torch.manual_seed(0)
    class_means, offsets = torch.randn(200, 8), torch.randn(4, 8) / 2
    points = (class_means[:, None] + offsets).flatten(0, 1)
    params = Params(finetune={"hallucinate": {"steps": 150}}, workers={"device": "cpu"})
    generator = train_generator(points, torch.arange(800) // 4, class_means, params)
    return generator, points, offsets


def test_generator_transfers_offset_to_unseen_class(trained_generator):
    generator, points, offsets = trained_generator
    torch.manual_seed(1)
    unseen_mean = torch.randn(8)
    generated = generator(torch.stack([unseen_mean + offsets[0], points[0], points[1]])[None])[0]
    assert (generated - unseen_mean - offsets[1]).norm() < 0.3 * (offsets[0] - offsets[1]).norm()


def test_oversample_generates_features_for_classes_below_count(trained_generator):
    generator, _, _ = trained_generator
    torch.manual_seed(1)
    features, labels = torch.randn(7, 8) + 50 * torch.eye(8)[0], torch.tensor([9, 3, 5, 5, 5, 5, 3])
    features[labels == 9] *= -1
    generated, generated_labels = generator.oversample(features, labels, count=3)
    assert generated_labels.tolist() == [3, 9, 9]
    assert generated[:, 0].sign().tolist() == [1, -1, -1]

"""Episode sampling, with and without Confusable Learning."""

from itertools import islice

import numpy as np
import pytest
import torch

from hffsl.config.schema import PretrainParams
from hffsl.models.heads.baselines import BASELINES
from hffsl.training.objectives.episodic import EpisodicObjective

BATCH_SIZE = 24


def make_objective(labels, embedding_dim, **episode):
    params = PretrainParams(method="pn", batch_size=BATCH_SIZE, episode=episode)
    return EpisodicObjective(BASELINES["pn"](embedding_dim, 5), labels, params)


def test_episodes_have_distinct_classes_and_disjoint_support_and_queries():
    torch.manual_seed(0)
    labels = np.random.default_rng(0).permutation(np.arange(200) % 40)
    sampler = make_objective(labels, 6, shots=3, queries=1).create_sampler()
    indices = next(sampler)
    assert sampler.steps_per_epoch == 8
    assert len(set(indices)) == BATCH_SIZE
    assert len(set(labels[indices])) == 6
    assert (labels[indices].reshape(6, 4) == labels[indices][::4, None]).all()


@pytest.mark.parametrize(
    ("confusable", "min_fraction", "max_fraction"), [(False, 0, 0.3), (True, 0.7, 1)]
)
def test_episodes_pair_similar_classes_only_if_confusable(confusable, min_fraction, max_fraction):
    torch.manual_seed(0)
    labels = np.arange(300) // 3
    # The classes `label` and `label ^ 1` have the same mean.
    class_means = torch.randn(50, 64).repeat_interleave(2, dim=0)
    objective = make_objective(labels, 64, shots=2, confusable=confusable)
    paired_fractions = []
    for indices in islice(objective.create_sampler(), 150):
        batch_labels = torch.from_numpy(labels[indices])
        objective(class_means[batch_labels] + 0.1 * torch.randn(BATCH_SIZE, 64), batch_labels)
        paired_fractions.append(np.isin(labels[indices] ^ 1, labels[indices]).mean())
    assert min_fraction <= np.mean(paired_fractions[-30:]) <= max_fraction

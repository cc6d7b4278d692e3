"""Synthetic embeddings: Gaussian clusters on the unit sphere, one for each class."""

import torch
from torch.nn.functional import normalize

from hffsl.training.whitening import sum_by_class

CLASS_COUNT, EMBEDDING_DIM = 60, 96


def make_cluster_sampler():
    """Seed torch and return `sample(shots, noise_std)`, which gives embeddings and labels."""
    torch.manual_seed(0)
    centers = torch.randn(CLASS_COUNT, EMBEDDING_DIM)

    def sample_embeddings(shots, noise_std):
        labels = torch.arange(CLASS_COUNT).repeat_interleave(torch.as_tensor(shots))
        noise = noise_std * torch.randn(len(labels), EMBEDDING_DIM)
        return normalize(centers[labels] + noise), labels

    return sample_embeddings


def compute_top1_hits(queries, query_labels, support, support_labels, weight_scales=1):
    """Imprint `support`, and return 1.0 for each correctly classified query, else 0.0."""
    weights = normalize(sum_by_class(support, support_labels, CLASS_COUNT)) * weight_scales
    return ((queries @ weights.T).argmax(dim=1) == query_labels).float()

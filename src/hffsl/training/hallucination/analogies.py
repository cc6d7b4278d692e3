"""Mining the analogies a1 : a2 :: b1 : b2 that the generator is trained on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hffsl.models.heads.cosine import CosineHead


class Centroids(NamedTuple):
    """The (M, d) cluster centers of the base classes, and their (M,) sorted labels."""

    points: Tensor
    labels: Tensor

    def sample_pairs(self, count: int) -> Tensor:
        """Return (count, 2) indices of two different centroids of a uniformly sampled class."""
        sizes, starts = self._get_class_ranges()
        classes = torch.randint(len(sizes), (count,))
        sizes, starts = sizes[classes], starts[classes]
        first = torch.randint(2**31, (count,)) % sizes
        second = (first + 1 + torch.randint(2**31, (count,)) % (sizes - 1)) % sizes
        return torch.stack([starts + first, starts + second], dim=1)

    def list_pairs(self, max_count: int) -> Tensor:
        """Return (N, 2) indices of all unordered pairs within a class, or `max_count` samples."""
        sizes, starts = self._get_class_ranges()
        if (sizes * (sizes - 1) // 2).sum() > max_count:
            sample: Tensor = self.sample_pairs(max_count).sort(dim=1).values.unique(dim=0)
            return sample
        ranges = zip(starts.tolist(), sizes.tolist(), strict=True)
        return torch.cat([start + torch.triu_indices(size, size, 1).T for start, size in ranges])

    def _get_class_ranges(self) -> tuple[Tensor, Tensor]:
        """Return the size and the first index of each class that has two or more centroids."""
        sizes = self.labels.unique_consecutive(return_counts=True)[1]
        return sizes[sizes > 1], (sizes.cumsum(0) - sizes)[sizes > 1]


def cluster_features(features: Tensor, labels: Tensor, max_count: int) -> Centroids:
    """Run k-means with k = `max_count` on each class's (N, d) `features`, if it has more."""
    classes, sizes = labels.unique(return_counts=True)
    members = labels.argsort(stable=True).split(sizes.tolist())
    points = [_run_k_means(features[rows], max_count) for rows in members]
    return Centroids(torch.cat(points), classes.repeat_interleave(sizes.clamp(max=max_count)))


def mine_quadruplets(centroids: Centroids, max_pairs: int) -> Tensor:
    """Return (N, 4) indices a1, a2, b1, b2, where b1 - b2 is the most similar to a1 - a2.

    a and b are different classes. The search covers at most `max_pairs` pairs, in chunks.
    """
    pairs = centroids.list_pairs(max_pairs)
    labels = centroids.labels[pairs[:, 0]]
    differences = normalize(centroids.points[pairs[:, 0]] - centroids.points[pairs[:, 1]])
    # Filled in place: small results kept between the large blocks would fragment the heap.
    best, cosine = torch.empty(len(pairs), dtype=torch.int64), torch.empty(len(pairs), 1)
    for rows in CosineHead(differences.numpy()).iterate_chunks(len(pairs)):
        cosines = differences[rows] @ differences.T
        # Pairs are sorted by class, so a chunk's own classes are one band of columns.
        first = torch.searchsorted(labels, labels[rows][0])
        band = slice(first, torch.searchsorted(labels, labels[rows][-1], right=True))
        cosines[:, band] *= labels[rows, None] != labels[band]
        # A pair in the other order has the opposite cosine.
        best[rows] = torch.from_numpy(np.abs(cosines.numpy()).argmax(axis=1))
        cosine[rows] = cosines.gather(1, best[rows, None])
    analogies = pairs[best].where(cosine > 0, pairs[best].flip(1))
    quadruplets = torch.cat([pairs, analogies], dim=1)[cosine[:, 0] != 0]
    return torch.cat([quadruplets, quadruplets[:, [1, 0, 3, 2]]])


def _run_k_means(features: Tensor, cluster_count: int) -> Tensor:
    if len(features) <= cluster_count:
        return features
    from sklearn.cluster import KMeans

    means = KMeans(cluster_count, n_init=1, random_state=int(torch.randint(2**31, ())))
    return torch.from_numpy(means.fit(features.numpy()).cluster_centers_)

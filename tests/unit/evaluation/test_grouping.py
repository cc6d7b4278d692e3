import numpy as np

from hffsl.evaluation.grouping import estimate_group_cosine, group_images
from hffsl.models.support_index import SupportIndex
from tests.support.embeddings import make_cluster_sampler


def test_group_images_finds_clusters_of_three_or_more_largest_first():
    sample = make_cluster_sampler()
    support, labels = sample(5, 0.8)
    index = SupportIndex.create([support.numpy()], labels.numpy(), [None] * len(labels))
    queries, _ = sample([4, 2, 6, 1] + [0] * 56, 0.8)
    groups = group_images(queries.numpy(), estimate_group_cosine(index))
    assert groups == [[*range(6, 12)], [*range(4)]]
    assert group_images(np.empty(0), estimate_group_cosine(None)) == []

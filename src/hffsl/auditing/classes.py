"""Two classes that are one, and one class that is two.

Both checks compare the mean cosine between two groups of images with that within each group. These
are equal for two samples of one class, whatever the sample sizes are.
"""

import torch
from torch import Tensor

from hffsl.auditing.embeddings import (
    LabeledEmbeddings,
    compute_pair_cosine,
    find_nearest_pairs,
    multiply_pairs,
)

MIN_DUPLICATE_IMAGES = 3
# The squared distance of duplicate classes' means, relative to the variance within them.
MAX_DUPLICATE_DISTANCE = 0.125
# Times the sum of the inverse class sizes, this is added to the distance for its sampling error.
DISTANCE_ERROR = 0.2
# Between the two groups, relative to the cosine within them.
MIN_DUPLICATE_COSINE = 0.7
MAX_MIXED_COSINE = 0.4
# The cosine within the parts of a mixed class minus that between them, relative to a typical class.
MIN_MIXED_GAP = 0.5
MIN_PART_FRACTION = 0.3
MAX_SPLIT_IMAGES = 64
BATCH_IMAGE_COUNT = 8192


def find_duplicate_classes(embeddings: LabeledEmbeddings) -> tuple[Tensor, Tensor]:
    """Return (M, 2) class indices, and for each pair 1 minus its relative distance."""
    sums, sizes = embeddings.class_sums, embeddings.class_sizes
    pairs = torch.from_numpy(find_nearest_pairs(embeddings.class_directions, 2))
    between = multiply_pairs(sums, pairs.numpy()) / sizes[pairs].prod(dim=1)
    within = compute_pair_cosine(sums, sizes)[pairs].mean(dim=1)
    distances = 2 * (within - between) / (1 - within).clamp(min=1e-3)
    distances += DISTANCE_ERROR * (1 / sizes[pairs]).sum(dim=1)
    is_duplicate = (distances < MAX_DUPLICATE_DISTANCE) & (between > MIN_DUPLICATE_COSINE * within)
    is_duplicate &= (within > 0) & (sizes[pairs].amin(dim=1) >= MIN_DUPLICATE_IMAGES)
    return pairs[is_duplicate], 1 - distances[is_duplicate]


def find_mixed_classes(embeddings: LabeledEmbeddings) -> tuple[Tensor, Tensor]:
    """Return (M, 2) rows, an image of each part of a class, and the relative gap of the parts."""
    sizes, rows_by_class = embeddings.class_sizes, embeddings.labels.argsort(stable=True)
    typical_cosine = compute_pair_cosine(embeddings.class_sums, sizes)[sizes > 1].nanmedian()
    starts, counts = sizes.cumsum(0) - sizes, sizes.clamp(max=MAX_SPLIT_IMAGES)
    examples, gaps = [torch.empty(0, 2, dtype=torch.int64)], [torch.empty(0)]
    for count in counts[counts >= 4].unique().tolist() if typical_cosine > 0 else []:
        for classes in (counts == count).nonzero().split(BATCH_IMAGE_COUNT // count):
            rows = rows_by_class[starts[classes] + torch.arange(count) * sizes[classes] // count]
            order, within, between = _split_classes(embeddings.values[rows])
            gap = (within - between) / typical_cosine
            is_mixed = (gap > MIN_MIXED_GAP) & (between < MAX_MIXED_COSINE * within)
            examples.append(rows.gather(1, order[:, [0, -1]])[is_mixed])
            gaps.append(gap[is_mixed])
    return torch.cat(examples), torch.cat(gaps)


def _split_classes(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split each class of the (C, n, D) `values` along its principal axis, at the widest gap.

    Returns:
        The (C, n) order of the images on that axis, the (C,) lower mean cosine within the two
        parts, and that between them.
    """
    cosines, count = values @ values.mT, values.shape[1]
    centering = torch.eye(count) - 1 / count
    order = torch.linalg.eigh(centering @ cosines @ centering)[1][:, :, -1].argsort(dim=1)
    min_size = max(2, round(MIN_PART_FRACTION * count))
    sizes = torch.arange(min_size, count - min_size + 1)
    first = (order.argsort(dim=1)[:, None] < sizes[:, None]).float()  # (C, splits, n)
    within = torch.minimum(*(
        (((part @ cosines) * part).sum(dim=2) - size) / (size * (size - 1))
        for part, size in ((first, sizes), (1 - first, count - sizes))
    ))  # fmt: skip
    between = ((first @ cosines) * (1 - first)).sum(dim=2) / (sizes * (count - sizes))
    best = (within - between).argmax(dim=1, keepdim=True)
    return order, within.gather(1, best)[:, 0], between.gather(1, best)[:, 0]

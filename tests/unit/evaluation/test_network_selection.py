import pandas as pd
import pytest

from hffsl.evaluation.network_selection import MAX_TOP1_DROP, compute_max_top1_drop


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "is_accepted"),
    [
        (300, 10, 8, True),
        (300, 20, 8, False),
        (50, 0, 0, True),
        (50, 3, 3, False),
        (20, 0, 0, False),
    ],
)
def test_compute_max_top1_drop_accepts_small_loss_only_with_enough_images(
    image_count, lost_count, gained_count, is_accepted
):
    differences = [1] * lost_count + [-1] * gained_count
    differences += [0] * (image_count - len(differences))
    assert (compute_max_top1_drop(pd.Series(differences)) <= MAX_TOP1_DROP) == is_accepted

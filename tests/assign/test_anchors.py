import pytest
import torch

from gridsight.assign.anchors import fit_anchors, refit_if_poor, unmatched_share
from tests.assign.cases import PIXEL_ANCHORS

FIVE = torch.tensor([[3.0, 3], [213, 5], [4, 300], [600, 20], [50, 50]])


@pytest.mark.parametrize(
    "sizes", [FIVE, torch.tensor([[213.0, 5]]).repeat(1000, 1)], ids=["five", "identical"]
)
def test_few_or_identical_labels_get_distinct_ordered_anchors_that_match_them(sizes):
    anchors = refit_if_poor(sizes, PIXEL_ANCHORS.float(), (8, 16, 32), 4.0)
    assert unmatched_share(sizes, anchors, 4.0) == 0
    areas = anchors.prod(-1).flatten()
    assert anchors.shape == (3, 3, 2) and areas[0] > 0 and (areas.diff() > 0).all()


def test_the_seed_decides_the_fit():
    assert torch.equal(fit_anchors(FIVE, (8, 16), 2, seed=1), fit_anchors(FIVE, (8, 16), 2, seed=1))
    assert not torch.equal(fit_anchors(FIVE, (8, 16), 2, seed=1), fit_anchors(FIVE, (8, 16), 2, seed=2))


@pytest.mark.parametrize(("misfits", "refitted"), [(1, False), (2, True)])
def test_anchors_are_refitted_from_two_percent_unmatched(misfits, refitted):
    sizes = torch.tensor([[40.0, 40]] * (100 - misfits) + [[213, 5]] * misfits)
    assert (refit_if_poor(sizes, PIXEL_ANCHORS.float(), (8, 16, 32), 4.0) is not None) == refitted

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gridsight
from gridsight.assign import Targets, match
from tests.assign.cases import ANCHORS, GOLDEN, as_rows, golden_inputs, logits, random_labels, rows_by_loop

GRIDS_640 = ((80, 80), (40, 40), (20, 20))


def assert_same_rows(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        theirs = np.array(theirs).reshape(-1, 9)
        np.testing.assert_array_equal(ours[:, :5], theirs[:, :5])
        np.testing.assert_allclose(ours[:, 5:], theirs[:, 5:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_rows_equal_the_references(case):
    preds, targets, anchors = golden_inputs(case)
    built = gridsight.build_targets(preds, targets, anchors, case["hyp"]["anchor_t"])
    assert_same_rows(as_rows(built), case["rows"])
    for level, (cls, _, index, anchor_sizes) in enumerate(zip(*built, strict=True)):
        assert {cls.dtype, *(part.dtype for part in index)} == {torch.int64}
        assert torch.equal(anchor_sizes, anchors[level][index[1]])


def test_a_loss_can_train_on_the_rows_and_change_them():
    preds, targets, anchors = golden_inputs(max(GOLDEN, key=lambda case: len(case["rows"][0])))
    _, boxes, _, anchor_sizes = gridsight.build_targets(preds, targets, anchors)
    weight = torch.ones_like(anchor_sizes[0], requires_grad=True)
    expected = anchor_sizes[0] * boxes[0][:, 2:]
    boxes[0][:, 2:] *= weight
    (boxes[0][:, 2:] * anchor_sizes[0]).sum().backward()
    assert len(expected) and torch.equal(weight.grad, expected)


# Sixteenths land on grid lines, mid-cell and on the edges of the small grids below.
centres = st.one_of(st.integers(-1, 17).map(lambda n: n / 16), st.floats(0, 1, width=32))
sides = st.one_of(st.integers(0, 16).map(lambda n: n / 16), st.floats(0, 1, width=32))


@settings(max_examples=150)
@given(
    grids=st.lists(st.tuples(st.integers(1, 16), st.integers(1, 16)), min_size=1, max_size=6),
    per_level=st.integers(1, 4),
    labels=st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 2), centres, centres, sides, sides), max_size=6
    ),
    anchor_t=st.sampled_from([1.5, 2.0, 2.91, 4.0, 8.0]),
    seed=st.integers(0, 99),
)
def test_rows_equal_a_plain_loop(grids, per_level, labels, anchor_t, seed):
    anchors = torch.from_numpy(
        np.random.default_rng(seed).integers(1, 17, (len(grids), per_level, 2)) / 4
    ).float()
    targets = torch.tensor(labels, dtype=torch.float32).reshape(-1, 6)
    built = gridsight.build_targets(logits(grids, 2, 3, per_level), targets, anchors, anchor_t)
    assert_same_rows(as_rows(built), rows_by_loop(targets, anchors, grids, anchor_t))


def test_the_fixed_shape_list_holds_the_compact_one():
    matches = match(Targets.from_rows(random_labels(40), 2, 3), ANCHORS, GRIDS_640)
    fixed, compact = matches.positives(compact=False), matches.positives(compact=True)
    assert fixed.rows_per_level == [5 * 3 * 40] * 3
    for name in ("level", "image", "anchor", "row", "column", "cls", "box", "anchor_size"):
        assert torch.equal(getattr(fixed, name)[fixed.real], getattr(compact, name))


def fitting_anchors(width, height, **options):
    label = torch.tensor([[0, 0, 0.503, 0.503, width / 640, height / 640]])
    return (
        match(Targets.from_rows(label, 1, 1), ANCHORS, GRIDS_640, **options)
        .fits.flatten()
        .nonzero()[:, 0]
        .tolist()
    )


def test_a_40_pixel_box_fits_six_anchors_with_or_without_the_nearest_rule():
    assert fitting_anchors(40, 40) == fitting_anchors(40, 40, nearest=True) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("size", "nearest"), [((213, 5), [2]), ((3, 3), [0]), ((0, 30), []), ((-0.0, 30), []), ((-9, 30), [])]
)
def test_an_unmatched_box_takes_its_nearest_anchor_only_if_it_has_an_area(size, nearest):
    assert fitting_anchors(*size) == []
    assert fitting_anchors(*size, nearest=True) == nearest


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        (0, 2, "image index 2; it must be from 0 to 1"),
        (0, -1, "image index -1"),
        (1, 3, "class index 3; it must be from 0 to 2"),
        (1, -1, "class index -1"),
        (2, float("nan"), "centre x nan"),
        (5, float("inf"), "height inf"),
    ],
)
def test_a_value_out_of_range_is_named(column, value, words):
    targets = random_labels(4)
    targets[2, column] = value
    with pytest.raises(gridsight.InputError, match=f"row 2 has {words}"):
        gridsight.build_targets(logits(GRIDS_640, 2), targets, ANCHORS)


def test_off_the_cpu_a_bad_row_becomes_an_empty_slot():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    rows = random_labels(4)
    rows[1, 0], rows[2, 1], rows[3, 2] = 9, -1, float("nan")
    positives = match(
        Targets.from_rows(rows.as_subclass(Elsewhere), 2, 3), ANCHORS, GRIDS_640, nearest=True
    ).positives(False)
    alone = match(Targets.from_rows(rows[:1], 2, 3), ANCHORS, GRIDS_640, nearest=True).positives()
    assert positives.box[positives.real].tolist() == alone.box.tolist() != []
    assert positives.image.max() < 2 and positives.cls.min() >= 0 and positives.box.isfinite().all()


@pytest.mark.parametrize(
    ("targets", "anchors"), [(torch.zeros(3, 5), ANCHORS), (torch.zeros(3, 6), ANCHORS[:2])]
)
def test_wrong_shapes_are_refused(targets, anchors):
    with pytest.raises(gridsight.InputError, match="must be"):
        gridsight.build_targets(logits(GRIDS_640), targets, anchors)

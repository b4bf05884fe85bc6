import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
import yaml

import gridsight
from benchmarks.audit import random_dataset
from gridsight.auditing import placement
from gridsight.auditing.summary import summary_line
from gridsight.auditing.wording import share
from gridsight.checkpoint import Checkpoint, write_checkpoint
from gridsight.model import Detector, load_spec
from tests.auditing.sets import SQUARE, THIN, TINY, trainer_matches, write_set


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return gridsight.audit(write_set(tmp_path_factory.mktemp("set"), {"train/a": [THIN, TINY, SQUARE]}))


def counts_of(matches):
    return int((~matches.fits.any(1).any(0)).sum()), int(matches.fits.sum()), int(matches.positive.sum())


def test_thin_and_tiny_boxes_are_reported_with_their_place_and_ratio(three):
    keys = ("line", "size", "nearest_anchor", "ratio")
    assert [[label[key] for key in keys] for label in three.findings] == [
        [1, [213, 5], [33, 23], round(213 / 33, 3)],
        [2, [3, 3], [10, 13], round(13 / 3, 3)],
    ]
    assert three.findings[0]["file"].endswith("a.txt")
    assert trainer_matches(three.split, three.setup, nearest=True).positive.sum((0, 1, 2)).tolist() == [
        3,
        3,
        18,
    ]


def test_a_40_pixel_square_matches_6_of_9_anchors(three):
    assert (three.labels, three.candidates, three.unmatched, three.matches, three.positives) == (
        3,
        27,
        2,
        6,
        18,
    )
    by_anchor = [[anchor["matches"] for anchor in level["anchors"]] for level in three.levels()]
    assert by_anchor == [[0, 1, 1], [1, 1, 1], [1, 0, 0]]
    assert three.negatives == 3 * (80**2 + 40**2 + 20**2) - 18


@pytest.mark.parametrize(("cfg", "size", "anchor_t"), [("yolov5n", 320, 4), ("yolov5s6", 448, 2.7)])
def test_every_count_is_the_trainers(monkeypatch, cfg, size, anchor_t):
    monkeypatch.setattr(placement, "CHUNK", 250)
    dataset = random_dataset(1500, classes=5)
    split = dataset.splits["train"]
    split.offsets[1:40] = 0  # backgrounds, then a crowded image that is larger than a chunk
    split.boxes[::7] = (0.5, 0.5, 0.1, 0.1)  # on grid lines
    result = gridsight.audit(dataset, img=size, cfg=cfg, hyp={"anchor_t": anchor_t})
    matches = trainer_matches(split, result.setup)
    assert (result.unmatched, result.matches, result.positives) == counts_of(matches)
    assert result.by_anchor.positives.tolist() == matches.positive.sum((1, 3)).tolist()
    per_label = matches.positive.sum((0, 1, 2)).numpy()
    assert [row["positives"] for row in result.classes()] == np.bincount(split.classes, per_label).tolist()

    rows, slots = matches.positives(), defaultdict(set)
    columns = (rows.cls, rows.level, rows.image, rows.anchor, rows.row, rows.column)
    for label, *slot in torch.stack(columns, 1).tolist():
        slots[tuple(slot)].add(label)
    shared = [labels for labels in slots.values() if len(labels) > 1]
    rivals = {label: rival for label, rival in enumerate(result.by_label.rival.tolist()) if rival >= 0}
    assert rivals.keys() == set().union(*shared) != set()
    assert all(
        label != rival and any({label, rival} <= slot for slot in shared) for label, rival in rivals.items()
    )
    assert result.by_anchor.contested.sum() == len(shared)
    cells = sum(height * width for height, width in result.setup.grids)
    assert result.negatives == len(split) * 3 * cells - len(slots)

    options = result.options
    changes = [({"anchor_t": value}, counts) for value, counts in options.anchor_t.items()]
    changes += [({"image_size": value}, counts) for value, counts in options.image_size.items()]
    for change, counts in [*changes, ({"anchors": options.refit.anchors}, options.refit.counts)]:
        assert astuple(counts) == counts_of(trainer_matches(split, replace(result.setup, **change)))


def test_crowd_and_difficult_labels_do_not_count(three):
    split = replace(three.split, ignored=np.array([True, False, False]))
    result = gridsight.audit(replace(three.dataset, splits={"train": split}))
    assert (result.labels, result.ignored, result.unmatched, result.findings[0]["line"]) == (2, 1, 1, 2)


def test_augmentation_keeps_by_default_what_yolov5_drops_for_being_small(tmp_path):
    data = write_set(tmp_path, {"train/a": [(320, 320, 300, 1.5), SQUARE]})
    still = gridsight.audit(data, hyp="mosaic=0,scale=0,translate=0").augmented
    assert (still.in_view, still.dropped) == (2 * still.pictures, 0)
    assert still.dropped_by_yolov5 == still.unmatched == still.pictures
    first, again = (gridsight.audit(data).augmented for _ in range(2))
    assert first == again
    assert 0 < first.dropped < first.dropped_by_yolov5


def test_a_checkpoint_gives_its_own_anchors(three, tmp_path):
    spec = load_spec("yolov5n").changed(nc=1)
    model = Detector(spec, ["thing"])
    model.head.anchors[0, 0] = torch.tensor([200, 6]) / 8
    write_checkpoint(Checkpoint(spec, ["thing"], model.state_dict()), tmp_path / "best.safetensors")
    result = gridsight.audit(three.dataset, weights=tmp_path / "best.safetensors")
    assert [label["size"] for label in result.findings] == [[3, 3]]


def test_a_model_without_anchor_sizes_is_audited_with_fitted_ones(three):
    result = gridsight.audit(three.dataset, hyp="anchors=2")
    assert (result.setup.anchors.shape, result.unmatched) == ((3, 2, 2), 0)


def test_refitted_anchors_follow_the_order_of_the_levels(three, tmp_path):
    config = json.loads(json.dumps(load_spec("yolov5n").config))
    config["head"][-1][0].reverse()
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(config))
    result = gridsight.audit(three.dataset, cfg=tmp_path / "model.yaml")
    assert torch.equal(result.options.refit.anchors, three.options.refit.anchors.flip(0))


@pytest.mark.parametrize(
    ("odd", "count", "hyp", "flags"),
    [
        (SQUARE, 1, None, "--img 640"),
        (TINY, 50, None, "--img 640"),  # training refits by itself
        ((99, 99, 3.5, 3.5), 1, "anchor_t=3", "--img 640 --hyp anchor_t=4"),
        (THIN, 1, None, "--img 640 --hyp anchors=3"),
    ],
)
def test_advice_leaves_no_label_unmatched(tmp_path, odd, count, hyp, flags):
    boxes = [(100 + step, 300, 40, 40) for step in range(99)] + [(odd[0] + x, *odd[1:]) for x in range(count)]
    result = gridsight.audit(write_set(tmp_path, {"train/a": boxes}), hyp=hyp)
    assert " ".join(result.advice.flags[2:]) == flags
    followed = gridsight.audit(result.dataset, hyp=result.advice.flags[5:])
    refit = followed.options.refit
    assert (refit.counts if refit.automatic else followed).unmatched == 0


def test_summary_line_tells_the_fate_of_unmatched_labels(three):
    ours, theirs = (
        summary_line(three.split, three.setup.anchors, [8, 16, 32], 640, 4, n) for n in (True, False)
    )
    assert "3 labels, 6 anchor matches, 18 positives" in ours
    assert "nearest anchor: 2 (66.7%)" in ours
    assert "background: 2 (66.7%)" in theirs


def test_shares_never_round_to_none_or_all():
    assert [share(part, 10**6) for part in (0, 1, 10**6 - 1, 10**6)] == ["0%", "under 0.1%", "99.9%", "100%"]


def test_importing_the_audit_loads_no_heavy_library():
    code = (
        "import sys, gridsight.auditing.summary; print({'jinja2', 'scipy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

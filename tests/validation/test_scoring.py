import numpy as np
import pytest

from gridsight.data.dataset import Split
from gridsight.validation.scoring import Scorer, detection_rectangles, label_rectangles

NAMES = ["a", "b", "unlabelled", "d"]


def split_of(images, labels):
    """Images of 1000 x 500 pixels, with labels of (image, x, y, width, height, class, ignored, crowd)."""
    labels = np.reshape(labels, (-1, 8))
    boxes = np.hstack([labels[:, 1:3] + labels[:, 3:5] / 2, labels[:, 3:5]]) / [1000, 500, 1000, 500]
    offsets = np.searchsorted(labels[:, 0], np.arange(images + 1))
    columns = labels[:, 5].astype(np.int32), boxes.astype(np.float32), labels[:, 6] > 0, labels[:, 7] > 0
    sizes, blank = np.tile(np.int32([1000, 500]), (images, 1)), [""] * images
    return Split("val", blank, sizes, offsets, *columns, blank, np.zeros(len(labels)), list(range(images)))


def detections_of(*rows):
    """From (image, x, y, width, height, score, class)."""
    found = np.array(rows, np.float32).reshape(-1, 7)
    found[:, 3:5] += found[:, 1:3]
    return found


@pytest.mark.parametrize("seed", range(3))
def test_ap_equals_pycocotools_with_over_100_detections_an_image(seed):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(0, 400, (400, 2)), random.uniform(15, 90, (400, 2))])
    owners, crowd = np.sort(random.choice([0, 1, 3], 400)), random.random(400) < 0.03
    classes = random.choice([0, 1, 3], 400, p=[0.9, 0.07, 0.03])
    split = split_of(5, np.column_stack([owners, boxes, classes, crowd, crowd]))
    guesses = np.tile(np.column_stack([owners, boxes, np.zeros(400), classes]), (2, 1))
    guesses[:, 1:5] += random.normal(0, 3, (800, 4))
    guesses[:, 5] = random.random(800).round(2) + 0.001
    guesses[::9, 0], guesses[::11, 6] = 2, 2
    found = detections_of(*guesses)
    metrics = Scorer(split, NAMES, 300).score(found)

    truth = coco.COCO()
    rows = enumerate(zip(owners, label_rectangles(split).tolist(), classes, crowd, strict=True), 1)
    truth.dataset = {
        "images": [{"id": number} for number in range(5)],
        "categories": [{"id": number} for number in range(4)],
        "annotations": [
            {"id": n, "image_id": i, "bbox": box, "area": 1, "category_id": c, "iscrowd": k}
            for n, (i, box, c, k) in rows
        ],
    }
    truth.createIndex()
    oracle = cocoeval.COCOeval(truth, truth.loadRes(detection_rectangles(found)), "bbox")
    oracle.params.maxDets, oracle.params.areaRng = [300], [[0, 1e10]]
    oracle.evaluate()
    oracle.accumulate()
    ap = oracle.eval["precision"][:, :, [0, 1, 3], 0, 0]
    assert (metrics.map, metrics.map50, metrics.map75) == pytest.approx(
        (ap.mean(), ap[0].mean(), ap[5].mean())
    )
    assert [each.map for each in metrics.classes] == pytest.approx(ap.mean((0, 1)))
    assert [each.name for each in metrics.classes] == ["a", "b", "d"]


def test_the_best_threshold_has_the_figures_that_are_given():
    split = split_of(1, [(0, 100 * n, 0, 50, 50, 0, 0, 0) for n in range(4)])
    hits = [(0, 100 * n, 0, 50, 50, score, 0) for n, score in enumerate((0.9, 0.7, 0.6))]
    misses = [(0, 100 * n, 200, 50, 50, score, 0) for n, score in enumerate((0.8, 0.4, 0.3))]
    metrics = Scorer(split, NAMES, 300).score(detections_of(*hits, *misses))
    assert (metrics.precision, metrics.recall, metrics.f1) == (0.75, 0.75, 0.75)
    assert metrics.best_confidence == pytest.approx(0.5, abs=0.002)


def test_ignored_labels_are_neutral_and_only_a_crowd_absorbs_many():
    split = split_of(
        1, [(0, 0, 0, 50, 50, 0, 0, 0), (0, 100, 0, 100, 100, 0, 1, 0), (0, 300, 0, 100, 100, 0, 1, 1)]
    )
    scorer, hit = Scorer(split, NAMES, 300), (0, 0, 0, 50, 50, 0.5, 0)
    on_difficult, in_difficult = (0, 100, 0, 100, 100, 0.9, 0), (0, 110, 10, 20, 20, 0.9, 0)
    in_crowd = [(0, 310, 10, 20, 20, 0.9, 0), (0, 350, 10, 20, 20, 0.8, 0)]
    for others in ([], [on_difficult, *in_crowd]):
        found = detections_of(hit, *others)
        metrics = scorer.score(found)
        assert (metrics.map, metrics.precision, metrics.recall, metrics.labels) == pytest.approx((1, 1, 1, 1))
        assert scorer.confusion(found, 0.25)[0].sum() == 1
    assert scorer.score(detections_of(hit, in_difficult)).map == pytest.approx(0.5)


def test_confusion_counts_true_by_predicted():
    split = split_of(1, [(0, 0, 0, 50, 50, 0, 0, 0), (0, 100, 0, 50, 50, 3, 0, 0)])
    found = detections_of((0, 0, 0, 50, 50, 0.9, 1), (0, 100, 0, 50, 50, 0.1, 3), (0, 300, 0, 9, 9, 0.9, 2))
    counts, _ = Scorer(split, NAMES, 300).confusion(found, 0.25)
    assert np.argwhere(counts).tolist() == [[0, 1], [3, 4], [4, 2]]
    counts, classes = Scorer(split, ["any"] * 100_000, 300).confusion(found, 0.25)
    assert (counts.shape, counts.sum(), classes[:4].tolist()) == ((2001, 2001), 3, [0, 1, 2, 3])


@pytest.mark.parametrize("labels", [[], [(0, 0, 0, 50, 50, 0, 0, 0)]])
def test_nothing_found_scores_zero_and_prints_nothing(labels, capfd):
    metrics = Scorer(split_of(2, labels), NAMES, 300).score(detections_of())
    assert (metrics.map, metrics.map50, metrics.precision, metrics.recall) == (0, 0, 0, 0)
    assert capfd.readouterr() == ("", "")

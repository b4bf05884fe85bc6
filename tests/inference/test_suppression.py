import numpy as np
import pytest
import torch

from gridsight.inference import batched_suppression, suppression
from gridsight.inference.suppression import Suppression, suppress

SETTINGS = [
    Suppression(),
    Suppression(0.05, 0.2, 40, agnostic=True),
    Suppression(0.1, 0.3, 1000, classes=(0, 2)),
    Suppression(0.001, 0.1, 150, multi_label=True),
    Suppression(0.001, 0.6, 5, classes=(1,), multi_label=True),
    Suppression(1.0),
]


def crowded_rows(seed, count=300):
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(-20, 300, (count, 2)), random.uniform(10, 80, (count, 2))])
    return np.hstack([boxes, random.random((count, 4))]).astype(np.float32)


def plain_loop(rows, settings):
    candidates = []
    for x, y, w, h, objectness, *classes in rows.tolist():
        for number in range(len(classes)) if settings.multi_label else [int(np.argmax(classes))]:
            score = objectness * classes[number]
            if score > settings.confidence and number in (settings.classes or [number]):
                candidates.append((x - w / 2, y - h / 2, x + w / 2, y + h / 2, score, number))
    kept = []
    for box in sorted(candidates, key=lambda box: -box[4]):
        if all(iou(box, other) <= settings.iou for other in kept if settings.agnostic or other[5] == box[5]):
            kept.append(box)
    return np.reshape(kept[: settings.max_det], (-1, 6))


def iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@pytest.mark.parametrize("settings", SETTINGS)
def test_it_equals_a_plain_loop(settings):
    rows = crowded_rows(0)
    np.testing.assert_allclose(suppress(rows, settings), plain_loop(rows, settings), atol=1e-4)


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_batched_twin_agrees(settings, monkeypatch):
    monkeypatch.setattr(batched_suppression, "CHUNK", 100)
    batch = np.stack([crowded_rows(seed) for seed in range(4)])
    batch[1, 3:, 4] = 0
    batch[2] = np.nan
    found = batched_suppression.suppress_batch(torch.from_numpy(batch), settings)
    for ours, rows in zip(found, batch, strict=True):
        np.testing.assert_allclose(ours, suppress(rows, settings), atol=1e-4)


def test_only_the_best_candidates_enter(monkeypatch):
    monkeypatch.setattr(suppression, "MAX_CANDIDATES", 10)
    rows, settings = crowded_rows(1), Suppression(0, 1, multi_label=True)
    np.testing.assert_allclose(suppress(rows, settings), plain_loop(rows, settings)[:10], atol=1e-4)

from functools import partial
from itertools import count, islice

import numpy as np
import pytest

from gridsight.inference.frames import Frame, frames_in_memory
from gridsight.inference.predictor import Predictor
from gridsight.inference.suppression import Suppression
from gridsight.inference.tiles import Tiling
from tests.inference.tiny import BrightSpots, spots


def predict(images, engine=None, size=(128, 128), **options):
    predictor = Predictor(engine or BrightSpots(), ["red", "green"], size, Suppression(), **options)
    return [found for _, found in predictor.run(frames_in_memory(images))]


@pytest.mark.parametrize("fixed", [None, (96, 128)])
@pytest.mark.parametrize(("height", "width"), [(300, 500), (501, 203), (40, 60), (128, 128)])
def test_boxes_come_back_in_the_original_pixels(height, width, fixed):
    engine, box = BrightSpots(), [width // 4, height // 3, width // 2, height - 9]
    engine.fixed_shape = fixed
    (found,) = predict(spots(height, width, [(*box, 1)]), engine, fixed or (128, 128))
    np.testing.assert_allclose(found.boxes, [box], atol=max(height, width) / 128)
    assert (found.names, found.size) == (["green"], (width, height))


def test_a_sliver_of_an_image_works():
    assert [len(found) for found in predict([spots(1, 900, []), spots(1, 1, [(0, 0, 1, 1, 0)])])] == [0, 1]


def test_batches_hold_one_shape_and_results_keep_their_order():
    engine = BrightSpots(on_gpu=True)
    images = [spots(128, 64 if n % 7 == 6 else 128, [(n, 0, n + 5, 5, 0)]) for n in range(40)]
    assert [found.boxes[0, 0] for found in predict(images, engine)] == list(range(40))
    assert {shape[0] for shape in engine.shapes} == {1, 4}
    predict(images[:1] * 16, engine)
    assert engine.shapes[-1] == (16, 128, 128)


def test_an_endless_stream_is_read_only_a_little_ahead():
    taken = count()
    frames = (Frame(partial(spots, 32, 32, [])) for _ in taken)
    predictor = Predictor(BrightSpots(), ["red"], (32, 32), Suppression(), workers=1)
    assert len(list(islice(predictor.run(frames), 50))) == 50
    assert next(taken) < 55


@pytest.mark.parametrize("seed", range(8))
def test_tiles_find_every_object_once_wherever_the_seams_fall(seed):
    random, boxes = np.random.default_rng(seed), []
    for left in range(0, 600, 100):
        for top in range(0, 400, 100):
            x, y = random.integers(2, 40, 2) + np.array([left, top])
            boxes.append((x, y, x + random.integers(3, 58), y + random.integers(3, 58), 0))
    boxes.append((150 + 7 * seed, 60, 520, 330 - 9 * seed, 1))  # larger than a tile
    (found,) = predict(spots(400, 600, boxes), tiling=Tiling((128, 128)))
    assert len(found) == len(boxes)
    for *box, number in boxes:
        assert abs(found.boxes[found.classes == number] - box).max(1).min() <= 5


def test_parts_are_joined_where_no_view_found_the_whole():
    tiling = Tiling((100, 100))
    regions = tiling.regions(100, 260)
    assert regions == [(0, 0, 260, 100), (0, 0, 100, 100), (80, 0, 180, 100), (160, 0, 260, 100)]
    parts = [[], [50, 20, 100, 40, 0.5, 0], [80, 21, 180, 40, 0.7, 0], [160, 20, 230, 40, 0.6, 0]]
    merged = tiling.merge(regions, [np.reshape(part, (-1, 6)) for part in parts], Suppression())
    np.testing.assert_allclose(merged, [[50, 20, 230, 40, 0.7, 0]])

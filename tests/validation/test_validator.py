import numpy as np
import pytest
from PIL import Image

from gridsight.data.reading import read_dataset
from gridsight.inference.torch_engine import TorchEngine
from gridsight.validation import Validator, validator
from tests.inference.tiny import BrightSpots, spots, tiny_model

SIZES = [(96, 128), (128, 96), (192, 256), (30, 128), (96, 128), (128, 128), (96, 128)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    for number, (height, width) in enumerate(SIZES):
        box = width // 4, height // 2, width // 2, height, number % 2
        Image.fromarray(spots(height, width, [box])).save(root / "images" / f"{number}.png")
        (root / "labels" / f"{number}.txt").write_text(f"{number % 2} 0.375 0.75 0.25 0.5\n")
    (root / "data.yaml").write_text("train: images\nval: images\nnames: ['$\\frac$', 猫, unused]\n", "utf-8")
    return read_dataset(root / "data.yaml")


def make(dataset, **options):
    return Validator(dataset, "val", image_size=128, size_multiple=32, device="cpu", **options)


def test_a_perfect_detector_scores_one_on_batches_with_a_border(dataset):
    engine, scoring = BrightSpots(), make(dataset, batch_size=3)
    assert scoring.score(scoring.run(engine)).map == pytest.approx(1)
    assert sorted(engine.shapes) == [(1, 64, 160), (1, 128, 160), (1, 160, 128), (1, 160, 160), (3, 128, 160)]


@pytest.mark.parametrize("world", [2, 9])
def test_shards_together_give_what_one_process_does(dataset, world):
    network = tiny_model().fold_batch_norm()
    whole = make(dataset, batch_size=2)
    expected = whole.run(TorchEngine(network))
    shares = [make(dataset, batch_size=2, shard=(rank, world), keep_bytes=2**30) for rank in range(world)]
    joined = np.concatenate([share.run(TorchEngine(network)) for share in shares])
    assert (joined.dtype, set(joined[:, 0])) == (np.float32, set(range(len(SIZES))))
    np.testing.assert_array_equal(joined[np.argsort(joined[:, 0], kind="stable")], expected)
    assert whole.score(joined) == whole.score(expected)


@pytest.mark.parametrize(("keep_bytes", "passes"), [(2**30, 1), (1000, 2)])
def test_images_are_decoded_again_only_if_they_do_not_fit(dataset, monkeypatch, keep_bytes, passes):
    reads, read_image = [], validator.read_image
    monkeypatch.setattr(validator, "read_image", lambda path: reads.append(path) or read_image(path))
    scoring, network = make(dataset, keep_bytes=keep_bytes), tiny_model()
    np.testing.assert_array_equal(scoring.run(TorchEngine(network)), scoring.run(TorchEngine(network)))
    assert len(reads) == passes * len(SIZES)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kept", [0, 100])
def test_plots_take_any_names_and_no_detections(dataset, tmp_path, kept):
    scoring = make(dataset)
    found = scoring.run(BrightSpots())[:kept]
    scoring.save_plots(found, scoring.score(found), tmp_path)
    names = ["confusion_matrix.png", "val_curves.png", "val_labels.jpg", "val_predictions.jpg"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names

import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from threading import get_ident

import numpy as np
import pytest

from benchmarks.datasets import write_synthetic, write_yolo_copy
from gridsight.data.formats.raw import read_each
from gridsight.data.images import read_image
from gridsight.data.reading import fingerprints, identical_images, read_dataset
from gridsight.documents import FileError
from tests.data.sample_sets import ROW, encoded, exif, found, one_image, pixels, write


def test_bccd_as_it_is(shared, tmp_path):
    dataset = read_dataset(shared / "data/bccd")
    assert dataset.names == ["Platelets", "RBC", "WBC"]
    assert [len(split) for split in dataset.splits.values()] == [205, 87, 72]
    assert sum(len(split.classes) for split in dataset.splits.values()) == 4888 - 2
    assert found(dataset) == [
        ("zero_area", "BloodImage_00343.xml", 50),
        ("zero_area", "BloodImage_00338.xml", 158),
    ]
    copy = read_dataset(write_yolo_copy(shared / "data/bccd", tmp_path))
    np.testing.assert_allclose(copy.split("val").boxes, dataset.split("val").boxes, atol=2e-6)


@pytest.mark.parametrize("source", ["book_spines", "book_spines/data.yaml"])
def test_book_spines_with_all_728_validation_labels(shared, source):
    dataset = read_dataset(shared / "data" / source, ["val"])
    split = dataset.split("val")
    rows = [row for path in split.label_files for row in Path(path).read_text().splitlines()]
    assert (len(split), len(rows)) == (34, 728)
    # Two of the rows repeat an earlier one exactly. Every other is a label.
    assert len(split.classes) == len(set(rows)) == 726
    assert [kind for kind, _, _ in found(dataset) if kind != "clipped"] == ["duplicate"] * 2
    assert "726 labels (of 728 read)" in dataset.summary()[0]


def test_no_byte_of_a_data_set_changes(tmp_path):
    files = {
        "b.jpg": encoded(pixels(), exif=exif(6)) + b"more",
        "b.txt": "0 .5 .5 1.0021 .5\r\n" * 2,
        "c.jpg": "x",
    }
    folder = write(one_image(tmp_path / "set", ROW), files)

    def state():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in tmp_path.rglob("*")
        }

    before = state()
    for mode in (0o755, 0o555):
        folder.chmod(mode)
        dataset = read_dataset(folder, skip_bad=True).with_holdout(0)
        assert identical_images(dataset) == []
        for split in dataset.splits.values():
            assert len(fingerprints(split)) == len([read_image(image) for image in split.images]) == 1
    folder.chmod(0o755)
    assert state() == before


def test_fingerprints_follow_content_alone(tmp_path):
    def taken(name, labels=ROW, **files):
        return fingerprints(read_dataset(write(one_image(tmp_path / name, labels), files)).split("train"))

    first = taken("here")
    assert (first.dtype, first.shape) == (np.uint64, (1, 2))
    assert (taken("there", "\n0.0 .5 .5 .25 .5") == first).all()
    assert (taken("here", ROW.replace("25", "26")) == first).tolist() == [[True, False]]
    assert (taken("here", **{"a.jpg": encoded(pixels())}) == first).tolist() == [[False, True]]


def test_identical_images_across_splits(tmp_path):
    twin = encoded(pixels())
    images = {"train/a": twin, "train/b": twin, "val/c": twin, "val/d": twin[:-9] + b"\0" + twin[-8:]}
    for name, content in images.items():
        write(tmp_path, {f"{name}.jpg": content, f"{name}.txt": ROW})
    (finding,) = identical_images(read_dataset(tmp_path))
    assert (Path(finding.file).name, finding.split) == ("c.jpg", "val")
    assert "a.jpg in the train split" in finding.message


def test_thousands_of_files_keep_their_order_in_little_memory(tmp_path):
    source = write_synthetic(tmp_path, 3000, val_images=1, size=(16, 16), pictures=2)
    tracemalloc.start()
    split = read_dataset(source, ["train"]).split("train")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(split), len(split.classes)) == (3000, 22_500)
    assert peak < 3000 * 3000
    for index in range(0, 3000, 97):
        rows = np.array(Path(split.label_files[index]).read_text().split(), float).reshape(-1, 5)
        np.testing.assert_allclose(split.take([index]).boxes, rows[:, 1:], atol=2e-6)


def test_a_slow_disk_is_read_by_many_threads_in_order():
    threads = set()

    def read(path):
        threads.add(get_ident())
        time.sleep(0.001)
        if path == "150":
            raise FileError(path, "is odd.")
        return int(path)

    results = list(read_each(read, [str(number) for number in range(300)], "Reading"))
    assert str(results.pop(150)) == "150: is odd."
    assert results == [*range(150), *range(151, 300)] and len(threads) > 1


def test_reading_needs_no_torch():
    code = "import sys, gridsight.data.reading, gridsight.data.images; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from gridsight.data import loader as loading
from gridsight.data import store as storing
from gridsight.data.augmentation import Augmentation
from gridsight.data.demo import write_shapes
from gridsight.data.loader import Batching, Loader
from gridsight.data.reading import read_dataset
from gridsight.data.rendering import render_opencv
from gridsight.data.store import ImageStore, choose_place
from gridsight.devices import container_headroom

CPU = torch.device("cpu")
BATCHING = Batching(batch_size=8, image_size=64, size_multiple=32)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return read_dataset(write_shapes(tmp_path_factory.mktemp("shapes"), {"train": 65}, 64)).split("train")


def make_loader(split, place="ram", **batching):
    store = ImageStore(split.images, 64, CPU, place, workers=2, show=False)
    return Loader(split, replace(BATCHING, **batching), store, render_opencv)


def tensors(batches):
    return [(batch.images, batch.labels) for batch in batches]


def test_streaming_gives_the_same_batches_and_decodes_each_image_once_in_bounded_memory(split, monkeypatch):
    monkeypatch.setattr(loading, "POOL", 16)
    monkeypatch.setattr(loading, "BATCHES_AHEAD", 1)
    resident = tensors(make_loader(split).batches(3, Augmentation()))
    reads, read_image = Counter(), storing.read_image
    monkeypatch.setattr(
        storing, "read_image", lambda path, size: reads.update([path]) or read_image(path, size)
    )
    loader, streamed = make_loader(split, "disk"), []
    for batch in loader.batches(3, Augmentation()):
        streamed.append(batch)
        assert len(loader.store._arrived) + len(loader.store._coming) <= 16 + 8
    torch.testing.assert_close(tensors(streamed), resident, atol=0, rtol=0)
    assert reads == Counter(split.images)


def test_a_batch_depends_on_seed_epoch_and_step_alone(split):
    whole = tensors(make_loader(split).batches(1, Augmentation()))
    torch.testing.assert_close(
        tensors(make_loader(split).batches(1, Augmentation(), first_step=5)), whole[5:], atol=0, rtol=0
    )
    for loader, epoch in ((make_loader(split), 2), (make_loader(split, seed=1), 1)):
        assert not torch.equal(next(loader.batches(epoch, Augmentation())).images, whole[0][0])


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("rect", [False, True])
def test_an_epoch_shows_each_image_once_over_all_processes(split, processes, rect):
    loaders = [make_loader(split, rank=rank, processes=processes, rect=rect) for rank in range(processes)]
    parts = [[batch.sources for batch in loader.batches(0, Augmentation(mosaic=0))] for loader in loaders]
    assert {len(part) for part in parts} == {len(loaders[0])} and all(all(part) for part in parts)
    assert sorted(image for part in parts for batch in part for image in batch) == list(range(65))


def test_rect_and_multi_scale_shapes(split):
    wide = replace(split, sizes=np.array([[64, 20]] * 33 + [[20, 64]] * 32))
    loader = make_loader(split, rect=True)
    loader = Loader(wide, loader.batching, loader.store, lambda plan, *_: torch.zeros(plan.size))
    assert Counter(batch.images.shape for batch in loader.batches(0, Augmentation(mosaic=0))) == {
        (64, 32): 5,
        (32, 64): 4,
    }
    varied = make_loader(split, multi_scale=True)
    assert {
        batch.images.shape[2:] for epoch in range(3) for batch in varied.batches(epoch, Augmentation())
    } == {(64, 64), (96, 96)}


def test_label_slots_grow_and_never_drop_a_label(split):
    loader, lengths = make_loader(split), []
    for count in (0, 30, 500, 20):
        rows = np.random.default_rng(0).uniform(0.1, 1, (count, 6)).astype(np.float32)
        filled = loader.fill_slots(rows)
        assert np.array_equal(filled[:count], rows) and not filled[count:, 4:].any()
        lengths.append(len(filled))
    assert lengths == [64, 64, 768, 768]


@pytest.mark.parametrize(
    ("device", "gigabytes", "processes", "place"),
    [
        ("cuda", 20, 1, "gpu"),
        ("cuda", 50, 1, "ram"),
        ("cuda", 50, 2, "disk"),
        ("cpu", 50, 1, "ram"),
        ("cpu", 58, 1, "disk"),
    ],
)
def test_the_store_goes_where_there_is_room(monkeypatch, device, gigabytes, processes, place):
    monkeypatch.setattr(storing, "free_memory", lambda device: {"cuda": 80, "cpu": 100}[device.type])
    assert choose_place(gigabytes, 10, torch.device(device), processes) == place


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "use", "statistics"),
    [
        ("0::/jobs/one", "jobs", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/elsewhere\n0::/",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, limit, use, statistics):
    (tmp_path / "jobs/one").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    files = {
        f"{folder}/{limit}": "8000",
        f"{folder}/{use}": "3000",
        f"{folder}/memory.stat": f"{statistics} 500",
    }
    for name, text in (files | {"jobs/one/memory.max": "max", "cgroup": membership}).items():
        (tmp_path / name).write_text(f"{text}\n")
    assert container_headroom(tmp_path, tmp_path / "cgroup") == [5500]

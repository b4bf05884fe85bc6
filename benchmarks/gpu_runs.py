"""Stages of `benchmarks.gpu`: whole runs of training, validation and prediction."""

import gc
import json
import sys
import time
from dataclasses import replace
from functools import partial

import torch
import yaml

import gridsight
from benchmarks.datasets import write_synthetic
from benchmarks.gpu import Figure
from benchmarks.gpu_kernels import milliseconds
from benchmarks.harness import run_command
from gridsight.data.images import read_image
from gridsight.data.loader import Batching, Loader
from gridsight.data.reading import read_dataset
from gridsight.data.store import ImageStore
from gridsight.devices import select_device
from gridsight.model import Detector, load_spec
from gridsight.training.cluster import Cluster
from gridsight.training.graph import EAGER_CALLS
from gridsight.training.kernels import choose_kernels
from gridsight.training.memory import keeping_freed_memory
from gridsight.training.recipe import choose_recipe
from gridsight.training.schedule import Schedule
from gridsight.training.settings import Settings
from gridsight.training.step import Step

RATES = {"n": 4000, "s": 2200}  # images a second
GIGABYTES = {"n": 3.5}
TINY_NETWORK = {
    "nc": 80,
    "anchors": [[6, 6, 12, 12]],
    "backbone": [[-1, 1, "Conv", [8, 6, 2, 2]], [-1, 1, "Conv", [8, 3, 2]]],
    "head": [[[1], 1, "Detect", ["nc", "anchors"]]],
}


def _synthetic(args):
    """80 classes and COCO's count of labels, in JPEGs that cost what photographs do to decode."""
    folder = args.scratch / "synthetic"
    return (
        write_synthetic(folder, 4, 2, 2, (32, 24), pictures=4) if args.tiny else write_synthetic(folder, 4096)
    )


def _network(args, size):
    if not args.tiny:
        return size
    path = args.scratch / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY_NETWORK))
    return str(path)


def training(args, size, kernels):
    what = f"yolov5{size}, `--kernels {kernels}`"
    batch, side = (2, 32) if args.tiny else (64, 640)
    options = {"cfg": _network(args, size), "imgsz": side, "batch_size": batch, "kernels": kernels}
    options["data"] = str(_synthetic(args))
    device = select_device(args.device)

    def rates(**more):
        run = gridsight.train(epochs=3, device=args.device, project=args.scratch / "runs", **options, **more)
        return [row["x/images_per_second"] for row in run.history]

    first, *_, resident = rates()
    yield Figure(f"{what}: training, augmentation included", resident, "images/s", RATES[size])
    yield Figure(
        f"{what}: the first epoch's extra time", (4 if args.tiny else 4096) * (1 / first - 1 / resident), "s"
    )
    if device.type == "cuda":
        # Reserved memory, since a graph's own is not counted as allocated.
        peak = (torch.cuda.max_memory_reserved(device) - _stored_bytes(options["data"])) / 1e9
        memory = f"{what}: peak memory reserved, validation included, stored images aside"
        yield Figure(memory, peak, "GB", at_most=GIGABYTES.get(size))
    if (size, kernels) == ("n", "auto"):
        streamed = rates(cache="disk", noplots=True)[-1]
        yield Figure(f"{what}: streamed, over resident", streamed / resident, at_least=0.5)
    gc.collect()  # those runs' graphs
    with keeping_freed_memory(device):
        yield from _step(what, Settings(**options), device)


def _stored_bytes(data):
    """Of both splits' pixels. The synthetic pictures are of the training size already."""
    return 3 * sum(int(split.sizes.prod(1).sum()) for split in read_dataset(data).splits.values())


def _step(what, settings, device):
    on_gpu, kernels = device.type == "cuda", choose_kernels(settings.kernels, device)
    split, recipe = read_dataset(settings.data, ("val",)).split("val"), choose_recipe(settings, 100)
    store = ImageStore(split.images, settings.imgsz, device, "gpu" if on_gpu else "ram", 8, False)
    loader = Loader(split, Batching(settings.batch_size, settings.imgsz, 32), store, kernels.render)
    rates = Schedule(recipe, 100, 100, False).rates(1000, 1000)

    def load():
        return next(loader.batches(0, recipe.augmentation(0, settings)))

    def new_step(captured):
        torch.manual_seed(0)
        # `rect` stands for changing shapes, which are never captured.
        step = Step(
            Detector(load_spec(settings.cfg)),
            replace(settings, rect=not captured),
            recipe,
            kernels,
            Cluster(device),
        )
        for _ in range(EAGER_CALLS + 2 if on_gpu else 1):
            terms = step(load(), rates)
        return step, terms.clone()

    step, replayed_terms = new_step(captured=True)
    eager, eager_terms = new_step(captured=False)
    error = (replayed_terms / eager_terms - 1).abs().max().item()
    yield Figure(f"{what}: replayed against eager loss, relative error", error, at_most=0.03, check=True)
    steps = [partial(each, load(), rates) for each in (step, eager)]
    replayed_time, eager_time, load_time = milliseconds(device, *steps, load, calls=4)
    yield Figure(f"{what}: a replayed step (eager: {eager_time:.3g} ms)", replayed_time, "ms")
    yield Figure(f"{what}: making a batch", load_time, "ms")
    if on_gpu:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(load(), rates).cpu()
        print(profile.key_averages().table("self_device_time_total", row_limit=20), file=sys.stderr)


def _gridsight(args, *words, env=None):
    return run_command(
        sys.executable, "-m", "gridsight", *words, "--device", args.device, cwd=args.scratch, env=env
    )


def bccd(args, kernels):
    what = f"BCCD, 640 px, batch 16, 100 epochs, `--kernels {kernels}`"
    if args.tiny:
        data, words = _synthetic(args), ["--cfg", _network(args, "n"), "--img", 32, "--epochs", 1]
    else:
        data = args.shared / "data/bccd"
        words = ["--weights", args.shared / "weights/yolov5n.pt", "--img", 640, "--epochs", 100]
    if not data.exists():
        yield Figure(what, f"left out: there is no {data}")
        return
    words += ["--kernels", kernels]
    caches = {
        name: str(args.scratch / kernels / name)
        for name in ("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "GRIDSIGHT_CACHE")
    }
    for seed, (cache, seconds) in enumerate((("cold", 40), ("warm", 20))):
        name = f"{kernels}-{seed}"
        run = _gridsight(
            args, "train", "--data", data, *words, "--batch", 16, "--seed", seed, "--name", name, env=caches
        )
        yield Figure(f"{what}, seed {seed}: whole command, {cache} caches", run.seconds, "s", at_most=seconds)
        best = args.scratch / f"runs/train/{name}/weights/best.safetensors"
        accuracy = gridsight.val(best, data, device=args.device, noplots=True, project=args.scratch / "val")
        yield Figure(f"{what}, seed {seed}: mAP50-95", accuracy.map, at_least=0.619)


def inference(args):
    """The speed targets are ratios to the reference, which `python -m benchmarks predict val` measures."""
    data, weights = args.shared / "data/bccd", args.shared / "weights/bccd_yolov5n.pt"
    if not weights.exists():
        yield Figure("val and predict", f"left out: there is no {weights}")
        return
    run = _gridsight(args, "val", "--weights", weights, "--data", data, "--img", 320, "--json")
    error = abs(json.loads(run.output)["map"] - 0.5025)
    yield Figure("val: mAP50-95, distance from the reference's", error, at_most=0.005, check=True)
    yield Figure("val: BCCD at 320 px, whole command", run.seconds, "s")

    count, side = (2, 64) if args.tiny else (1000, 640)
    folder = write_synthetic(args.scratch / "folder", count, val_images=1).parent / "images/train"
    model, picture = gridsight.load(weights, args.device), read_image(str(min(folder.iterdir())))
    (each,) = milliseconds(select_device(args.device), partial(model.predict, picture, imgsz=side))
    yield Figure("predict: one image at a time", 1e3 / each, "images/s")
    started = time.perf_counter()
    found = model.predict(folder, imgsz=side)
    yield Figure(f"predict: a folder of {count:,}", len(found) / (time.perf_counter() - started), "images/s")

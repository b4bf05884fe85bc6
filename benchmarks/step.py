"""One training step on a ready batch. Ours includes the update, and the reference's does not."""

import torch

from benchmarks.harness import Row
from benchmarks.side_by_side import random_labels, reference_model, rows_of, serve, timed
from gridsight.data.loader import Batch
from gridsight.model import Detector, load_spec
from gridsight.training.cluster import Cluster
from gridsight.training.graph import EAGER_CALLS
from gridsight.training.kernels import choose_kernels
from gridsight.training.memory import keeping_freed_memory
from gridsight.training.recipe import choose_recipe
from gridsight.training.schedule import Schedule
from gridsight.training.settings import Settings
from gridsight.training.step import Step

# Model size, batch, image size, classes, labels an image.
CASES = [
    ("n", 16, 320, 3, 30),
    ("n", 8, 640, 80, 8),
    ("n", 1, 320, 1, 1),
    ("n", 8, 320, 80, 500),
    ("s", 8, 320, 80, 8),
]
SLOW_CASES = [("n", 128, 320, 80, 8), ("n", 2, 1280, 80, 8), *((size, 16, 320, 80, 8) for size in "mlx")]


def our_steps(size, batch, classes, device):
    settings = Settings("none", batch_size=len(batch.images), imgsz=batch.images.shape[-1])
    recipe = choose_recipe(settings, 100)
    step = Step(
        Detector(load_spec(size).changed(nc=classes)),
        settings,
        recipe,
        choose_kernels("auto", device),
        Cluster(device),
    )
    rates, count = Schedule(recipe, 100, 100, False).rates(1000, 1000), recipe.batches_per_update

    def steps():
        for number in range(count):
            step(batch, None if (number + 1) % count else rates)

    for _ in range(EAGER_CALLS + 1 if device.type == "cuda" else 0):  # captures every graph
        steps()
    return steps, count


def reference_steps(size, batch, classes, device, count):
    from utils.loss import ComputeLoss

    model = reference_model(size, classes, device)
    criterion, images = ComputeLoss(model), batch.images.contiguous()

    def steps():
        for _ in range(count):
            with torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
                loss, _ = criterion(model(images), batch.labels)
            loss.backward()

    return steps


def measure(device, full, with_reference):
    for case in CASES + SLOW_CASES * full:
        size, images, side, classes, per_image = case
        rounds = 2 if case in CASES else 1
        pixels = torch.rand(images, side, side, 3, device=device).permute(0, 3, 1, 2)
        batch = Batch(pixels, random_labels(images, per_image, classes, device), [], images)
        ours, count = our_steps(size, batch, classes, device)
        theirs = reference_steps(size, batch, classes, device, count) if with_reference else None
        timings = [[], []]
        # Only ours changes the allocator's settings, so the two take turns in longer stretches.
        for _ in range(rounds):
            with keeping_freed_memory(device):
                timings[0] += timed(device, [ours], rounds=rounds)[0]
            timings[1] += timed(device, [theirs], rounds=rounds)[0] if theirs else []
        work = (
            f"step, yolov5{size}, batch {images}, {side} px, {classes} classes, {per_image} labels an image"
        )
        yield Row(work, *([seconds / count for seconds in timing] for timing in timings))


def run(bench):
    return rows_of(bench, __name__, measure)


if __name__ == "__main__":
    serve(measure)

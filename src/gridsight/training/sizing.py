"""Fitting a run to its model and its machine: image size, batch size, and where the images wait."""

from dataclasses import replace

from gridsight.data.dataset import Split
from gridsight.data.store import SHARE_OF_FREE_MEMORY, Place, choose_place
from gridsight.errors import InputError
from gridsight.model import ModelSpec
from gridsight.training import memory
from gridsight.training.cluster import Cluster
from gridsight.training.settings import Settings


def settle_sizes(settings: Settings, spec: ModelSpec, split: Split, cluster: Cluster) -> tuple[Settings, int]:
    """Settings with a usable image size and batch size, and the bytes that a step is expected to take."""
    multiple, device = spec.size_multiple, cluster.device
    # Batch norm needs more than one cell on the coarsest level.
    size = max(-(-settings.imgsz // multiple), 2) * multiple
    if size != settings.imgsz:
        cluster.say(
            f"--img {settings.imgsz} becomes {size}: sizes go in steps of {multiple}, from {2 * multiple}."
        )
    per_image = memory.kept_bytes_per_image(spec, size * 3 // 2 if settings.multi_scale else size, device)
    batch = settings.batch_size
    if batch == -1:
        chosen = memory.choose_batch(per_image, len(split) // cluster.size, device, cluster.on_this_host)
        batch = min(cluster.gather(chosen)) * cluster.size
    if min(batch, len(split)) < cluster.size:
        raise InputError(
            f"{cluster.size} processes need a --batch-size and a training split of at least {cluster.size}."
        )
    kept = per_image * -(-min(batch, len(split)) // cluster.size)
    if kept > memory.free_per_process(device, cluster.on_this_host):
        raise memory.out_of_memory(
            batch, memory.fitting_batch(per_image, device, cluster.on_this_host), cluster.size, size
        )
    return replace(settings, imgsz=size, batch_size=batch), int(memory.HEADROOM * kept)


def image_place(settings: Settings, image_bytes: int, step_bytes: int, cluster: Cluster) -> Place:
    """`--cache ram` asks for memory of either kind, and the GPU's is nearer."""
    roomiest = choose_place(image_bytes, step_bytes, cluster.device, cluster.on_this_host)
    if settings.cache == "disk":
        return "disk"
    if settings.cache is None or roomiest == "gpu":
        return roomiest
    return "gpu" if settings.cache == "gpu" and cluster.device.type == "cuda" else "ram"


def validation_bytes(step_bytes: int, cluster: Cluster) -> int:
    """What validation may keep on the device between epochs. Ask once the training images are there."""
    spare = memory.free_per_process(cluster.device, cluster.on_this_host) - step_bytes
    return max(int(SHARE_OF_FREE_MEMORY / 2 * spare), 0)

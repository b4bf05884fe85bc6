"""Turning an augmentation plan into pixels. `render_plain` defines the result, on any device."""

from collections.abc import Iterator, Mapping

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gridsight.data.augmentation import Plan
from gridsight.data.images import GREY

Pictures = Mapping[int, Tensor]  # uint8 [H, W, 3] RGB, by index in the split
SCENES_AT_ONCE = 16  # bounds the memory of the float canvases


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` as float32, without making the host wait for work queued on a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def render_plain(plan: Plan, pictures: Pictures, device: torch.device) -> Tensor:
    """The plan's outputs: `[B, 3, H, W]` float32 from 0 to 1, channels-last."""
    width, height = plan.size
    # `grid_sample` wants canvas coordinates from -1 to 1.
    to_unit = np.array([[2 / plan.canvas, 0, -1], [0, 2 / plan.canvas, -1], [0, 0, 1]])
    backwards = upload(to_unit @ np.linalg.inv(plan.matrices), device)
    x, y = (torch.arange(0.5, side, device=device) for side in plan.size)
    scenes = torch.empty(len(plan.sources), 3, height, width, device=device)
    for start in range(0, len(scenes), SCENES_AT_ONCE):
        chunk = slice(start, start + SCENES_AT_ONCE)
        shape = (len(scenes[chunk]), plan.canvas, plan.canvas, 3)
        canvases = torch.full(shape, GREY, dtype=torch.uint8, device=device)
        for scene, canvas in enumerate(canvases, start):
            for image, part, place in _tiles(plan, scene):
                canvas[place] = pictures[image][part]
        per_x, per_y, offset = backwards[chunk, None, None].unbind(-1)
        points = per_x * x[:, None] + (per_y * y[:, None, None] + offset)
        # Sampling fills with zeros beyond the canvas, so grey is made zero for the while.
        centred = canvases.permute(0, 3, 1, 2) - float(GREY)
        sampled = F.grid_sample(centred, points[..., :2] / points[..., 2:], align_corners=False)
        torch.add(sampled, GREY, out=scenes[chunk])

    count = len(plan.gains)
    for scene, (output, share) in enumerate(zip(plan.outputs[count:], plan.blend, strict=True), count):
        scenes[output].lerp_(scenes[scene], float(share))
    return _scale_colours(scenes[:count], upload(plan.gains, device))


def _scale_colours(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply the hue, saturation and value of `[B, 3, H, W]`, from 0 to 255, by `gains` `[B, 3]`."""
    red, green, blue = images.unbind(1)
    hue_gain, saturation_gain, value_gain = gains[:, :, None, None].unbind(1)
    low, value = images.aminmax(dim=1)
    chroma = (value - low).clamp_(min=1e-6)
    # Hue in sixths of a turn, from red.
    others = torch.where(
        value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4)
    )
    hue = torch.where(value == red, green - blue, others).div_(chroma).remainder_(6).mul_(hue_gain)
    saturation = chroma.div_(value.clamp(min=1e-3)).mul_(saturation_gain).clamp_(max=1)
    value = value.mul_(value_gain / 255).clamp_(0, 1)
    chroma = saturation.mul_(value)

    result = torch.empty_like(images, memory_format=torch.channels_last)
    for channel, turn in enumerate((5, 3, 1)):
        # A channel is at its lowest within a sixth of the opposite hue, and at its highest beyond two.
        nearness = (hue + turn).remainder_(6).sub_(2).abs_().sub_(2).clamp_(-1, 0)
        torch.addcmul(value, chroma, nearness, out=result[:, channel])
    return result


def render_opencv(plan: Plan, pictures: Pictures, device: torch.device) -> Tensor:
    """`render_plain` for a CPU, in 8 bits."""
    width, height = plan.size
    # OpenCV puts whole numbers on the pixels' centres.
    to_edges = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    matrices = np.linalg.inv(to_edges) @ plan.matrices @ to_edges
    scenes = np.empty((len(plan.sources), height, width, 3), np.uint8)
    canvas = np.empty((plan.canvas, plan.canvas, 3), np.uint8)
    for scene, matrix in enumerate(matrices):
        canvas.fill(GREY)
        for image, part, place in _tiles(plan, scene):
            canvas[place] = pictures[image].numpy()[part]
        if matrix[2, :2].any():
            cv2.warpPerspective(canvas, matrix, plan.size, scenes[scene], borderValue=(GREY,) * 3)
        else:
            cv2.warpAffine(canvas, matrix[:2], plan.size, scenes[scene], borderValue=(GREY,) * 3)

    count = len(plan.gains)
    for scene, (output, share) in enumerate(zip(plan.outputs[count:], plan.blend, strict=True), count):
        cv2.addWeighted(scenes[output], 1 - share, scenes[scene], share, 0, scenes[output])
    tables = np.rint(np.arange(256)[:, None] * plan.gains[:, None])
    tables[..., 0] %= 180  # OpenCV's full turn of hue
    for pixels, table, gains in zip(scenes, tables.clip(0, 255).astype(np.uint8), plan.gains, strict=False):
        if (gains != 1).any():
            cv2.cvtColor(
                cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table[None]), cv2.COLOR_HSV2RGB, pixels
            )
    return torch.from_numpy(scenes[:count]).permute(0, 3, 1, 2).float().div_(255)


def _tiles(plan: Plan, scene: int) -> Iterator[tuple[int, tuple[slice, slice], tuple[slice, slice]]]:
    """Each image of a scene: its index, the part of it that shows, and where on the canvas that goes."""
    columns = (plan.sources[scene].tolist(), plan.origins[scene].tolist(), plan.windows[scene].tolist())
    for image, (x, y), (left, top, right, bottom) in zip(*columns, strict=True):
        if image >= 0:
            yield image, np.s_[top - y : bottom - y, left - x : right - x], np.s_[top:bottom, left:right]

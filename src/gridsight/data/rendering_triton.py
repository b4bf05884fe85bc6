"""`render_plain` in one launch. No canvas is made: each output pixel reads the stored images directly."""

# mypy: allow-untyped-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gridsight.data import images
from gridsight.data.augmentation import Plan
from gridsight.data.rendering import Pictures, upload
from gridsight.using_triton import FUSED, blocks, unspecialised

PIXELS_A_PROGRAM, WARPS = 512, 4
GREY = tl.constexpr(float(images.GREY))
# A scene's row of numbers: its matrix from output to canvas, its share of the output, the scene to blend in
# after it (or -1) and its colour gains; then, for each of 4 images, its window and its bytes a row.
SHARE, NEXT, GAINS, TILES, ROW = (tl.constexpr(place) for place in (9, 10, 11, 14, 34))


@triton.jit
def _canvas_pixel(numbers, addresses, x, y):
    """Red, green and blue at whole canvas coordinates. A scene's windows do not overlap."""
    column, row = x.to(tl.int32), y.to(tl.int32)
    start, pitch = tl.zeros(x.shape, tl.int64), tl.zeros(x.shape, tl.int32)
    for tile in tl.static_range(4):
        window = numbers + TILES + 5 * tile
        inside = (x >= tl.load(window)) & (y >= tl.load(window + 1))
        inside &= (x < tl.load(window + 2)) & (y < tl.load(window + 3))
        start = tl.where(inside, tl.load(addresses + tile), start)
        pitch = tl.where(inside, tl.load(window + 4).to(tl.int32), pitch)
    pixel = (start + row.to(tl.int64) * pitch + column * 3).to(tl.pointer_type(tl.uint8))
    shown = pitch > 0
    return (
        tl.load(pixel, shown, GREY).to(tl.float32),
        tl.load(pixel + 1, shown, GREY).to(tl.float32),
        tl.load(pixel + 2, shown, GREY).to(tl.float32),
    )


@triton.jit
def _project(matrix_row, x, y):
    return tl.load(matrix_row) * x + (tl.load(matrix_row + 1) * y + tl.load(matrix_row + 2))


@triton.jit
def _within_turn(sixths):
    return sixths - 6 * tl.floor(sixths / 6)


@unspecialised
def _render(table, address_table, out, width, height, canvas, BLOCK: tl.constexpr):
    output = tl.program_id(1)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = (pixel % width).to(tl.float32) + 0.5, (pixel // width).to(tl.float32) + 0.5
    red = tl.zeros((BLOCK,), tl.float32)
    green = tl.zeros((BLOCK,), tl.float32)
    blue = tl.zeros((BLOCK,), tl.float32)
    scene = output
    while scene >= 0:
        numbers = table + scene * ROW
        depth = _project(numbers + 6, x, y)
        # Near a perspective's horizon these grow without bound, and beyond the canvas all is grey anyway.
        u = tl.minimum(tl.maximum(_project(numbers, x, y) / depth - 0.5, -2.0), canvas)
        v = tl.minimum(tl.maximum(_project(numbers + 3, x, y) / depth - 0.5, -2.0), canvas)
        share = tl.load(numbers + SHARE)
        red, green, blue = red * (1 - share), green * (1 - share), blue * (1 - share)
        for corner in tl.static_range(4):
            column, row = tl.floor(u) + corner % 2, tl.floor(v) + corner // 2
            weight = share * (1 - tl.abs(u - column)) * (1 - tl.abs(v - row))
            r, g, b = _canvas_pixel(numbers, address_table + scene * 4, column, row)
            red, green, blue = red + weight * r, green + weight * g, blue + weight * b
        scene = tl.load(numbers + NEXT).to(tl.int32)

    gains = table + output * ROW + GAINS
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = tl.maximum(value - tl.minimum(tl.minimum(red, green), blue), 1e-6)
    others = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(value == red, green - blue, others) / chroma
    hue = tl.where(hue < 0, hue + 6, hue) * tl.load(gains)
    saturation = tl.minimum(chroma / tl.maximum(value, 1e-3) * tl.load(gains + 1), 1.0)
    value = tl.minimum(tl.maximum(value * (tl.load(gains + 2) / 255), 0.0), 1.0)
    place = out + (output.to(tl.int64) * width * height + pixel) * 3
    for channel in tl.static_range(3):
        nearness = tl.abs(_within_turn(hue + (5 - 2 * channel)) - 2) - 2
        nearness = tl.minimum(tl.maximum(nearness, -1.0), 0.0)
        tl.store(place + channel, value + saturation * value * nearness, pixel < width * height)


def render_triton(
    plan: Plan, pictures: Pictures, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The plan's outputs: `[B, 3, H, W]` from 0 to 1, channels-last."""
    (width, height), outputs, scenes = plan.size, len(plan.gains), len(plan.sources)
    used = plan.sources >= 0
    shown = [pictures[image].contiguous() for image in plan.sources[used].tolist()]
    facts = np.zeros((scenes, 4, 4), np.int64)
    facts[used] = [(picture.data_ptr(), *picture.shape) for picture in shown]
    addresses, rows, columns, colours = np.moveaxis(facts, -1, 0)
    # The kernel reads through bare addresses, so nothing else would catch these.
    too_small = (plan.windows[..., 2:] > plan.origins + np.stack((columns, rows), -1)).any(-1) | (
        colours != 3
    )
    if too_small[used].any() or any(picture.device.type != device.type for picture in shown):
        raise ValueError(f"The pictures are not the RGB images on {device} that the plan was drawn for.")
    # Where each image would hold the canvas's top left pixel.
    starts = torch.from_numpy(addresses - 3 * (plan.origins[..., 1] * columns + plan.origins[..., 0]))
    if device.type == "cuda":
        starts = starts.pin_memory().to(device, non_blocking=True)

    table = np.zeros((scenes, ROW.value))
    table[:, : SHARE.value] = np.linalg.inv(plan.matrices).reshape(scenes, 9)
    table[:, SHARE.value] = np.concatenate((np.ones(outputs), plan.blend))
    table[:, NEXT.value] = -1
    table[plan.outputs[outputs:], NEXT.value] = np.arange(outputs, scenes)
    table[:outputs, GAINS.value : TILES.value] = plan.gains
    table[:, TILES.value :] = np.dstack((plan.windows, 3 * columns)).reshape(scenes, -1)

    out = torch.empty(outputs, height, width, 3, dtype=dtype, device=device)
    _render[(blocks(width * height, PIXELS_A_PROGRAM), outputs)](
        upload(table, device),
        starts,
        out,
        width,
        height,
        float(plan.canvas),
        PIXELS_A_PROGRAM,
        num_warps=WARPS,
        **FUSED,
    )
    return out.permute(0, 3, 1, 2)

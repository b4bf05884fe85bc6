from dataclasses import replace

import numpy as np
import pytest
import torch

from gridsight.boxes import to_corners
from gridsight.data.augmentation import Augmentation, draw_plan, roll_dice, warp_labels
from gridsight.data.dataset import Split
from gridsight.data.images import GREY
from gridsight.data.rendering import render_opencv, render_plain

CPU = torch.device("cpu")
STILL = Augmentation(mosaic=0, scale=0, translate=0, hsv_h=0, hsv_s=0, hsv_v=0, fliplr=0)
EVERYTHING = Augmentation(mosaic=0.7, mixup=0.5, degrees=30, shear=8, perspective=0.001, flipud=0.5)


def one_box_each(boxes, sizes):
    count = len(boxes)
    flags, names = np.zeros(count, bool), [f"{index}.jpg" for index in range(count)]
    numbers = np.arange(count, dtype=np.int32)
    return Split(
        "train",
        names,
        sizes,
        np.arange(count + 1),
        numbers,
        np.float32(boxes),
        flags,
        flags,
        names,
        numbers,
        names,
    )


def plan_for(sizes, settings, outputs=8, seed=0, **options):
    everyone = np.arange(len(sizes))
    dice = roll_dice(np.random.default_rng(seed), outputs)
    return draw_plan(
        dice, np.resize(everyone, outputs), everyone, sizes, settings, int(sizes.max()), **options
    )


@pytest.mark.parametrize("render", [render_plain, render_opencv])
def test_without_augmentation_an_image_is_centred_on_grey(render):
    picture = torch.randint(
        0, 256, (32, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    sizes = np.array([[64, 32]])
    plan = plan_for(sizes, STILL, 1)
    expected = torch.full((64, 64, 3), float(GREY))
    expected[16:48] = picture
    torch.testing.assert_close(
        render(plan, {0: picture}, CPU)[0].permute(1, 2, 0) * 255, expected, atol=0.01, rtol=0
    )
    rows = warp_labels(plan, one_box_each([[0.25, 0.25, 0.5, 0.5]], sizes), sizes).rows
    assert rows.tolist() == [[0, 0, 0.25, 0.375, 0.5, 0.25]]


@pytest.mark.parametrize("render", [render_plain, render_opencv])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (Augmentation(flipud=0.5), {}),
        (Augmentation(), {"size": (192, 192), "resize": 1.5}),
        (Augmentation(mosaic=0, degrees=40, shear=10, perspective=0.001, scale=0.2), {"size": (160, 128)}),
    ],
)
def test_labels_land_on_their_pixels(render, settings, options):
    sizes = np.array([[128, 96], [64, 128], [128, 128]])
    split = one_box_each([[0.5, 0.5, 0.25, 0.25], [0.5, 0.375, 0.5, 0.25], [0.375, 0.625, 0.25, 0.25]], sizes)
    pictures = {}
    for index, (box, size) in enumerate(zip(split.boxes, sizes, strict=True)):
        left, top, right, bottom = (to_corners(box) * np.tile(size, 2)).astype(int)
        pictures[index] = torch.full((size[1], size[0], 3), GREY, dtype=torch.uint8)
        pictures[index][top:bottom, left:right, index] = 254  # class i is bright in channel i
    plan = plan_for(sizes, replace(settings, hsv_h=0, hsv_s=0, hsv_v=0), 24, **options)
    bright = render(plan, pictures, CPU).numpy() * 255 > (254 + GREY) / 2
    rows = warp_labels(plan, split, sizes).rows
    assert len(rows) > 15
    for output, cls, *box in rows:
        corners = to_corners(np.array(box)) * np.tile(plan.size, 2)
        left, top, right, bottom = (corners + np.array([-2, -2, 3, 3])).clip(0).astype(int)
        ys, xs = np.nonzero(bright[int(output), int(cls), top:bottom, left:right])
        found = np.array([xs.min() + left, ys.min() + top, xs.max() + 1 + left, ys.max() + 1 + top])
        assert np.abs(found - corners).max() < (1.6 if settings.degrees else 0.75)


@pytest.mark.parametrize("settings", [Augmentation(), EVERYTHING])
def test_the_opencv_renderer_equals_its_twin(settings):
    torch.manual_seed(0)
    sizes = np.array([[64, 48], [33, 64], [64, 64]])
    smooth = (
        torch.nn.functional.interpolate(torch.rand(1, 3, 5, 5), (int(h), int(w)), mode="bilinear")
        for w, h in sizes
    )
    pictures = {
        index: (image[0] * 255).byte().permute(1, 2, 0).contiguous() for index, image in enumerate(smooth)
    }
    plan = plan_for(sizes, settings, 20)
    plain, quick = render_plain(plan, pictures, CPU), render_opencv(plan, pictures, CPU)
    assert all(images.is_contiguous(memory_format=torch.channels_last) for images in (plain, quick))
    difference = (plain - quick).abs() * 255
    # OpenCV holds hue in steps of 2 degrees, and saturation and value in 8 bits. A red may also
    # round to the other end of the hue circle, which the gain moves by up to 5.4 degrees, or 23 levels.
    assert difference.mean() < 0.7 and difference.quantile(0.99) < 4 and difference.max() < 28


def test_mosaics_have_the_stated_ranges():
    sizes = np.full((50, 2), 100)
    plan = plan_for(sizes, Augmentation(mixup=0.25), 2000)
    meeting = plan.origins[:, 3]
    assert (meeting.min(), meeting.max()) == (50, 149)
    assert (plan.origins[:, 0] == meeting - 100).all() and (plan.sources >= 0).all()
    assert (plan.sources[:2000] == np.resize(np.arange(50), 2000)[:, None]).any(1).all()
    assert (plan.zoom.min(), plan.zoom.max()) == pytest.approx((0.5, 1.5), abs=0.01)
    centre = (plan.matrices @ [100, 100, 1])[:, :2]
    assert (centre.min(), centre.max()) == pytest.approx((40, 60), abs=0.1)
    assert (plan.matrices[:, 0, 0] < 0).mean() == pytest.approx(0.5, abs=0.04) and (
        plan.matrices[:, 1, 1] > 0
    ).all()
    assert np.abs(plan.gains - 1).max(0) == pytest.approx([0.015, 0.7, 0.4], rel=0.01)
    assert len(plan.blend) == pytest.approx(500, abs=60) and plan.blend.std() == pytest.approx(
        0.062, abs=0.01
    )


@pytest.mark.parametrize("size", [(3, 3), (213, 1.5)])
def test_a_box_is_not_dropped_for_being_small_or_thin_to_begin_with(size):
    sizes = np.array([[640, 640]])
    split = one_box_each([[0.5, 0.5, size[0] / 640, size[1] / 640]], sizes)
    plan = plan_for(sizes, Augmentation(mosaic=0), 200)
    assert warp_labels(plan, split, sizes).kept.all()
    assert not warp_labels(plan, split, sizes, keep_small=False).kept.all()


@pytest.mark.parametrize(
    ("left", "width", "kept"), [(-95, 100, False), (-85, 100, True), (-8.5, 10, False), (-7, 10, True)]
)
@pytest.mark.parametrize("keep_small", [True, False])
def test_cropping_drops_a_box_with_a_tenth_or_two_pixels_left(left, width, kept, keep_small):
    sizes = np.array([[400, 400]])
    plan = plan_for(sizes, STILL, 1, size=(200, 200))  # the middle of the image, from pixel 100 on
    split = one_box_each([[(100 + left + width / 2) / 400, 0.5, width / 400, 0.1]], sizes)
    assert warp_labels(plan, split, sizes, keep_small).kept.tolist() == [kept]

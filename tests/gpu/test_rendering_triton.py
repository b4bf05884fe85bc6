from dataclasses import replace

import numpy as np
import pytest
import torch

from gridsight.data.augmentation import Augmentation
from gridsight.data.rendering import render_plain
from gridsight.training.kernels import choose_kernels
from tests.data.test_augmentation import EVERYTHING, STILL, plan_for

SIZES = np.array([[32, 24], [17, 32], [32, 32], [32, 5]])


def noise(device):
    random = torch.Generator().manual_seed(0)
    return {
        index: torch.randint(0, 256, (height, width, 3), dtype=torch.uint8, generator=random).to(device)
        for index, (width, height) in enumerate(SIZES.tolist())
    }


@pytest.mark.parametrize(
    ("settings", "options", "dtype"),
    [
        (STILL, {}, torch.float32),
        (Augmentation(), {}, torch.bfloat16),
        (replace(EVERYTHING, mixup=0.8), {"size": (30, 22), "resize": 0.7}, torch.float32),
        (replace(EVERYTHING, perspective=0.08), {}, torch.float16),  # the horizon is in view
    ],
)
def test_the_renderer_equals_its_twin(device, settings, options, dtype):
    plan, pictures = plan_for(SIZES, settings, 4, **options), noise(device)
    assert len(plan.blend) or not settings.mixup
    ours = choose_kernels("triton", device).render(plan, pictures, device, dtype=dtype)
    assert ours.dtype == dtype and ours.is_contiguous(memory_format=torch.channels_last)
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}[dtype]
    torch.testing.assert_close(ours.float(), render_plain(plan, pictures, device), atol=tolerance, rtol=0)


def test_a_picture_smaller_than_planned_is_not_read(device):
    pictures = {index: picture[:-1] for index, picture in noise(device).items()}
    with pytest.raises(ValueError, match="plan was drawn for"):
        choose_kernels("triton", device).render(plan_for(SIZES, STILL, 4), pictures, device)

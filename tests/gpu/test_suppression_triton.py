import numpy as np
import pytest
import torch

from gridsight.inference.batched_suppression import suppress_batch
from gridsight.training.kernels import choose_kernels
from tests.inference.test_suppression import SETTINGS, crowded_rows


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_survivors_equal_the_twins(device, settings):
    count = 40 if device.type == "cpu" else 3000
    batch = np.stack([crowded_rows(seed, count) for seed in range(4)])
    batch[1, 3:, 4], batch[2], batch[3, :, :2] = 0, np.nan, batch[3, :, :2] / 8
    rows = torch.from_numpy(batch).to(device)
    found = suppress_batch(rows, settings, choose_kernels("triton", device).survivors)
    for ours, theirs in zip(found, suppress_batch(rows, settings), strict=True):
        np.testing.assert_array_equal(ours, theirs)

"""Batch norm over the whole batch of several processes. PyTorch's own runs on GPUs only."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AddUp.forward(ctx, gradient)


class SyncedNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        # In float64, where taking the squared mean from the mean square loses nothing that matters.
        variance, mean = (moment.double() for moment in torch.var_mean(x.float(), (0, 2, 3), correction=0))
        moments = torch.stack((torch.ones_like(mean), mean, variance + mean.square()))
        count, total, squares = _AddUp.apply(moments * (x.numel() // len(mean)))
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt().float()
        return torch.addcmul(
            self.bias[:, None, None], x - mean.float()[:, None, None], scale[:, None, None]
        ).to(x.dtype)


def synchronise_norms(model: nn.Module) -> None:
    """Replace each of the model's batch norms by one with the same state."""
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                synced = SyncedNorm(norm.num_features, norm.eps, norm.momentum)
                synced.load_state_dict(norm.state_dict())
                setattr(parent, name, synced)

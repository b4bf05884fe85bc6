"""A network's changing tensors as views of one vector.

An update, the weights' average, the test for NaN and the exchange between processes are then a few
operations on that vector, in place of a few for each of hundreds of tensors.
"""

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # elements; cuDNN and vector loads want aligned tensors


class FlatWeights:
    """Moves the tensors into `vector`, in four runs: `kernels`, scales, `biases` and `statistics`."""

    def __init__(self, model: nn.Module) -> None:
        trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        kernels = [name for name in trained if trained[name].ndim > 1]
        biases = [name for name in trained if name.endswith(".bias")]
        scales = [name for name in trained if trained[name].ndim == 1 and not name.endswith(".bias")]
        running = {name: tensor for name, tensor in model.named_buffers() if ".running_" in name}
        self.tensors = trained | running
        self.offsets: dict[str, int] = {}
        runs, end = [], 0
        for names in (kernels, scales, biases, list(running)):
            start = end
            for name in names:
                self.offsets[name] = end
                end += -(-self.tensors[name].numel() // ALIGNMENT) * ALIGNMENT
            runs.append(slice(start, end))
        self.kernels, _, self.biases, self.statistics = runs
        self.trained = slice(0, self.biases.stop)
        self.trained_names = kernels + scales + biases
        self.vector = torch.zeros(end, device=next(model.parameters()).device)
        for name, view in self.views(self.vector).items():
            self.tensors[name].data = view.copy_(self.tensors[name].detach())

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        """By name, the tensors in any vector that is laid out like `vector` or like its start."""
        return {
            name: vector[offset:].as_strided(self.tensors[name].shape, self.tensors[name].stride())
            for name, offset in self.offsets.items()
            if offset < len(vector)
        }

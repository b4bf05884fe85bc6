"""The whole network."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Self, cast

from torch import Tensor, nn

from gridsight.assign import Grids
from gridsight.data.names import placeholder_names
from gridsight.errors import InputError
from gridsight.loss import LossSettings
from gridsight.model.blocks import Conv, build_blocks
from gridsight.model.head import Head
from gridsight.model.spec import ModelSpec


class Detector(nn.Module):
    """A YOLOv5 detector. It reads RGB images `[B, 3, H, W]` with values from 0 to 1.

    In evaluation mode it returns decoded rows (see `Head.decode`). In training mode it returns each level's
    logits, which is what `ComputeLoss` takes.
    """

    def __init__(
        self, spec: ModelSpec, names: Sequence[str] | None = None, blocks: nn.ModuleList | None = None
    ) -> None:
        """`blocks` are the layers before the head, if they are built already."""
        super().__init__()
        self.spec = spec
        self.names = placeholder_names(spec.classes) if names is None else list(names)
        self.hyp: dict[str, Any] = asdict(LossSettings())
        self.model = nn.ModuleList([*(blocks or build_blocks(spec)), Head(spec)])
        self._last_reader = {
            source: index for index, layer in enumerate(spec.layers) for source in layer.sources
        }
        self._size_multiple = spec.size_multiple

    @property
    def head(self) -> Head:
        return cast(Head, self.model[-1])

    @property
    def head_prefix(self) -> str:
        """How the names of the head's tensors start."""
        return f"model.{len(self.model) - 1}."

    def grids(self, height: int, width: int) -> Grids:
        """Each level's size in cells, for an input of this size in pixels."""
        return tuple((height // stride, width // stride) for stride in self.head.strides)

    def features(self, images: Tensor, blocks: Sequence[Callable[..., Any]] | None = None) -> list[Tensor]:
        """What the head reads: `[B, channels, H / stride, W / stride]` a level.

        `blocks` stand in for the layers' modules; see `gridsight.model.fused`.
        """
        self._check(images)
        outputs = {-1: images}
        for index, layer in enumerate(self.spec.layers[:-1]):
            block = self.model[index] if blocks is None else blocks[index]
            outputs[index] = block(*(outputs[source] for source in layer.sources))
            for source in layer.sources:
                if self._last_reader[source] == index:
                    outputs.pop(source, None)
        return [outputs[source] for source in self.spec.layers[-1].sources]

    def forward(self, images: Tensor) -> Any:
        levels = self.head(self.features(images))
        return levels if self.training else self.head.decode(levels)

    def fold_batch_norm(self) -> Self:
        """Make this an inference-only network that gives the same rows sooner."""
        for module in list(self.modules()):
            if isinstance(module, Conv):
                module.fold_batch_norm()
        return self.eval()

    def _check(self, images: Tensor) -> None:
        # Symbolic sizes are left alone: a test on one would tie an exported graph to its example.
        sides = [side for side in images.shape[2:] if isinstance(side, int)]
        if images.ndim != 4 or images.shape[1] != 3 or any(side % self._size_multiple for side in sides):
            raise InputError(
                f"The input is {list(images.shape)}. It must be [B, 3, H, W], with H and W multiples of "
                f"{self._size_multiple}; `predict` takes images of any size."
            )

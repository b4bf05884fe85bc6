"""One training step. On a GPU nothing in it makes the host wait, not even the test for NaN."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gridsight.assign import Positives, Targets
from gridsight.data.loader import Batch
from gridsight.data.rendering import upload
from gridsight.loss import level_balance
from gridsight.model import Detector
from gridsight.model.fused import fused_blocks
from gridsight.model.norm_silu import forgetting_large_maps
from gridsight.training.cluster import Cluster
from gridsight.training.flat import FlatWeights
from gridsight.training.graph import Graphs
from gridsight.training.kernels import Kernels, working_dtype
from gridsight.training.optimizer import Optimizer, norm
from gridsight.training.recipe import NOMINAL_BATCH, Recipe
from gridsight.training.schedule import Rates
from gridsight.training.settings import Settings

# Float16 gradients are scaled up: by half as much after an overflow, and twice as much in 2,000 steps.
FIRST_SCALE, MAX_SCALE, SCALE_GROWTH = 2.0**10, 2.0**16, 2 ** (1 / 2000)
STEPS_THAT_REPAY_A_SEARCH = 5000  # cuDNN takes about 3 s to time its algorithms for each shape of batch


@contextmanager
def _searching_algorithms(enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Step:
    """Owns the model's weights while it trains."""

    def __init__(
        self,
        model: Detector,
        settings: Settings,
        recipe: Recipe,
        kernels: Kernels,
        cluster: Cluster,
        steps: int = 0,
    ) -> None:
        """`steps` is the length of the run, in batches."""
        device = cluster.device
        self.model = model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.recipe, self.kernels, self.cluster = recipe, kernels, cluster
        self.dtype = working_dtype(device)
        self.loss_settings = recipe.loss_settings(model.head.nl, model.head.nc, settings.imgsz)
        self.balance = torch.tensor(level_balance(model.head.nl), device=device)
        synchronised = settings.sync_bn and cluster.size > 1
        self.blocks = fused_blocks(
            model, replace(kernels.blocks, norm=None) if synchronised else kernels.blocks
        )

        self.weights = flat = FlatWeights(model)
        decay = recipe.hyp["weight_decay"] * settings.batch_size * recipe.batches_per_update / NOMINAL_BATCH
        self.optimizer = Optimizer(flat, recipe.optimizer, decay, model.head_prefix)
        self.scale = torch.tensor(FIRST_SCALE if self.dtype == torch.float16 else 1.0, device=device)
        self.terms = torch.zeros(3, device=device)
        # What a batch proposes: its gradient, the new running statistics and its three loss terms. The
        # processes add theirs up, and `_accept` takes the sum or leaves it.
        self._proposal = torch.zeros(len(flat.vector) + 3, device=device)
        gradients = flat.views(self._proposal[flat.trained])
        self._gradients = [gradients[name] for name in flat.trained_names]
        self._parameters = [flat.tensors[name] for name in flat.trained_names]

        stages: list[Callable[..., None]] = [self._propose, self._accept, self.optimizer.update]
        # A graph cannot hold ever-changing shapes, and we keep exchanges between processes out of it.
        fixed_shapes = not (settings.rect or settings.multi_scale)
        self._searching = fixed_shapes and steps >= STEPS_THAT_REPAY_A_SEARCH
        if device.type == "cuda" and fixed_shapes and not synchronised:
            stages = list(map(Graphs().wrap, stages))
        self._stages = stages

    def __call__(self, batch: Batch, rates: Rates | None) -> Tensor:
        """Add a batch's gradient, and with `rates` update the weights.

        Returns the box, objectness and class terms `[3]`, which the next call overwrites. They are NaN
        if the batch gave anything non-finite; it has then changed nothing.
        """
        propose, accept, update = self._stages
        with _searching_algorithms(self._searching):
            self._propose_together(propose, batch)
        accept()
        if rates is not None:
            update(upload(np.array(rates), self.cluster.device))
        return self.terms

    def _propose_together(self, propose: Callable[..., None], batch: Batch) -> None:
        if self.cluster.size == 1:
            propose(batch.images, batch.labels)
        else:
            # Averaging over the whole batch's positives makes the sum what one process would compute.
            counts = self._assign(batch.images, batch.labels).counts()
            share = len(batch.images) / batch.whole_size
            propose(batch.images, batch.labels, self.cluster.add_up(counts) * share)
            self._proposal[self.weights.statistics.start :] *= share
            self.cluster.add_up(self._proposal)

    def _assign(self, images: Tensor, labels: Tensor) -> Positives:
        head = self.model.head
        targets = Targets.from_rows(labels, len(images), head.nc)
        grids = self.model.grids(*images.shape[2:])
        return self.kernels.assign(
            targets, head.anchors, grids, self.loss_settings.anchor_t, self.recipe.every_label
        )

    def _propose(self, images: Tensor, labels: Tensor, counts: Tensor | None = None) -> None:
        flat, proposal = self.weights, self._proposal
        statistics = flat.vector[flat.statistics]
        before = statistics.clone()
        positives = self._assign(images, labels)
        half = torch.autocast(
            images.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False
        )
        forgets = self.kernels.blocks.norm and self.kernels.blocks.norm.activate
        with half, forgetting_large_maps() if forgets else nullcontext():
            objectness, logits = self.model.head.sparse(self.model.features(images, self.blocks), positives)
        terms, _ = self.kernels.loss(objectness, logits, positives, self.loss_settings, self.balance, counts)
        total = terms.sum() * (len(images) * self.scale)
        gradients = torch.autograd.grad(total, self._parameters, materialize_grads=True)
        self.kernels.join_gradients()
        # One gradient laid out unlike its weight, as the block stem's is, would cost a launch for each.
        torch._foreach_copy_(
            self._gradients,
            [g.contiguous(memory_format=torch.channels_last) if g.ndim == 4 else g for g in gradients],
        )
        proposal[flat.statistics] = statistics
        proposal[-3:] = terms.detach()
        statistics.copy_(before)

    def _accept(self) -> None:
        flat, proposal = self.weights, self._proposal
        gradient, terms = proposal[flat.trained], proposal[-3:]
        if self.dtype == torch.float16:
            gradient.div_(self.scale)
        forward_finite = proposal[flat.statistics.start :].isfinite().all()
        finite = forward_finite & norm(gradient).isfinite()
        self.optimizer.gradient.addcmul_(gradient.nan_to_num_(0, 0, 0), finite.float())
        statistics = flat.vector[flat.statistics]
        statistics.copy_(proposal[flat.statistics].where(finite, statistics))
        # An overflow that a lower scale may cure is routine, and is not reported.
        self.terms.copy_(terms.where(finite | (forward_finite & (self.scale > 1)), torch.nan))
        if self.dtype == torch.float16:
            self.scale.copy_((self.scale * SCALE_GROWTH).where(finite, self.scale / 2).clamp(1, MAX_SCALE))

    @cached_property
    def averaged_weights(self) -> dict[str, Tensor]:
        """The state dict of the weights' moving average, as views that follow every update."""
        return self.model.state_dict() | self.weights.views(self.optimizer.average)

    @cached_property
    def averaged_network(self) -> Detector:
        return self.network(self.averaged_weights)

    def network(self, weights: dict[str, Tensor]) -> Detector:
        """The network on these very tensors, for inference."""
        network, device = copy.deepcopy(self.model).requires_grad_(False).eval(), self.cluster.device
        network.load_state_dict({name: tensor.to(device) for name, tensor in weights.items()}, assign=True)
        return network

    def state(self) -> dict[str, Tensor]:
        """Everything that a step reads and changes, but for the average, as views by name."""
        vectors = {"weights": self.weights.vector} | self.optimizer.state
        del vectors["average"]
        views = {
            f"{kind}/{name}": view
            for kind in vectors
            for name, view in self.weights.views(vectors[kind]).items()
        }
        return views | ({"scale": self.scale} if self.dtype == torch.float16 else {})

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up a saved `state()`. The model must have been built from the saved average."""
        for name, view in self.state().items():
            if name != "scale" or name in state:  # a run may move to a card that needs scaling
                view.copy_(state[name])

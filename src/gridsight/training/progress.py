"""How far a run has come. With the tensors of its step, this is all that resuming needs."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    epoch: int = 0  # whole epochs done
    step: int = 0  # batches done in the epoch under way
    updates: int = 0
    pending: int = 0  # batches in the gradient that waits for the next update
    best_epoch: int = -1
    best_fitness: float = -1.0
    finished: bool = False
    history: list[dict[str, float | None]] = field(default_factory=list)  # a row of results.csv an epoch

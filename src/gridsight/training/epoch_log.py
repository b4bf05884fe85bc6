"""An epoch's figures: as a row of results.csv, and as a line for the terminal."""

from torch import Tensor

from gridsight.training.run_folder import Row
from gridsight.validation import Metrics

HEADING = "    epoch      box      obj      cls   images/s  waiting        P        R    mAP50 mAP50-95"
LOSSES = ("train/box_loss", "train/obj_loss", "train/cls_loss")
# Each column, by YOLOv5's name for it, and the attribute of `Metrics` that it holds.
SCORES = {
    "metrics/precision": "precision",
    "metrics/recall": "recall",
    "metrics/mAP_0.5": "map50",
    "metrics/mAP_0.5:0.95": "map",
}


def epoch_row(
    epoch: int, losses: Tensor, metrics: Metrics | None, rate: float, images_per_second: float, waiting: float
) -> dict[str, float | None]:
    """`losses` is `[batches, 3]`, with NaN for a batch that was skipped."""
    return {
        "epoch": epoch,
        **dict(zip(LOSSES, losses.nanmean(0).tolist(), strict=True)),
        **{column: getattr(metrics, name) if metrics else None for column, name in SCORES.items()},
        "x/lr": rate,
        "x/images_per_second": images_per_second,
        "x/waiting_share": waiting,
        "x/skipped_batches": int(losses[:, 0].isnan().sum()),
    }


def epoch_line(row: Row, done: int, epochs: int) -> str:
    cells = [f"{done}/{epochs}".rjust(9), *(f"{row[column]:9.4f}" for column in LOSSES)]
    cells += [f"{row['x/images_per_second']:11,.1f}", f"{row['x/waiting_share']:9.0%}"]
    cells += [f"{row[column]:9.3f}" for column in SCORES if row[column] is not None]
    if skipped := row["x/skipped_batches"]:
        cells.append(f"  skipped {skipped} non-finite batches")
    return "".join(cells)

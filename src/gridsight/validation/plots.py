"""Validation's pictures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gridsight.data.dataset import Split
from gridsight.data.images import read_image
from gridsight.inference.drawing import LARGEST_TILE, class_colour, draw_sheet
from gridsight.inference.lettering import drawable
from gridsight.validation.metrics import CONFIDENCES, RECALLS, Metrics
from gridsight.validation.scoring import label_rectangles

NAMED_CURVES = 12  # with more classes than this, their curves are grey
MATRIX_CLASSES = 40
SHEET_IMAGES = 9
QUICK_PNG = {"compress_level": 1}


def save_curves(metrics: Metrics, folder: Path) -> None:
    """`val_curves.png`: precision by recall, and F1, precision and recall by confidence."""
    figure = Figure((12, 8), dpi=100)
    panels = figure.subplots(
        2, 2, gridspec_kw={"left": 0.06, "right": 0.76, "top": 0.93, "bottom": 0.07}
    ).ravel()
    curves = metrics.curves
    _draw_curves(panels[0], metrics, RECALLS, curves.precision_by_recall, "recall", "precision")
    by_confidence = {"F1": curves.f1, "precision": curves.precision, "recall": curves.recall}
    for axes, (title, values) in zip(panels[1:], by_confidence.items(), strict=True):
        _draw_curves(axes, metrics, CONFIDENCES, values, "confidence", title)
        axes.axvline(metrics.best_confidence, color="black", linestyle=":", linewidth=1)
    if metrics.classes:
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="upper left",
            bbox_to_anchor=(0.77, 0.93),
            title="mAP50",
        )
    figure.suptitle(
        f"At IoU 0.5. F1 is best, {metrics.f1:.3f}, at confidence {metrics.best_confidence:g} (dotted)."
    )
    figure.savefig(folder / "val_curves.png", pil_kwargs=QUICK_PNG)


def _draw_curves(axes: Axes, metrics: Metrics, x: np.ndarray, rows: np.ndarray, across: str, up: str) -> None:
    if len(rows) > NAMED_CURVES:
        axes.plot(x, rows[:: len(rows) // 200 + 1].T, color="0.8", linewidth=0.6)
    else:
        for each, row in zip(metrics.classes, rows, strict=True):
            colour = "#" + bytes(class_colour(each.number)).hex()
            axes.plot(x, row, color=colour, linewidth=1.2, label=f"{each.map50:.3f}  {_literal(each.name)}")
    if len(rows):
        axes.plot(x, rows.mean(0), color="black", linewidth=2.2, label=f"{metrics.map50:.3f}  all classes")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)


def save_confusion(counts: np.ndarray, names: Sequence[str], confidence: float, folder: Path) -> None:
    """`confusion_matrix.png`, from counts of true class by predicted class with the background last."""
    involved = (counts.sum(0) + counts.sum(1))[:-1]
    shown = np.sort(np.argsort(-involved, kind="stable")[: min(np.count_nonzero(involved), MATRIX_CLASSES)])
    titles = [*(_literal(names[number]) for number in shown), "background"]
    chosen = np.ix_([*shown, -1], [*shown, -1])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[chosen]
    side = 5.5 + 0.2 * len(titles)
    figure = Figure((side + 0.5, side), dpi=100, layout="tight")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size = 10 if len(titles) <= 12 else 7
    for row, column in np.argwhere(counts[chosen]).tolist():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column, row, str(counts[chosen][row, column]), ha="center", va="center", color=colour, size=size
        )
    axes.set_xticks(range(len(titles)), titles, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(titles)), titles)
    part = f"; the {len(shown)} commonest classes" if len(shown) < np.count_nonzero(involved) else ""
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"Boxes at confidence {confidence:g} and IoU 0.5{part}\nShade: share of the row", size=11)
    figure.savefig(folder / "confusion_matrix.png", pil_kwargs=QUICK_PNG)


def save_sheets(
    split: Split, names: Sequence[str], detections: np.ndarray, confidence: float, folder: Path
) -> None:
    """`val_labels.jpg` and `val_predictions.jpg`: the same images, from all over the split."""
    chosen = np.unique(np.linspace(0, len(split) - 1, SHEET_IMAGES).astype(int))
    images = [read_image(split.images[index], LARGEST_TILE) for index in chosen]
    gains = LARGEST_TILE / split.sizes[chosen].max(1)
    sample = split.take(chosen).without_ignored()
    corners = label_rectangles(sample)
    corners[:, 2:] += corners[:, :2]
    boxes = np.split(corners * gains[sample.owners, None], sample.offsets[1:-1])
    draw_sheet(images, boxes, np.split(sample.classes, sample.offsets[1:-1]), names).save(
        folder / "val_labels.jpg", quality=90
    )
    confident = detections[detections[:, 5] > confidence]
    found = [confident[confident[:, 0] == index] for index in chosen]
    boxes = [rows[:, 1:5] * gain for rows, gain in zip(found, gains, strict=True)]
    sheet = draw_sheet(images, boxes, [rows[:, 6] for rows in found], names, [rows[:, 5] for rows in found])
    sheet.save(folder / "val_predictions.jpg", quality=90)


def _literal(name: str) -> str:
    return drawable(name).replace("$", r"\$")  # matplotlib reads what is between dollars as a formula

"""Draw assignment.png from the assigner's own answers: python docs/figures/assignment.py"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gridsight.assign import Targets, match, worst_ratio
from gridsight.assign.matching import CELL_STEPS

FITS, MISSES, LABEL = "#15803d", "#b91c1c", "#2563eb"
ANCHORS = torch.tensor([[30.0, 61], [62, 45], [59, 119]])
SIZE = torch.tensor([140.0, 36])


def draw_anchors(axes):
    for place, (anchor, ratio) in enumerate(zip(ANCHORS, worst_ratio(SIZE, ANCHORS), strict=True)):
        colour, centre = FITS if ratio < 4 else MISSES, torch.tensor([place * 160.0, 0])
        axes.add_patch(Rectangle(centre - SIZE / 2, *SIZE, color=LABEL, alpha=0.25, linewidth=0))
        axes.add_patch(Rectangle(centre - anchor / 2, *anchor, fill=False, color=colour, linewidth=2))
        verdict = f"ratio {ratio:.1f}: {'fits' if ratio < 4 else 'misses'}"
        axes.text(
            centre[0],
            -78,
            f"{anchor[0]:.0f} x {anchor[1]:.0f}\n{verdict}",
            ha="center",
            va="top",
            color=colour,
        )
    axes.set(
        xlim=(-85, 405),
        ylim=(-135, 105),
        title=f"1. By anchor: a {SIZE[0]:.0f} x {SIZE[1]:.0f} label against three anchors",
    )


def draw_cells(axes, x, y, title):
    label = torch.tensor([[0, 0, x / 8, y / 8, 1 / 8, 1 / 8]])
    matches = match(Targets.from_rows(label, 1, 1), torch.ones(1, 1, 2), ((8, 8),))
    sides = [side for side, taken in zip(CELL_STEPS, matches.taken[0, :, 0], strict=True) if taken]
    positives, by_cell = matches.positives(), {}
    for side, column, row in zip(sides, positives.column.tolist(), positives.row.tolist(), strict=True):
        by_cell.setdefault((column, row), []).append(side)
    for (column, row), names in by_cell.items():
        axes.add_patch(
            Rectangle((column, row), 1, 1, color=FITS, alpha=0.4 if "own" in names else 0.18, linewidth=0)
        )
        axes.text(column + 0.93, row + 0.95, "\n".join(names), ha="right", va="bottom", fontsize=9)
    axes.hlines(range(1, 5), 1, 4, color="#64748b", linewidth=1, clip_on=False)
    axes.vlines(range(1, 5), 1, 4, color="#64748b", linewidth=1, clip_on=False)
    axes.plot(x, y, "o", color=LABEL, markersize=8)
    axes.set(xlim=(1, 4), ylim=(4, 1), title=title)


if __name__ == "__main__":
    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplots(1, 4, width_ratios=(2.05, 1, 1, 1))
    draw_anchors(panels[0])
    draw_cells(panels[1], 2.75, 2.25, "2. By cell: three cells")
    draw_cells(panels[2], 2.5, 2.25, "Mid-cell in x: two")
    draw_cells(panels[3], 2.0, 2.25, "On a line: own cell twice")
    figure.get_layout_engine().set(wspace=0.06)
    for panel in panels:
        panel.set_aspect("equal")
        panel.axis("off")
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)

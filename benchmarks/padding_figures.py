"""Draw the figures of docs/padding.md from the package's own answers: python -m benchmarks.padding_figures"""

from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gridsight import padding

FOLDER = Path(__file__).parents[1] / "docs" / "figures"
INPUT, PAD, OUTPUT, INK = "#a9cdee", "#eeeeee", "#f6c48a", "#222222"


def canvas(width, height, scale=0.3):
    """Axes in units of one cell, with y growing downwards."""
    figure = Figure(figsize=(width * scale, height * scale))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return axes


def cell(axes, x, y, colour, text=""):
    axes.add_patch(Rectangle((x, y), 1, 1, facecolor=colour, edgecolor="#777777", linewidth=0.6))
    axes.text(x + 0.5, y + 0.55, text, ha="center", va="center", fontsize=9, color=INK)


def caption(axes, x, y, text, **style):
    axes.text(x, y, text, **{"va": "center", "fontsize": 10, "color": INK} | style)


def valid_and_same():
    axes = canvas(31, 10)
    for left, rule in ((0.7, "valid"), (14.7, "same")):
        plan = padding.plan(5, 3, rule=rule)
        border, count = plan.before[0], plan.output[0]
        top, side = 3.3 - border, 5 + 2 * border
        for row in range(side):
            for column in range(side):
                real = border <= min(row, column) and max(row, column) < 5 + border
                cell(axes, left + column, top + row, INPUT if real else PAD, "" if real else "0")
        x, y = left + side + 2, 5.8 - count / 2
        for row in range(count):
            for column in range(count):
                cell(axes, x + column, y + row, OUTPUT)
        for corner, size in (((left, top), 3), ((x, y), 1)):
            axes.add_patch(
                Rectangle(corner, size, size, fill=False, edgecolor="#b3261e", linewidth=2, zorder=3)
            )
        caption(axes, x - 1, 5.8, "→", ha="center", fontsize=14)
        caption(axes, left, 1, f"{rule}: 5x5 gives {count}x{count}", weight="bold")
    return axes


def three_meanings(size=6, kernel=3, stride=2):
    axes = canvas(27, 13.5)
    for number, rule in enumerate(("same", "centered", "keep")):
        plan, top = padding.plan(size, kernel, stride, rule=rule), 0.6 + 4.3 * number
        (before, after), left = plan.pads[0], 12.5 - plan.before[0]
        for place, value in enumerate([0] * before + list(range(1, size + 1)) + [0] * after):
            cell(axes, left + place, top, INPUT if value else PAD, str(value))
        for window in range(plan.output[0]):
            x = left + window * stride + kernel // 2
            cell(axes, x, top + 2.2, OUTPUT)
            for tap in range(kernel):
                axes.plot(
                    [x + 0.5, left + window * stride + tap + 0.5], [top + 2.2, top + 1], color=INK, lw=0.6
                )
        caption(axes, 0.7, top + 0.6, rule, weight="bold")
        caption(axes, 0.7, top + 1.7, f"{before} before, {after} after")
        caption(axes, 0.7, top + 2.7, f"{plan.output[0]} outputs")
    return axes


def fill_modes():
    axes = canvas(18, 7)
    for number, mode in enumerate(("constant", "reflect", "replicate", "circular")):
        top = 0.7 + 1.5 * number
        caption(axes, 0.7, top + 0.5, mode, weight="bold")
        for place, value in enumerate(padding.pad(torch.arange(1, 5), 4, mode).tolist()):
            cell(axes, 5.3 + place, top, INPUT if 4 <= place < 8 else PAD, str(value))
    return axes


def main(folder=FOLDER, suffix="svg"):
    with matplotlib.rc_context(
        {"svg.hashsalt": "gridsight"}
    ):  # so that the files change only with the picture
        for name, draw in (
            ("valid-same", valid_and_same),
            ("meanings", three_meanings),
            ("fill", fill_modes),
        ):
            draw().figure.savefig(
                folder / f"padding-{name}.{suffix}", metadata={"Date": None, "Creator": None}
            )


if __name__ == "__main__":
    main()

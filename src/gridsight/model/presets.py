"""The ten standard networks, by name."""

from pathlib import Path
from typing import Any

from gridsight.documents import read_yaml
from gridsight.errors import InputError
from gridsight.model.spec import ModelSpec

DEPTH_AND_WIDTH = {"n": (0.33, 0.25), "s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1.0, 1.0), "x": (1.33, 1.25)}
PRESETS = [f"yolov5{size}{suffix}" for suffix in ("", "6") for size in DEPTH_AND_WIDTH]

# Width and C3 repeats of each backbone stage, from stride 4 up; anchors in pixels, from stride 8 up.
STAGES = {
    "": [(128, 3), (256, 6), (512, 9), (1024, 3)],
    "6": [(128, 3), (256, 6), (512, 9), (768, 3), (1024, 3)],
}
ANCHORS = {
    "": [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
    "6": [
        [19, 27, 44, 40, 38, 94],
        [96, 68, 86, 152, 180, 137],
        [140, 301, 303, 264, 238, 542],
        [436, 615, 739, 380, 925, 792],
    ],
}


def load_spec(cfg: str | Path) -> ModelSpec:
    """Read `--cfg`: a model YAML, or a standard name as "n", "yolov5s6" or "yolov5m.yaml"."""
    path = Path(cfg)
    if path.is_file():
        return ModelSpec.from_config(read_yaml(path), path)
    # YOLOv5's own commands say `models/yolov5s.yaml`, which is not on disk outside its checkout.
    standard_place = path.parent.as_posix() in (".", "models", "models/hub")
    name = path.name.removesuffix(".yaml").removeprefix("yolov5")
    if not standard_place or f"yolov5{name}" not in PRESETS:
        raise InputError(f"--cfg {cfg}: no such file. Give a model YAML, or one of {', '.join(PRESETS)}.")
    return ModelSpec.from_config(_config(size=name[0], suffix=name[1:]), cfg)


def _config(size: str, suffix: str) -> dict[str, Any]:
    rows: list[list[Any]] = []

    def add(block: str, *arguments: Any, repeats: int = 1, sources: int | list[int] = -1) -> int:
        rows.append([sources, repeats, block, list(arguments)])
        return len(rows) - 1

    def merge(other: int, width: int) -> int:
        add("Concat", 1, sources=[-1, other])
        return add("C3", width, False, repeats=3)

    add("Conv", 64, 6, 2, 2)
    stages = []
    for width, repeats in STAGES[suffix]:
        add("Conv", width, 3, 2)
        stages.append((add("C3", width, repeats=repeats), width))
    backbone = add("SPPF", width, 5) + 1

    laterals = []
    for stage, width in reversed(stages[1:-1]):
        laterals.append(add("Conv", width, 1, 1))
        add("nn.Upsample", None, 2, "nearest")
        finest = merge(stage, width)

    levels = [finest]
    for _, next_width in stages[2:]:
        add("Conv", width, 3, 2)
        width = next_width
        levels.append(merge(laterals.pop(), width))
    add("Detect", "nc", "anchors", sources=levels)

    depth_multiple, width_multiple = DEPTH_AND_WIDTH[size]
    return {
        "nc": 80,
        "depth_multiple": depth_multiple,
        "width_multiple": width_multiple,
        "anchors": ANCHORS[suffix],
        "backbone": rows[:backbone],
        "head": rows[backbone:],
    }

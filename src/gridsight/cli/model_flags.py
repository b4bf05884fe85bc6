"""The flags that `predict`, `val` and `export` share."""

import argparse
from collections.abc import Callable
from typing import Any

AddArgument = Callable[..., Any]

RUNS_ITSELF = "An .onnx file runs in ONNX Runtime: leave the flag out."
NAMES_IN_WEIGHTS = "Class names come from the weights: leave the flag out."


class _OneFile(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, files: Any, *_: Any) -> None:
        if len(files) > 1:
            parser.exit(2, "gridsight: an ensemble is not supported. Give --weights one file.\n")
        namespace.weights = files[0]


def add_weights(add: AddArgument, kinds: str) -> None:
    add(
        "--weights",
        nargs="+",
        action=_OneFile,
        required=True,
        metavar="FILE",
        help=f"{kinds}, or a name such as yolov5s.pt",
    )


def add_size(add: AddArgument, one_number: bool = False) -> None:
    what = "the long side" if one_number else "one number, or height and width"
    add(
        "--imgsz",
        "--img",
        "--img-size",
        nargs=None if one_number else "+",
        type=int,
        metavar="PIXELS",
        help=f"{what} (default: the size it was trained at, else 640)",
    )


def add_thresholds(add: AddArgument, confidence: float, iou: float, max_det: int) -> None:
    add(
        "--conf-thres",
        "--conf",
        type=float,
        metavar="SCORE",
        help=f"keep scores above this (default: {confidence})",
    )
    add(
        "--iou-thres",
        "--iou",
        type=float,
        metavar="IOU",
        help=f"suppress overlaps above this (default: {iou})",
    )
    add("--max-det", type=int, metavar="N", help=f"detections an image, at most (default: {max_det})")


def add_running(add: AddArgument, batch_size: str) -> None:
    add("--augment", action="store_true", help="also look at a mirrored and two smaller views")
    add("--device", help="cpu or 0 (default: the first GPU, if there is one)")
    add("--half", action="store_true", help="half precision, on a GPU")
    add(
        "--batch-size",
        "--batch",
        type=int,
        metavar="N",
        help=f"images at once, at most (default: {batch_size})",
    )
    add("--workers", type=int, metavar="N", help="threads that decode images (default: by the cores)")


def add_run_folder(add: AddArgument, project: str) -> None:
    add("--save-txt", action="store_true", help="write YOLO label files")
    add("--save-conf", action="store_true", help="with the score as a sixth column")
    add("--project", metavar="FOLDER", help=f"default: {project}")
    add("--name", help="the run's folder in the project (default: exp, exp2, ...)")
    add("--exist-ok", action="store_true", help="write into a run of that name")

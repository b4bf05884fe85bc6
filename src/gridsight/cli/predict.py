"""`gridsight predict`."""

import argparse
import json

from gridsight.cli import model_flags
from gridsight.cli.flags import refuse

UNSUPPORTED = {
    "--view-img": "Open the saved pictures, or show each `draw()` of gridsight.load(weights).stream(source).",
    "--visualize": "gridsight.load(weights) is a torch module: put forward hooks on its layers.",
    "--update": "gridsight never changes weights. Its best.safetensors holds no optimiser to strip.",
    "--dnn": model_flags.RUNS_ITSELF,
    "--data": model_flags.NAMES_IN_WEIGHTS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument_group("what to detect").add_argument
    model_flags.add_weights(add, "a checkpoint, an .onnx file")
    add(
        "--source",
        nargs="+",
        required=True,
        help="images, videos, folders, globs, .txt lists, or a camera's number",
    )
    model_flags.add_size(add)
    model_flags.add_thresholds(add, 0.25, 0.45, 1000)
    add("--classes", nargs="+", metavar="CLASS", help="keep only these, by number or name")
    add("--agnostic-nms", action="store_true", help="boxes of different classes suppress each other too")
    add("--vid-stride", type=int, metavar="N", help="look at every Nth frame")

    add = parser.add_argument_group("how").add_argument
    add(
        "--tile",
        nargs="?",
        const=True,
        type=int,
        metavar="PIXELS",
        help="also look at overlapping tiles (default side: --img)",
    )
    add("--tile-overlap", type=float, metavar="SHARE", help="of a tile's side (default: 0.2)")
    model_flags.add_running(add, "16 on a GPU, else 1")

    add = parser.add_argument_group("what to keep").add_argument
    add("--json", action="store_true", default=False, help="print a line of JSON for each image")
    add("--nosave", action="store_true", help="write no pictures or videos")
    add("--save-csv", action="store_true", help="write predictions.csv")
    add("--save-crop", action="store_true", help="write each detection's part of the image")
    add("--save-format", type=int, choices=(0, 1), help="in label files: 0 centre and size, 1 corners")
    model_flags.add_run_folder(add, "runs/detect")
    add("--line-thickness", type=int, metavar="PIXELS", help="default: by the picture's size")
    add("--hide-labels", action="store_true", help="draw boxes only")
    add("--hide-conf", action="store_true", help="draw no scores")
    refuse(parser, UNSUPPORTED)


def run(args: argparse.Namespace) -> int:
    from gridsight.inference import Detections, predict

    options = vars(args)
    as_json = options.pop("json")

    def report(found: Detections) -> None:
        print(json.dumps(found.to_dict()) if as_json else found.summary(), flush=True)

    return 2 if predict(**options, each=report).unreadable else 0

"""`gridsight export`."""

import argparse

from gridsight.cli import model_flags
from gridsight.cli.flags import refuse

_CONVERT = "It is for a format that gridsight does not write. Convert the ONNX file with that format's tools."
UNSUPPORTED = {
    "--data": model_flags.NAMES_IN_WEIGHTS,
    "--int8": "Quantise the ONNX file, for example with onnxruntime.quantization.",
    "--per-tensor": "Quantise the ONNX file, for example with onnxruntime.quantization.",
    "--inplace": "An export never writes in place, so that it needs no ScatterND. Leave the flag out.",
    "--topk-all": "Use --nms with --max-det.",
    "--topk-per-class": "Use --nms with --max-det.",
    **dict.fromkeys(("--keras", "--optimize", "--mlmodel", "--cache", "--workspace", "--verbose"), _CONVERT),
}
WITHOUT_EFFECT = ("simplify", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument_group("what to write").add_argument
    model_flags.add_weights(add, "a checkpoint of gridsight or YOLOv5")
    add("--out", metavar="PATH", help="a file or a folder (default: beside the weights)")
    add("--include", nargs="+", metavar="FORMAT", help="onnx, torch or both (default: onnx)")
    model_flags.add_size(add)
    add("--batch-size", "--batch", type=int, metavar="N", help="default: 1")
    add("--dynamic", action="store_true", help="any batch, height and width")
    add("--half", action="store_true", help="half precision")
    add("--device", help="changes nothing: every export is made on the CPU")

    add = parser.add_argument_group("ONNX").add_argument
    add("--opset", type=int, metavar="N", help="11 or later (default: 17)")
    add("--pad", choices=("folded", "explicit"), help="in each Conv, or as Pad nodes (default: folded)")
    add("--simplify", action="store_true", help="changes nothing: the graph is written simplified")
    add("--nms", action="store_true", help="include suppression, with the settings below")
    model_flags.add_thresholds(add, 0.25, 0.45, 300)
    add("--agnostic-nms", action="store_true", help="boxes of different classes suppress each other too")
    refuse(parser, UNSUPPORTED)


def run(args: argparse.Namespace) -> None:
    from gridsight.exporting import export

    export(**{name: value for name, value in vars(args).items() if name not in WITHOUT_EFFECT})

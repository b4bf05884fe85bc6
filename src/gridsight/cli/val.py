"""`gridsight val`."""

import argparse
import json

from gridsight.cli import model_flags
from gridsight.cli.flags import refuse

UNSUPPORTED = {
    "--save-hybrid": "It inflates mAP. Use --save-txt, and join those files with the labels.",
    "--dnn": model_flags.RUNS_ITSELF,
}
OTHER_TASKS = {"speed": "Time `gridsight predict --nosave`.", "study": "Run val once for each --img."}


def _task(word: str) -> str:
    if word in OTHER_TASKS:
        raise argparse.ArgumentTypeError(f"{word} is not supported. {OTHER_TASKS[word]}")
    return word


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument_group("what to score").add_argument
    model_flags.add_weights(add, "a checkpoint, an .onnx file")
    add("--data", required=True, help="a data.yaml, a COCO JSON file, a data set's folder, or 'demo'")
    add("--task", type=_task, choices=("val", "test", "train"), help="the split (default: val)")
    add("--single-cls", action="store_true", help="treat all classes as one")
    add("--skip-bad", action="store_true", help="leave out faulty files, and list them")

    add = parser.add_argument_group("how").add_argument
    model_flags.add_size(add, one_number=True)
    model_flags.add_thresholds(add, 0.001, 0.6, 300)
    model_flags.add_running(add, "32")

    add = parser.add_argument_group("what to keep").add_argument
    add("--json", action="store_true", default=False, help="print the figures as one JSON object")
    add("--verbose", action="store_true", default=False, help="changes nothing: every class is always listed")
    add("--noplots", action="store_true", help="draw no pictures")
    add("--save-json", action="store_true", help="write COCO results, with the data set's own ids")
    model_flags.add_run_folder(add, "runs/val")
    refuse(parser, UNSUPPORTED)


def run(args: argparse.Namespace) -> None:
    from gridsight.validation import val

    metrics = val(**{name: value for name, value in vars(args).items() if name not in ("json", "verbose")})
    print(json.dumps(metrics.to_dict()) if args.json else metrics.table())

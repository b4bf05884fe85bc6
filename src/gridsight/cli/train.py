"""`gridsight train`."""

import argparse

from gridsight.cli.flags import refuse

_SEARCH = "Call gridsight.train(hyp={...}) from a search library such as Optuna."
_LOGGING = "Every epoch goes to results.csv, and to TensorBoard if it is installed."
UNSUPPORTED = {
    "--evolve": _SEARCH,
    "--evolve_population": _SEARCH,
    "--resume_evolve": _SEARCH,
    "--quad": "Use --multi-scale, or a larger --img.",
    "--image-weights": "List the rarer images more than once, or raise cls with --hyp.",
    "--bucket": "Copy the run's folder to the bucket afterwards.",
    "--entity": _LOGGING,
    "--upload_dataset": _LOGGING,
    "--bbox_interval": _LOGGING,
    "--artifact_alias": _LOGGING,
    "--ndjson-console": _LOGGING,
    "--ndjson-file": _LOGGING,
    "--local_rank": "Start the processes with torchrun, or use --device 0,1.",
    "--local-rank": "Start the processes with torchrun, or use --device 0,1.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Flags that are not given stay out, so that the defaults stand in one place and --resume can tell.
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument_group("what to train").add_argument
    add("--data", help="a data.yaml, a COCO JSON file, a data set's folder, or 'demo'")
    add("--weights", help="a checkpoint of gridsight or YOLOv5 to start from (default: from scratch)")
    add(
        "--cfg",
        help="a model YAML, or yolov5n, s, m, l, x, n6 ... x6 (default: that of --weights, or yolov5n)",
    )
    add("--padding", choices=("centered", "same"), help="'same' is TensorFlow's rule (default: the model's)")
    add("--single-cls", action="store_true", help="treat all classes as one")
    add("--skip-bad", action="store_true", help="leave out faulty files, and list them")
    add("--resume", nargs="?", const=True, metavar="RUN", help="go on with a run (default: the latest)")
    add("--allow-changed-data", action="store_true", help="resume even though the data has changed")

    add = parser.add_argument_group("how").add_argument
    add("--epochs", type=int, metavar="N", help="default: 100")
    add("--batch-size", "--batch", type=int, metavar="N", help="over all devices; -1 chooses (default: 16)")
    add("--imgsz", "--img", "--img-size", type=int, metavar="PIXELS", help="default: 640")
    add("--recipe", choices=("tuned", "yolov5"), help="'yolov5' is YOLOv5's own (default: tuned)")
    add(
        "--hyp",
        nargs="+",
        action="extend",
        metavar="FILE|KEY=VALUE",
        help="values that overrule the recipe's",
    )
    add("--optimizer", metavar="{SGD,Adam,AdamW,Muon}", help="default: the recipe's")
    add("--cos-lr", action="store_true", help="lower the rate along a cosine, not a line")
    add("--label-smoothing", type=float, metavar="E", help="default: 0")
    add("--freeze", nargs="+", type=int, metavar="N", help="freeze the first N layers, or those listed")
    add("--patience", type=int, metavar="N", help="stop after N epochs without gain; 0 never (default: 100)")
    add("--noautoanchor", action="store_true", help="keep the anchors even if they fit badly")
    add("--rect", action="store_true", help="batches of similar shape, without mosaic")
    add("--multi-scale", action="store_true", help="vary the size by up to a half")
    add("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group("where").add_argument
    add("--device", help="cpu, 0 or 0,1 (default: the first GPU, if there is one)")
    add("--sync-bn", action="store_true", help="batch norm over all devices")
    add("--workers", type=int, metavar="N", help="threads that decode images (default: the cores, up to 16)")
    add(
        "--cache",
        nargs="?",
        const="ram",
        choices=("gpu", "ram", "disk"),
        help="where images wait (default: by room)",
    )
    add("--kernels", choices=("auto", "plain", "triton"), help="see docs/kernels.md (default: auto)")

    add = parser.add_argument_group("what to keep").add_argument
    add("--project", metavar="FOLDER", help="default: runs/train")
    add("--name", help="the run's folder in the project (default: exp, exp2, ...)")
    add("--exist-ok", action="store_true", help="write over a run of that name")
    add("--noval", action="store_true", help="validate the last epoch only")
    add("--nosave", action="store_true", help="save at the start, at the end and on being stopped only")
    add("--noplots", action="store_true", help="draw no pictures")
    add("--save-period", type=int, metavar="N", help="also keep the weights of every Nth epoch")
    refuse(parser, UNSUPPORTED)


def run(args: argparse.Namespace) -> None:
    from gridsight.training import train

    train(**vars(args))

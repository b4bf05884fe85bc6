"""`gridsight audit`."""

import argparse
import json

from gridsight.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, help="a data YAML, a COCO JSON file, a folder, or demo")
    add("--task", default="train", choices=("train", "val", "test"), help="the split (default: train)")
    add(
        "--img", "--imgsz", "--img-size", type=int, default=640, help="training size in pixels (default: 640)"
    )
    add("--weights", help="take the anchors from this checkpoint")
    add("--cfg", help="take the anchors from this model YAML or standard name (default: yolov5n)")
    add("--hyp", nargs="+", action="extend", help="YAML files or KEY=VALUE words, such as anchor_t=3.5")
    add("--seed", type=int, default=0, help="for refitted anchors and the augmentation sample (default: 0)")
    add("--out", metavar="FILE.html", help="write the report, with its plot and picture browser")
    add("--json", action="store_true", help="print everything as JSON, in place of the summary")
    add("--strict", action="store_true", help="exit with 1 if there are any findings")


def run(args: argparse.Namespace) -> int:
    from gridsight.auditing import audit
    from gridsight.auditing.telling import terminal_summary

    result = audit(args.data, args.task, args.img, args.weights, args.cfg, args.hyp, args.seed, args.out)
    print(json.dumps(result.to_dict()) if args.json else terminal_summary(result), flush=True)
    if args.out:
        say(f"\nWrote {args.out}")
    elif not args.json:
        say("\nAdd --out report.html to see each label on its picture.")
    if args.strict and result.finding_count:
        say(f"gridsight: --strict allows no findings, and the audit made {result.finding_count:,}.")
        return 1
    return 0

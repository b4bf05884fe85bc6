"""`gridsight.audit`: from settings to an `Audit`."""

import os
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import torch
from torch import Tensor

from gridsight.auditing.advice import TrainFlags, advise
from gridsight.auditing.augmented import sample_augmentation
from gridsight.auditing.options import fitted_anchors, try_options
from gridsight.auditing.placement import Setup
from gridsight.auditing.result import Audit
from gridsight.auditing.tally import tally
from gridsight.console import say
from gridsight.data.augmentation import Augmentation
from gridsight.data.dataset import Dataset, check_task
from gridsight.data.findings import describe_faults
from gridsight.data.guard import refuse_inside
from gridsight.data.hyp import HypSource, read_hyp
from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.data.reading import identical_images, read_dataset
from gridsight.errors import InputError
from gridsight.keywords import short_names
from gridsight.model import Detector, ModelSpec, load_spec

DEFAULT_MODEL, DEFAULT_ANCHOR_T = "yolov5n", 4.0


@short_names
def audit(
    data: str | Path | Dataset,
    task: str = "train",
    imgsz: int = 640,
    weights: str | Path | None = None,
    cfg: str | Path | None = None,
    hyp: HypSource = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> Audit:
    """Run the trainer's assigner over a whole split, and find what will not train.

    Args:
        data: a data YAML, a COCO JSON file, a folder, "demo", or a `Dataset` that is already loaded.
        task: the split: "train", "val" or "test". A set without splits is audited whole.
        imgsz: the training size in pixels.
        weights, cfg: a checkpoint or a model to take the anchors from. Without either, yolov5n's.
        hyp: as for training. `anchor_t`, `anchors` and the augmentation's values matter here.
        seed: as for training. It decides the refitted anchors and the sample of augmented pictures.
        out: an HTML file to write the report to.
    """
    _check(task, imgsz, seed, out)
    values = read_hyp(hyp)
    spec, anchors = _model(weights, cfg, round(values.get("anchors", 0)))
    size = -(-int(imgsz) // spec.size_multiple) * spec.size_multiple
    if size != imgsz:
        say(f"--img must be a multiple of {spec.size_multiple} for this model, so it is {size}.")
    dataset = data if isinstance(data, Dataset) else read_dataset(data, strict=False)
    if out is not None:
        refuse_inside(dataset, out, "--out")
    faults = [finding for finding in dataset.findings if finding.is_fault]
    if faults and dataset.has_splits and task not in dataset.splits:
        raise InputError(
            "\n".join([f"{dataset.source} has no usable {task} split:", *describe_faults(faults)])
        )
    whole = dataset.split(task)
    split = whole.without_ignored() if whole.ignored.any() else whole

    model = os.path.basename(weights or cfg or DEFAULT_MODEL)
    setup = Setup(anchors, tuple(spec.strides), size, values.get("anchor_t", DEFAULT_ANCHOR_T))
    if spec.placeholder_anchors and len(split.classes):
        # The model gives only their number, so training starts by fitting them.
        setup = replace(setup, anchors=fitted_anchors(split, setup, seed))
        model += " (fitted to the labels)"
    options, leaks = try_options(split, setup, spec.size_multiple, seed), identical_images(dataset)
    source = os.path.expanduser(dataset.source if isinstance(data, Dataset) else data)
    model_flags = ("--weights", str(weights)) if weights else ("--cfg", str(cfg)) if cfg else ()
    flags = TrainFlags(source, size, model_flags, values, seed)
    blocking = [fault for fault in faults if fault.split != "test"]  # training does not read that split
    by_label, by_anchor = tally(split, setup)
    result = Audit(
        dataset=dataset,
        split=split,
        ignored=int(whole.ignored.sum()),
        model=model,
        setup=setup,
        by_label=by_label,
        by_anchor=by_anchor,
        augmented=sample_augmentation(split, setup, Augmentation.from_hyp(values), seed),
        options=options,
        leaks=leaks,
        advice=advise(len(split.classes), setup, options, flags, blocking, len(leaks)),
    )
    if out is not None:
        from gridsight.auditing.page import write_page  # training imports this package, and needs no Jinja

        write_page(result, Path(out))
    return result


def _check(task: str, imgsz: int, seed: int, out: str | Path | None) -> None:
    check_task(task)
    if not isinstance(imgsz, Integral) or not 0 < imgsz <= MAX_IMAGE_SIZE:
        raise InputError(f"--img is {imgsz!r}; it must be a whole number from 1 to {MAX_IMAGE_SIZE:,}.")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"--seed is {seed!r}; it must be a whole number, 0 or more.")
    # The suffix also keeps a slip of the hand from replacing a data.yaml or a checkpoint.
    if out is not None and (Path(out).suffix.lower() not in (".html", ".htm") or Path(out).is_dir()):
        raise InputError(f"--out is {out}; it must name an HTML file, such as report.html.")


def _model(weights: str | Path | None, cfg: str | Path | None, per_level: int) -> tuple[ModelSpec, Tensor]:
    """The network, and its anchors `[L, A, 2]` in pixels. `per_level` asks for so many new ones, unless 0."""
    if weights and cfg:
        raise InputError("Give --weights or --cfg, not both: the audit takes its anchors from one of them.")
    if weights:
        from gridsight.checkpoint import read_checkpoint

        checkpoint = read_checkpoint(weights)
        if not per_level:
            anchors = checkpoint.build(Detector, weights).head.pixel_anchors
            return replace(checkpoint.spec, placeholder_anchors=False), anchors
    spec = checkpoint.spec if weights else load_spec(cfg or DEFAULT_MODEL)
    spec = spec.changed(anchors=per_level) if per_level else spec
    return spec, torch.tensor(spec.anchors)

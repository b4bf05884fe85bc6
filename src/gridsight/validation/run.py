"""`gridsight val` as a function."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gridsight.console import say
from gridsight.data.dataset import Dataset
from gridsight.data.guard import refuse_inside
from gridsight.data.reading import read_dataset
from gridsight.errors import InputError
from gridsight.files import new_run_folder
from gridsight.inference import load
from gridsight.inference.sizes import input_size
from gridsight.inference.suppression import VALIDATION
from gridsight.keywords import short_names
from gridsight.padding.amounts import whole_number
from gridsight.validation.metrics import Metrics
from gridsight.validation.results import write_coco_results, write_label_files
from gridsight.validation.validator import Validator


@short_names
def val(
    weights: str | Path,
    data: str | Path,
    *,
    task: str = "val",
    imgsz: int | None = None,
    batch_size: int = 32,
    conf_thres: float = VALIDATION.confidence,
    iou_thres: float = VALIDATION.iou,
    max_det: int = VALIDATION.max_det,
    single_cls: bool = False,
    skip_bad: bool = False,
    augment: bool = False,
    half: bool = False,
    device: Any = None,
    workers: int | None = None,
    save_json: bool = False,
    save_txt: bool = False,
    save_conf: bool = False,
    noplots: bool = False,
    project: str | Path = "runs/val",
    name: str = "exp",
    exist_ok: bool = False,
) -> Metrics:
    """Score a checkpoint or an ONNX file. Keywords are the command's flags; see docs/validate.md."""
    suppression = replace(VALIDATION, confidence=conf_thres, iou=iou_thres, max_det=max_det)
    whole_number("--batch-size", batch_size, least=1)
    model = load(weights, device)
    engine = model.engine(half, augment)
    size = max(input_size(imgsz, model.image_size, engine.size_multiple, engine.fixed_shape))
    dataset = _read_data(data, task, model.holdout, skip_bad)
    saves = save_json or save_txt or not noplots
    if saves:
        for place in (Path(project) / name, Path(project) / name / "labels"):
            refuse_inside(dataset, place, "--project")
    dataset = dataset.single_class() if single_cls else dataset.aligned_to(model.names)
    validator = Validator(
        dataset,
        task,
        image_size=size,
        size_multiple=engine.size_multiple,
        device=engine.device,
        batch_size=batch_size,
        suppression=suppression,
        single_class=single_cls,
        fixed_shape=engine.fixed_shape,
        workers=workers,
    )
    folder = new_run_folder(project, name, exist_ok) if saves else None
    say(f"Validating {len(validator.split):,} images at {size} px on {engine.device}.")
    if engine.fixed_shape:
        say(
            "This file's input size is fixed, which pads images otherwise than a checkpoint and may cost mAP."
        )
    if conf_thres > VALIDATION.confidence:
        say(f"--conf-thres {conf_thres} cuts the curves short, so mAP reads lower than at the usual 0.001.")
    detections = validator.run(engine, show_progress=True)
    metrics = validator.score(detections)
    if folder:
        if save_json:
            results = folder / f"{Path(weights).stem}_predictions.json"
            write_coco_results(detections, validator.split, dataset.category_ids, results)
        if save_txt:
            write_label_files(detections, validator.split, folder / "labels", save_conf)
        if not noplots:
            validator.save_plots(detections, metrics, folder)
        say(f"Results are in {folder}")
    return replace(metrics, folder=folder)


def _read_data(data: str | Path, task: str, holdout: Any, skip_bad: bool) -> Dataset:
    """The data set. If training had to hold images out for validation, the same ones are held out again."""
    repeats_holdout = holdout is not None and task in ("train", "val")
    dataset = read_dataset(data, ("train", "val") if repeats_holdout else (task,), skip_bad)
    if repeats_holdout and "val" not in dataset.splits:
        match holdout:
            case {"seed": int(seed), "share": float(share)}:
                everything = (
                    "" if dataset.has_splits else " For other images than training's, --task test scores all."
                )
                say(f"No validation split: holding out {share:.0%}, as training did.{everything}")
                dataset = dataset.with_holdout(seed, share)
            case _:
                raise InputError("The weights' record of their held-out images is damaged. Use --task test.")
    elif not dataset.has_splits:
        say(f"{data} has no splits: scoring all its images. Any that the model trained on flatter it.")
    say("\n".join(dataset.summary()))
    if dataset.split(task).ignored.all():
        raise InputError(
            f"{data}: the {task} split has no labels to score against. Check where its label files are."
        )
    return dataset

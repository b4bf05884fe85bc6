"""Prediction beside the reference's, with file reading and suppression counted, on 640 x 480 JPEGs."""

import os
import shutil
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import gridsight
from benchmarks.harness import Row, alternate
from benchmarks.jobs import compare, random_weights
from benchmarks.side_by_side import rows_of, serve

INPUTS = "GRIDSIGHT_BENCHMARK_SHARED"  # tells the peers' interpreter where the shared folder is


def run(bench):
    os.environ[INPUTS] = str(bench.shared)
    yield from rows_of(bench, "benchmarks.predict", measure)
    on_gpu = bench.device != "cpu"
    count = 1000 if on_gpu else 48
    folder, weights = _inputs(bench.scratch / "predict", count)
    flags = ["--source", folder, "--device", bench.device, "--project", bench.scratch / "detect"]
    rounds = range(3 if bench.full else 1)
    ours, peer = {weights: []} if on_gpu else {weights: [], gridsight.export(weights, dynamic=True): []}, []
    for _ in rounds:
        for file, seconds in ours.items():
            seconds.append(bench.gridsight("predict", "--weights", file, *flags).seconds)
        if bench.reference:
            peer.append(bench.peer("detect.py", "--weights", weights, *flags).seconds)
    for file, seconds in ours.items():
        work = f"predict {count} images, {file.suffix}, whole command"
        yield Row(work, seconds, peer, "the reference, .pt", "pictures saved")
    cases = {"yolov5n, 1 image, 320 px": (weights, 1, 320)}
    if bench.full:
        cases["yolov5n, 48 images, 1280 px"] = weights, 48, 1280
        cases["yolov5x, 4 images, 1280 px"] = random_weights(bench, "x", 80), 4, 1280
    for work, (file, count, side) in cases.items():
        options = {
            "weights": file,
            "source": _inputs(bench.scratch / f"predict-{count}", count)[0],
            "imgsz": side,
        }
        options |= {"device": bench.device, "project": bench.scratch / "detect"}
        yield from compare(bench, "predict", work, options)


def measure(device, full, with_reference):
    """Without start-up: one image through the Python interface, then a folder."""
    on_gpu = device.type == "cuda"
    count = 1000 if on_gpu else 16
    with tempfile.TemporaryDirectory() as scratch:
        folder, weights = _inputs(Path(scratch), count)
        files = {"PyTorch": weights}
        if not on_gpu:
            files["ONNX, dynamic"] = gridsight.export(weights, Path(scratch) / "dynamic.onnx", dynamic=True)
            files["ONNX, 640 x 640"] = gridsight.export(weights)
        ours = {name: gridsight.load(file, device).predict for name, file in files.items()}
        peers = {}
        if with_reference:
            peers["the reference, PyTorch"] = _reference(weights, device)
            if not on_gpu:
                peers["the reference, ONNX 640 x 640"] = _reference(files["ONNX, 640 x 640"], device)
        cases = {"one image": (min(folder.iterdir()), 50 if on_gpu else 10), f"{count} images": (folder, 1)}
        rows = []
        for work, (source, calls) in cases.items():
            functions = [partial(function, source) for function in (ours | peers).values()]
            timings = dict(zip(ours | peers, alternate(*functions, rounds=7, calls=calls), strict=True))
            pairs = [(name, "the reference, PyTorch") for name in ours]
            pairs += [("ONNX, 640 x 640", name) for name in peers if "ONNX" in name]
            rows += [
                Row(f"predict {work}, {name}", timings[name], timings.get(peer, []), peer, "in Python")
                for name, peer in pairs
            ]
        return rows


def _reference(weights, device):
    """detect.py's own loop, with its model loaded only once and nothing saved."""
    from unittest.mock import patch

    import detect

    model = detect.DetectMultiBackend(str(weights), device=device)
    model.warmup = lambda **_: None

    def predict(source):
        with patch.multiple(
            detect, DetectMultiBackend=lambda *_, **__: model, select_device=lambda _: device
        ):
            detect.run(weights, source, nosave=True, project=weights.parent, exist_ok=True)

    return predict


def _inputs(scratch, count):
    """A folder of `count` pictures, and a copy of the weights."""
    shared, folder = Path(os.environ[INPUTS]), scratch / "images"
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(islice(cycle(sorted(shared.glob("data/bccd/JPEGImages/*.jpg"))), count)):
        shutil.copyfile(image, folder / f"{number:04}.jpg")
    return folder, shutil.copyfile(shared / "weights" / "yolov5n.pt", scratch / "yolov5n.pt")


if __name__ == "__main__":
    serve(measure)

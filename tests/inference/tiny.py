"""Small networks, pictures and videos for the tests of checkpoints, prediction, validation and export."""

import cv2
import numpy as np
import torch
from torch import nn

from gridsight.checkpoint import Checkpoint, write_checkpoint
from gridsight.inference.torch_model import Model
from gridsight.model import ModelSpec

NAMES = ["cat", "dog", "owl"]
ANCHORS = [[10, 13, 16, 30], [30, 61, 40, 25]]
NECK = [
    [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
    [[-1, 3], 1, "Concat", [1]],
    [-1, 1, "C3", [16, False]],
    [[8, 5], 1, "Detect", ["nc", "anchors"]],
]
CURRENT = [
    [-1, 1, "Conv", [8, 6, 2, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 2, "C3", [16]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "SPPF", [16, 5]],
]
OLDER = [
    [-1, 1, "Focus", [8, 3]],
    [-1, 1, "DWConv", [16, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "BottleneckCSP", [16]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "SPP", [16, [3, 5]]],
]


def tiny_config(**changes):
    return {"nc": 3, "anchors": ANCHORS, "backbone": CURRENT, "head": NECK} | changes


def tiny_model(names=NAMES, **changes):
    """Untrained, but with statistics that fit its input, so that its scores vary with the picture."""
    torch.manual_seed(0)
    model = Model(ModelSpec.from_config(tiny_config(nc=len(names), **changes), "test"), names)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                module.bias.normal_(0, 0.2)
        for weight, bias in model.head.weights():
            weight[:, 4:] *= 3
            bias[:, 4], bias[:, 5:] = -2.5, 0.5
        pictures = torch.from_numpy(np.stack([picture(seed, 64, 64) for seed in range(4)]))
        model.train()(pictures.permute(0, 3, 1, 2) / 255)
    model.image_size = 64
    return model.eval()


def save(model, path, training=None):
    write_checkpoint(Checkpoint(model.spec, model.names, model.state_dict(), 64, training), path)
    return path


def picture(seed, height=48, width=64):
    patches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(patches, (width, height), interpolation=cv2.INTER_CUBIC)


def write_picture(path, seed=0, height=48, width=64):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, picture(seed, height, width)[..., ::-1])[1])
    return path


def write_video(path, frames):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (64, 48))
    for seed in range(frames):
        video.write(picture(seed))
    video.release()
    return path


class BrightSpots:
    """An engine that finds red and green rectangles exactly, as classes 0 and 1."""

    size_multiple, fixed_shape, device = 32, None, "cpu"

    def __init__(self, on_gpu=False):
        self.on_gpu, self.shapes = on_gpu, []

    def detect(self, images, suppression):
        self.shapes.append(tuple(images.shape[:3]))
        return [self._spots(np.asarray(image)) for image in images]

    def _spots(self, image):
        rows = []
        for number in (0, 1):
            spots = cv2.connectedComponentsWithStats((image[..., number] > 127).astype(np.uint8))[2][1:]
            rows += [[x, y, x + w, y + h, 0.9, number] for x, y, w, h, _ in spots]
        return np.array(rows, np.float32).reshape(-1, 6)


def spots(height, width, boxes):
    """A black picture with a rectangle for each (x1, y1, x2, y2, class)."""
    image = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2, number in boxes:
        image[y1:y2, x1:x2, number] = 255
    return image

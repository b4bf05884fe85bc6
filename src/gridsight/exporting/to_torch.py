"""Building a detector's `torch.export` program, and checking it."""

import copy
import io

import torch
from torch.export import Dim

from gridsight.data.images import MAX_IMAGE_SIZE
from gridsight.exporting.checking import Trial, require_close
from gridsight.exporting.settings import ExportSettings
from gridsight.inference.torch_model import Model


def program_bytes(model: Model, settings: ExportSettings, trials: list[Trial]) -> bytes:
    """The content of a `.pt2` file, which was loaded again and run."""
    dtype = torch.float16 if settings.half else torch.float32
    network = copy.deepcopy(model).fold_batch_norm().to(dtype).requires_grad_(False)
    network.head.anchors = model.head.anchors.clone()
    example, shapes = (settings.batch, 3, *settings.size), None
    if settings.dynamic:
        step = model.spec.size_multiple
        rows, columns = (Dim(name, min=1, max=MAX_IMAGE_SIZE // step) for name in ("rows", "columns"))
        # A size of 1 in the example would be taken for fixed.
        example, shapes = (
            (2, 3, 3 * step, 4 * step),
            [{0: Dim("batch", min=1), 2: step * rows, 3: step * columns}],
        )
    program = torch.export.export(network, (torch.zeros(example, dtype=dtype),), dynamic_shapes=shapes)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=settings.metadata(model))
    content = buffer.getvalue()
    loaded = torch.export.load(io.BytesIO(content)).module()
    for images, expected in trials:
        require_close(loaded(torch.from_numpy(images).to(dtype)).numpy(), expected, settings.half)
    return content

"""Checks of the padding package that are too long for the test suite, or need JAX.

    python -m benchmarks.padding_checks layers [--count 1000]
    python -m benchmarks.padding_checks graphs [--count 10000]

Each stops with an error at the first difference.
"""

import argparse
import random
from collections import Counter

import numpy as np
import torch

from benchmarks.padding_graphs import check_onnx_graph, check_torch_graph
from gridsight import padding

JAX_RULES = {"same": "SAME", "same_lower": "SAME_LOWER", "valid": "VALID"}


def check_layer(seed):
    """One random layer against JAX, in double precision. Returns its kind."""
    import jax
    from jax import lax

    jax.config.update("jax_enable_x64", True)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind, axes = rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AvgPool"]), rng.randint(1, 3)
    rule = rng.choice(["same", "same", "same_lower", "valid"])
    kernel, stride, dilation = (
        [rng.randint(1, top) for _ in range(axes)] for top in (5, 4, 1 if kind == "AvgPool" else 3)
    )
    least = [d * (k - 1) * (rule == "valid") for k, d in zip(kernel, dilation, strict=True)]
    x = torch.randn(2, 4, *(n + rng.randint(1, 12) for n in least), dtype=torch.double)
    make, groups = getattr(padding, f"{kind}{axes}d"), rng.choice([1, 2])

    def convolve(array):
        weight = layer.weight.detach().numpy()
        return lax.conv_general_dilated(array, weight, stride, JAX_RULES[rule], None, dilation, None, groups)

    def pool(array, start, combine):
        sizes = [(1, 1, *each) for each in (kernel, stride, dilation)]
        return lax.reduce_window(array, start, combine, sizes[0], sizes[1], JAX_RULES[rule], None, sizes[2])

    if kind == "Conv":
        layer = make(4, 6, kernel, stride, rule, dilation, groups, bias=False).double()
        got, expected = layer(x), convolve(x.numpy())
    elif kind == "ConvTranspose":  # TensorFlow defines it as this gradient
        layer = make(6, 4, kernel, stride, rule, 0, groups, False, dilation).double()
        output, gradient = jax.vjp(convolve, x.numpy())
        y = torch.randn(output.shape, dtype=torch.double)
        got, (expected,) = layer(y, x.shape), gradient(y.numpy())
    elif kind == "MaxPool":
        got, expected = make(kernel, stride, rule, dilation)(x), pool(x.numpy(), -np.inf, lax.max)
    else:
        got = make(kernel, stride, rule)(x)
        expected = pool(x.numpy(), 0.0, lax.add) / pool(np.ones(x.shape), 0.0, lax.add)
    np.testing.assert_allclose(
        got.detach().numpy(), expected, atol=1e-12, err_msg=f"seed {seed}", strict=True
    )
    if seed % 100 == 99:
        jax.clear_caches()
    return kind


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=("layers", "graphs"))
    parser.add_argument("--count", type=int)
    args = parser.parse_args()
    if args.check == "layers":
        kinds = Counter(map(check_layer, range(args.count or 1_000)))
        print(f"{kinds.total():,} layers equal JAX's: {dict(kinds)}")
        return
    count = (args.count or 10_000) // 2
    for name, check in (("ONNX", check_onnx_graph), ("PyTorch", check_torch_graph)):
        outcomes = sum(map(check, range(count)), Counter())
        print(f"{count:,} {name} graphs keep their outputs: {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()

"""Random loop nests, of forms that the fuser never builds, under each heuristic. Eager torch runs the same nests.

For more seeds: UOPC_TEST_NESTS=300 pytest tests/torch_backend/kernel/test_kernel_fuzzed.py
"""

import contextlib
import os
import random
import shutil

import pytest
import torch

import uopc.kernel as uk
from tests.codegen.targets.gpu.emulation import emulate_gpu

INPUT_SIZE = 70  # The side length of the square input, and the maximum loop extent.
EXTENTS = [1, 2, 5, 16, 33, INPUT_SIZE]


def generate_expression(rng, loops, depth):
    """Return a random tree of tuples over the loops 0 to `loops` - 1. A reduction opens the next loop."""
    kind = rng.choice(["load", "get"] if depth == 0 else ["load", "+", "*", "sum", "sum", "dot", "max"])
    if kind in ("load", "get"):
        return kind, *(max(rng.randrange(loops + 1), rng.randrange(loops + 1)) - 1 for _ in range(2))
    if kind in ("+", "*") or loops > 3:
        return rng.choice("+*"), generate_expression(rng, loops, depth - 1), generate_expression(rng, loops, depth - 1)
    bounding_loop = rng.randrange(loops) if loops and rng.random() < 0.2 else None
    terms = [generate_expression(rng, loops + 1, depth - 1) for _ in range(1 + (kind == "dot"))]
    return kind, rng.choice(EXTENTS[: 6 - loops]), bounding_loop, ("*", *terms) if kind == "dot" else terms[0]


def evaluate_in_kernel(tree, x, index):
    match tree:
        case "load", i, j:
            return x[(*index, 0)[i], (*index, 0)[j]]
        case "get", i, j:
            return x.get((*index, 0)[i] - 1, 2 * (*index, 0)[j], default=1)
        case "+" | "*" as symbol, a, b:
            a, b = evaluate_in_kernel(a, x, index), evaluate_in_kernel(b, x, index)
            return a + b if symbol == "+" else a * b
    kind, extent, bounding_loop, term = tree
    loop = uk.range(extent if bounding_loop is None else uk.minimum(index[bounding_loop] + 1, extent))
    return getattr(uk, kind)(evaluate_in_kernel(term, x, (*index, k)) for k in loop)


def evaluate_in_torch(tree, x, index):
    """Evaluate `tree` in eager. Each loop variable has a separate dimension, and the first loop's is last."""
    match tree:
        case "load", i, j:
            return x[(*index, 0)[i], (*index, 0)[j]]
        case "get", i, j:
            return torch.nn.functional.pad(x, (0, INPUT_SIZE, 1, 0), value=1)[(*index, 0)[i], 2 * (*index, 0)[j]]
        case "+" | "*" as symbol, a, b:
            a, b = evaluate_in_torch(a, x, index), evaluate_in_torch(b, x, index)
            return a + b if symbol == "+" else a * b
    kind, extent, bounding_loop, term = tree
    k = torch.arange(extent).view(-1, *[1] * len(index))
    terms = evaluate_in_torch(term, x, (*index, k)).where(
        k <= (extent if bounding_loop is None else index[bounding_loop]), -1e30 * (kind == "max")
    )
    return terms.amax(0) if kind == "max" else terms.sum(0)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("UOPC_TEST_NESTS", "8"))))
def test_a_random_nest(seed, target):
    if target != "cpu" and not shutil.which("g++"):
        pytest.skip("the emulation needs g++")
    rng = random.Random(seed)
    shapes = [[rng.choice(EXTENTS) for _ in range(rng.randrange(3))] for _ in range(rng.choice([1, 1, 2]))]
    trees = [generate_expression(rng, len(shape), 3) for shape in shapes]

    def fill_output(x, output, tree, index=()):
        if len(index) == output.ndim:
            output[index] = evaluate_in_kernel(tree, x, index)
        else:
            for i in uk.range(output.shape[len(index)]):
                fill_output(x, output, tree, (*index, i))

    def trace_body(x, *outputs):
        for output, tree in zip(outputs, trees, strict=True):
            fill_output(x, output, tree)

    x = torch.randint(
        -2, 3, (INPUT_SIZE, INPUT_SIZE), generator=torch.Generator().manual_seed(seed)
    ).double()  # Sums are exact.
    with contextlib.nullcontext() if target == "cpu" else emulate_gpu(target):
        results = uk.define(trace_body, out=lambda x: [x.new_empty(shape) for shape in shapes])(x)
    for result, shape, tree in zip(results if len(shapes) > 1 else [results], shapes, trees, strict=True):
        index = [torch.arange(extent).view(-1, *[1] * dim) for dim, extent in enumerate(shape)]
        expected = evaluate_in_torch(tree, x, index).expand(shape[::-1])
        assert torch.equal(result, expected.T if len(shape) == 2 else expected), tree

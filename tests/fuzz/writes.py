"""Random series of writes through views, to inputs and to intermediates, with reads and copies between them.

Small integer operands make every result exact.
"""

import contextlib
import random
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func

from uopc.lowering.passes.decompositions import get_decomposition_table
from uopc.lowering.rules import scatter, view_scatter
from uopc.options import Options

from .engines import GuardPages, compile_interpreted

VIEWS = (
    *(
        "[{k}]",
        "[{k}:]",
        "[:-1]",
        "[::2]",
        "[:, {k}]",
        "[..., 1:4]",
        "[-1]",
        "[..., -2:]",
        ".transpose(0, -1)",
        "[None]",
    ),
    *(".view(-1)", ".view(-1, 2)", ".unbind()[{k}]", ".chunk(2, -1)[1]", ".diagonal()", ".flatten(0, 1)"),
)
# `t` is the view to mutate, `o` another tensor of its shape, and `ids` are indices along its first dimension.
STEPS = (
    *("t += 1", "t.mul_(-1)", "t.copy_(o)", "t.zero_()", "t[ids] = o[:2]", "t[ids] += o[:2]", "t[1] = t[0]"),
    *("t.index_add_(0, ids, o[:2])", "t.index_copy_(0, ids, o[:2])", "t.index_fill_(0, ids, 3)", "t[0] += t[1]"),
    *("t[1:] = t[:-1].clone()", "t.index_reduce_(0, ids, o[:2], 'amax', include_self=False)", "t.put_(ids, ids.to(t))"),
    *("t.masked_scatter_(o > 0, o)", "t.scatter_(0, (o > 0).long()[:1], 5)", "write_row(t, o[0])"),
    *("pool.append(t.index_put((ids,), o[:2]))", "pool.append(t.select_scatter(o[0], 0, 1))", "pool.append(t * 2)"),
    *("pool.append(t.slice_scatter(t[:1], 0, 1, 2))", "t.copy_(t.index_fill(0, ids, 2))", "pool.append(t.clone())"),
    *("outputs.append(t + 1)", "outputs.append(t.sum(0))", "outputs.append(t.sort(0).values)", "outputs.append(t)"),
)


@torch.library.custom_op("uopc_fuzz::write_row", mutates_args=["table"])
def write_row(table: torch.Tensor, row: torch.Tensor) -> None:
    table[1] += row


def create_other(t):
    return (torch.arange(t.numel()).view(t.shape) % 5 - 2).to(t.dtype)


def build_function(lines):
    scope = {"create_other": create_other, "write_row": write_row}
    body = ("pool, outputs = [a, b, a + b], []", *lines, "return *outputs, pool[-1]")
    exec("\n    ".join(("def program(a, b, ids):", *body)), scope)
    return scope["program"]


def create_inputs(dtype):
    torch.manual_seed(0)
    return (
        torch.randint(-3, 4, (4, 6, 8)).to(dtype),
        torch.randint(-3, 4, (8, 6, 4)).to(dtype).permute(2, 1, 0),
        torch.tensor([1, 0]),
    )


def run_seed(seed):
    rng, lines = random.Random(seed), []
    dtype, length = rng.choice((torch.float32, torch.float32, torch.bfloat16)), rng.randint(2, 9)
    preferred_index = rng.randrange(3)
    while len(lines) < length:
        views = "".join(rng.choices(VIEWS, k=rng.randrange(4))).format(k=rng.randrange(3))
        pool_index = rng.choice((preferred_index, preferred_index, -1, rng.randrange(3)))
        line = f"t = pool[{pool_index}]{views}; o = create_other(t); {rng.choice(STEPS)}"
        with contextlib.suppress(RuntimeError, IndexError):
            build_function([*lines, line])(*create_inputs(dtype))
            lines.append(line)
    engine = GuardPages(at_end=True).compile_graph if seed % 8 == 0 else compile_interpreted

    def run_program(compiler):
        function, values = build_function(lines), create_inputs(dtype)
        if compiler:
            settings = {"decompositions": get_decomposition_table(), "keep_inference_input_mutations": True}
            function = aot_function(function, lambda graph, _: make_boxed_func(compiler(graph)), **settings)
        return function(*values), values

    try:
        torch.testing.assert_close(
            run_program(lambda graph: graph.forward), expected := run_program(None), rtol=0, atol=0
        )
    except Exception:  # Torch's own tracing fails or is wrong.
        return "torch's tracing differs from eager"
    with (
        mock.patch.object(view_scatter, "MIN_PARTIAL_WRITE_ELEMENTS", 0),
        mock.patch.object(scatter, "MIN_PARTIAL_WRITE_ELEMENTS", 0),
    ):
        actual = run_program(lambda graph: engine(graph, Options()).module.forward)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda details: f"{lines}\n{details}")
    return "passed"

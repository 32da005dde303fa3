"""Measure how compile time grows with graph size: `python -m benchmarks.scaling`.

Graphs are built directly, since torch takes far longer to trace 20,000 nodes than uopc takes to compile them.
Growth is linear where the time per node is constant.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from uopc.compiler import compile_graph
from uopc.options import Options

aten = torch.ops.aten
WIDTH = 32


class GraphBuilder:
    """Builds an aten graph in which each node holds its real value, where AOTAutograd would put a fake one."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.inputs: list[torch.Tensor] = []

    def add_input(self) -> Node:
        self.inputs.append(torch.rand(WIDTH, WIDTH))
        node = self.graph.placeholder(f"x{len(self.inputs)}")
        node.meta["val"] = self.inputs[-1].clone()
        return node

    def __call__(self, operator: Any, *args: Any) -> Node:
        node = self.graph.call_function(operator, args)
        node.meta["val"] = operator(*torch.fx.node.map_arg(args, lambda source: source.meta["val"]))
        return node


def build_chain(op: GraphBuilder, node_count: int) -> list[Node]:
    x = op.add_input()
    for _ in range(node_count // 2):
        x = op(aten.add.Tensor, op(aten.mul.Tensor, x, 0.5), 1)
    return [x]


def build_layers(op: GraphBuilder, node_count: int) -> list[Node]:
    x, weights = op.add_input(), [op.add_input() for _ in range(node_count // 5)]
    for weight in weights:
        update = op(aten.tanh.default, op(aten.mm.default, x, weight))
        x = op(aten._softmax.default, op(aten.add.Tensor, x, update), 1, False)
    return [x]


def build_views(op: GraphBuilder, node_count: int) -> list[Node]:
    x = op(aten.sin.default, op.add_input())
    for _ in range(node_count):
        x = op(aten.t.default, x)
    return [op(aten.cos.default, x)]


def build_fan_out(op: GraphBuilder, node_count: int) -> list[Node]:
    """Build one tensor with many consumers, each of which is an output."""
    x = op(aten.exp.default, op.add_input())
    return [op(aten.mul.Tensor, x, 2) for _ in range(node_count)]


def build_fan_in(op: GraphBuilder, node_count: int) -> list[Node]:
    inputs = [op.add_input() for _ in range(node_count // 2)]
    return [op(aten.cos.default, op(aten.cat.default, [op(aten.sum.dim_IntList, x, [1]) for x in inputs]))]


def build_updates(op: GraphBuilder, node_count: int) -> list[Node]:
    """Build the in-place updates of an optimizer step."""
    pairs = [(op.add_input(), op.add_input()) for _ in range(node_count // 5)]
    values = [op(aten.sub.Tensor, weight, op(aten.mul.Tensor, gradient, 0.1)) for weight, gradient in pairs]
    for (weight, _), value in zip(pairs, values, strict=True):
        op(aten.copy_.default, weight, value)
    return []


def build_saved_activations(op: GraphBuilder, node_count: int) -> list[Node]:
    """Build results that stay live until they are used in reverse order, as in a training step."""
    results = [op.add_input()]
    for _ in range(node_count // 3):
        results.append(op(aten._softmax.default, results[-1], len(results) % 2, False))
    x = results.pop()
    for result in reversed(results):
        x = op(aten._softmax.default, op(aten.add.Tensor, x, result), 1, False)
    return [x]


def build_aten_calls(op: GraphBuilder, node_count: int) -> list[Node]:
    """Build kernels that check indices, between operators that fall back to ATen."""
    x = op.add_input()
    for _ in range(node_count // 4):
        order = op(aten.argmax.default, op(aten.linalg_matrix_exp.default, op(aten.mul.Tensor, x, 0.01)), 1)
        x = op(aten.index_select.default, x, 0, order)
    return [x]


Shape = Callable[[GraphBuilder, int], list[Node]]
SHAPES: dict[str, Shape] = {
    "chain": build_chain,
    "layers": build_layers,
    "views": build_views,
    "fan_out": build_fan_out,
    "fan_in": build_fan_in,
    "updates": build_updates,
    "saved": build_saved_activations,
    "aten_calls": build_aten_calls,
}


def build_graph(shape: Shape, node_count: int) -> tuple[GraphModule, list[torch.Tensor]]:
    builder = GraphBuilder()
    builder.graph.output(tuple(shape(builder, node_count)))
    return GraphModule({}, builder.graph), builder.inputs


def compile_and_check(shape: Shape, node_count: int) -> float:
    """Return uopc's CPU time for the graph. It excludes the C compiler, which sees each distinct kernel once."""
    graph, inputs = build_graph(shape, node_count)
    start = time.process_time()
    module = compile_graph(graph, Options()).module
    seconds = time.process_time() - start
    assert module is not None
    values = [[source.meta["val"] for source in node.all_input_nodes] for node in graph.graph.find_nodes(op="output")]
    expected_inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    torch.testing.assert_close((list(module(*inputs)), inputs), (values[0], expected_inputs))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"among {', '.join(SHAPES)}")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1250, 5000, 20_000])
    arguments = parser.parse_args()
    print(f"{'microseconds/node':20}", *(f"{node_count:8}" for node_count in arguments.nodes))
    for name in arguments.shapes:
        times = (compile_and_check(SHAPES[name], node_count) / node_count * 1e6 for node_count in arguments.nodes)
        print(f"{name:20}", *(f"{microseconds:8.0f}" for microseconds in times), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["UOPC_CACHE_DIR"]:
        main()

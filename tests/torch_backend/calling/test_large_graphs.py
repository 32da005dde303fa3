"""Graphs whose depth or width exceeds Python's recursion limit. `benchmarks/scaling.py` times the same shapes."""

import pytest

from benchmarks import scaling
from uopc.compiler import compile_graph
from uopc.options import Options


@pytest.mark.parametrize("shape", scaling.SHAPES)
def test_large_graphs_match_eager(shape):
    scaling.compile_and_check(scaling.SHAPES[shape], 1200 if shape in ("chain", "views") else 150)


def test_a_concatenation_of_400_inputs_compiles_two_programs():
    graph, _ = scaling.build_graph(scaling.build_fan_in, 400)
    assert len(compile_graph(graph, Options()).programs) == 2

"""Random matmuls and convolutions with frozen weights that are packed a cache line wide, as in an export."""

from unittest import mock

from uopc.codegen.schedule.cpu import selection
from uopc.codegen.targets.cpu import INSTRUCTION_SETS, CpuTarget

from . import products


def run_seed(seed):
    with (
        mock.patch.object(CpuTarget, "shares_weights", True),
        mock.patch.object(selection, "MIN_PORTABLE_ELEMENTS", 0),
    ):
        generators = products.draw_matmul, products.draw_convolution, products.draw_convolution_pair
        products.run_seed(seed, generators, (None, True, True), list(INSTRUCTION_SETS))

"""Programs that one process compiles and another runs. As a script, this is the second process, with no compiler."""

import os
import sys
from pathlib import Path

import torch
from torch import nn


def call_model(model, x):
    return model(x)


def branch_on_sum(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) + 1


def build_model_and_input(is_training, rows=24):
    model = nn.Sequential(nn.Linear(20, 30), nn.LayerNorm(30, eps=0.25), nn.Dropout(0.5))
    return model.train(is_training).requires_grad_(is_training), torch.randn(rows, 20)


# The function, a factory of its arguments, and the settings of `torch.compile`.
PROGRAMS = {
    "inference": (call_model, lambda rows: build_model_and_input(False), {}),
    "dynamic inference": (call_model, lambda rows: build_model_and_input(False, rows), {"dynamic": True}),
    "frozen": (call_model, lambda rows: build_model_and_input(False), {"options": {"freezing": True}}),
    "training": (call_model, lambda rows: build_model_and_input(True), {}),
    "dynamic training": (call_model, lambda rows: build_model_and_input(True, rows), {"dynamic": True}),
    "control flow": (branch_on_sum, lambda rows: (torch.randn(67),), {}),
}


def compile_program(name):
    function, _, settings = PROGRAMS[name]
    torch.compiler.reset()
    return torch.compile(function, backend="uopc", fullgraph=True, **settings)


def assert_matches_eager(name, function, rows):
    """Assert that `function` has eager's result and parameter gradients for the program `name`."""

    def run_program(callee):
        torch.manual_seed(rows)
        arguments = PROGRAMS[name][1](rows)
        result = callee(*arguments)
        if not result.requires_grad:
            return result
        return result, torch.autograd.grad(result, [*arguments[0].parameters()], torch.randn_like(result) / rows)

    torch.testing.assert_close(run_program(function), run_program(PROGRAMS[name][0]))


def run_all_programs(method_name, get_function, cache, torch_cache):
    import uopc
    from uopc.runtime import cpu

    os.environ.update(UOPC_CACHE_DIR=str(cache), TORCHINDUCTOR_CACHE_DIR=str(torch_cache))
    cpu.load_driver.cache_clear()
    for name in PROGRAMS:
        initial_kernel_count = uopc.statistics().kernels
        assert_matches_eager(name, get_function(name), rows=31)
        assert uopc.statistics().kernels > initial_kernel_count
    print(method_name)


def main(directory, thread_count):
    torch.set_num_threads(thread_count)
    sys.modules["ziglang"] = None
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory / "loaded")
    assert torch.compiler.load_cache_artifacts((directory / "artifacts").read_bytes()) and "uopc" not in sys.modules
    run_all_programs("artifacts", compile_program, directory / "empty 1", directory / "loaded")

    def load_precompiled(name):
        with (directory / name).open("rb") as file:
            return torch.compiler.load_compiled_function(file, f_globals=globals())

    run_all_programs("precompiled", load_precompiled, directory / "empty 2", directory / "empty 3")
    run_all_programs("cache", compile_program, directory / "cache", directory / "empty 4")
    try:
        torch.compile(lambda x: x.tan(), backend="uopc")(torch.ones(9))
    except RuntimeError as error:
        print(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

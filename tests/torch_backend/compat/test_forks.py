"""The behaviours of torch that `forks.py` works around. See `tests/unpatched.py`."""

import subprocess
import sys

import pytest
import torch

from tests.unpatched import compile_unpatched

LATE_IMPORT_SCRIPT = """
import sys
import torch._dynamo

modules_before = set(sys.modules)
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(x).backward()
print(*(set(sys.modules) - modules_before))
"""


def test_tracing_patches_a_class_for_all_threads():
    original_call, observed_calls = torch.nn.Module.__call__, set()

    @torch.compiler.allow_in_graph
    def record_module_call(x):
        observed_calls.add(torch.nn.Module.__call__)
        return x.sin()

    compile_unpatched(lambda x: record_module_call(x))(torch.ones(3))
    assert observed_calls - {original_call}


@pytest.mark.long
def test_a_compilation_imports_modules_that_register_hooks():
    imported = subprocess.check_output([sys.executable, "-c", LATE_IMPORT_SCRIPT], text=True).split()
    assert {"concurrent.futures.process", "filelock"} <= set(imported)

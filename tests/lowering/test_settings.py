"""Lowering and code generation read global state only through `Settings`, which is part of every cache key."""

import ast
import dataclasses

import pytest
import torch

import uopc
from tests.source_names import GLOBAL_STATE, find_dotted_names, get_package, resolve_imports
from tests.support import REPOSITORY_ROOT, assert_same, reset_and_compile
from uopc import devices
from uopc.lowering.settings import Settings

pytestmark = pytest.mark.usefixtures("private_cache")
STATELESS_NAMES = {"torch._decomp.get_decompositions"}
# These run during tracing, before the aten graph exists. The Dynamo graph's key covers them, or is not used.
TRACING_FUNCTIONS = {"has_traced_method_call", "run_min_cut_partitioner"}


def find_global_reads(source, package):
    tree = ast.parse(source)
    imports = resolve_imports(tree, package)
    tree.body = [statement for statement in tree.body if getattr(statement, "name", None) not in TRACING_FUNCTIONS]
    names = find_dotted_names(tree, imports) - STATELESS_NAMES
    return sorted(name for name in names if GLOBAL_STATE.match(name))


def test_lowering_and_codegen_read_no_global_state():
    violations = {}
    for path in (*REPOSITORY_ROOT.glob("lowering/**/*.py"), *REPOSITORY_ROOT.glob("codegen/**/*.py")):
        package = get_package(path.relative_to(REPOSITORY_ROOT))
        # The toolchain detects the host for `Settings.targets`, and keys its own cache entries.
        if "toolchain" in package:
            continue
        if reads := find_global_reads(path.read_text(), package):
            violations[str(path.relative_to(REPOSITORY_ROOT))] = reads
    assert not violations, "add a field to Settings and read that instead"


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.backends.cpu.get_cpu_capability()",
        "import torch; torch.is_autocast_enabled('cpu')",
        "from torch import get_default_dtype as dtype; dtype()",
        "from os import environ; environ['NAME']",
        "from uopc.codegen.toolchain import host; host.get_cpu_features()",
        "from torch._functorch import config; config.cse",
    ],
)
def test_a_global_read_is_detected(source):
    assert find_global_reads(source, ("uopc", "lowering", "rules"))


@pytest.mark.parametrize("mode", ["static", "dynamic", "training"])
def test_every_setting_is_in_every_key(monkeypatch, mode):
    def count_cache_hits():
        hit_count = uopc.statistics().cached_graphs
        x = torch.ones(9, requires_grad=mode == "training")
        result = reset_and_compile(lambda x: x.sin(), dynamic=mode == "dynamic")(x)
        if mode == "training":
            result.backward(torch.ones(9))
        return uopc.statistics().cached_graphs - hit_count

    cpu = torch.device("cpu")
    original = devices.read_settings([cpu], uopc.Options())
    changes = {
        "targets": {cpu: dataclasses.replace(original.targets[cpu], threads=97)},
        "cpu_capability": "OTHER",
        "default_dtype": torch.float16,
        "is_deterministic": True,
    }
    assert set(changes) == {field.name for field in dataclasses.fields(Settings)}
    assert count_cache_hits() == 0
    assert count_cache_hits() > 0
    for name, value in changes.items():
        changed = dataclasses.replace(original, **{name: value})
        monkeypatch.setattr(devices, "read_settings_with_targets", lambda _, changed=changed: changed)
        assert count_cache_hits() == 0, name


def test_int4_matmul_is_recompiled_for_another_cpu_capability(monkeypatch):
    torch.manual_seed(0)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 64), dtype=torch.int32), 2)
    arguments = torch.randn(3, 64), packed, 32, torch.rand(2, 64, 2)

    def multiply_int4(*arguments):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(*arguments)

    with monkeypatch.context() as patch:  # Fill the cache as a process whose ATen packs weights differently would.
        other_capability = "AVX512" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "AVX2"
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: other_capability)
        reset_and_compile(multiply_int4, dynamic=False)(*arguments)
    actual = reset_and_compile(multiply_int4, dynamic=False)(*arguments)
    torch.testing.assert_close(actual, multiply_int4(*arguments), rtol=1e-4, atol=1e-4)


def test_type_promotion_is_recompiled_for_another_default_dtype():
    def compare_with_scalar(x):
        return x > 16777216.5

    x = torch.tensor([16777216, 16777217, 16777218])
    for dtype in (torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
        assert_same(reset_and_compile(compare_with_scalar)(x), compare_with_scalar(x))


def test_empty_is_recompiled_in_deterministic_mode():
    x = torch.ones(67)
    reset_and_compile(lambda x: torch.empty_like(x) + x)(x)
    torch.use_deterministic_algorithms(True)
    assert reset_and_compile(lambda x: torch.empty_like(x) + x)(x).isnan().all()

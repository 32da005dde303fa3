"""`read_runtime_flags`, the per-call cache key of `uopc.kernel`, covers all that `read_settings` reads."""

import ast
import inspect

from tests.source_names import GLOBAL_STATE, find_dotted_names, resolve_imports
from uopc import devices

# These describe the machine or the installation, and cannot change between two calls on one device.
PROCESS_CONSTANTS = (
    "torch.backends.cpu.get_cpu_capability",
    "torch.cuda.get_device_properties",
    "torch.cuda.is_available",
    "torch.version.hip",
    "uopc.codegen.toolchain.host.get_cache_sizes",
    "uopc.codegen.toolchain.host.get_cpu_features",
    "uopc.codegen.toolchain.host.get_host_isa",
    "uopc.codegen.toolchain.triton.is_installed",
)
# Triton reads this variable when it is imported, so it cannot change either.
TRITON_MODE = 'os.environ.get("TRITON_INTERPRET")'


def find_global_reads(source, imports):
    """Return the names of the mutable global state that `source` reads, without their prefixes."""
    names = set(filter(GLOBAL_STATE.match, find_dotted_names(ast.parse(source), imports)))
    return {name for name in names if not any(other.startswith(f"{name}.") for other in names)} - {*PROCESS_CONSTANTS}


def test_the_runtime_flags_are_the_mutable_state_that_settings_read():
    module_source, flags_source = inspect.getsource(devices), inspect.getsource(devices.read_runtime_flags)
    settings_source = module_source.replace(flags_source, "").replace(TRITON_MODE, "None")
    imports = resolve_imports(ast.parse(module_source), ("uopc",))
    flag_reads = find_global_reads(flags_source, imports)
    assert "torch.get_num_threads" in flag_reads
    assert flag_reads == find_global_reads(settings_source, imports)

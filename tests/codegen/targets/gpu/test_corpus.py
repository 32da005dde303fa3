"""The corpus against eager, emulated on the CPU and on a GPU if there is one, and through the vendors' compilers."""

import functools
import re

import pytest
import torch

from tests.codegen.targets.gpu.corpus import CORPUS
from tests.codegen.targets.gpu.emulation import emulate_gpu
from tests.support import check
from uopc import devices
from uopc.codegen.pipeline import generate_program
from uopc.codegen.toolchain import cc, nvrtc
from uopc.options import Options

ELF_MAGIC = b"\x7fELF"
# hiprtc links these two from ROCm. Any other undefined symbol is a link error.
DEVICE_LIBRARY = """
extern "C" __attribute__((device)) f64 __ocml_fmod_f64(f64 a, f64 b) { return a + b; }
extern "C" __attribute__((device)) f64 __ocml_lgamma_f64(f64 a) { return a; }
"""
# These cases cover the differences between one vendor's architectures and wavefront sizes.
SAMPLED_CASES = [name for name in CORPUS if re.search("activations|rows|scans|scatters|norm backward|positions", name)]
CASES_BY_TARGET = {
    "cuda:sm_90": list(CORPUS),
    "hip:gfx942": list(CORPUS),
    "hip:gfx1100": SAMPLED_CASES,
    "cuda:sm_75": SAMPLED_CASES[:3],
}


def run_case(case, device="cpu"):
    compiled = None
    for args in (case.args, *case.more_args):
        args = [move_to_device(tensor, device) for tensor in args]
        compiled = check(case.function, *args, backward=case.backward, compiled=compiled, dynamic=bool(case.more_args))
    assert len(compiled.graphs) == 1 + case.backward
    return compiled


def move_to_device(tensor, device):
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )


@functools.cache
def emulate_case(target, name):
    """Run the case `name` on the emulated `target`, and return its sources and its kernels."""
    with emulate_gpu(target) as programs:
        compiled = run_case(CORPUS[name])
    return [program.source for program in programs], dict.fromkeys(kernel.sink for kernel in compiled.kernels)


def generate_corpus_sources(target, emulated_target):
    """Return the sources for `target` of every kernel that runs on `emulated_target`, from the same vendor."""
    runs = [emulate_case(emulated_target, name) for name in CASES_BY_TARGET[emulated_target]]
    if target == emulated_target:
        return [source for sources, _ in runs for source in sources]
    resolved_target = devices.parse_target_name(target, Options())
    return [
        generate_program(kernel, "uopc_kernel", resolved_target).source for _, kernels in runs for kernel in kernels
    ]


def strip_prelude(source):
    return source[: source.index("typedef")] + source[source.index("\nKERNEL") :]


def concatenate_sources(sources):
    """Return the prelude of the first source, followed by every kernel under a unique name."""
    kernels = (re.sub(r"\buopc_", f"k{n}_", source[source.index("\nKERNEL") :]) for n, source in enumerate(sources))
    return sources[0][: sources[0].index("\nKERNEL")] + "".join(kernels)


@pytest.mark.parametrize(
    ("target", "name"), [(target, name) for target, names in CASES_BY_TARGET.items() for name in names]
)
def test_emulated_corpus_matches_eager(target, name):
    kernels = "".join(map(strip_prelude, emulate_case(target, name)[0]))
    assert [substring for substring in CORPUS[name].expected_substrings if substring not in kernels] == []


@pytest.mark.parametrize("architecture", ["sm_90", "sm_75"])
def test_nvrtc_compiles_the_corpus(architecture):
    target = f"cuda:{architecture}"
    sources = generate_corpus_sources(target, target)
    assert nvrtc.compile_cuda(concatenate_sources(sources), architecture).startswith(ELF_MAGIC)
    generic_source = "#define UOPC_UNALIGNED\n#define UOPC_LONG_INDICES\n" + concatenate_sources(sources[-3:])
    assert nvrtc.compile_cuda(generic_source, architecture).startswith(ELF_MAGIC)


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1100"])
def test_clang_compiles_the_corpus_without_rocm(architecture):
    source = concatenate_sources(generate_corpus_sources(f"hip:{architecture}", "hip:gfx942")) + DEVICE_LIBRARY
    zig = cc.find_bundled_zig()
    frontend_command = [
        zig,
        "clang",
        "-x",
        "hip",
        f"--offload-arch={architecture}",
        "--offload-device-only",
        "-nogpuinc",
    ]
    bitcode = cc.run_tool(
        [*frontend_command, "-nogpulib", "-O1", "-w", "-S", "-emit-llvm"], {"kernels.hip": source.encode()}
    )
    backend_command = [zig, "clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-nogpulib", "-O1", "-c"]
    code = cc.run_tool([zig, "ld.lld", "-shared"], {"kernels.o": cc.run_tool(backend_command, {"kernels.ll": bitcode})})
    assert code.startswith(ELF_MAGIC)
    assert f"amdgcn-amd-amdhsa--{architecture}".encode() in code
    assert all(f"{name}.kd".encode() in code for name in re.findall(r"\nKERNEL\(\d+\) (\w+)", source))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CORPUS)
def test_corpus_matches_eager_on_a_gpu(name):
    assert run_case(CORPUS[name], "cuda").kernels

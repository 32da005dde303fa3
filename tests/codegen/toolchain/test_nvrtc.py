"""A GPU may be newer than the NVRTC that compiles for it."""

import pytest

from uopc.codegen.toolchain import ToolchainError, nvrtc

NVRTC_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]
SOURCE = 'extern "C" __global__ void fill(float *x) { x[threadIdx.x] = 1; }'


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("sm_90", "sm_90"),
        ("sm_87", "sm_87"),
        ("sm_103", "sm_100"),  # Not sm_101, which is a Tegra.
        ("sm_121", "sm_120"),
        ("sm_110", "compute_100"),
        ("sm_130", "compute_120"),
    ],
)
def test_nearest_supported_architecture_is_selected(architecture, expected):
    assert nvrtc.select_architecture(architecture, NVRTC_12_8) == expected


def test_architecture_older_than_nvrtc_supports_raises():
    with pytest.raises(ToolchainError, match="sm_75 and later, not sm_70"):
        nvrtc.select_architecture("sm_70", [75, 80])


def test_nvrtc_compiles_for_newer_architectures():
    pytest.importorskip("cuda.bindings")
    assert nvrtc.compile_cuda(SOURCE, "sm_95") == nvrtc.compile_cuda(SOURCE, "sm_90")
    ptx = nvrtc.compile_cuda(SOURCE, "sm_990")
    assert b".entry fill" in ptx
    assert ptx.endswith(b"\0")

"""The GPU streams, memory pools and library settings that kernel launches and graph replay need."""

from __future__ import annotations

from typing import Any

import torch

# A CPU-only build of torch lacks some of these.
get_raw_gpu_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
get_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
end_allocating_to_pool: Any = getattr(torch._C, "_cuda_endAllocateToPool", None)
empty_strided_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
foreach_copy = torch._foreach_copy_
# A module and function name, for recognising the function in a stack trace.
PIN_MEMORY_LOOP = "torch.utils.data._utils.pin_memory", "_pin_memory_loop"
# Some of these getters are missing from CPU-only builds and older releases of torch.
_LIBRARY_SETTING_GETTERS = [
    getattr(torch._C, name)
    for name in (
        *("_get_cudnn_enabled", "_get_cudnn_benchmark", "_get_cudnn_deterministic", "_get_cudnn_depthwise_kernel"),
        *("_cuda_get_cudnn_benchmark_limit", "_get_miopen_immediate", "_get_rocm_fa_preferred_backend"),
        *("_get_cublas_allow_fp16_reduced_precision_reduction", "_get_cublas_allow_bf16_reduced_precision_reduction"),
        *("_get_cublas_allow_fp16_accumulation", "_get_blas_preferred_backend", "_get_sm_carveout_experimental"),
        *("_cuda_tunableop_is_enabled", "_get_deterministic_algorithms", "_get_deterministic_algorithms_warn_only"),
        "_get_deterministic_fill_uninitialized_memory",
    )
    if hasattr(torch._C, name)
]


def read_gpu_library_settings() -> tuple[Any, ...]:
    """Return the flags that ATen reads at each call to select a GPU library kernel. Precisions cover `allow_tf32`."""
    get_precision = torch._C._get_fp32_precision_getter
    return (
        get_precision("cuda", "matmul"),
        get_precision("cuda", "conv"),
        *[getter() for getter in _LIBRARY_SETTING_GETTERS],
    )

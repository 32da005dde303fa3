"""ONNX Runtime, OpenVINO and zentorch as peers, at float32 on the CPU, with as many threads as PyTorch uses."""

import copy
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Function

Session = Callable[[list[Any]], Any]  # NumPy arrays in, NumPy arrays out.


class _Exportable(nn.Module):
    """Wraps a function of modules and tensors as a module that owns the modules and takes the tensors."""

    def __init__(self, function: Function, values: tuple[Any, ...]) -> None:
        super().__init__()
        self.function = function
        self.submodules = nn.ModuleDict(
            {str(i): value for i, value in enumerate(values) if isinstance(value, nn.Module)}
        )
        self.arity = len(values)

    def forward(self, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return self.function(
            *[self.submodules[k] if k in self.submodules else next(remaining) for k in map(str, range(self.arity))]
        )


def _wrap_with_onnx(function: Function, load_session: Callable[[Path], Session]) -> Function:
    session: Session | None = None

    def run_session(*values: Any) -> list[Tensor]:
        nonlocal session
        tensors = tuple(value for value in values if isinstance(value, Tensor))
        if session is None:
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
                path = Path(directory, "model.onnx")
                torch.onnx.export(_Exportable(function, values).eval(), tensors, path, verbose=False)
                session = load_session(path)
        return [torch.from_numpy(array) for array in session([tensor.numpy() for tensor in tensors])]

    return run_session


def compile_with_onnxruntime(function: Function) -> Function:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()

    def load_session(path: Path) -> Session:
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads left spinning after a run would slow the next backend's timing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [item.name for item in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))

    return _wrap_with_onnx(function, load_session)


def compile_with_openvino(function: Function) -> Function:
    sys.modules["openvino_telemetry"] = None  # Otherwise the import below reports itself over the network.
    import openvino as ov

    def load_session(path: Path) -> Session:
        config = {
            "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 wherever the CPU has it.
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Pinning the calling thread would bind the other backends too.
        }
        request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
        return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return _wrap_with_onnx(function, load_session)


def compile_with_zentorch(function: Function) -> Function:
    """Compile `function` with AMD's backend, with freezing. It may rewrite weights, so modules are copied."""
    import torch._inductor.config as inductor_config
    import zentorch  # noqa: F401  It registers the backend.

    compiled: Function | None = None

    def run_compiled(*values: Any) -> Any:
        nonlocal compiled
        tensors = [value for value in values if isinstance(value, Tensor)]
        if compiled is not None:
            return compiled(*tensors)
        copies = tuple(copy.deepcopy(value) if isinstance(value, nn.Module) else value for value in values)
        compiled = torch.compile(_Exportable(function, copies).eval(), backend="zentorch", dynamic=False)
        with inductor_config.patch(freezing=True):
            return compiled(*tensors)

    return run_compiled

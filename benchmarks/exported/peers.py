"""Other ways to deploy a model. Each writes a file, and has the code with which a new process loads it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram


class Peer(NamedTuple):
    file: str
    write: Callable[[ExportedProgram, Path], Any]
    load: Callable[[Path], Callable[..., torch.Tensor]]
    imports: str
    start: str  # An expression for a function on arrays. The file is `sys.argv[1]`.


def _write_aot(program: ExportedProgram, path: Path) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})


def _load_onnx(path: Path) -> Callable[..., torch.Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads spin while the other backends are timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [node.name for node in session.get_inputs()]
    return lambda *xs: torch.from_numpy(session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)})[0])


PEERS = {
    "AOTInductor": Peer(
        "model.pt2",
        _write_aot,
        lambda path: torch._inductor.aoti_load_package(str(path)),
        "import torch, torch._inductor.package",
        "(lambda m: lambda *xs: m(*map(torch.from_numpy, xs)).numpy())(torch._inductor.aoti_load_package(sys.argv[1]))",
    ),
    "ONNX Runtime": Peer(
        "model.onnx",
        lambda program, path: torch.onnx.export(program, f=path, external_data=False, verbose=False),
        _load_onnx,
        "import onnxruntime",
        "(lambda s: lambda *xs: s.run(None, {i.name: x for i, x in zip(s.get_inputs(), xs)})[0])"
        "(onnxruntime.InferenceSession(sys.argv[1]))",
    ),
}

"""`uopc.load`: the loader that each export contains, adapted from NumPy arrays to tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from uopc.lowering.compat.tensors import is_dense_tensor, pytree

from ..compat.runtime_wrappers import increment_versions
from ..runtime.base import check_storage_allocated
from .files.model import DTYPES, BadArgumentError, LoadError, Model, convert_integer
from .interface import get_children
from .saved import import_modules

_DTYPES = {name: getattr(torch, name) for name in DTYPES}


def load(folder: str | os.PathLike[str]) -> LoadedModel:
    """Return a callable with the signature of the program exported to `folder`. Each has its own state."""
    return LoadedModel(Path(folder))


class LoadedModel(Model):
    _get_address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        thread_count = torch.get_num_threads()  # torch ignores a container's CPU quota.
        self.set_threads(min(thread_count, self._get_cpu_quota() or thread_count))
        self._result_spec = None
        class_nodes = [tree for tree in _walk_tree(self._result_tree) if "class" in tree]
        if class_nodes and (serialized_spec := self.manifest["interface"]["torch_results"]):
            import_modules(tree["module"] for tree in class_nodes)
            try:
                self._result_spec = pytree.treespec_loads(serialized_spec)
            except NotImplementedError as error:
                names = ", ".join(f"{tree['module']}.{tree['class']}" for tree in class_nodes)
                raise LoadError(f"the model's result needs {names}: import and register it first. {error}") from None
        self._result_leaves = [tree for tree in _walk_tree(self._result_tree) if "children" not in tree]

    def _get_children(self, tree: Mapping[str, Any], value: Any) -> Mapping[Any, Any] | None:
        is_registered = tree["kind"] == "object" and not pytree.tree_is_leaf(value)
        return dict(get_children(value)) if is_registered else super()._get_children(tree, value)

    def _build_result(self, outputs: Sequence[Any]) -> Any:
        if self._result_spec is None:
            return self._unflatten_outputs(self._result_tree, outputs)
        return pytree.tree_unflatten(
            [self._unflatten_outputs(tree, outputs) for tree in self._result_leaves], self._result_spec
        )

    def _convert_input(self, value: Any, port: Mapping[str, Any]) -> Any:
        if port["is_number"]:
            return torch.tensor(convert_integer(value, port), dtype=torch.int64, device="cpu")
        name, dtype = port["name"], _DTYPES[port["dtype"]]
        if not isinstance(value, torch.Tensor) or value.dtype is not dtype:
            actual = getattr(value, "dtype", f"a {type(value).__name__}")
            raise BadArgumentError(f"the input {name!r} must be a tensor with the dtype {dtype}, not {actual}")
        if type(value) is not torch.Tensor or not (value.is_cpu and value.layout is torch.strided) or value.is_neg():
            value = value.resolve_neg()
            if not value.is_cpu or not is_dense_tensor(value):
                raise BadArgumentError(f"the input {name!r} must be a plain, dense tensor on the CPU")
        if not value.data_ptr():
            check_storage_allocated([value])
        return value.contiguous()

    def _allocate_output(self, shape: Sequence[int], port: Mapping[str, Any]) -> Any:
        return torch.empty(shape, dtype=_DTYPES[port["dtype"]], device="cpu")

    def _convert_output(self, array: Any, port: Mapping[str, Any]) -> Any:
        return array

    def _write_back(self, argument: Any, converted: Any, port: Mapping[str, Any]) -> None:
        if converted is not argument:
            argument.detach().copy_(converted)
        increment_versions([argument])


def _walk_tree(tree: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield tree
    for child in tree.get("children", ()):
        yield from _walk_tree(child)

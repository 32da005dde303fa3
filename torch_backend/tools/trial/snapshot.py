"""Saves the state that a function can reach, so that its side effects can be undone.

A deep copy is not enough: the function may reach its model, optimizer or cache through a closure or a global.
"""

from __future__ import annotations

import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from uopc.lowering.compat.tensors import is_dense_tensor, pytree

from ...compat.autograd import create_version_restorer

_OPAQUE_PACKAGES = sys.stdlib_module_names | {"uopc"}  # Objects from these packages are not traversed.
_CONTAINER_TYPES = (torch.nn.Module, types.SimpleNamespace, dict)


class Snapshot:
    """Tensors, their gradients, the containers that lead to them, and the state of every random number generator."""

    def __init__(self) -> None:
        self.tensors: dict[torch.Tensor, str] = {}  # With the access path of each.
        self._visited: dict[int, Any] = {}
        self._restore_actions: list[Callable[[], Any]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        self.add_roots([("", torch.default_generator), ("", torch.cuda.default_generators)])

    def add_roots(self, roots: Iterable[tuple[str, Any]]) -> None:
        for name, value in _traverse_objects(roots, self._visited):
            self._save_state(name, value)

    def restore_state(self) -> None:
        for action in self._restore_actions:
            action()

    def _save_state(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[value] = name
            self._restore_actions += (_make_tensor_restorer(value), create_version_restorer(value))
        elif isinstance(value, torch.UntypedStorage) and value.device.type != "meta":
            self._restore_actions.append(
                functools.partial(_restore_bytes, value, _view_as_bytes(value).to("cpu", copy=True))
            )
        elif isinstance(value, torch.Generator):
            self._restore_actions.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, list):
            self._restore_actions.append(functools.partial(_restore_list, value, list(value)))
        elif isinstance(value, dict):
            self._restore_actions.append(functools.partial(_restore_dict, value, dict(value)))


def copy_tensors(values: Any) -> Any:
    """Return the pytree `values` with each tensor copied, preserving strides, storage offsets and aliasing."""
    clone_storage = functools.cache(torch.UntypedStorage.clone)

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense_tensor(tensor):
            return tensor.detach().clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(clone_storage(tensor.untyped_storage()), *layout)

    return pytree.tree_map_only(torch.Tensor, copy_tensor, values)


def overwrite_tensor(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy `source` to `target`, which may have strides of 0."""
    unique_elements = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[unique_elements] = source[unique_elements]


def find_tensors(name: str, value: Any) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors that are reachable from `value`, with their access paths from `name`."""
    return [(path, item) for path, item in _traverse_objects([(name, value)], {}) if isinstance(item, torch.Tensor)]


def _traverse_objects(roots: Iterable[tuple[str, Any]], visited: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object that is reachable from `roots` and not in `visited`, breadth first, and add it there."""
    pending = deque(roots)
    while pending:
        name, value = pending.popleft()
        if id(value) not in visited:
            visited[id(value)] = value
            yield name, value
            pending += _get_referents(name, value)


def _get_referents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `value` refers to directly, with their access paths."""
    package = str(getattr(value if isinstance(value, types.FunctionType) else type(value), "__module__", ""))
    is_library = package.partition(".")[0] in _OPAQUE_PACKAGES or package.startswith("torch._")
    if isinstance(value, torch.Tensor):
        if is_dense_tensor(value):
            yield name, value.untyped_storage()
        if value.is_leaf:
            yield f"{name}.grad", value.grad
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (name, value.args), (name, value.keywords))
    elif isinstance(value, types.FunctionType):
        yield name, getattr(value, "__wrapped__", None)
        if not is_library and package.partition(".")[0] != "torch":
            yield from _get_function_variables(value)
    elif not isinstance(value, type) and (isinstance(value, _CONTAINER_TYPES) or not is_library):
        yield name, getattr(value, "__dict__", None)
        for key, item in list(value.items()) if isinstance(value, dict) else ():
            is_named = isinstance(key, str) and key not in ("_modules", "_parameters", "_buffers")
            yield f"{name}.{key}" if is_named else name, item


def _get_function_variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # The cell of an unassigned variable is empty.
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    yield function.__name__, function.__defaults__


def _make_tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    original, gradient = tensor.detach(), tensor.grad if tensor.is_leaf else None

    def restore_tensor() -> None:
        if is_dense_tensor(tensor) and not tensor.is_meta and not tensor.is_set_to(original):
            tensor.data = original
        if tensor.is_leaf:
            tensor.grad = gradient

    return restore_tensor


def _view_as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_bytes(storage: torch.UntypedStorage, saved: torch.Tensor) -> None:
    current = _view_as_bytes(storage)[: len(saved)]
    if not torch.equal(current.cpu(), saved):  # Weights may be in a read-only mapping.
        current.copy_(saved)


def _is_unchanged(current: list[Any], saved: list[Any]) -> bool:
    return len(current) == len(saved) and all(map(operator.is_, current, saved))


def _restore_list(current: list[Any], saved: list[Any]) -> None:
    if not _is_unchanged(current, saved):
        current[:] = saved


def _restore_dict(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not _is_unchanged([*current, *current.values()], [*saved, *saved.values()]):
        current.clear()
        for key, value in saved.items():
            current[key] = value

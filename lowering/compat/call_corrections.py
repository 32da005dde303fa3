"""Corrects Dynamo's graph for CPU functions that torch decomposes before `operator_corrections.py` applies."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from ..passes.strides import get_example_value, get_significant_strides
from .operators import FLEX_ATTENTION, native_pad
from .tensors import is_dense_tensor, pytree
from .tracing import SkipFrame, disable_tracing, has_traced_method_call

aten = torch.ops.aten


def _get_example(x: Any) -> Any:
    node = x.node if isinstance(x, Proxy) else x
    return node.meta.get("example_value") if isinstance(node, Node) else x


def _is_on_cpu(value: Any) -> bool:
    return is_dense_tensor(value) and value.is_cpu


def _correct_dropout(
    result: Any, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, **options: Any
) -> Any:
    """Return `input` itself if dropout is the identity, as eager does. Torch 2.11 traces a copy, unlike 2.16."""
    is_identity = options.get("train", training) is False or (isinstance(p, int | float) and p == 0)
    return input if is_identity and not inplace else result


def _correct_max_pool1d(result: Any, *_: Any, **__: Any) -> Any:
    """Make `result` contiguous if it needs no gradient, where eager uses a separate kernel."""
    return result if _get_example(result).requires_grad else result.contiguous()


# Each takes the traced result and the call's arguments, as tensors or as proxies, and returns eager's result.
CORRECTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.dropout, torch.dropout), _correct_dropout),
    **dict.fromkeys((F.max_pool1d, torch.max_pool1d), _correct_max_pool1d),
    F.one_hot: lambda result, *_, **__: result.contiguous(),  # Tracing keeps the dimension order of the indices.
}
# Tracing accepts empty tensors for these that eager rejects. They load no indices, so they are safe to run on zeros.
_REJECTING_EMPTY_TENSORS = (
    *(F.interpolate, F.upsample, F.upsample_nearest, F.upsample_bilinear, F.pad, native_pad),
    *(aten._batch_norm_with_update, aten._batch_norm_with_update.default),
)


def _correct_calls(module: GraphModule) -> None:
    graph, tracer, is_changed = module.graph, GraphAppendingTracer(module.graph), False
    for node in list(graph.nodes):
        if node.target in _REJECTING_EMPTY_TENSORS:
            _skip_if_eager_raises(node)
        if node.target is FLEX_ATTENTION:
            _specialize_block_sizes(node)
        if node.target in CORRECTIONS and _is_on_cpu(_get_example(node)):
            users = list(node.users)
            args, kwargs = pytree.tree_map_only(Node, lambda x: Proxy(x, tracer), (node.args, node.kwargs))
            with graph.inserting_before(node.next):
                result = CORRECTIONS[node.target](Proxy(node, tracer), *args, **kwargs).node
            if result is not node:
                result.meta = result.meta if "example_value" in result.meta else dict(node.meta)
                for user in users:
                    user.replace_input_with(node, result)
                is_changed = True
    if is_changed:
        module.recompile()


def _specialize_block_sizes(attention: Node) -> None:
    """Guard on the block sizes of `attention`, which are loop bounds. `dynamic=True` makes them symbolic."""
    mask: Any = attention.args[4]
    for size in mask[-3:-1]:
        int(_get_example(size))


_INTERPOLATE = inspect.signature(F.interpolate)
_RESIZE_GRADIENTS = {"bilinear": aten.upsample_bilinear2d_backward, "bicubic": aten.upsample_bicubic2d_backward}


class _Resize(torch.autograd.Function):
    """Interpolation with eager's backward. Torch traces 4 or 16 gathers, each with a scatter as its backward."""

    @staticmethod
    def forward(context: Any, x: Tensor, settings: dict[str, Any]) -> Tensor:
        context.shape, context.settings = x.shape, settings
        return F.interpolate(x, **settings)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        settings = context.settings
        factors = None if settings.get("recompute_scale_factor") else settings.get("scale_factor")
        factors = factors if isinstance(factors, list | tuple) else (factors, factors)
        gradient = _RESIZE_GRADIENTS[settings["mode"]]
        return gradient(grad, grad.shape[2:], context.shape, bool(settings.get("align_corners")), *factors), None


def _apply_resize(*args: Any, **kwargs: Any) -> Any:
    settings = _INTERPOLATE.bind(*args, **kwargs).arguments
    return _Resize.apply(settings.pop("input"), settings)


def _can_use_eager_resize_backward(call: Node) -> bool:
    """Return whether `call` is bilinear or bicubic with static sizes. Torch cannot trace that backward otherwise."""
    settings = _INTERPOLATE.bind(*call.args, **call.kwargs).arguments
    is_constant = not any(isinstance(factor, Node) for factor in pytree.tree_leaves(settings.get("scale_factor")))
    is_constant = is_constant and all(
        type(n) is int for n in (*_get_example(call).shape, *_get_example(settings["input"]).shape)
    )
    return settings.get("mode") in _RESIZE_GRADIENTS and not settings.get("antialias") and is_constant


def _skip_if_eager_raises(node: Node) -> None:
    """Raise `SkipFrame` if eager rejects the empty tensors of `node`, so that eager raises its own error."""
    arguments, result = map_arg((node.args, node.kwargs), _get_example), pytree.tree_leaves(_get_example(node))[0]
    if not _is_on_cpu(result) or all(map(get_example_value, result.shape)):
        return
    numbers = [*result.shape, *pytree.tree_leaves(arguments)]
    if any(isinstance(n, torch.SymInt | torch.SymFloat) and n.node.hint is None for n in numbers):
        return

    def make_concrete(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.zeros([*map(get_example_value, value.shape)], dtype=value.dtype, device="cpu")
        return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value

    function: Any = node.target
    with disable_tracing():
        args, kwargs = pytree.tree_map(make_concrete, arguments)
        try:
            function(*args, **kwargs)
        except RuntimeError as error:
            raise SkipFrame(str(error)) from error


def reads_strides() -> bool:
    """Return whether the traced code calls `stride()`. Dynamo folds that call, so it is absent from the graph."""
    return has_traced_method_call("stride")


@contextlib.contextmanager
def apply_call_corrections(module: GraphModule, replacements: Mapping[Node, Callable[..., Any]]) -> Iterator[None]:
    """Correct `module` for tracing inside this context, with the targets of nodes taken from `replacements`.

    A function that reads strides runs in eager if a correction changes any of them.
    """
    graphs = (
        [submodule for submodule in module.modules() if isinstance(submodule, GraphModule)] if reads_strides() else []
    )
    checks = []
    for graph in (submodule.graph for submodule in graphs):
        for node in list(graph.nodes):
            if node.op != "placeholder" and _is_on_cpu(_get_example(node)):
                with graph.inserting_after(node):
                    checks.append(
                        graph.call_function(
                            _check_strides, (node, get_significant_strides(_get_example(node)), node.name)
                        )
                    )
    calls = module.graph.find_nodes(op="call_function", target=F.interpolate)
    resizes = [
        node
        for node in calls
        if _is_on_cpu(_get_example(node)) and _get_example(node).requires_grad and _can_use_eager_resize_backward(node)
    ]
    replacements = {**replacements, **dict.fromkeys(resizes, _apply_resize)}
    targets = {node: node.target for node in replacements}
    graphs += [module] if replacements else []
    try:
        _correct_calls(module)  # Runs after the checks are inserted, so that they see the corrected results.
        for node, function in replacements.items():
            node.target = function
        for submodule in graphs:
            submodule.recompile()
        yield
    finally:
        for check in checks:
            check.graph.erase_node(check)
        for node, target in targets.items():
            node.target = target
        for submodule in graphs:
            submodule.recompile()


def _check_strides(x: Tensor, expected_strides: list[int], name: str) -> None:
    if get_significant_strides(x) != list(expected_strides):
        raise SkipFrame(
            f"This function calls stride(), but `{name}` has strides {get_significant_strides(x)} in eager "
            f"and was traced with strides {list(expected_strides)}."
        )

"""Select the matmuls, convolutions and attention that call PyTorch's libraries, because a kernel would be slower."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from uopc.codegen.ir import ONE, DType, Op, UOp, get_size_hint
from uopc.codegen.ir.index import multiply_indices
from uopc.codegen.machine import Machine
from uopc.codegen.schedule.coalesce import coalesce_axes

from .. import aliasing
from ..compat.symbolic import get_expression
from ..compat.tensors import is_dense_tensor
from ..dtypes import FROM_TORCH
from ..fusion import fuse_kernels
from ..graph import lower_graph
from ..plan import Kernel, Shape, Value, iterate_leaves
from ..registry import USER_OPERATORS
from ..rules.convolution import is_depthwise
from ..rules.matmul import MAX_MEMORY_BOUND_ROWS, is_tiny_matmul
from ..settings import Settings
from ..size_classes import SIZE_CLASSES_KEY
from ..sizes import SizeTable
from ..tensor import format_value
from .editing import extract_subgraph, find_reachable_nodes, is_pointwise, make_node_inserter
from .strides import get_example_value

aten = torch.ops.aten
MAX_DEPTHWISE_TAPS = 64  # Larger windows use the library.
# Up to this many multiply-adds, a transposed or 3-D convolution is generated, since a library's setup costs more.
MAX_GENERATED_MULTIPLY_ADDS = 1 << 18
_MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_EXPONENTIALS = (aten._softmax.default, aten._safe_softmax.default, aten.exp.default)
# With views and pointwise operators, these unpack quantised weights.
_UNPACKING = (aten._to_copy.default, aten.cat.default, aten.stack.default, aten.index.Tensor, aten.repeat.default)


class _Call(NamedTuple):
    node: Node
    machine: Machine
    dtype: DType
    result_shape: Shape
    operand_shapes: Sequence[Shape]  # Of the tensor arguments, in order.

    @property
    def is_always_generated(self) -> bool:
        return self.machine.generates_matmuls and self.dtype not in self.machine.library_dtypes

    def is_generated(self, rows: UOp, columns: UOp) -> bool:
        """Return whether the machine generates a matmul with this result shape, whatever its K."""
        is_memory_bound = min(get_size_hint(rows), get_size_hint(columns)) <= MAX_MEMORY_BOUND_ROWS
        return self.is_always_generated or (self.machine.generates_matmuls and is_memory_bound)


def select_library_calls(module: GraphModule, settings: Settings) -> dict[Node, str]:
    """Return each operator of `module` that calls a library although it has a rule, with the reason."""
    sizes = SizeTable(module.meta.get(SIZE_CLASSES_KEY, {}))
    sizes.register_sizes([(Value(node.name), node.meta.get("val")) for node in module.graph.nodes])
    library_calls, attention_candidates = {}, set()
    for node in module.graph.nodes:
        should_generate = _SELECTORS.get(str(node.target)) if node.op == "call_function" else None
        call = should_generate and _describe_call(node, settings, sizes)
        if not should_generate or not call or should_generate(call):
            continue
        if _can_use_tensor_cores(call):
            if not call.machine.should_generate_matmul:
                continue
            attention_candidates.add(node)
        library_calls[node] = (
            f"the library is at least as fast for {format_value(call.dtype)} with operand shapes "
            f"{format_value(call.operand_shapes)}"
        )
    if attention_candidates:
        for node in _find_fused_attention(module, settings, library_calls.keys(), attention_candidates):
            del library_calls[node]
    return library_calls


def _describe_call(node: Node, settings: Settings, sizes: SizeTable) -> _Call | None:
    """Return None if `node` has a user's rule, or tensors that no kernel supports."""
    arguments = [argument.meta.get("val") for argument in iterate_leaves(node.args) if isinstance(argument, Node)]
    results = [fake for fake in iterate_leaves(node.meta.get("val")) if fake is not None]
    sizes.register_sizes([(Value(node.name), fake) for fake in results])
    fakes = [*results[:1], *(fake for fake in arguments if isinstance(fake, torch.Tensor))]
    if node.target in USER_OPERATORS or not results or not all(map(is_dense_tensor, fakes)):
        return None
    if fakes[0].device not in settings.targets or fakes[0].dtype not in FROM_TORCH:
        return None
    result_shape, *operand_shapes = (tuple(map(sizes.convert_size, fake.shape)) for fake in fakes)
    machine = settings.targets[fakes[0].device].machine
    return _Call(node, machine, FROM_TORCH[fakes[0].dtype], result_shape, operand_shapes)


def _should_generate_product(call: _Call, rows: UOp, columns: UOp, k_extent: UOp) -> bool:
    return (call.dtype.is_float and call.is_generated(rows, columns)) or is_tiny_matmul(rows, columns, k_extent)


def _should_generate_matmul(call: _Call) -> bool:
    *_, (*_, rows, k_extent), second_shape = call.operand_shapes
    columns = second_shape[-1] if len(second_shape) > 1 else ONE
    if _should_generate_product(call, rows, columns, k_extent):
        return True
    # A library would need the operand dequantised in memory first.
    return ONE in (rows, columns) and any(map(_is_dequantised, call.node.all_input_nodes))


def _should_generate_packed_matmul(call: _Call) -> bool:
    (rows, columns), k_extent = call.result_shape, call.operand_shapes[0][1]
    return ONE in (rows, columns) or _should_generate_product(call, rows, columns, k_extent)


def _should_generate_convolution(call: _Call) -> bool:
    is_transposed, _, groups = call.node.args[6:]
    if call.is_always_generated or not isinstance(groups, int):  # The rule rejects symbolic groups.
        return True
    input_shape, weight_shape, *_ = call.operand_shapes
    inputs, outputs = input_shape[1] // groups, call.result_shape[1] // groups
    window = multiply_indices(weight_shape[2:])
    if is_transposed or len(input_shape) == 5:
        multiply_adds = multiply_indices((*call.result_shape, inputs, window))
        return multiply_adds.op is Op.CONST and 0 < multiply_adds.arg <= MAX_GENERATED_MULTIPLY_ADDS
    if is_depthwise(inputs, outputs) and get_size_hint(window) <= MAX_DEPTHWISE_TAPS:
        return True
    return _should_generate_product(call, multiply_indices(call.result_shape[2:]), outputs, inputs * window)


def _should_generate_attention(call: _Call) -> bool:
    is_backward = call.node.target is aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    query_shape, key_shape, *_ = call.operand_shapes[1:] if is_backward else call.operand_shapes
    return call.is_generated(query_shape[2], key_shape[2])


# Keyed by name, because `transformers` may not be imported.
_SELECTORS: dict[str, Callable[[_Call], bool]] = {
    **dict.fromkeys(map(str, (*_MATMULS, aten.mv.default, aten.addmv.default)), _should_generate_matmul),
    "aten._int_mm.default": lambda call: call.is_generated(*call.result_shape),
    "aten._weight_int8pack_mm.default": _should_generate_packed_matmul,
    "aten._weight_int4pack_mm_for_cpu.default": _should_generate_packed_matmul,
    "aten._grouped_mm.default": lambda call: call.is_always_generated,
    "transformers.grouped_mm_fallback.default": lambda call: call.is_always_generated,
    "transformers.grouped_mm_fallback_backward.default": lambda call: call.is_always_generated,
    "aten.convolution.default": _should_generate_convolution,
    "aten.convolution_backward.default": lambda call: call.is_always_generated,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _should_generate_attention,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default": _should_generate_attention,
}


def _is_dequantised(operand: Node) -> bool:
    """Return whether `operand` is computed from narrower integers and from fewer other values, such as scales."""
    has_narrow_source = False
    for node in find_reachable_nodes([operand], lambda node: node.all_input_nodes if _is_inlined(node) else ()):
        source: Any = node.meta.get("val")
        if not _is_inlined(node) and is_dense_tensor(source):
            is_integer = not source.is_floating_point() and source.dtype is not torch.bool
            if is_integer and source.itemsize < operand.meta["val"].itemsize:
                has_narrow_source = True
            elif _count_elements(source) >= _count_elements(operand.meta["val"]):
                return False
    return has_narrow_source


def _is_inlined(node: Node) -> bool:
    return is_pointwise(node) or node.target in _UNPACKING or aliasing.is_view(node)


def _count_elements(fake: torch.Tensor) -> int:
    return math.prod(map(get_example_value, fake.shape))


def _can_use_tensor_cores(call: _Call) -> bool:
    is_supported = call.node.target in _MATMULS and call.dtype in call.machine.matmul_dtypes
    return is_supported and ONE not in call.result_shape[-2:]


def _find_fused_attention(
    module: GraphModule, settings: Settings, library_calls: Collection[Node], candidates: Collection[Node]
) -> set[Node]:
    """Return the `candidates` that fuse into an attention kernel which the target accepts.

    Only the fuser can tell, so the few operators around each pair of matmuls are lowered and fused on their own.
    """
    symbols = [node for node in module.graph.find_nodes(op="placeholder") if type(node.meta.get("val")) is torch.SymInt]
    fused: set[Node] = set()
    verdicts: dict[str, bool] = {}  # The layers of a model have equal subgraphs.
    for pair in _find_attention_pairs(module.graph):
        if not fused.isdisjoint(pair) or not all(node in candidates for node in pair):
            continue
        nodes = _find_attention_nodes(*pair)
        inputs = list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes))
        outputs = [node for node in nodes if is_dense_tensor(node.meta.get("val")) and _has_outside_reader(node, nodes)]
        key = _format_subgraph(inputs, nodes, outputs)
        if key not in verdicts:
            subgraph = extract_subgraph(module, list(dict.fromkeys((*symbols, *inputs))), nodes, outputs)
            subgraph.meta = module.meta
            call_names = {node.name for node in library_calls if node not in pair}
            verdicts[key] = _is_fused_attention(subgraph, settings, call_names, pair[0])
        if verdicts[key]:
            fused.update(pair)
    return fused


def _is_fused_attention(module: GraphModule, settings: Settings, call_names: Container[str], scores: Node) -> bool:
    """Lower and fuse `module`, and return whether the target accepts the kernel that computes `scores`."""
    machine = settings.targets[scores.meta["val"].device].machine
    assert machine.should_generate_matmul
    library_calls = {node: "" for node in module.graph.nodes if node.name in call_names}
    plan = fuse_kernels(lower_graph(module, settings, library_calls, {}), settings.targets)
    kernels = (step for step in plan.steps if isinstance(step, Kernel))
    sinks = (kernel.sink for kernel in kernels if any(origin.node == scores.name for origin in kernel.origins))
    return any(machine.should_generate_matmul(coalesce_axes(sink), machine) for sink in sinks)


def _format_subgraph(inputs: Sequence[Node], nodes: Collection[Node], outputs: Sequence[Node]) -> str:
    """Return a description of a subgraph that does not depend on the names of its nodes."""
    labels = {node: f"%{index}" for index, node in enumerate((*inputs, *nodes))}
    values = [aliasing.format_layout(n) if is_dense_tensor(n.meta.get("val")) else n.meta.get("val") for n in labels]
    calls = [(node.target, map_arg((node.args, node.kwargs), labels.__getitem__)) for node in nodes]
    return str((values, calls, [labels[node] for node in outputs]))


def _find_attention_pairs(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Yield the pairs of matmuls with an exponential of the first between them."""
    scores: dict[Node, Node] = {}  # Maps each value to the matmul that it derives from, if it has the same columns.
    weights: set[Node] = set()  # The keys of `scores` that depend on an exponential.
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if source in scores]
        if node.target in _MATMULS:
            yield from ((scores[source], node) for source in sources if source in weights)
            scores[node] = node
        elif sources := [source for source in sources if _get_column_count(source) == _get_column_count(node)]:
            scores[node] = scores[max(sources, key=lambda source: source in weights)]
            if node.target in _EXPONENTIALS or weights.intersection(sources):
                weights.add(node)


def _get_column_count(node: Node) -> object:
    fake = node.meta.get("val")
    return get_expression(fake.shape[-1]) if isinstance(fake, torch.Tensor) and fake.ndim else None


def _find_attention_nodes(scores: Node, output: Node) -> Collection[Node]:
    """Return the nodes that depend on the matmul `scores`, up to the first matmul after `output`."""
    nodes = {scores: None}
    node = scores.next
    while node.op != "output" and not (output in nodes and node.target in _MATMULS):
        if any(source in nodes for source in node.all_input_nodes):
            nodes[node] = None
        node = node.next
    return nodes


def _has_outside_reader(node: Node, nodes: Container[Node]) -> bool:
    return any(user not in nodes and not aliasing.is_size_query(user) for user in node.users)


def find_cudnn_convolutions(library_calls: Iterable[Node], settings: Settings) -> list[Node]:
    """Return the `library_calls` that are convolutions over several channels, on a device that generates none."""
    convolutions = []
    for node in library_calls:
        if node.target is aten.convolution.default:
            result, weight = node.meta["val"], aliasing.get_input_node(node, 1).meta["val"]
            is_supported = result.dtype in (torch.float32, torch.float16, torch.bfloat16) and result.ndim == weight.ndim
            is_gpu_library = not settings.targets[result.device].machine.generates_matmuls
            if is_supported and is_gpu_library and get_example_value(weight.shape[1]) > 1:
                convolutions.append(node)
    return convolutions


def split_convolution_biases(library_calls: Iterable[Node], settings: Settings) -> None:
    """Move each cuDNN convolution's bias to an addition that fuses with its consumers. Eager adds it separately too."""
    for node in find_cudnn_convolutions(library_calls, settings):
        bias: Any = node.args[2]
        result = node.meta["val"]
        if bias is not None and bias.meta["val"].dtype is result.dtype:
            emit, users = make_node_inserter(node.next, node), list(node.users)
            total = emit(aten.add.Tensor, node, emit(aten.view.default, bias, [-1, *[1] * (result.ndim - 2)]))
            total.meta["val"] = result.new_empty_strided(result.shape, result.stride())
            for user in users:
                user.replace_input_with(node, total)
            node.update_arg(2, None)

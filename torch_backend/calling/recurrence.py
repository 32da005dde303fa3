"""LSTM, GRU and Elman RNN layers on a CPU, as a loop over one compiled time step.

Torch would unroll every step into the graph, and omit the dropout between layers. Here only the recurrence is a loop:
the input projections and all weight gradients are large matmuls in the surrounding graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from uopc.codegen.toolchain import cache
from uopc.lowering.compat.tensors import is_dense_tensor
from uopc.lowering.passes.strides import get_example_value

from ..caching.graphs import apply_torch_cache_config, compile_or_restore
from ..compat.dispatch import enable_autograd_dispatch
from ..devices import read_settings
from ..options import Options
from ..process import pause_garbage_collector

_MIN_LSTM_HIDDEN_SIZE = 512  # In inference, oneDNN is at least as fast for an LSTM with a smaller hidden size.
_MAX_CACHED_STEPS = 256  # There is one per cell type, pass (forward or backward) and batch size.


def _compute_lstm_cell(input_gates: Tensor, hidden_gates: Tensor, _: Tensor, cell_state: Tensor) -> tuple[Tensor, ...]:
    input_gate, forget_gate, candidate, output_gate = (input_gates + hidden_gates).chunk(4, 1)
    cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def _compute_gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    x, h = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return (candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate),)


# Each cell maps the input and hidden projections and the previous state (hidden state first) to the next state.
CELLS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "lstm": _compute_lstm_cell,
    "gru": _compute_gru_cell,
    "rnn_tanh": lambda input_gates, hidden_gates, _: ((input_gates + hidden_gates).tanh(),),
    "rnn_relu": lambda input_gates, hidden_gates, _: ((input_gates + hidden_gates).relu(),),
}
_CELL_NAMES = {getattr(torch, name): name for name in CELLS}


def _run_forward_step(cell: str, weight: Tensor, bias: Tensor, input_gates: Tensor, *state: Tensor) -> Sequence[Tensor]:
    hidden_gates = F.linear(state[0], weight, bias)
    return hidden_gates, *CELLS[cell](input_gates, hidden_gates, *state)


def _run_backward_step(
    cell: str, weight: Tensor, input_gates: Tensor, hidden_gates: Tensor, *tensors: Tensor
) -> Sequence[Tensor]:
    """Differentiate one step.

    `tensors` holds the previous state, and then two gradients of the next state: from the layer's output and from later
    steps.
    """
    state_count = len(tensors) // 3
    gradients = tuple(map(torch.add, tensors[state_count : 2 * state_count], tensors[2 * state_count :]))
    grad_input_gates, grad_hidden_gates, grad_hidden, *grad_others = torch.func.vjp(
        CELLS[cell], input_gates, hidden_gates, *tensors[:state_count]
    )[1](gradients)
    return grad_input_gates, grad_hidden_gates, grad_hidden + grad_hidden_gates @ weight, *grad_others


@functools.lru_cache(_MAX_CACHED_STEPS)
def _compile_step(
    step: Any, cell: str, input_count: int, shapes: Any, dtype: torch.dtype, settings_key: str
) -> Callable[..., Any]:
    """Compile `step` to a function of `input_count` inputs followed by its output tensors.

    `settings_key` serves only as part of the memoisation key.
    """

    def write_results(*tensors: Tensor) -> tuple[()]:
        for target, result in zip(tensors[input_count:], step(cell, *tensors[:input_count]), strict=True):
            target.copy_(result)
        return ()

    with enable_autograd_dispatch():
        graph = make_fx(write_results, tracing_mode="fake")(
            *(torch.empty(shape, dtype=dtype, device="cpu") for shape in shapes)
        )
        graph.graph.eliminate_dead_code()
        with pause_garbage_collector(), cache.use_scope(apply_torch_cache_config()):
            module = compile_or_restore(graph, Options(), "inference").module
    assert module is not None
    return module.forward


def _run_steps(step: Any, cell: str, input_count: int, calls: list[tuple[Tensor, ...]], reverse: bool) -> None:
    shapes = tuple(tensor.shape for tensor in calls[0])
    settings_key = repr(read_settings([torch.device("cpu")], Options()))
    compiled = _compile_step(step, cell, input_count, shapes, calls[0][0].dtype, settings_key)
    for tensors in calls[::-1] if reverse else calls:
        compiled(*tensors)


def _split_states(states: Tensor, reverse: bool) -> tuple[list[tuple[Tensor, ...]], list[tuple[Tensor, ...]]]:
    """Return the state before each step and after each step. `states` has one more entry than there are steps."""
    entries = list(zip(*(part.unbind() for part in states), strict=True))
    return (entries[1:], entries[:-1]) if reverse else (entries[:-1], entries[1:])


def _allocate_outputs(cell: str, input_gates: Tensor, initial_state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    states = initial_state.new_empty(initial_state.shape[0], input_gates.shape[0] + 1, *initial_state.shape[1:])
    return states, initial_state.new_empty(input_gates.shape)


def _allocate_gradients(
    cell: str, input_gates: Tensor, hidden_gates: Tensor, states: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return (
        states.new_empty(input_gates.shape),
        states.new_empty(input_gates.shape),
        states.new_empty(states[:, 0].shape),
    )


@torch.library.custom_op("uopc::recur", mutates_args=(), device_types="cpu")
def run_recurrence(
    cell: str, input_gates: Tensor, initial_state: Tensor, weight: Tensor, bias: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Return the states over time and each step's hidden gates. `initial_state` is last if `reverse`, else first."""
    states, hidden_gates = _allocate_outputs(cell, input_gates, initial_state)
    states[:, -1 if reverse else 0] = initial_state
    parameters = weight.contiguous(), bias.contiguous()
    steps = input_gates.contiguous(), hidden_gates, *_split_states(states, reverse)
    calls = [(*parameters, x, *before, h, *after) for x, h, before, after in zip(*steps, strict=True)]
    _run_steps(_run_forward_step, cell, 3 + len(initial_state), calls, reverse)
    return states, hidden_gates


@torch.library.custom_op("uopc::recur_backward", mutates_args=(), device_types="cpu")
def run_recurrence_backward(
    cell: str,
    input_gates: Tensor,
    hidden_gates: Tensor,
    states: Tensor,
    gradient: Tensor,
    weight: Tensor,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_input_gates, grad_hidden_gates = _allocate_gradients(cell, input_gates, hidden_gates, states)[:2]
    step_count, weight = len(input_gates), weight.contiguous()
    # The state's gradient is double-buffered: each step reads one buffer and writes the other.
    grad_buffers = [tuple(buffer) for buffer in states.new_zeros(2, *states[:, 0].shape)]
    previous_states = _split_states(states.contiguous(), reverse)[0]
    output_grads = _split_states(gradient.contiguous(), reverse)[1]
    iterations = range(step_count) if reverse else range(step_count)[::-1]
    steps = zip(
        input_gates.contiguous(),
        hidden_gates.contiguous(),
        previous_states,
        output_grads,
        grad_input_gates,
        grad_hidden_gates,
        iterations,
        strict=True,
    )
    calls = []
    for x, h, before, output_grad, grad_x, grad_h, iteration in steps:
        source, destination = grad_buffers[iteration % 2], grad_buffers[1 - iteration % 2]
        calls.append((weight, x, h, *before, *output_grad, *source, grad_x, grad_h, *destination))
    _run_steps(_run_backward_step, cell, 3 + 3 * len(states), calls, not reverse)
    return (
        grad_input_gates,
        grad_hidden_gates,
        torch.stack(grad_buffers[step_count % 2]) + gradient[:, -1 if reverse else 0],
    )


def _save_for_backward(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.cell, input_gates, _, weight, _, ctx.reverse = inputs
    ctx.save_for_backward(input_gates, output[1], output[0], weight)
    ctx.mark_non_differentiable(output[1])


def _compute_gradients(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    input_gates, hidden_gates, states, weight = ctx.saved_tensors
    grad_input_gates, grad_hidden_gates, grad_initial = run_recurrence_backward(
        ctx.cell, input_gates, hidden_gates, states, gradient, weight, ctx.reverse
    )
    hiddens = states[0, 1:] if ctx.reverse else states[0, :-1]
    return (
        None,
        grad_input_gates,
        grad_initial,
        grad_hidden_gates.flatten(0, 1).t() @ hiddens.flatten(0, 1),
        grad_hidden_gates.sum((0, 1)),
        None,
    )


run_recurrence.register_fake(_allocate_outputs)
run_recurrence_backward.register_fake(_allocate_gradients)
run_recurrence.register_autograd(_compute_gradients, setup_context=_save_for_backward)


def _run_layer(
    cell: str, x: Tensor, initial_state: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> Sequence[Tensor]:
    """Run one layer as torch's function for `cell` does, with time as the first dimension.

    Each tensor of `initial_state` has one entry per direction.
    """
    direction_count = len(initial_state[0])
    uses_loop = x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    if cell == "lstm" and x.dtype is torch.float32 and not torch.is_grad_enabled():
        uses_loop = uses_loop and initial_state[0].shape[2] >= _MIN_LSTM_HIDDEN_SIZE
    if not uses_loop or len(weights) != direction_count * (
        4 if has_biases else 2
    ):  # Extra weights mean `proj_size > 0`.
        state = initial_state if cell == "lstm" else initial_state[0]
        return getattr(torch, cell)(x, state, weights, has_biases, 1, 0.0, True, direction_count == 2, False)  # type: ignore[no-any-return]
    outputs, final_states = [], []
    for direction in range(direction_count):
        input_weight, hidden_weight, *biases = weights[direction * len(weights) // direction_count :][
            : len(weights) // direction_count
        ]
        input_gates = F.linear(x, input_weight, biases[0] if biases else None)
        bias = biases[1] if biases else x.new_zeros(len(hidden_weight))
        states, _ = run_recurrence(
            cell,
            input_gates,
            torch.stack([part[direction] for part in initial_state]),
            hidden_weight,
            bias,
            direction == 1,
        )
        outputs.append(states[0, :-1] if direction else states[0, 1:])
        final_states.append(states[:, 0 if direction else -1])
    return torch.cat(outputs, 2), *torch.stack(final_states, 1)


def _run_layers(
    cell: str, x: Tensor, initial_state: Any, weights: Sequence[Tensor], *arguments: Any
) -> tuple[Tensor, ...]:
    has_biases, layer_count, dropout, train, is_bidirectional, is_batch_first = arguments
    x = x.transpose(0, 1) if is_batch_first else x
    states = initial_state if cell == "lstm" else [initial_state]
    direction_count = 2 if is_bidirectional else 1
    final_states, weights_per_layer = [], len(weights) // layer_count
    for layer in range(layer_count):
        x = torch.dropout(x, dropout, True) if layer and train and dropout else x
        layer_state = [state[layer * direction_count : (layer + 1) * direction_count] for state in states]
        x, *final_state = _run_layer(
            cell, x, layer_state, weights[layer * weights_per_layer : (layer + 1) * weights_per_layer], has_biases
        )
        final_states.append(final_state)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*final_states, strict=True))


def find_recurrent_calls(graph: GraphModule) -> dict[Node, Callable[..., Any]]:
    """Map each recurrent call in Dynamo's `graph` to the function to trace instead. Packed sequences are skipped."""

    def build_replacement(cell: str) -> Callable[..., Any]:
        def run_layers(*arguments: Any) -> tuple[Tensor, ...]:
            return _run_layers(cell, *arguments)

        return run_layers

    calls = (node for target in _CELL_NAMES for node in graph.graph.find_nodes(op="call_function", target=target))
    unpacked_calls = (node for node in calls if len(node.args) == 9 and isinstance(node.args[3], bool))
    return {
        node: build_replacement(_CELL_NAMES[node.target])
        for node in unpacked_calls
        if _is_on_cpu(node.meta["example_value"][0])
    }


def _is_on_cpu(output: Tensor) -> bool:
    return is_dense_tensor(output) and output.is_cpu and all(map(get_example_value, output.shape))

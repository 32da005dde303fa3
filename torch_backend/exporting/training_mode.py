"""Detects programs whose result depends on training mode. An export is for inference, so these are errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from uopc.lowering.compat.operators import OpOverload, get_schema
from uopc.lowering.plan import Origin
from uopc.lowering.source_lines import describe_origins

from .errors import TrainingModeError

MAX_LISTED_MODULES = 5


def check_training_operators(module: GraphModule) -> None:
    """Raise `TrainingModeError` if an operator in `module` or in its subgraphs was traced in training mode."""
    subgraphs = (child for child in module.modules() if isinstance(child, GraphModule))
    for node in (node for subgraph in subgraphs for node in subgraph.graph.nodes):
        if is_training_operator(node):
            location = describe_origins([Origin(node.name, str(node.target), node.meta.get("stack_trace") or "")])
            raise TrainingModeError(
                "the program was traced in training mode. Call eval() on the module before torch.export.export. "
                f"The first operator that depends on the mode is {location}"
            )


def has_training_modules(module: torch.nn.Module) -> bool:
    return any(submodule.training for submodule in module.modules())


@contextlib.contextmanager
def use_evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Clear every `training` flag in `module`, and restore each on exit.

    `eval()` is not called: an override may change weights, and `train()` cannot restore mixed modes.
    """
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    try:
        for submodule in training_modules:
            submodule.training = False
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True


def build_training_mode_error(module: torch.nn.Module) -> TrainingModeError:
    if module.training:
        subject = f"the module {type(module).__name__}"
    else:
        names = [f"{name!r} ({type(child).__name__})" for name, child in module.named_modules() if child.training]
        subject = f"the submodule {' or '.join(names[:MAX_LISTED_MODULES])}"
    return TrainingModeError(
        f"{subject} is in training mode, which changes the result. Call eval() on the module before uopc.export"
    )


def bind_operator_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of an aten operator by name, defaults included. Other nodes have none."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return {}
    parameters = get_schema(node.target).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_training_operator(node: Node) -> bool:
    """Return whether `node` drops elements at random or updates running statistics."""
    arguments = bind_operator_arguments(node)
    if node.target is torch.ops.aten.bernoulli.p:  # What dropout of whole channels decomposes to.
        return "dropout" in (node.meta.get("stack_trace") or "")
    if "running_mean" in arguments:
        uses_batch_statistics = arguments.get("training") or arguments.get("use_input_stats")
        is_update = uses_batch_statistics or "with_update" in str(node.target)
        return bool(is_update) and arguments["running_mean"] is not None
    if "train" in arguments and "num_layers" in arguments:  # A recurrent layer applies dropout between its layers.
        return bool(arguments["train"] and arguments["dropout"] and arguments["num_layers"] > 1)
    if "train" in arguments:
        return arguments["train"] is not False and bool(arguments.get("p"))
    return bool(arguments.get("dropout_p") or arguments.get("training"))  # Attention, and rrelu.

"""Reads the descriptors with which AOTAutograd records the origin of each input and output of an aten graph."""

from __future__ import annotations

from typing import Any

import torch


def _get_outer_description(description: Any) -> Any:
    """Return AOTAutograd's `description` of an input or output, or for an inner tensor that of its subclass."""
    while type(description).__name__.startswith("Subclass"):
        description = description.base
    return description


def _get_input_index(description: Any) -> int | None:
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def get_dynamo_input_index(node: torch.fx.Node) -> int | None:
    """Return the index of the Dynamo input from which the placeholder `node` of an aten graph derives."""
    return _get_input_index(_get_outer_description(node.meta.get("desc")))


def get_tangent_output(node: torch.fx.Node) -> object | None:
    """If the backward input `node` is a tangent or an inner tensor of one, return a key for its forward output."""
    description = _get_outer_description(node.meta.get("desc")) if node.op == "placeholder" else None
    return description if type(description).__name__ == "TangentAOTInput" else None


def get_gradient_input_indices(output: torch.fx.Node) -> list[int | None]:
    """Return, for each result of a backward graph, the index of the Dynamo input whose gradient it is."""
    return [
        _get_input_index(getattr(_get_outer_description(description), "grad_of", None))
        for description in output.meta["desc"]
    ]


def get_inner_tensor_indices(output: torch.fx.Node) -> set[int]:
    """Return the indices of the graph outputs that are inner tensors of a subclass."""
    return {
        index
        for index, description in enumerate(output.meta["desc"])
        if type(description).__name__.startswith("SubclassGet")
    }


def get_saved_output_indices(output: torch.fx.Node) -> set[int]:
    """Return the indices of the graph outputs that are saved for the backward and not returned to the user."""
    return {
        index
        for index, description in enumerate(output.meta.get("desc", ()))
        if "SavedForBackwards" in type(description).__name__
    }

"""Pickling of FX graphs, and torch's cache directory and cache artifacts."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.runtime.cache_dir_utils import cache_dir as get_torch_cache_directory
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from uopc.lowering.plan import IS_FROZEN

__all__ = ["get_torch_cache_directory"]


def record_artifact(key: str, content: bytes) -> None:
    """Record `content` as an AOTAutograd artifact.

    An artifact type of uopc's own would make torch discard all artifacts in a process that has not imported uopc.
    """
    CacheArtifactManager.record_artifact("aot_autograd", key, content)


def get_artifact_directory(key: str) -> Path:
    """Return the directory in which `load_cache_artifacts` writes one file for each artifact under `key`."""
    return Path(AOTAutogradCache._get_tmp_dir_for_key(key))


def pickle_graph(graph: torch.fx.GraphModule) -> bytes:
    """Serialise `graph`, including its fake tensors."""
    from torch.fx._graph_pickler import GraphPickler, Options

    options = Options(None, lambda key: key in ("val", "desc", "stack_trace", "partitioner_tag", IS_FROZEN))
    try:
        with unset_fake_temporarily():
            return GraphPickler.dumps(graph, options)
    except Exception as error:
        raise pickle.PicklingError(f"torch cannot pickle its graph: {type(error).__name__}: {error}") from error


def unpickle_graph(content: bytes) -> Any:
    from torch.fx._graph_pickler import GraphPickler

    graph: Any = GraphPickler.loads(content, FakeTensorMode(shape_env=ShapeEnv()))
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()  # Torch unpickles a module without its `forward` method.
    return graph

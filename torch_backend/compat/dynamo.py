"""Controls which frames Dynamo compiles, and reads its reasons for graph breaks."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo import utils as dynamo_utils

from uopc.lowering.compat.patching import replace_attributes

dynamo_lock = convert_frame.compile_lock


def exclude_from_dynamo(function: Any) -> Any:
    """Exclude `function` and its callees from Dynamo, with no overhead per call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def compile_in_isolation(function: Callable[..., Any], **compile_arguments: Any) -> Iterator[Callable[..., Any]]:
    """Yield `torch.compile(function)` for a diagnostic run that neither reads nor changes Dynamo's caches.

    Dynamo stores compiled code and the sizes that it has seen for each code object, whichever call compiled it.
    """

    def find_compiled_codes() -> dict[int, types.CodeType]:
        codes = (reference() for reference in list(convert_frame.input_codes.seen))
        return {id(code): code for code in codes if code and eval_frame._debug_get_cache_entry_list(code)}

    if isinstance(function, eval_frame.OptimizedModule):
        function = function._orig_mod
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:  # Not in torch 2.11.
        compile_arguments["isolate_recompiles"] = True
    existing_codes = find_compiled_codes()
    try:
        with replace_attributes(pgo, _CODE_STATE=collections.defaultdict(pgo.CodeState)):
            yield torch.compile(function, **compile_arguments)
    finally:
        for identity, code in find_compiled_codes().items():
            if identity not in existing_codes:
                torch._C._dynamo.eval_frame.reset_code(code)


def get_graph_break(graph: torch.fx.GraphModule) -> tuple[str, list[traceback.FrameSummary]] | None:
    """Return the reason and the user stack of the graph break that ended `graph`, if any."""
    reason: Any = getattr(graph, "compile_subgraph_reason", None)
    return (reason.reason, reason.user_stack) if reason is not None and reason.graph_break else None


@contextlib.contextmanager
def record_eager_fallbacks() -> Iterator[list[tuple[str, list[traceback.FrameSummary]]]]:
    """Yield a list that receives, on exit, each reason why Dynamo fell back to eager and its stack if known."""

    def count_reasons() -> collections.Counter[str]:
        return dynamo_utils.counters["graph_break"] + dynamo_utils.counters["unimplemented"]

    reasons: list[tuple[str, list[traceback.FrameSummary]]] = []
    initial_counts, initial_length = count_reasons(), len(dynamo_utils.graph_break_reasons)
    yield reasons
    located_reasons = [(entry.reason, entry.user_stack) for entry in dynamo_utils.graph_break_reasons[initial_length:]]
    reasons += located_reasons + [
        (reason, []) for reason in count_reasons() - initial_counts if reason not in dict(located_reasons)
    ]


def get_dynamo_disabled_reason() -> str | None:
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "torch.compile is turned off, by TORCH_COMPILE_DISABLE, TORCHDYNAMO_DISABLE or its configuration"
    stance = eval_frame._stance.stance
    return f"torch.compiler.set_stance({stance!r}) is in force" if stance != "default" else None

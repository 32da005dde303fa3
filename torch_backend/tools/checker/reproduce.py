"""Extracts operators from an aten graph as a Python function, with ATen's values for its inputs."""

from __future__ import annotations

import dataclasses
import operator
import pprint
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from uopc.lowering import aliasing
from uopc.lowering.compat.operators import OpOverload
from uopc.lowering.plan import Origin
from uopc.lowering.source_lines import find_source_lines

from ...options import Options
from .locate import Reference

_HEADER = """\
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import uopc
"""


@dataclass
class Reproducer:
    code: str  # Defines `operators`.
    inputs: list[torch.Tensor]

    def build_function(self) -> Callable[..., Any]:
        namespace: dict[str, Any] = {}
        exec(f"{_HEADER}\n{self.code}", namespace)
        return namespace["operators"]  # type: ignore[no-any-return]

    def save_script(self, directory: Path | None, options: Options, dynamic: bool | None) -> Path:
        """Write the script and its inputs to a new directory inside `directory`, and return the script's path."""
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
        script_directory = Path(tempfile.mkdtemp(prefix="uopc-mismatch-", dir=directory))
        torch.save(self.inputs, script_directory / "inputs.pt")
        defaults = dataclasses.asdict(Options())
        changed_options = {key: value for key, value in dataclasses.asdict(options).items() if value != defaults[key]}
        script = (
            f'"""Raises uopc.Mismatch for as long as uopc and eager differ on these operators."""\n\n{_HEADER}\n\n'
            f"{self.code}\n\n"
            'inputs = torch.load(Path(__file__).with_name("inputs.pt"))\n'
            f"print(uopc.check(operators, *inputs, options={pprint.pformat(changed_options)}, dynamic={dynamic!r}))\n"
        )
        (script_directory / "reproduce.py").write_text(script, encoding="utf-8")
        return script_directory / "reproduce.py"


def extract_reproducer(reference: Reference, names: Collection[str]) -> Reproducer | None:
    """Extract the nodes in `names` and the views that they read. Return None if a script cannot express them."""
    values, selected, inputs = reference.env, set(), {}
    pending = [node for node in values if node.name in names and node.op == "call_function"]
    while pending:
        node = pending.pop()
        selected.add(node)
        for source in node.all_input_nodes:
            is_tuple_element = source.target is operator.getitem and aliasing.get_input_node(source).name in names
            if source not in selected and (is_tuple_element or aliasing.is_view(source)):
                pending.append(source)
    nodes = [node for node in values if node in selected and not isinstance(values[node], int | float)]
    if not nodes or not all(isinstance(n.target, OpOverload) or n.target is operator.getitem for n in nodes):
        return None

    def convert_operand(node: Node) -> Any:
        if isinstance(values[node], int | float):
            return values[node]
        if node not in selected:
            inputs[node.name] = values[node]
        return node  # Its repr is its name.

    lines, comments = [], set()
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), convert_operand)
        for line in find_source_lines([Origin(node.name, "", node.meta.get("stack_trace") or "")]):
            if line not in comments:
                lines.append(f"# {repr(str(line))[1:-1]}")  # `repr` escapes line breaks.
                comments.add(line)
        if node.target is operator.getitem:
            lines.append(f"{node.name} = {args[0]!r}[{args[1]!r}]")
        else:
            arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
            lines.append(f"{node.name} = torch.ops.{node.target}({', '.join(arguments)})")
    if not all(isinstance(value, torch.Tensor) for value in inputs.values()):
        return None
    results = [node.name for node in nodes if not node.users or not selected.issuperset(node.users)]
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(results)}"))
    return Reproducer(f"def operators({', '.join(inputs)}):\n{body}", [value.detach() for value in inputs.values()])

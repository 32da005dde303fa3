"""Prints graphs as text. A value is named `%n` by its index in the topological order, as it is in schedules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .build import TRUE
from .dtype import BOOL, INDEX, VOID
from .rewrite import toposort
from .uop import COMPARISON_OPS, RANGED_OPS, Op, UOp

# In characters. A longer index gets its own line, because inlining shared terms can grow the text exponentially.
MAX_INLINE_LENGTH = 120
_LEAF_OPS = frozenset({Op.CONST, Op.SIZE, Op.BUFFER, Op.RANGE})
_ALGEBRA_OPS = frozenset({Op.SUM, Op.PRODUCT, Op.FLOORDIV, Op.MOD, Op.MIN, Op.MAX, Op.WHERE})
_LOGIC_OPS = frozenset({Op.AND, Op.OR, Op.NOT})
_RELATIONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}

# Operator precedence, as in Python.
_CONDITIONAL, _OR, _AND, _NOT, _RELATION, _SUM, _PRODUCT, _ATOM = range(8)


class Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def parenthesize_below(self, required_precedence: int) -> str:
        return self.text if self.precedence >= required_precedence else f"({self.text})"


def format_index(index: UOp) -> str:
    """Format an index or a condition. If `index` contains only sizes, the result is a Python expression."""
    texts: dict[UOp, Text] = {}
    for node in toposort(index):
        if node.op is Op.INSIDE:
            texts[node] = _format_relation("<", *(texts[source] for source in node.src))
        else:
            texts[node] = format_node(node, texts)
    return texts[index].text


def format_ir(root: UOp) -> str:
    """Format the graph under `root`: the axes with their extents, then one line per value."""
    texts: dict[UOp, Text] = {}
    inline: set[UOp] = set()
    axes, lines = [], []
    for position, node in enumerate(toposort(root)):
        if node.op is Op.SINK:
            continue
        texts[node] = formatted = format_node(node, texts)
        if node.op is Op.RANGE:
            axes.append(f"{node.arg} < {texts[node.extent].text}")
        if node is not root and is_inline(node, formatted, inline):
            inline.add(node)
        elif node.op is Op.STORE:
            lines.append(formatted.text)
        else:
            lines.append(f"%{position}{'' if node.dtype is VOID else f': {node.dtype!r}'} = {formatted.text}")
            texts[node] = Text(f"%{position}")
    return "\n".join([f"axes {', '.join(axes)}", *lines] if axes else lines)


def is_inline(node: UOp, formatted: Text, inline: set[UOp]) -> bool:
    """Return whether to print `node` at each use instead of naming it. `inline` holds the nodes inlined so far."""
    is_short = _is_index_algebra(node) and len(formatted.text) <= MAX_INLINE_LENGTH
    return node.op in _LEAF_OPS or (is_short and (node.op not in _LOGIC_OPS or inline.issuperset(node.src)))


def _is_index_algebra(node: UOp) -> bool:
    if node.op in COMPARISON_OPS:
        return node.src[0].dtype is INDEX
    return node.dtype is BOOL if node.op in _LOGIC_OPS else node.dtype is INDEX and node.op in _ALGEBRA_OPS


def format_node(node: UOp, texts: Mapping[UOp, Text]) -> Text:
    operands = [texts[source] for source in node.src]
    if _is_index_algebra(node):
        return _format_algebra(node, operands)
    match node.op:
        case Op.CONST:
            return Text(_format_constant(node), _SUM if node.arg < 0 else _ATOM)
        case Op.SIZE:
            return Text(node.arg.name)
        case Op.BUFFER | Op.RANGE:
            return Text(node.arg)
        case Op.PICK:
            return Text(f"{operands[0].text}.{node.arg}")
        case Op.MATH | Op.INTRINSIC:
            return _format_call(node.arg, operands)
        case Op.LOAD | Op.STATE:
            return Text(
                _format_element(operands) + _format_guard(node, texts), _ATOM if node.mask is TRUE else _CONDITIONAL
            )
        case op if op in RANGED_OPS:
            return _format_ranged(node, texts)
    argument = [] if node.arg is None else [Text(getattr(node.arg, "name", None) or repr(node.arg))]
    return _format_call(node.op.name.lower(), operands + argument)


def _format_constant(node: UOp) -> str:
    if node.dtype.is_float and node.dtype.bits < 64:
        candidates = (float(f"{node.arg:.{digits}g}") for digits in range(1, 10))
        return repr(next((value for value in candidates if node.as_operand(value) is node), node.arg))
    return repr(node.arg)


def _format_call(name: str, operands: list[Text]) -> Text:
    return Text(f"{name}({', '.join(operand.text for operand in operands)})")


def _format_element(operands: list[Text]) -> str:
    return f"{operands[0].text}[{operands[1].text}]"


def _format_guard(node: UOp, texts: Mapping[UOp, Text]) -> str:
    return "" if node.mask is TRUE else f" if {texts[node.mask].parenthesize_below(_OR)}"


def _format_ranged(node: UOp, texts: Mapping[UOp, Text]) -> Text:
    operands, values = [texts[source] for source in node.src], [texts[value] for value in node.values]
    if node.op is Op.STORE:
        head = f"{_format_element(operands)} {'' if node.arg is None else node.arg.name}= {values[0].text}"
    elif node.op is Op.STAGE:
        head = f"{node.arg or 'stage'}({operands[0].text})[{operands[1].text}] = {values[0].text}"
    else:
        head = f"{node.op.name.lower()} {_format_call(node.arg.name, values).text}"
    loops = f" for {', '.join(axis.arg for axis in node.ranges)}" if node.ranges else ""
    return Text(head + loops + _format_guard(node, texts), _CONDITIONAL)


def _format_relation(symbol: str, a: Text, b: Text) -> Text:
    return Text(f"{a.parenthesize_below(_SUM)} {symbol} {b.parenthesize_below(_SUM)}", _RELATION)


def _format_algebra(node: UOp, operands: list[Text]) -> Text:
    match node.op:
        case Op.SUM:
            return _format_sum(node, operands)
        case Op.PRODUCT:
            return Text("*".join(sorted(operand.parenthesize_below(_ATOM) for operand in operands)), _PRODUCT)
        case Op.FLOORDIV | Op.MOD:
            divisor = operands[1] if node.src[1].low >= 1 else _format_call("max", [operands[1], Text("1")])
            symbol = "//" if node.op is Op.FLOORDIV else "%"
            return Text(f"{operands[0].parenthesize_below(_ATOM)} {symbol} {divisor.parenthesize_below(_ATOM)}", _SUM)
        case Op.WHERE:
            condition, then, otherwise = (operand.parenthesize_below(_OR) for operand in operands)
            return Text(f"{then} if {condition} else {otherwise}", _CONDITIONAL)
        case Op.AND | Op.OR:
            operator_precedence = _AND if node.op is Op.AND else _OR
            return Text(
                f" {node.op.name.lower()} ".join(
                    operand.parenthesize_below(operator_precedence) for operand in operands
                ),
                operator_precedence,
            )
        case Op.NOT:
            return Text(f"not {operands[0].parenthesize_below(_NOT)}", _NOT)
        case op if op in _RELATIONS:
            return _format_relation(_RELATIONS[op], *operands)
    return _format_call(node.op.name.lower(), operands)


def _format_sum(node: UOp, operands: list[Text]) -> Text:
    *coefficients, constant = node.arg
    parts = []
    for coefficient, term in sorted(
        zip(coefficients, operands, strict=True), key=lambda pair: (-pair[0], pair[1].text)
    ):
        factor = "" if abs(coefficient) == 1 else f"{abs(coefficient)}*"
        parts.append((coefficient, factor + term.parenthesize_below(_SUM if coefficient == 1 else _PRODUCT)))
    if constant:
        parts.append((constant, str(abs(constant))))
    text = "".join(f" {'-' if coefficient < 0 else '+'} {part}" for coefficient, part in parts)
    return Text(text[3:] if parts[0][0] > 0 else f"-{text[3:]}", _SUM)

"""Graph traversal and rewriting. Traversals are iterative, so graph depth is not limited by the Python stack."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import lru_cache

from .build import TRUE
from .uop import RANGED_OPS, Op, Rules, UOp

MAX_SORTED_KERNELS = 1 << 10  # Fusion and scheduling traverse each kernel many times, so its order is memoised.


def toposort(*roots: UOp, skip: Container[UOp] = ()) -> list[UOp]:
    """Return each node reachable from `roots` once, sources first, in an order that depends only on the graph."""
    if len(roots) == 1 and not skip and roots[0].op is Op.SINK:
        return [*_sort_kernel(roots[0])]
    return _sort_nodes(roots, skip)


@lru_cache(maxsize=MAX_SORTED_KERNELS)
def _sort_kernel(sink: UOp) -> list[UOp]:
    return _sort_nodes((sink,), ())


def _sort_nodes(roots: Sequence[UOp], skip: Container[UOp]) -> list[UOp]:
    order: list[UOp] = []
    seen: set[UOp] = set()
    sources = iter(roots)
    path: list[tuple[UOp, Iterator[UOp]]] = []  # Each unfinished node, with its remaining siblings.
    while True:
        for node in sources:
            if node not in seen and node not in skip:
                seen.add(node)
                if node.src:
                    path.append((node, sources))
                    sources = iter(node.src)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, sources = path.pop()
            order.append(node)


def find_nodes(root: UOp, *ops: Op) -> list[UOp]:
    return [node for node in toposort(root) if node.op in ops]


def transform_graph(
    root: UOp, rebuild: Callable[[UOp, tuple[UOp, ...]], UOp], memo: dict[UOp, UOp] | None = None
) -> UOp:
    """Rebuild each node under `root` once, by passing the node and its rebuilt sources to `rebuild`.

    `memo` stores the results, and may be shared between calls.
    """
    memo = {} if memo is None else memo
    get_result = memo.__getitem__
    for node in toposort(root, skip=memo):
        memo[node] = rebuild(node, tuple(map(get_result, node.src)))
    return memo[root]


def replace_nodes(root: UOp, replacements: Mapping[UOp, UOp]) -> UOp:
    """Apply `replacements` to every occurrence under `root`, whether bound or free."""
    return transform_graph(root, UOp.with_src, dict(replacements))


def rewrite_graph(root: UOp, rules: Rules, memo: dict[UOp, UOp] | None = None) -> UOp:
    """Apply `rules` to `root` bottom-up, and again to their results, until none matches."""
    memo = {} if memo is None else memo
    pending = toposort(root, skip=memo)[::-1]
    replacements: dict[UOp, UOp] = {}
    while pending:
        node = pending.pop()
        if node in memo:
            continue
        if node in replacements:
            if replacements[node] not in memo:
                raise RuntimeError(f"rewrite does not terminate: the replacement of {node!r} contains that node")
            memo[node] = memo[replacements[node]]
            continue
        rebuilt = node.with_src([memo[source] for source in node.src])
        result = rebuilt if rebuilt is not node else rules.apply_first_match(node)
        if result is None:
            memo[node] = node
        else:
            replacements[node] = result
            pending += (node, *toposort(result, skip=memo)[::-1])
    return memo[root]


def substitute_axes(
    root: UOp,
    values: Mapping[UOp, UOp],
    memo: dict[UOp, UOp] | None = None,
    inner_memos: list[dict[UOp, UOp]] | None = None,
) -> UOp:
    """Substitute `values` for the free axes of `root`. An axis that a reduction binds again is unchanged there.

    The nodes in such a reduction get other replacements than in `memo`, so its memo is appended to `inner_memos`.
    """
    memo = {} if memo is None else memo
    axes = frozenset(values)
    pending = [root]
    while pending:
        node = pending[-1]
        if node in memo:
            pass
        elif node in axes:
            memo[node] = values[node]
        elif axes.isdisjoint(node.free):
            memo[node] = node
        elif node.op in RANGED_OPS and (rebound := axes.intersection(node.ranges) - node.free):
            inner_memo: dict[UOp, UOp] = {}
            memo[node] = substitute_axes(node, {axis: values[axis] for axis in axes - rebound}, inner_memo, inner_memos)
            if inner_memos is not None:
                inner_memos.append(inner_memo)
        elif missing := [source for source in node.src if source not in memo]:
            pending += missing
            continue
        else:
            memo[node] = node.with_src([memo[source] for source in node.src])
        pending.pop()
    return memo[root]


def reindex_axes(
    root: UOp,
    values: Mapping[UOp, UOp],
    axes: Mapping[UOp, Sequence[UOp]],
    guard: UOp = TRUE,
    mask_loads: bool = True,
    memo: dict[UOp, UOp] | None = None,
) -> UOp:
    """Change the loop variables of `root`: each old axis becomes its expression in `values`.

    A loop over an old axis becomes loops over its entry in `axes`. Points where `guard` is false are masked out.
    An empty `memo` receives the replacement of each node.
    """
    memo = {} if memo is None else memo
    memo.update(values)
    old_axes = frozenset(values)
    innermost = frozenset(new_axis for new_axes in axes.values() for new_axis in new_axes[-1:])

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op in RANGED_OPS and not old_axes.isdisjoint(node.ranges):
            ranges = (
                new_axis for axis in node.ranges for new_axis in (axes[axis] if axis in old_axes else (memo[axis],))
            )
            operands = list(src[: len(src) - len(node.ranges)])
            position = node.src.index(node.mask)
            operands[position] &= guard
            return node.with_src((*operands, *dict.fromkeys(ranges)))
        if guard is not TRUE and mask_loads and node.op in (Op.LOAD, Op.STAGE, Op.CHECK):
            position = 1 if node.op is Op.CHECK else 2
            used_axes = node.free if node.op is Op.CHECK else node.index.free | node.mask.free
            # A load that is invariant along the innermost axis reads the same element as a valid point does.
            is_shared = node.op is Op.LOAD and innermost.isdisjoint(src[1].free | src[2].free)
            if not old_axes.isdisjoint(used_axes) and not is_shared:
                return node.with_src((*src[:position], src[position] & guard, *src[position + 1 :]))
        return node.with_src(src)

    return transform_graph(root, rebuild_node, memo)


def gated(value: UOp, condition: UOp) -> UOp:
    """Return `value` with its loads and checks masked by `condition`.

    Where `condition` is false the result is arbitrary, nothing is read and no error is reported.
    """

    def rebuild_node(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Op.RANGE:  # Masking a loaded extent would create a different axis.
            return node
        if node.op is Op.STAGE and not node.free:  # It is computed once, for all its loads.
            return node
        if node.op is Op.LOAD or node.op is Op.CHECK:
            src = (*src[:-1], src[-1] & condition)
        return node.with_src(src)

    return value if condition is TRUE else transform_graph(value, rebuild_node, {condition: condition})

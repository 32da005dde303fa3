"""The schedule language. Each primitive returns a new `Schedule` that computes the same result in another order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from .. import ir
from ..analysis.contraction import Contraction, NotAContractionError
from ..analysis.kernel import KernelAnalysis, is_ragged
from ..ir import TRUE, Op, UOp
from ..ir.index import ceil_div, compute_bound, multiply_indices, unflatten_index
from ..ir.uop import COMBINING_OPS, RANGED_OPS
from ..machine import Machine
from . import finite, legality, online, quantised, winograd
from .compute_at import compute_stage_at
from .handles import Memo, Revision, ValueReference
from .instructions import INSTRUCTIONS, OperandLayout, get_operand_dtype, tensorize_contractions
from .kinds import AxisKind, IllegalSchedule
from .outline import outline_statements
from .prefetch import attach_prefetches, build_prefetches, find_costliest_reduction
from .recording import LABEL_PATTERN, RecordedSchedule, register_primitive
from .rfactor import factor_reductions
from .staging import build_stage

Tail = Literal["exact", "mask", "peel", "clamp", "shorten"]


@dataclass(frozen=True)
class Schedule(RecordedSchedule):
    @staticmethod
    def of(sink: UOp, machine: Machine | None = None) -> Schedule:
        """Return the serial loop nest of `sink`, with each reduction inside the axes that it depends on."""
        revision = Revision(sink)
        binders = [node for node in revision.nodes if node.op in RANGED_OPS]
        scan_axes = [axis for node in binders if node.op in (Op.SCAN, Op.PREFIX) for axis in node.ranges]
        reduction_axes = [axis for node in reversed(binders) if node.op is Op.REDUCE for axis in node.ranges]
        inner = dict.fromkeys(scan_axes + reduction_axes)
        outer = [axis for node in reversed(binders) for axis in node.ranges if axis not in inner]
        order = [dependency.arg for axis in (*outer, *inner) for dependency in ir.find_nodes(axis, Op.RANGE)]
        return Schedule(revision, tuple(dict.fromkeys(order)), {}, machine or Machine())

    @register_primitive
    def split(self, name: str, factor: int, inner: str, tail: Tail = "peel") -> Schedule:
        """Turn `for i in n` into `for i in ceil(n / factor): for inner in factor`.

        Where `factor` does not divide `n`, the points past the end are masked in every iteration ("mask"), masked
        only in a peeled last iteration ("peel"), or clamped to the last valid point, so that loads need no mask
        ("clamp"). With "shorten", the last inner loop ends early. With `tail="exact"`, such a split is illegal.
        """
        axis = self._get_serial_axis(name)
        _check_positive_integer("factor", factor)
        outer_axis = ir.axis(name, ceil_div(axis.extent, factor))
        length = (axis.extent - outer_axis * factor).minimum(factor).maximum(1) if tail == "shorten" else factor
        inner_axis = ir.axis(self._check_new_name(inner), length)
        index = outer_axis * factor + inner_axis
        guard = _build_bounds_guard(index, axis.extent, tail)
        if tail == "exact" and guard is not TRUE:
            raise IllegalSchedule(f"{factor} is not known to divide the extent of {name}")
        if tail == "clamp" and axis.extent.free and axis.extent.low < 1:
            raise IllegalSchedule(f"the extent of {name} may be 0, so tail='clamp' has no valid index to clamp to")
        value = index.minimum(axis.extent - 1) if tail == "clamp" else index
        return self._reindex_axes({axis: value}, (outer_axis, inner_axis), guard, mask_loads=tail != "clamp")

    @register_primitive
    def pad_to(self, name: str, multiple: int) -> Schedule:
        """Turn `for i in n` into `for i in ceil(n / multiple) * multiple: if i < n`."""
        axis = self._get_serial_axis(name)
        _check_positive_integer("multiple", multiple)
        return self._pad_axis(axis, ceil_div(axis.extent, multiple) * multiple, "mask")

    @register_primitive
    def merge(self, *names: str) -> Schedule:
        """Turn `for i in n: for j in m` into `for i in n * m`, at the position of the first axis."""
        axes = [self._get_serial_axis(name) for name in names]
        legality.check_merge(self, axes)
        extents = [axis.extent for axis in axes]
        merged = ir.axis(names[0], multiply_indices(extents))
        result = self._reindex_axes(dict(zip(axes, unflatten_index(merged, extents), strict=True)), (merged,))
        return result._replace_fields(order=tuple(name for name in self.order if name not in names[1:]))

    @register_primitive
    def reorder(self, *names: str) -> Schedule:
        """Permute the axes `names` into that order, among the positions that they already occupy.

        A spatial axis that moves inside a reduction axis turns the accumulator into an array.
        """
        if len({self.get_axis(name) for name in names}) < len(names):
            raise IllegalSchedule(f"expected distinct axes, got {', '.join(names)}")
        next_names = iter(names)
        return self._replace_fields(order=tuple(next(next_names) if name in names else name for name in self.order))

    @register_primitive
    def tile(self, names: Sequence[str], factors: Sequence[int], inner: Sequence[str], tail: Tail = "peel") -> Schedule:
        """Split each of `names` by its factor, and move all the `inner` axes inside all the outer ones."""
        for name, factor, inner_name in zip(names, factors, inner, strict=True):
            self = self.split(name, factor, inner_name, tail=tail)
        return self.reorder(*names, *inner)

    @register_primitive
    def upcast(self, name: str, kind: str = "vector") -> Schedule:
        """Expand the short axis `name` inside each statement: as vector lanes ("vector"), or as copies ("unroll").

        Unrolling a reduction axis keeps one accumulator, unless `rfactor` gives each copy its own.
        """
        if kind not in (AxisKind.VECTOR, AxisKind.UNROLL):
            raise IllegalSchedule(f"kind must be 'vector' or 'unroll', got {kind!r}")
        return self._set_axis_kind(name, AxisKind(kind))

    @register_primitive
    def bind(self, name: str, *, threads: int | None = None) -> Schedule:
        """Bind the short axis `name` to the threads of a GPU block: one per point or, in Triton, about `threads`."""
        if threads is not None:
            if not self.machine.has_block_tensors:
                raise IllegalSchedule(f"only a Triton target takes the threads argument, got threads={threads!r}")
            _check_positive_integer("threads", threads)
        return self._set_axis_kind(name, AxisKind.THREAD)

    @register_primitive
    def parallel(self, *names: str) -> Schedule:
        """Move the axes `names` outermost, and run their points as independent tasks."""
        for name in names:
            legality.check_parallel(self, axis := self._get_serial_axis(name))
            if is_ragged(axis):  # The task count must be known before any data is read.
                self = self._pad_axis(axis, compute_bound(axis.extent, upper=True), "mask")
        kinds = {**self.kinds, **dict.fromkeys(names, AxisKind.PARALLEL)}
        already_parallel = [name for name in self.order if self.kinds.get(name) is AxisKind.PARALLEL]
        return self._replace_fields(kinds=kinds, order=tuple(dict.fromkeys((*already_parallel, *names, *self.order))))

    @register_primitive
    def rfactor(self, *names: str, wide: bool = False, partials: str | None = None) -> Schedule:
        """Turn `sum(i, j)` into `sum(i, sum(j))` for `rfactor("i")`: each `i` has its own partial result.

        With `wide`, float32 partial sums are added in float64. With `partials`, they are stored, so that the axis
        can be made parallel, and a later loop of that name combines them. Scans factor in the same way.
        """
        axes = [self.get_axis(name) for name in names]
        if not any(node.op in COMBINING_OPS and set(axes) & set(node.ranges) for node in self.nodes):
            raise IllegalSchedule(f"nothing is reduced or scanned over {', '.join(names)}")
        if partials is not None and len(axes) > 1:
            raise IllegalSchedule(f"partials needs exactly one axis, got {len(axes)}: merge them first")
        memo: dict[UOp, UOp] = {}
        sink = factor_reductions(self, axes, memo, wide, partials and self._check_new_name(partials))
        return self._replace_fields(sink, memo, order=(*self.order, partials) if partials else self.order)

    @register_primitive
    def stage(
        self,
        value: ValueReference,
        at: str | None,
        layout: Sequence[str] = (),
        fresh: str = "",
        region: bool = False,
        skewed: bool = False,
    ) -> Schedule:
        """Compute `value` into a temporary array once per iteration of loop `at`, or only once if `at` is None.

        `value` is a handle, a number in the printed IR, or the name of a buffer that is loaded once. The array spans
        the value's axes inside `at`, with those in `layout` last. With `fresh`, the loops that fill it are new axes,
        named with that suffix, that can be scheduled separately from the loops that read it. With `region` too, the
        array spans the union of overlapping windows, instead of each window. With `skewed`, strides are padded to
        avoid cache set conflicts.
        """
        if region and not fresh:
            raise IllegalSchedule("region=True needs a suffix for the new axes: pass `fresh`")
        node = self.get_value(value)
        array, index = build_stage(self, node, at, layout, region, skewed)
        copies: list[Memo] = []
        renamed: dict[str, tuple[str, ...]] = {}
        if fresh:
            copies, renamed = self._copy_axes(array, fresh, array.ranges)
            array = copies[0][array]
        memo = {node: ir.load(array, index)}
        return self._replace_axes(ir.transform_graph(self.sink, UOp.with_src, memo), renamed, memo, *copies)

    @register_primitive
    def compute_at(self, producer: str, loop: str, layout: Sequence[str] = ()) -> Schedule:
        """Compute the stage named `producer` inside `loop`, over the region that one iteration of `loop` reads.

        The region covers all its consumers. Its array has the producer's axes in `layout` last.
        In Triton, the region must be one block, which has the consumers' axes and needs no array.
        """
        memo: dict[UOp, UOp] = {}
        sink, order = compute_stage_at(self, producer, loop, layout, memo)
        return self._replace_fields(sink, memo, order=order)

    @register_primitive
    def outline(self, at: str | None, partition: str | None = None, count: int = 1) -> Schedule:
        """Make each statement inside loop `at` a kernel that the target's heuristic schedules. This is the last step.

        The iterations of the serial loop `partition` are distributed over `count` tasks, each with its own copy of the
        sums over that loop.
        """
        _check_positive_integer("count", count)
        return self._replace_fields(outlined=outline_statements(self, at, partition, count))

    @register_primitive
    def rename(self, name: str, new: str) -> Schedule:
        """Rename the loop `name` to `new`."""
        axis = self._get_serial_axis(name)
        memo = {axis: ir.axis(self._check_new_name(new), axis.extent)}
        return self._replace_axes(ir.transform_graph(self.sink, UOp.with_src, memo), {name: (new,)}, memo)

    @register_primitive
    def tensorize(self, instruction: str) -> Schedule:
        """Rewrite the contractions to use `instruction`, one of `INSTRUCTIONS`.

        A dot product changes the extent of K, so it precedes the tiling. `tl.dot` applies to axes that are bound.
        """
        if instruction not in INSTRUCTIONS:
            raise IllegalSchedule(f"instruction must be one of {', '.join(INSTRUCTIONS)}, got {instruction!r}")
        sink = tensorize_contractions(INSTRUCTIONS[instruction], self)
        has_new_axes = INSTRUCTIONS[instruction].layout is OperandLayout.K_WORDS
        return self._replace_kernel(sink) if has_new_axes else self._replace_fields(sink=sink)

    @register_primitive
    def winograd(self) -> Schedule:
        """Rewrite a 3x3 convolution with F(2x2, 3x3). A non-finite result may be wrong, so the kernel reports it."""
        try:
            return self._replace_kernel(winograd.apply_winograd(Contraction.from_kernel(KernelAnalysis(self.sink))))
        except NotAContractionError as reason:
            raise IllegalSchedule(str(reason)) from None

    @register_primitive
    def zero_fill(self) -> Schedule:
        """Replace each contraction's mask with zero padding of an operand. The kernel reports a non-finite result."""
        return self._replace_nodes(finite.replace_masks_with_zeros(self.nodes))

    @register_primitive
    def watch_products(self) -> Schedule:
        """Make the kernel report any contraction whose result is not finite."""
        return self._replace_nodes(
            {result: finite.check_finite(result) for result in finite.find_contraction_results(self.nodes)}
        )

    @register_primitive
    def factor_out(self, loosely: bool = False) -> Schedule:
        """Hoist the scales of quantised operands out of the innermost sums, which is valid for finite values.

        With `loosely`, their rounding to float16 or bfloat16 is dropped. Zero points always stay inside the sums.
        """
        return self._replace_nodes(quantised.factor_out_scales(self.sink, loosely))

    @register_primitive
    def pack_nibbles(self, buffer: str, name: str) -> Schedule:
        """Repack the int8 `buffer`, with values in [-8, 7], into words of one int4 per point of axis `name`."""
        return self._replace_nodes(quantised.repack_as_int4(self.sink, buffer, self.get_axis(name)))

    @register_primitive
    def online_softmax(
        self, name: str, factor: int, inner: str, tail: Tail = "mask", approximate: bool = False
    ) -> Schedule:
        """Split attention's key axis `name` by `factor`, and fuse all the passes over each block of keys.

        With `approximate`, in Triton, the scores stay in float32, the exponential is the GPU's approximate
        instruction, and the weights are rounded to the dtype of the values before they are normalized.
        """
        self._get_serial_axis(name)
        weight_dtype = None
        if approximate:
            if not self.machine.has_block_tensors or (attention := KernelAnalysis(self.sink).attention) is None:
                raise IllegalSchedule("approximate=True needs an attention kernel and a Triton target")
            self = self._replace_fields(online.remove_score_rounding(self.sink, attention))
            weight_dtype = get_operand_dtype(attention.output.values[0])
        split = self._replace_nodes(online.split_softmax_reductions(self.sink)).split(name, factor, inner, tail)
        memos = online.apply_online_softmax(split.sink, split.get_axis(name), split.get_axis(inner), weight_dtype)
        if memos is None:
            raise IllegalSchedule(
                f"expected a float32 maximum over {name}, followed by sums that are linear in exp(x - maximum)"
            )
        return split._replace_nodes(*memos)

    def _replace_kernel(self, sink: UOp) -> Schedule:
        if self.kinds:
            raise IllegalSchedule(
                f"this step must precede parallel, upcast and bind, which were applied to {', '.join(self.kinds)}"
            )
        return self._replace_fields(sink=sink, order=Schedule.of(sink).order)

    def _replace_nodes(self, replacements: Memo, *other_memos: Memo) -> Schedule:
        """Return the schedule with `replacements` applied to its kernel. New axes become the innermost loops."""
        memo = dict(replacements)
        result = self._replace_fields(ir.transform_graph(self.sink, UOp.with_src, memo), memo, *other_memos)
        return result._replace_fields(order=tuple(dict.fromkeys((*self.order, *result.axes))))

    @register_primitive
    def fork(self, buffer: ValueReference, suffix: str, at: str | None = None) -> Schedule:
        """Give the stores to `buffer` separate copies of the axes inside loop `at`, named with `suffix`.

        `buffer` may also be the handle of one store.
        """
        if isinstance(buffer, str) and not LABEL_PATTERN.fullmatch(buffer):
            stores = [store for store in self.sink.src if store.array.arg == buffer]
        else:
            stores = [store for store in [self.get_value(buffer)] if store.op is Op.STORE]
        if not stores:
            raise IllegalSchedule(f"buffer {buffer!r} is not stored by this kernel")
        legality.check_fork(self)
        memos: list[Memo] = [{}]  # A value that other stores still use keeps its handle.
        forks, renamed = {}, {}
        for store in stores:
            copies, renaming = self._copy_axes(store, suffix, self.get_inner_axes(store.ranges, at))
            forks[store] = copies[0][store]
            memos += copies
            renamed.update(renaming)
        return self._replace_axes(ir.sink(forks.get(store, store) for store in self.sink.src), renamed, *memos)

    @register_primitive
    def prefetch(
        self,
        buffer: ValueReference,
        at: str,
        during: Sequence[str],
        ahead: int = 1,
        each: Sequence[str] = (),
        lines: int = 1,
    ) -> Schedule:
        """Prefetch the part of `buffer` that is accessed `ahead` iterations of loop `at` later.

        The prefetches are spread over the reduction loops `during`. `buffer` may also be a load's handle or
        number. Every point of the axes `each` prefetches its own part. One prefetch covers `lines` cache lines.
        """
        loop, loops = self.get_axis(at), [self._get_serial_axis(name) for name in during]
        if isinstance(buffer, str) and not LABEL_PATTERN.fullmatch(buffer):
            accesses = [node for node in self.nodes if node.op in (Op.LOAD, Op.STORE) and node.array.arg == buffer]
        else:
            accesses = [node for node in [self.get_value(buffer)] if node.op is Op.LOAD]
        if len(accesses) != 1:
            raise IllegalSchedule(f"buffer {buffer!r} must be accessed exactly once, got {len(accesses)} accesses")
        _check_positive_integer("lines", lines)
        covered_axes = self.get_inner_axes(accesses[0].index.free.difference(map(self.get_axis, each)), at)
        reduction = find_costliest_reduction(self.nodes, loops[-1] if loops else loop)
        value = attach_prefetches(reduction, build_prefetches(accesses[0], loop, ahead, covered_axes, loops, lines))
        replacement = reduction.with_src((reduction.mask, value, *reduction.src[2:]))
        return self._replace_nodes({reduction: replacement}, {reduction.values[0]: value})

    def _copy_axes(
        self, writer: UOp, suffix: str, axes: Sequence[UOp]
    ) -> tuple[list[Memo], dict[str, tuple[str, ...]]]:
        """Copy `writer` over new `axes` named with `suffix`. Return the memos, and each axis's new loop names.

        The first memo has the copy of `writer`. Writers that are copied with the same suffix share their loops.
        """
        copies: dict[UOp, UOp] = {}
        for axis in self.sort_axes(axes):
            copies[axis] = ir.axis(axis.arg + suffix, ir.substitute_axes(axis.extent, copies))
            if self.axes.get(axis.arg + suffix) is not copies[axis]:
                self._check_new_name(axis.arg + suffix)
        memo: dict[UOp, UOp] = {}
        inner_memos: list[dict[UOp, UOp]] = []
        memo[writer] = writer.with_src(ir.substitute_axes(source, copies, memo, inner_memos) for source in writer.src)
        return [memo, *inner_memos], {axis.arg: (copy.arg, axis.arg) for axis, copy in copies.items()}

    def _set_axis_kind(self, name: str, kind: AxisKind) -> Schedule:
        axis = self._get_serial_axis(name)
        legality.check_axis_kind(self, axis, kind)
        for other in self.order:  # A loop bound cannot differ between lanes, so the loop runs to their maximum.
            if other in self.axes and axis in (extent := self.axes[other].extent).free:
                self = self._pad_axis(self.axes[other], compute_bound(extent, True, {axis}), "peel")
        memo: dict[UOp, UOp] = {}
        sink = factor_reductions(self, [axis], memo, scans_only=kind is AxisKind.UNROLL)
        result = self._replace_fields(sink, memo, kinds={**self.kinds, name: kind})
        legality.check_resources(result)
        return result

    def _pad_axis(self, axis: UOp, extent: UOp, tail: Tail) -> Schedule:
        padded_axis = ir.axis(axis.arg, extent)
        guard = _build_bounds_guard(padded_axis, axis.extent, tail)
        return self._reindex_axes({axis: padded_axis}, (padded_axis,), guard)

    def _reindex_axes(
        self, values: Memo, new_axes: Sequence[UOp], guard: UOp = TRUE, mask_loads: bool = True
    ) -> Schedule:
        """Replace the loops over the axes in `values` with loops over `new_axes`, as `ir.reindex_axes` does."""
        memo: dict[UOp, UOp] = {}
        sink = ir.reindex_axes(self.sink, values, dict.fromkeys(values, new_axes), guard, mask_loads, memo)
        return self._replace_axes(sink, {axis.arg: tuple(new.arg for new in new_axes) for axis in values}, memo)

    def _get_serial_axis(self, name: str) -> UOp:
        if (kind := self.get_kind(self.get_axis(name))) is not AxisKind.SERIAL:
            raise IllegalSchedule(f"expected a serial axis, but {name} is already {kind}")
        return self.axes[name]

    def _check_new_name(self, name: str) -> str:
        if name in self.order:
            raise IllegalSchedule(f"the axis name {name!r} is already in use")
        if not (name.isascii() and name.isidentifier()):
            raise IllegalSchedule(f"the axis name {name!r} is not an identifier in ASCII")
        return name

    def _replace_axes(self, sink: UOp, replacements: Mapping[str, tuple[str, ...]], *memos: Memo) -> Schedule:
        order = (new for name in self.order for new in replacements.get(name, (name,)))
        revision = Revision(sink, self.revision, memos, replacements)
        return self._replace_fields(revision=revision, order=tuple(dict.fromkeys(order)))

    def _replace_fields(self, sink: UOp | None = None, *memos: Memo, **fields: Any) -> Schedule:
        """Return a copy with `fields` and the kernel `sink`. Without `memos`, only unchanged nodes keep handles."""
        if sink is not None and sink is not self.sink:
            fields["revision"] = Revision(sink, self.revision, memos)
        return dataclasses.replace(self, **fields)


class Variant(NamedTuple):
    """A schedule, and the condition on the sizes under which it runs."""

    schedule: Schedule
    condition: UOp = TRUE
    is_fallback: bool = False  # If so, it runs only when the previous variant reported a non-finite value.


def _check_positive_integer(parameter: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise IllegalSchedule(f"{parameter} must be a positive integer, got {value!r}")


def _build_bounds_guard(index: UOp, extent: UOp, tail: Tail) -> UOp:
    if tail not in get_args(Tail):
        raise IllegalSchedule(f"tail must be 'exact', 'mask', 'peel', 'clamp' or 'shorten', got {tail!r}")
    if tail == "shorten":
        return TRUE
    return ir.make_node(Op.INSIDE, TRUE.dtype, (index, extent), "peel" if tail == "peel" else None)

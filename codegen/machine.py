"""The description of a machine: its hardware, its capabilities and the parameters of the cost model.

Each target builds one, as `target.machine`. Lowering, fusion and scheduling read its fields, and never test the kind of
the target. What varies between the kernels of one machine is in `schedule/tuning.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .ir import DType, UOp

CACHE_LINE_BYTES = 64
WAY_BYTES = 4096  # Addresses this far apart map to the same set of the L1 cache, which is indexed within a page.


class CacheSizes(NamedTuple):
    """Cache sizes in bytes. The defaults are conservative, for cross-compilation.

    A budget is the size up to which an array stays in that cache, while the other arrays of its loop pass through.
    """

    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10  # The largest cache that is private to a core.
    l3_bytes: int = 16 << 20

    @property
    def l1_budget(self) -> int:
        return self.l1_bytes * 2 // 3

    @property
    def l2_budget(self) -> float:
        return self.l2_bytes * 0.6

    @property
    def l3_budget(self) -> int:
        return self.l3_bytes // 2

    @property
    def l1_result_budget(self) -> int:
        """For partial results, which share the cache with both operands."""
        return self.l1_bytes // 2

    @property
    def l2_result_budget(self) -> int:
        return self.l2_bytes // 3

    @property
    def l2_block_budget(self) -> int:
        """For one block of an operand, which shares the cache with the next block, the other operand and results."""
        return self.l2_bytes // 4

    @property
    def l1_eviction_bytes(self) -> int:
        """The size from which almost none of an array is left in L1 after a pass over it."""
        return 2 * self.l1_bytes

    def estimate_l1_footprint(self, row_count: float, stride_bytes: int) -> float:
        """Return the L1 capacity that `row_count` rows occupy, given that `stride_bytes` may map them to few sets."""
        return row_count * math.gcd(stride_bytes, WAY_BYTES)


@dataclass(frozen=True)
class CostParameters:
    """The parameters of `analysis/cost_model.py`, in cycles of one core. The defaults are fitted to AMD Zen."""

    # Issue.
    operations_per_cycle: float = 3  # Vector operations of the IR, of any kind.
    instructions_per_cycle: float = 3.4  # In a register tile, for any mix of vector instructions on four pipes.
    fmas_per_cycle: float = 2
    loads_per_cycle: float = 1.8
    uncached_element_cycles: float = 1.2  # The stall for each broadcast element that comes from main memory.
    fma_latency_cycles: float = 4.75  # With a margin: a tile that only just hides the latency misses the peak.

    # For one vector.
    copy_cycles: float = 2.5
    transpose_cycles: float = 5
    gather_cycles: float = 60  # Lane by lane.
    horizontal_sum_cycles: float = 6  # Rows that share a shuffle tree take under half of this.
    group_scale_cycles: float = 2  # Scaling the sum of one group, and adding it to a total that may have spilled.
    l2_accumulator_cycles: float = 0.5  # Reloading a partial result from L2.
    l3_accumulator_cycles: float = 3

    # For one cache line.
    l2_line_cycles: float = 2  # The bandwidth of L2.
    l2_miss_factor: float = 2.5  # Of that, for a line that the inner loop fetches from beyond L2.
    l3_line_cycles: float = 1  # The latency that prefetching and arithmetic leave exposed.
    memory_line_cycles: float = 2.5
    strided_fetch_factor: float = 4  # Of those, for short row segments, which the prefetcher does not follow.
    single_stream_cycles: float = 2  # In addition, if a core reads only one sequential stream.
    line_stall_cycles: float = 20  # If no arithmetic overlaps the fetch.
    remote_line_cycles: float = 6  # If another core has just written it: about 4 within a chiplet, and 50 between two.

    # Control.
    loop_cycles: float = 0.2  # Per step of K, for the loop and its prefetches.
    tile_setup_cycles: float = 15
    task_setup_cycles: float = 60
    imbalance_tasks: float = 0.15  # The expected wait for the slowest worker, as a fraction of one task.
    barrier_cycles: float = 2500  # The wait of all workers between two launches.
    stage_startup_cycles: float = 300  # Entering one part of a tiled kernel.

    # Writing a byte past a core's private cache and reading it back.
    shared_cache_cycles_per_byte: float = 1 / 16
    memory_cycles_per_byte: float = 1 / 4
    weight_cycles_per_byte: float = 1 / 64  # Reading weights again for another tile.


@dataclass(frozen=True)
class Machine:
    """The defaults describe one core that has no optional capability."""

    # Hardware.
    workers: int = 1  # The tasks that run at once: the threads of a CPU's pool, or the multiprocessors of a GPU.
    vector_bytes: int = 16
    registers: int = 16  # Vector registers.
    caches: CacheSizes = field(default_factory=CacheSizes)
    instructions: tuple[str, ...] = ()  # The supported dot products, as keys of `INSTRUCTIONS`.
    resident_threads: int = 0  # The threads, in all blocks, that a full grid keeps in flight.
    latency_bound_threads: int = 0  # A smaller grid is bound by latency, so its work per thread is minimised.
    has_fast_float64: bool = False  # Whether float64 arithmetic is about as fast as float32.
    has_fast_gathers: bool = False  # Whether lanes that load from unrelated addresses cost about as much as a vector.
    has_fast_rsqrt: bool = False  # Whether a reciprocal square root is cheap enough to recompute for each element.
    has_fast_reductions: bool = False  # Whether a backward pass should reduce a row again, rather than save the sums.

    # The limits of a legal schedule.
    max_unroll_factor: int = 256  # Of one statement. Copies beyond the register file only spill.
    max_block_threads: int = 0  # Zero if the machine has no thread blocks.
    has_atomics: bool = False  # Whether points of a scatter that may collide can run concurrently.
    has_block_tensors: bool = False  # Whether a bound axis is a tensor dimension that Triton distributes over threads.

    # Which matmuls are generated. The others become library calls.
    generates_matmuls: bool = False  # Whether large matmuls are generated by default.
    library_dtypes: frozenset[DType] = frozenset()  # The exceptions to that default, unless they have few rows.
    matmul_dtypes: frozenset[DType] = frozenset()  # Matmuls of these dtypes are generated even without that default.
    # If set, `matmul_dtypes` covers only matmuls around a softmax, in kernels that satisfy this predicate.
    should_generate_matmul: Callable[[UOp, Machine], bool] | None = None
    has_tensor_cores: bool = False  # Whether matmuls run on aligned tiles, with both operands in one 16-bit dtype.
    has_aten: bool = True  # If False, no operator falls back to ATen for speed or for its order of ties.

    # The kernels that the heuristic schedules well. The fuser builds no others.
    max_small_elements: int = 1 << 16  # A kernel of at most this many elements is fast in any shape.
    max_contiguous_row: int = 1 << 17  # The longest row that stays in a private cache or in registers between passes.
    max_reread_bytes: int = 0  # Reading this much twice is faster than a single-pass algorithm's extra arithmetic.
    max_strided_row: int = 256  # The longest row that is strided in memory and can be read twice from the cache.
    max_transposed_row: int = 0  # The same for a row with contiguous results, which is transposed anyway.
    max_mixed_row: int | None = None  # The longest row whose reduction fuses with column sums that stay in registers.
    supports_segments: bool = False  # Whether loops over the ragged segments of a tensor are generated.
    supports_selection: bool = False  # Whether `topk` and `histc`, which compare with every candidate, are generated.
    has_fast_scatters: bool = False  # Whether a sparse gradient is faster as a scatter than as a gather over windows.
    has_parallel_scans: bool = False  # Whether workers cooperate on one scan, so that it needs few columns.
    supports_tile_fusion: bool = False  # Whether a task can run several kernels on one tile: `Target.render_tiles`.
    supports_mask_bounds: bool = False  # Whether attention's masks become loop bounds that are loaded from a table.
    chunks_losses: bool = False  # Whether a vocabulary's projection and its cross entropy run in chunks of rows.
    limits_peak_memory: bool = False  # Whether a fusion is rejected if it overlaps the lifetimes of large buffers.

    # The runtime.
    supports_size_classes: bool = False  # Whether a graph with symbolic sizes is compiled for each class of sizes.
    # Whether kernels that differ in their buffers' offsets can share code. A GPU launcher infers alignment from the
    # base address of each buffer, so they cannot.
    supports_offset_arguments: bool = False
    survives_failed_checks: bool = False  # Whether memory is readable after a CHECK fails, unlike a device assertion.

    costs: CostParameters = field(default_factory=CostParameters)

    @property
    def lanes(self) -> int:
        """The float32 lanes of a vector."""
        return self.vector_bytes // 4

    @property
    def has_bfloat16_dot(self) -> bool:
        """Whether a generated matmul is faster with bfloat16 operands."""
        return "dot2" in self.instructions

    @property
    def target_task_count(self) -> int:
        """The task count at which load imbalance between workers becomes negligible."""
        return 8 * self.workers

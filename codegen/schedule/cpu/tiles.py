"""The candidate register tiles of a CPU, and the cycles that one step of K takes in each."""

from __future__ import annotations

from ...machine import Machine
from ..tiling import RegisterTile

K_SUM_BLOCK_SIZE = 256  # Products per accumulator. More would round worse than a BLAS does.
MAX_TILE_VECTORS = 8
TILE_ROWS = (*range(1, 9), 12, 14)  # The last two fill 16 and 32 registers with one or two vectors.
MIN_HOISTING_REGISTERS = 32  # With this many, the C compiler may load every operand before it multiplies.
SPILL_SLOWDOWN = 1 / 12
MAX_SUSTAINED_VECTORS = 4  # A wider tile reads its panel faster than L2 sustains.
WIDE_TILE_SLOWDOWN = 1 / 50  # For each vector beyond those.
CONTENTION_CYCLES = 1 / 16  # For each other instruction, which may take the pipe of a multiply-add.


def count_registers(tile: RegisterTile) -> int:
    return tile.vectors * tile.rows + (tile.vectors if tile.rows > 1 else 1) + 1


def estimate_step_cycles(tile: RegisterTile, machine: Machine, extra_instructions: float = 0) -> float:
    """Return the cycles of one step of K, with `extra_instructions` such as those that convert an operand."""
    costs, fma_count, load_count = machine.costs, tile.vectors * tile.rows, tile.vectors + tile.rows
    issue_cycles = max(
        fma_count / costs.fmas_per_cycle, (fma_count + extra_instructions) / costs.instructions_per_cycle
    )
    issue_cycles += extra_instructions * CONTENTION_CYCLES
    slowdown = max(tile.vectors - MAX_SUSTAINED_VECTORS, 0) * WIDE_TILE_SLOWDOWN
    has_no_free_register = count_registers(tile) == machine.registers
    if has_no_free_register or fma_count + load_count > machine.registers >= MIN_HOISTING_REGISTERS:
        slowdown += SPILL_SLOWDOWN
    bound_cycles = max(issue_cycles, load_count / costs.loads_per_cycle, costs.fma_latency_cycles)
    return bound_cycles * (1 + slowdown) + costs.loop_cycles


def list_register_tiles(machine: Machine) -> list[RegisterTile]:
    """Return the tiles that fit in the registers of `machine`, largest first."""
    candidates = (RegisterTile(vectors, rows) for vectors in range(1, MAX_TILE_VECTORS + 1) for rows in TILE_ROWS)
    fitting = (tile for tile in candidates if count_registers(tile) <= machine.registers)
    return sorted(fitting, key=lambda tile: (-tile.vectors * tile.rows, tile.vectors + tile.rows, tile.vectors))

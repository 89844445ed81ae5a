"""The size of the block of results that a matrix product keeps in registers."""

from dataclasses import dataclass
from math import ceil

from ...graph.sizes import Size
from ..machine import Machine
from ..tir.memory import bytes_of
from .sweeps import fitting_lanes

# Fewer sums than this cannot hide the latency of a multiply-add.
_SUMS_IN_FLIGHT = 8
# Eight fill x86's two fused units exactly, so each late load stalls them: that measures a tenth slower.
_X86_FMA_SUMS_IN_FLIGHT = 10
# Rows whose addresses fit the general registers, when each needs its own.
_SCATTERED_ROWS = {"x86_64": 8, "aarch64": 14, "armv7": 6}
_MOST_ROWS = 14
# Taking a vector of weights from memory, in the time of a vector multiply-add.
FETCH_COST = 6


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    steps: int  # along the depth, for each load of a row

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def steps_per_load(machine: Machine, dtype: str) -> int:
    return machine.lanes(dtype) if machine.architecture == "aarch64" and dtype == "float32" else 1


def most_vectors(machine: Machine, dtype: str, rows: int) -> int:
    # Registers also hold each vector of weights, the rows' values, and without FMA the product.
    # LLVM loads a row's value early, and would make room by spilling a sum, which halves the speed.
    row_values = rows + 1 if steps_per_load(machine, dtype) > 1 else 2
    return (machine.registers - row_values - (not machine.has_fma)) // (rows + 1)


def choose_tile(
    machine: Machine, dtype: str, rows: Size, columns: Size, depth: Size, *, scattered_rows: bool = False
) -> Tile:
    """Of the tiles that fit the registers, the one that a simple model of a core finishes soonest with."""
    row_count, column_count = machine.typical(rows), machine.typical(columns)
    lanes = min(machine.lanes(dtype), fitting_lanes(machine, 2 * column_count - 1, machine.lanes(dtype)))
    scattered_rows |= not isinstance(rows, int) and machine.least(rows) < _MOST_ROWS  # each is clamped
    most_rows = min(
        _SCATTERED_ROWS[machine.architecture] if scattered_rows else _MOST_ROWS, max(row_count, 1)
    )
    steps = steps_per_load(machine, dtype)
    vector_count = ceil(column_count / lanes)
    is_x86_fma = machine.architecture == "x86_64" and machine.has_fma
    in_flight = _X86_FMA_SUMS_IN_FLIGHT if is_x86_fma else _SUMS_IN_FLIGHT

    def step(tile_rows: int, vectors: int) -> float:
        loads = tile_rows / steps + vectors
        return max(tile_rows * vectors, loads, in_flight) + loads / 8 if vectors else 0

    def cost(tile: Tile) -> float:
        whole, spare = divmod(vector_count, tile.vectors)
        across = whole * step(tile.rows, tile.vectors) + step(tile.rows, spare)
        panel_bytes = machine.typical(depth) * tile.columns * bytes_of(dtype)
        leaves_cache = row_count > tile.rows and panel_bytes > machine.l2_bytes // 2
        fetch = FETCH_COST * ceil(vector_count / tile.vectors) * tile.vectors  # the last panel's padding too
        return ceil(row_count / tile.rows) * across * (1 + leaves_cache / tile.rows) + fetch

    tiles = (
        Tile(r, v, lanes, steps) for r in range(1, most_rows + 1) for v in range(1, min(vector_count, 8) + 1)
    )
    return min((tile for tile in tiles if tile.vectors <= most_vectors(machine, dtype, tile.rows)), key=cost)

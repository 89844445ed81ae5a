"""How a GPU's blocks and threads share a matrix product."""

from dataclasses import dataclass, replace
from math import ceil

from ...graph.sizes import Size
from ..machine import Machine
from ..tir.gpu import THREADS, WARP
from ..tir.memory import bytes_of

# Each thread sums this many neighbouring columns, which is one load of float32.
THREAD_COLUMNS = 4


@dataclass(frozen=True)
class BlockTile:
    rows: int
    columns: int
    depth: int  # taken in one step
    thread_rows: int = 4
    splits: int = 1  # blocks that each take a part of the depth; another kernel adds their sums

    @property
    def slices(self) -> int:
        """Groups of threads that each take a part of a step."""
        return THREADS * self.thread_rows * THREAD_COLUMNS // (self.rows * self.columns)

    # Rows in shared memory are padded, so that a warp's threads read from different banks.
    @property
    def left_stride(self) -> int:
        return self.depth + 4

    @property
    def right_stride(self) -> int:
        return self.columns + 8

    @property
    def shared_elements(self) -> int:
        """The operands' room holds the sums afterwards."""
        operands = self.rows * self.left_stride + self.depth * self.right_stride
        return max(operands, self.slices * self.rows * self.columns)


TILES = (
    BlockTile(128, 64, 16, 8),
    BlockTile(64, 64, 32, 8),
    BlockTile(64, 64, 16),
    BlockTile(128, 32, 32),
    BlockTile(64, 32, 32),
    BlockTile(64, 32, 64, 8),
    BlockTile(32, 64, 64, 8),
    BlockTile(32, 32, 32),
    BlockTile(32, 32, 64),
    BlockTile(32, 32, 128, 8),
    BlockTile(16, 32, 64),
    BlockTile(16, 32, 128),
    BlockTile(16, 16, 128),
)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)

# A model of a multiprocessor, in cycles.
_STEP_LATENCY = 700
_BLOCKS_AT_ONCE = 3
_KERNEL_LATENCY = 3500
_BYTES_PER_CYCLE = 48


def uses_tensor_cores(machine: Machine, dtype: str) -> bool:
    return machine.precision != "float32" and dtype == "float32"


def choose_block_tile(
    machine: Machine, dtype: str, batch: Size, rows: Size, columns: Size, depth: Size
) -> BlockTile:
    """A small product has too few tiles to fill a GPU, so its depth is shared out as well."""
    gpu, element = machine.gpu, bytes_of(dtype)
    assert gpu is not None
    count, height, width, length = (machine.typical(size) for size in (batch, rows, columns, depth))

    def fits(tile: BlockTile) -> bool:
        suits_warps = not uses_tensor_cores(machine, dtype) or tile.columns >= WARP
        return suits_warps and tile.shared_elements * element <= gpu.shared_memory_per_block

    def cycles(tile: BlockTile) -> float:
        blocks = count * ceil(height / tile.rows) * ceil(width / tile.columns) * tile.splits
        turns, steps = ceil(blocks / gpu.multiprocessors), ceil(ceil(length / tile.depth) / tile.splits)
        products_per_cycle = 256 if uses_tensor_cores(machine, dtype) else 50 + 4 * tile.thread_rows
        step = tile.depth * (
            tile.rows * tile.columns / products_per_cycle
            + (tile.rows + tile.columns) * element / _BYTES_PER_CYCLE
        )
        finish = tile.slices * tile.rows * tile.columns / 16
        waiting = _STEP_LATENCY * ceil(turns / _BLOCKS_AT_ONCE)
        total = steps * max(waiting, turns * step) + turns * finish
        partial_bytes = 2 * tile.splits * count * height * width * element
        adding = _KERNEL_LATENCY + partial_bytes / gpu.multiprocessors / _BYTES_PER_CYCLE
        return total + (adding if tile.splits > 1 else 0)

    return min((replace(tile, splits=n) for tile in TILES if fits(tile) for n in SPLITS), key=cycles)

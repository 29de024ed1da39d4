"""A grid partitioned into rectangular chunks, each computed and saved by one host."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .axis import Indices
from .grid import Grid

# A killed process loses about one chunk in this many, and saving stays a small part of the work.
_CHUNKS_PER_HOST = 64
_MIN_POINTS = 8


class Chunks(NamedTuple):
    """Chunks of `shape` that cover a grid of `grid_shape`, numbered in row-major order."""

    grid_shape: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(
            -(-length // chunk_length)
            for length, chunk_length in zip(self.grid_shape, self.shape, strict=True)
        )

    def get_chunk_ids(self) -> Indices:
        """Return the id of the chunk that contains each point."""
        indices = np.ix_(
            *(np.arange(n) // s for n, s in zip(self.grid_shape, self.shape, strict=True))
        )
        return np.ravel_multi_index(indices, self.counts).ravel()

    def get_index(self, chunk: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(chunk, self.counts)))

    def get_slices(self, chunk: int) -> tuple[slice, ...]:
        sides = zip(self.get_index(chunk), self.shape, strict=True)
        return tuple(
            slice(index * chunk_length, (index + 1) * chunk_length) for index, chunk_length in sides
        )


def plan_chunks(
    grid: Grid, static: Collection[str], host_count: int, max_points: int | None
) -> Chunks:
    """Return even chunks of up to `max_points`. None spans a `static` axis, which recompiles."""
    points_per_host = grid.size / host_count
    capacity = max_points or math.ceil(
        max(points_per_host / _CHUNKS_PER_HOST, min(points_per_host, _MIN_POINTS))
    )
    shape: list[int] = []
    for name, length in reversed(list(zip(grid.dims, grid.shape, strict=True))):
        chunk_length = 1 if name in static else split_evenly(length, capacity)
        shape.insert(0, chunk_length)
        capacity //= chunk_length
    return Chunks(grid.shape, tuple(shape))


def split_evenly(count: int, max_points: float) -> int:
    """Return the size of the fewest equal parts of `count` that are at most `max_points`."""
    return math.ceil(count / math.ceil(count / max(int(max_points), 1)))

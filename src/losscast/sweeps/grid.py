"""The indexed points of a sweep: a Cartesian product of axes, or a list."""

import math
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from .._core.digest import compute_digest
from .axis import Axis, Indices

MAX_POINTS = 10**8
_ACCEPTED_FORMS = (
    'a dict of axes, such as {"lr": [0.1, 0.2]}, or a list of points, such as [{"lr": 0.1}]'
)


class Grid:
    """A product has a dimension for each axis. A list has one, "point", which its axes share."""

    def __init__(self, grid: Any) -> None:
        self.is_product = isinstance(grid, Mapping)
        columns = grid if self.is_product else _points_to_columns(grid)
        if not columns or not all(
            isinstance(name, str) and name.isidentifier() for name in columns
        ):
            raise ValueError(f"`grid` must name the function's arguments. Give {_ACCEPTED_FORMS}.")
        if self.is_product:
            _require_size_limit(columns.values())
        elif "point" in columns:
            raise ValueError('`grid` numbers a list along "point", so rename that argument.')
        self.axes = {name: Axis(name, values) for name, values in columns.items()}
        lengths = tuple(len(axis) for axis in self.axes.values())
        self.dims = tuple(self.axes) if self.is_product else ("point",)
        self.shape = lengths if self.is_product else lengths[:1]
        self.size = math.prod(self.shape)

    def get_indices(self, points: Any) -> dict[str, Any]:
        """Return the index on each axis of one point, or of an array of points."""
        if not self.is_product:
            return dict.fromkeys(self.axes, points)
        return dict(zip(self.axes, np.unravel_index(points, self.shape), strict=True))

    def get_arguments(self, point: int) -> dict[str, Any]:
        return {name: self.axes[name][index] for name, index in self.get_indices(point).items()}

    def format_point(self, point: int) -> str:
        indices = self.get_indices(point).items()
        return ", ".join(f"{name}={self.axes[name].labels[index]}" for name, index in indices)

    def get_parameters(self, points: Indices, traced: Collection[str]) -> dict[str, list[Any]]:
        """Return the stacked varying leaves of the `traced` axes, at points of one group."""
        indices = self.get_indices(points)
        return {name: self.axes[name].get_parameters(indices[name]) for name in traced}

    def partition_points(self, points: Indices, traced: Collection[str]) -> list[Indices]:
        """Split `points` into groups that differ only in numeric leaves of the `traced` axes."""
        keys = np.zeros(points.size, int)
        for name, indices in self.get_indices(points).items():
            axis = self.axes[name]
            classes = axis.structure_ids if name in traced else axis.value_ids
            if classes.any():
                keys = np.unique(keys * len(axis) + classes[indices], return_inverse=True)[1]
        order = np.argsort(keys, kind="stable")
        return np.split(points[order], np.flatnonzero(np.diff(keys[order])) + 1)

    def get_coordinates(self) -> dict[str, tuple[str, np.ndarray]]:
        return {
            name: (name if self.is_product else "point", axis.labels)
            for name, axis in self.axes.items()
        }

    def compute_digest(self) -> str:
        return compute_digest((self.dims, [axis.compute_digest() for axis in self.axes.values()]))


def _require_size_limit(axes: Iterable[Any]) -> None:
    size = math.prod(len(x) for x in axes if isinstance(x, Sized) and getattr(x, "ndim", 1))
    if size > MAX_POINTS:
        raise ValueError(
            f"`grid` has {size:.3g} points, and the limit is {MAX_POINTS:.0e}. Shorten its axes."
        )


def _points_to_columns(points: Any) -> dict[str, Any]:
    if hasattr(points, "columns") and hasattr(points, "iloc"):
        return {name: points[name].to_numpy() for name in points.columns}
    rows = list(points) if isinstance(points, Iterable) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError(f"`grid` must be {_ACCEPTED_FORMS}; got {points!r:.60}.")
    for index, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"Every point of `grid` must name the same arguments, but point 0 has "
                f"{list(rows[0])} and point {index} has {list(row)}."
            )
    return {name: [row[name] for row in rows] for name in rows[0]}

"""Verify that a store holds this function's results, by recomputing a sample of its points."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.status import Status
from .axis import Indices
from .devices import BatchRunner, get_initial_batch_size
from .grid import Grid
from .groups import TracedGroup, UntracedGroup
from .outputs import Arrays, Variables
from .results import EagerEvaluator, ResultBuffer

_SAMPLE_SIZE, _MIN_GROUP_SAMPLE_SIZE = 32, 4
# Two releases of a solver may each be off by its default rtol, 1e-4.
_RTOL = 2e-4
# Relative to a variable's largest value, up to 1. Solvers do not resolve smaller losses.
_ATOL = 1e-9
# A chaotic simulation amplifies rounding, which depends on the device and on the batch size. So
# inputs are perturbed by about float32's precision, and a multiple of the effect is tolerated.
_PERTURBATION, _SENSITIVITY_FACTOR = 1e-7, 300


class Verifier(NamedTuple):
    """Compares the stored points in `buffer` with recomputed ones, and leaves them unchanged."""

    grid: Grid
    groups: Sequence[TracedGroup | UntracedGroup]
    buffer: ResultBuffer
    evaluator: EagerEvaluator
    max_points: int | None

    def find_mismatch(
        self, is_stored: np.ndarray, *, sample_each_label: bool = False
    ) -> str | None:
        """Describe a difference at one of the points that `is_stored` marks, or return None.

        With `sample_each_label`, the sample includes each value of the axes that have text labels.
        """
        stored_points = [group.points[is_stored[group.points]] for group in self.groups]
        group_count = max(sum(points.size > 0 for points in stored_points), 1)
        count = max(math.ceil(_SAMPLE_SIZE / group_count), _MIN_GROUP_SAMPLE_SIZE)
        for group, points in zip(self.groups, stored_points, strict=True):
            if points.size == 0:
                continue
            sample = [_select_evenly(points, count)]
            for name, indices in self.grid.get_indices(points).items() if sample_each_label else ():
                if self.grid.axes[name].labels.dtype == object:
                    sample.append(points[np.unique(indices, return_index=True)[1]])
            if mismatch := self._compare_points(group, np.unique(np.concatenate(sample))):
                return mismatch
        return None

    def _compare_points(self, group: TracedGroup | UntracedGroup, points: Indices) -> str | None:
        stored, variables = self.buffer.get_rows(points), self.buffer.variables
        computed = self._recompute(group, points, 0.0)
        mismatch = _find_difference(variables, stored, computed, computed)
        if mismatch is not None:
            perturbed = self._recompute(group, points, _PERTURBATION)
            mismatch = _find_difference(variables, stored, computed, perturbed)
        self.buffer.set_rows(points, stored)
        if mismatch is None:
            return None
        name, index = mismatch
        return (
            f"at {self.grid.format_point(points[index[0]])} it has "
            f"{name} = {stored[name][index]:.6g}, and `function` gives {computed[name][index]:.6g}"
        )

    def _recompute(
        self, group: TracedGroup | UntracedGroup, points: Indices, perturbation: float
    ) -> Arrays:
        self.buffer.clear(points)
        # The untraced points of a sweep with a store are invalid, and have no values.
        if isinstance(group, TracedGroup):
            max_points = min(get_initial_batch_size(), self.max_points or points.size)
            batcher = BatchRunner(self.grid, group, points.size, max_points)
            for batch in np.split(points, range(batcher.size, points.size, batcher.size)):
                self.buffer.store_batch(batch, batcher.run(batch, perturbation), self.evaluator)
        return self.buffer.get_rows(points)


def _select_evenly(points: Indices, count: int) -> Indices:
    """Return up to `count` points: both ends, and a sequence that aliases with no axis's period."""
    if points.size <= count:
        return points
    fractions = np.arange(count - 1) * (5**0.5 - 1) / 2 % 1
    return np.append(points[(fractions * points.size).astype(int)], points[-1])


def _find_difference(
    variables: Variables, stored: Arrays, computed: Arrays, perturbed: Arrays
) -> tuple[str, tuple[int, ...]] | None:
    """Return the name and the index of the first entry that differs by more than its tolerance."""
    for name, expected in stored.items():
        actual = computed[name]
        with np.errstate(invalid="ignore", over="ignore"):
            matches = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            matches |= perturbed[name] != actual if actual.dtype.kind not in "fc" else False
            if actual.dtype.kind in "fc":
                scale = np.abs(actual)
                if variables[name].steps_name and name.endswith("uncertainty"):
                    # An error estimate is accurate only relative to the value that it belongs to.
                    scale = np.abs(
                        computed.get(name.removesuffix("uncertainty") + "test_loss", actual)
                    )
                scale = np.where(np.isfinite(scale), scale, 0)
                sensitivity = np.nan_to_num(np.abs(perturbed[name] - actual), nan=0, posinf=0)
                tolerance = _RTOL * scale + _ATOL * min(scale.max(initial=0), 1)
                matches |= (
                    np.abs(actual - expected) <= tolerance + _SENSITIVITY_FACTOR * sensitivity
                )
        matches |= _find_inaccurate_entries(name, variables, stored, computed)
        if not matches.all():
            return name, tuple(np.argwhere(~matches)[0].tolist())
    return None


def _find_inaccurate_entries(
    name: str, variables: Variables, stored: Arrays, computed: Arrays
) -> np.ndarray | bool:
    """Mark the entries of `name` whose status guarantees no tolerance."""
    candidates = [
        x for x in stored if variables[x].is_status and name.startswith(x.removesuffix("status"))
    ]
    status = max(candidates, key=len, default=None)
    if status is None or stored[status].shape != stored[name].shape:
        return False
    old, new = stored[status], computed[status]
    # Another release may resolve a step that was UNRESOLVED.
    return (old == Status.UNRESOLVED) | ((old == Status.DIVERGED) & (new == Status.DIVERGED))

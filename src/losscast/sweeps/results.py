"""A sweep's results in memory, and eager calls for the points that a batch left unresolved."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from .._core.curve import Status
from .._core.memory import get_available_memory
from .axis import Indices
from .groups import SweepTask, TracedGroup
from .outputs import Arrays, Variables, find_shared_steps, merge_variables

EagerResult = tuple[Arrays, Variables]


class EagerEvaluator:
    """Calls the function with concrete values, so that a solver can refine its sizes or raise."""

    def __init__(self, task: SweepTask) -> None:
        self.task = task
        # Only the first is kept: an exception references the arrays of all its frames.
        self.first_error: tuple[int, Exception] | None = None

    def __call__(self, point: int) -> EagerResult | None:
        try:
            arrays, variables = self.task(self.task.grid.get_arguments(point))
        except (ValueError, ArithmeticError) as error:
            self.first_error = self.first_error or (point, error)
            return None
        return jax.device_get(arrays), variables

    def warn_about_failures(self, rejected: Indices, unresolved: Indices) -> None:
        grid, count = self.task.grid, rejected.size + unresolved.size
        if rejected.size and self.first_error is None:
            self(rejected[0])
        if count:
            reason = (
                "The function gives NaN" if rejected.size else "The solver's sizes are too small"
            )
            point, error = self.first_error or (np.append(rejected, unresolved)[0], reason + ".")
            warnings.warn(
                f"{count:,} of the sweep's {grid.size:,} points have NaN results. "
                f"At {grid.format_point(point)}: {error}",
                stacklevel=3,
            )


class ResultBuffer:
    """`results` has an array for each of `variables`, except the `steps` of all points."""

    def __init__(
        self, size: int, groups: Sequence[TracedGroup], eager_results: dict[int, EagerResult | None]
    ) -> None:
        evaluated = [result for result in eager_results.values() if result is not None]
        all_variables = [group.variables for group in groups] + [
            variables for _, variables in evaluated
        ]
        self.variables = merge_variables(
            all_variables + [{}] * (len(evaluated) < len(eager_results))
        )
        self.steps = find_shared_steps(
            [group.steps for group in groups]
            + [
                {
                    name: np.asarray(x)
                    for name, x in arrays.items()
                    if variables[name].steps_name == name
                }
                for arrays, variables in evaluated
            ]
        )
        per_point = {name: x for name, x in self.variables.items() if name not in self.steps}
        required_bytes = size * sum(
            math.prod(x.shape) * x.dtype.itemsize for x in per_point.values()
        )
        if required_bytes > 0.8 * (available := get_available_memory()):
            raise ValueError(
                f"The result would take {required_bytes / 1e9:,.0f} GB, and {available / 1e9:.0f} "
                "GB are free. Use a smaller `grid`, or let `function` return fewer steps or fields."
            )
        self.results = {
            name: np.full((size, *x.shape), x.fill_value, x.dtype) for name, x in per_point.items()
        }
        for point, result in eager_results.items():
            self.set_row(point, result)

    def set_rows(self, points: Indices, arrays: Arrays) -> None:
        for name in arrays.keys() & self.results.keys():
            values, target = arrays[name], self.results[name]
            is_cast = values.dtype.kind in "iu" and target.dtype.kind in "fc"
            if is_cast and (values.astype(float).astype(object) != values.astype(object)).any():
                raise ValueError(
                    f"`function` returns integers above 2^53 in {name!r}, which would be rounded: "
                    "it is stored as floats, because it is missing, shorter or a float at other "
                    "points. Return integers of one shape at every point, or return floats."
                )
            target[(points, *map(slice, values.shape[1:]))] = values

    def get_rows(self, points: Indices) -> Arrays:
        return {name: values[points] for name, values in self.results.items()}

    def clear(self, points: Indices) -> None:
        for name, values in self.results.items():
            values[points] = self.variables[name].fill_value

    def set_row(self, point: int, result: EagerResult | None) -> None:
        if result is not None:
            self.set_rows(
                np.array([point]), {name: np.asarray(x)[None] for name, x in result[0].items()}
            )

    def store_batch(self, points: Indices, arrays: Arrays, evaluator: EagerEvaluator) -> None:
        """Store a batch's outputs, and retry eagerly where larger sizes may resolve a point."""
        self.set_rows(points, arrays)
        flags = [x == Status.UNRESOLVED for x in self._get_statuses(arrays)]
        for point in points[
            _reduce_per_point(np.any, flags or [np.isnan(x) for x in arrays.values()]).any(0)
        ]:
            self.set_row(point, evaluator(point))

    def find_failures(self) -> tuple[Indices, Indices]:
        """Return the points that are invalid, unsupported or all NaN, and the unresolved ones."""
        statuses = self._get_statuses(self.results)
        if not statuses:
            is_all_nan = _reduce_per_point(
                np.all, [np.isnan(values) for values in self.results.values()]
            ).all(0)
            return np.flatnonzero(is_all_nan), np.zeros(0, int)
        invalid = _reduce_per_point(np.all, [status == Status.INVALID for status in statuses]).any(
            0
        )
        invalid |= _reduce_per_point(
            np.any, [status == Status.UNSUPPORTED for status in statuses]
        ).any(0)
        unresolved = _reduce_per_point(
            np.any, [status == Status.UNRESOLVED for status in statuses]
        ).any(0)
        return np.flatnonzero(invalid), np.flatnonzero(unresolved & ~invalid)

    def _get_statuses(self, arrays: Arrays) -> list[np.ndarray]:
        return [values for name, values in arrays.items() if self.variables[name].is_status]


def _reduce_per_point(reduction: Any, flags: list[np.ndarray]) -> Bool[np.ndarray, "flags points"]:
    return np.array([reduction(x, axis=tuple(range(1, x.ndim))) for x in flags])

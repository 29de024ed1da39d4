"""Partition a grid's points into groups that share one program, by tracing the function."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from .._core.digest import compute_digest
from .axis import Indices
from .grid import Grid
from .integers import has_exact_integers
from .outputs import Arrays, Variables, flatten_result
from .program import Program, split_constants

# A point may fail to trace only because it is invalid, so several are tried.
_PROBE_COUNT = 5
# The axes to trace, and for each whether its integers are traced as floats. That is tried first:
# JAX's integers overflow, and make `10**-3` zero, where Python's do neither. An axis that is exact
# in neither type stays concrete.
TracedAxes = dict[str, bool]


class SweepTask:
    """A function and its grid."""

    def __init__(self, function: Callable[..., Any], grid: Grid) -> None:
        if not callable(function):
            raise ValueError(f"`function` must be callable, not {function!r:.60}.")
        # The sweep compiles the function itself, and an eager call must be able to refine a solver.
        is_jitted = isinstance(function, jax.stages.Wrapped)
        self._function = getattr(function, "__wrapped__", function) if is_jitted else function
        self.grid, self._signature = grid, None
        with contextlib.suppress(ValueError):
            self._signature = inspect.signature(function)
        try:
            self._bind_arguments(dict.fromkeys(grid.axes))
        except TypeError as error:
            raise ValueError(
                f"`grid` has the axes {list(grid.axes)}, but `function` takes {self._signature}: "
                f"{error}."
            ) from None

    def __call__(self, arguments: dict[str, Any]) -> tuple[Arrays, Variables]:
        positional, named = self._bind_arguments(arguments)
        return flatten_result(self._function(*positional, **named), self.grid)

    def _bind_arguments(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._signature is None:
            return (), arguments
        # `jax.grad(f)` has the signature of f, but takes what it differentiates by position.
        bound = self._signature.bind(**arguments)
        return bound.args, bound.kwargs


class TracedGroup(NamedTuple):
    """Points that differ only in numeric leaves of `axes`. `steps` are common to all of them."""

    points: Indices
    axes: TracedAxes
    program: Program
    constants: list[Any]
    variables: Variables
    steps: Arrays


class UntracedGroup(NamedTuple):
    """Points that take an eager call each: they are invalid, or JAX cannot trace the function."""

    points: Indices


def group_points(
    task: SweepTask, points: Indices, axes: TracedAxes
) -> Iterator[TracedGroup | UntracedGroup]:
    """Yield groups of `points`, each of which traces as many of `axes` as possible."""
    for group in task.grid.partition_points(points, axes):
        traced = _trace_point(task, group[0], axes)
        if traced is not None:
            program, constants = split_constants(traced[0])
            parameters = jax.tree.leaves(task.grid.get_parameters(group[:1], axes))
            steps = _compute_fixed_steps(program, constants, parameters, traced[1])
            yield TracedGroup(group, axes, program, constants, traced[1], steps)
        elif (traceable_axes := _find_traceable_axes(task, group, axes)) is None:
            yield UntracedGroup(group)
        else:
            yield from group_points(task, group, traceable_axes)


def _trace_point(task: SweepTask, point: int, axes: TracedAxes) -> tuple[Any, Variables] | None:
    grid, variables = task.grid, {}

    def compute_outputs(parameters: dict[str, list[Any]]) -> list[Any]:
        indices = grid.get_indices(point)
        traced_arguments = {
            name: grid.axes[name].replace_parameters(indices[name], parameters[name], as_floats)
            for name, as_floats in axes.items()
        }
        arrays, output_variables = task(grid.get_arguments(point) | traced_arguments)
        variables.update(output_variables)
        return list(arrays.values())

    parameters = jax.tree.map(lambda x: x[0], grid.get_parameters(np.array([point]), axes))
    try:
        traced = jax.make_jaxpr(compute_outputs)(parameters)
    except Exception:
        # A tracer can break Python code in any way. A true error recurs in the eager call.
        return None
    indices = grid.get_indices(point)
    # JAX flattens the dict `parameters` in the order of its sorted keys.
    integers = [
        x for name in sorted(axes) for x in grid.axes[name].get_integers(indices[name], axes[name])
    ]
    return (traced, variables) if has_exact_integers(traced.jaxpr, integers) else None


def is_pure(task: SweepTask, group: TracedGroup) -> bool:
    """Return whether two traces have the same constants. A NumPy random number would differ."""

    def trace_constants() -> list[Any]:
        traced = _trace_point(task, group.points[0], group.axes)
        if traced is None:
            return []
        atoms = [atom for equation in traced[0].jaxpr.eqns for atom in equation.invars]
        atoms += traced[0].jaxpr.outvars
        return [*traced[0].consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]

    pairs = itertools.zip_longest(trace_constants(), trace_constants())
    return all(a is b or compute_digest(a) == compute_digest(b) for a, b in pairs)


def _find_traceable_axes(task: SweepTask, points: Indices, axes: TracedAxes) -> TracedAxes | None:
    """Return the subset of `axes` that can be traced, or None if even concrete arguments fail."""
    probes = np.unique(points[np.linspace(0, points.size - 1, _PROBE_COUNT).astype(int)])
    point = next((point for point in probes if _trace_point(task, point, {})), None)
    if point is None:
        return None
    traceable: TracedAxes = {}
    for name, as_floats in axes.items():
        candidates = (traceable | {name: floats} for floats in dict.fromkeys([as_floats, False]))
        traceable = next(
            (
                candidate
                for candidate in candidates
                if candidate != axes and _trace_point(task, point, candidate)
            ),
            traceable,
        )
    return traceable


def _compute_fixed_steps(
    program: Program, constants: list[Any], parameters: list[Any], variables: Variables
) -> Arrays:
    """Return the steps of each curve whose steps depend on no traced parameter."""
    fixed = {}
    for index, (name, variable) in enumerate(variables.items()):
        if name != variable.steps_name:
            continue
        # With out_axes=None, vmap raises if the output is batched. jit drops the unused solver.
        steps = jax.vmap(
            lambda constants, parameters, index=index: program(constants, parameters)[index],
            in_axes=(None, 0),
            out_axes=None,
            axis_size=1,
        )
        with contextlib.suppress(ValueError):
            fixed[name] = np.asarray(jax.jit(steps)(constants, parameters))
    return fixed

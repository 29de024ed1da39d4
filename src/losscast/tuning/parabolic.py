"""Derivative-free minimization of a log loss from a start, by successive parabolic interpolation.

It takes 3 to 5 evaluations from a good start, where a golden-section search takes 10 or more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.masking import stop_array_gradients
from .._core.validation import Scalar
from .envelope import attach_envelope_derivative

_MAX_EVALUATIONS = 32
# The distance to which the boundary of a non-finite region is located.
_BOUNDARY_PRECISION = 0.05
# While no value is finite, the point decreases by this much, for at most this many evaluations.
_BACKTRACK_LENGTH, _MAX_BACKTRACK_COUNT = 2.0, 6
# A non-finite region may be an interval, so values beyond it are probed up to this distance.
_PROBE_LENGTH, _MAX_PROBE_DISTANCE = 1.5, 3.5


class LocalMinimum(NamedTuple):
    """A minimum, with the objective's `auxiliary` output at the best evaluated point.

    If it is not `resolved`, `value` is NaN, and `auxiliary` is that of an adjacent non-finite
    value if there is one.
    """

    point: Float[Array, ""]
    value: Float[Array, ""]
    resolved: Bool[Array, ""]
    auxiliary: Any


class _Proposal(NamedTuple):
    """The next point to evaluate, and the result if the search stops instead."""

    next_point: Float[Array, ""]
    is_done: Bool[Array, ""]
    point: Float[Array, ""]
    value: Float[Array, ""]
    auxiliary_index: Int[Array, ""]


def minimize_from_start(
    objective: Callable[[Array], tuple[Array, Any]],
    start: Array,
    initial_step: Array,
    upper: Scalar,
    tolerance: float,
) -> LocalMinimum:
    """Minimize up to `upper`, until the parabola predicts a decrease under `tolerance`.

    `objective` returns a value and an auxiliary pytree. It has a single call site, so it is
    compiled once. The derivative of `value` follows from the envelope theorem.
    """
    start, initial_step = jax.lax.stop_gradient((jnp.minimum(start, upper), initial_step))
    converted_objective: Any = eqx.filter_closure_convert(objective, start)
    detached_objective = stop_array_gradients(converted_objective)

    def take_step(carry: tuple) -> tuple:
        count, trials, proposal = carry
        row = proposal.next_point, *detached_objective(proposal.next_point)
        trials = jax.tree.map(lambda column, x: column.at[count].set(x), trials, row)
        return (
            count + 1,
            trials,
            _propose_point(trials[0], trials[1], initial_step, upper, tolerance),
        )

    empty = jnp.full(_MAX_EVALUATIONS, jnp.nan)
    auxiliaries = jax.tree.map(
        lambda x: jnp.zeros((_MAX_EVALUATIONS, *x.shape), x.dtype),
        eqx.filter_eval_shape(detached_objective, start)[1],
    )
    initial = _Proposal(start, jnp.asarray(False), start, start, jnp.zeros((), int))
    _, (_, _, auxiliaries), final = jax.lax.while_loop(
        lambda carry: ~carry[2].is_done & (carry[0] < _MAX_EVALUATIONS),
        take_step,
        (jnp.asarray(0), (empty, empty, auxiliaries), initial),
    )
    resolved = final.is_done & jnp.isfinite(final.value)
    point, value = attach_envelope_derivative(
        _FirstOutput(converted_objective),
        final.point,
        jnp.where(resolved, final.value, jnp.nan),
        resolved,
    )
    auxiliary = jax.tree.map(lambda column: column[final.auxiliary_index], auxiliaries)
    return LocalMinimum(point, value, resolved, auxiliary)


class _FirstOutput(eqx.Module):
    function: Callable[[Array], tuple[Array, Any]]

    def __call__(self, point: Array) -> Array:
        return self.function(point)[0]


def _propose_point(
    points: Array, values: Array, initial_step: Array, upper: Scalar, tolerance: float
) -> _Proposal:
    """Entries of `points` that are not evaluated yet are NaN. Pairs below are (left, right)."""
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    best_index = jnp.argmin(values)
    point, value, directions = points[best_index], values[best_index], jnp.array([-1.0, 1.0])
    offsets = directions[:, None] * (points - point)[None]
    offsets = jnp.where(offsets > 0, offsets, jnp.inf)
    neighbours, distances = offsets.argmin(axis=1), offsets.min(axis=1)
    exists = jnp.isfinite(distances)
    excesses = jnp.where(exists, values[neighbours] - value, 0.0)

    # The parabola is value + slope * x + curvature * x^2.
    has_parabola = exists.all() & jnp.isfinite(excesses).all()
    secants = excesses / distances
    curvature = secants.sum() / distances.sum() + 1e-300
    slope = secants[1] - curvature * distances[1]
    vertex = jnp.where(has_parabola, -slope / (2 * curvature), 0.0)
    decrease = jnp.where(has_parabola, -slope * vertex / 2, 0.0)

    # A minimum fraction of the interval ensures progress beside a steep increase.
    vertex_side = (vertex > 0).astype(int)
    interpolated = directions[vertex_side] * jnp.maximum(
        jnp.abs(vertex), 0.2 * distances[vertex_side]
    )
    # The parabola is accepted when both neighbours exceed the best value by less than this.
    max_excess = 3 * tolerance**0.5
    steep_side = jnp.argmax(excesses)
    is_failed = jnp.isinf(excesses[steep_side])
    fraction = jnp.clip(jnp.sqrt(max_excess / 3 / excesses[steep_side]), 0.1, 0.5)
    contracted = (
        directions[steep_side] * distances[steep_side] * jnp.where(is_failed, 0.5, fraction)
    )
    # There is no lower bound, so a plateau ends the search in that direction.
    is_plateau = exists[1] & (excesses[1] < tolerance) & (distances[1] >= 1)
    is_open = ~exists & jnp.array([~is_plateau, point < upper])
    open_side = jnp.argmax(is_open)
    expanded = directions[open_side] * jnp.where(exists.any(), distances.min(), initial_step)
    expanded *= jnp.where(jnp.isfinite(points).sum() > 2, 2.0, 1.0)
    farthest = jnp.nanmax(points) - point
    should_probe = jnp.isinf(excesses[1]) & ~jnp.any(jnp.isfinite(values) & (points > point))
    should_probe &= (farthest < _MAX_PROBE_DISTANCE) & (jnp.nanmax(points) < upper)
    step = jnp.select(
        [should_probe, is_open.any(), decrease > tolerance],
        [farthest + _PROBE_LENGTH, expanded, interpolated],
        contracted,
    )

    is_converged = (decrease <= tolerance) & (excesses.max() < max_excess)
    is_at_boundary = is_failed & (distances[steep_side] < _BOUNDARY_PRECISION)
    is_finite = jnp.isfinite(value)
    is_done = jnp.where(
        is_finite,
        ~should_probe & ~is_open.any() & (is_converged | is_at_boundary),
        jnp.isfinite(points).sum() >= _MAX_BACKTRACK_COUNT,
    )
    return _Proposal(
        jnp.where(
            is_finite, jnp.minimum(point + step, upper), jnp.nanmin(points) - _BACKTRACK_LENGTH
        ),
        is_done,
        point + vertex,
        jnp.where(is_failed, jnp.nan, value - decrease),
        jnp.where(is_finite & is_failed, neighbours[steep_side], best_index),
    )

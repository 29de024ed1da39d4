"""Derivative-free scalar minimization: a grid search, then a golden-section search."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.masking import stop_array_gradients
from .envelope import Objective, attach_envelope_derivative

_GOLDEN_FRACTION = (3 - 5**0.5) / 2
_MAX_ITERATIONS = 48


class ScalarMinimum(NamedTuple):
    """A minimum. `resolved` is false if its bracket holds a NaN, which may mask a lower value.

    `borders_infinity` is whether its bracket holds an infinite value.
    """

    point: Float[Array, ""]
    value: Float[Array, ""]
    resolved: Bool[Array, ""]
    borders_infinity: Bool[Array, ""]


def minimize_scalar(
    objective: Objective, lower: Any, upper: Any, *, points: int, precision: Any
) -> ScalarMinimum:
    """Evaluate `objective` on a uniform grid of `points`, then refine the best to `precision`.

    The grid selects the lowest of several local minima. `objective` has a single call site, so it
    is compiled once. `lower` and `upper` are treated as constants.
    """
    lower, upper = stop_array_gradients((jnp.asarray(lower, float), jnp.asarray(upper, float)))
    converted_objective: Any = eqx.filter_closure_convert(objective, lower)
    detached_objective = stop_array_gradients(converted_objective)
    grid = lower + (upper - lower) * (jnp.arange(points) + 0.5) / points

    def get_bracket(trial_points: Array, values: Array) -> tuple[Array, Array, Array]:
        best_index = jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))
        left = jnp.max(jnp.where(trial_points < trial_points[best_index], trial_points, lower))
        return (
            left,
            best_index,
            jnp.min(jnp.where(trial_points > trial_points[best_index], trial_points, upper)),
        )

    def is_running(carry: tuple) -> Array:
        count, trial_points, values = carry
        left, best_index, right = get_bracket(trial_points, values)
        is_too_wide = (
            jnp.maximum(right - trial_points[best_index], trial_points[best_index] - left)
            > precision
        )
        return (count < points) | (is_too_wide & (count < trial_points.size))

    def take_step(carry: tuple) -> tuple:
        count, trial_points, values = carry
        left, best_index, right = get_bracket(trial_points, values)
        best_point = trial_points[best_index]
        far_endpoint = jnp.where(right - best_point > best_point - left, right, left)
        point = jnp.where(
            count < points,
            grid[jnp.minimum(count, points - 1)],
            best_point + _GOLDEN_FRACTION * (far_endpoint - best_point),
        )
        return (
            count + 1,
            trial_points.at[count].set(point),
            values.at[count].set(detached_objective(point)),
        )

    empty = jnp.full(points + _MAX_ITERATIONS, jnp.nan)
    _, trial_points, values = jax.lax.while_loop(
        is_running, take_step, (jnp.asarray(0), empty, empty)
    )
    left, best_index, right = get_bracket(trial_points, values)
    in_bracket = (trial_points >= left) & (trial_points <= right)
    resolved = ~jnp.any(jnp.isnan(values) & in_bracket)
    resolved &= ~jnp.isnan(values[best_index])
    return ScalarMinimum(
        *attach_envelope_derivative(
            converted_objective, trial_points[best_index], values[best_index], resolved
        ),
        resolved,
        jnp.any(jnp.isinf(values) & in_bracket),
    )

"""Differentiable compression of a power law of any dimension to a few hundred weighted nodes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Scalar
from ..problems.spectrum import PowerLaw
from .quadrature import build_interpolant, compute_uniform_rule

_POINTS_PER_GROUP = 8
_MAX_RANK = 1e30


class Compressed(NamedTuple):
    """Eigenvalues with their counts and the sum of target**2 over each. `error` is relative."""

    eigenvalues: Float[Array, " nodes"]
    counts: Float[Array, " nodes"]
    target_squares: Float[Array, " nodes"]
    error: Float[Array, ""]


@functools.cache
def _build_rule_interpolant() -> Callable[[Array], Array]:
    def compute_nodes_and_weights(spacing: float) -> np.ndarray:
        return np.concatenate(compute_uniform_rule(_POINTS_PER_GROUP, spacing, radau=False))

    return build_interpolant(compute_nodes_and_weights, 1 / _POINTS_PER_GROUP, degree=48)


def compress(power_law: PowerLaw, groups: int, negligible: Scalar) -> Compressed:
    """Sum over ranks with `groups` Gauss rules, and two tail nodes below `negligible`.

    The first groups are as short as the rule, so they are exact; the others grow geometrically.
    """
    alpha, beta, exact_size = power_law.alpha, power_law.beta, _POINTS_PER_GROUP * groups
    # The tail's first rank is a discretization parameter, so it is not differentiated.
    cutoff_rank = jnp.power(*jax.lax.stop_gradient((negligible, -1 / (2 * alpha + 1e-30))))
    cutoff_rank = jnp.round(jnp.clip(cutoff_rank, 2 * exact_size, _MAX_RANK))
    has_tail = power_law.dim > 2 * cutoff_rank
    last_rank = jnp.where(
        has_tail, cutoff_rank, jnp.where(power_law.dim >= exact_size, power_law.dim, exact_size)
    )

    exact_group_count = groups // 6
    remaining_ranks = jax.lax.stop_gradient(last_rank) - exact_size
    growth = jnp.log1p(remaining_ranks / (_POINTS_PER_GROUP * exact_group_count)) / (
        groups - exact_group_count
    )
    index = np.arange(groups)
    extra_ranks = jnp.floor(
        _POINTS_PER_GROUP
        * exact_group_count
        * jnp.expm1(growth * np.maximum(index - exact_group_count, 0))
    )
    edges = jnp.append(_POINTS_PER_GROUP * index + extra_ranks, last_rank)
    lengths = jnp.diff(edges)[:, None]
    nodes, weights = jnp.split(_build_rule_interpolant()(1 / lengths[:, 0]), 2, axis=1)
    ranks = (edges[:-1, None] + 1 + lengths * nodes).ravel()
    counts = (lengths * weights).ravel()
    # Not `clip`: at an integer `dim`, that would give half the derivative to a rank that is absent.
    fraction = power_law.dim - np.arange(exact_size)
    occupancy = jnp.where(fraction > 1, 1.0, jnp.where(fraction > 0, fraction, 0.0))
    counts = jnp.where(power_law.dim < exact_size, occupancy, counts)
    log_ranks = jnp.log(ranks)

    def sum_tail(exponent: Array) -> Array:
        return _sum_powers(
            exponent, cutoff_rank, jnp.where(has_tail, power_law.dim, 2 * cutoff_rank)
        )

    # One tail node matches two moments of the eigenvalues, and the other two of the target's power.
    trace, square, power, moment = sum_tail(
        jnp.array([2, 4, 2, 4]) * alpha + np.repeat([0, 2], 2) * beta
    )
    cutoff_eigenvalue = (cutoff_rank + 0.5) ** (-2 * alpha)
    tail_eigenvalues = cutoff_eigenvalue * jnp.array([square / trace, moment / power])
    tail_counts = jnp.array([trace**2 / square, 0.0])
    tail_squares = jnp.array([0.0, (cutoff_rank + 0.5) ** (-2 * beta) * power**2 / moment])
    return Compressed(
        eigenvalues=jnp.append(jnp.exp(-2 * alpha * log_ranks), tail_eigenvalues),
        counts=jnp.append(counts, jnp.where(has_tail, tail_counts, 0.0)),
        target_squares=jnp.append(
            counts * jnp.exp(-2 * beta * log_ranks), jnp.where(has_tail, tail_squares, 0.0)
        ),
        error=_estimate_quadrature_error(jax.lax.stop_gradient(alpha), growth),
    )


def _sum_powers(exponent: Array, start_rank: Array, last_rank: Array) -> Array:
    """The sum of (j / (after + 1/2))^-exponent for j in (after, last], smooth across exponent 1."""
    is_infinite = jnp.isinf(last_rank)
    start = start_rank + 0.5
    span = jnp.log((jnp.where(is_infinite, 2 * start_rank, last_rank) + 0.5) / start)
    log_growth = (1 - exponent) * span
    is_small = jnp.abs(log_growth) < 1e-3
    safe_log_growth = jnp.where(is_small, 1.0, log_growth)
    mean = jnp.where(
        is_small,
        1 + log_growth / 2 + log_growth**2 / 6 + log_growth**3 / 24,
        jnp.expm1(safe_log_growth) / safe_log_growth,
    )
    integral = jnp.where(is_infinite, 1 / jnp.where(is_infinite, exponent - 1, 1.0), span * mean)
    # The first Euler-Maclaurin correction to the midpoint rule.
    upper_end_term = jnp.where(is_infinite, 0.0, jnp.exp(-(exponent + 1) * span))
    return start * integral - exponent * (1 - upper_end_term) / (24 * start)


def _estimate_quadrature_error(alpha: Array, growth: Array) -> Array:
    """A Gauss rule's error for exp(-t j^(-2 alpha)), from the ellipse in which that is bounded."""
    height = jnp.minimum(jnp.pi / (4 * alpha + 1e-30), 1.2) / (growth / 2 + 1e-30)
    return (0.8 * (height + jnp.hypot(1, height))) ** (-2 * _POINTS_PER_GROUP)

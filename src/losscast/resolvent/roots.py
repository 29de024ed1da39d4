"""The renormalized ridge k(r), from which every deterministic equivalent follows.

    df(k) = sum s / (s + k)        r = k (1 - df / width) (1 - df / samples)

r is explicit in k. Its inverse has many branches, and the physical one is real for r > 0.
Everything here is in units of the population's `scale`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float, Inexact

from .population import Population

_LOG_RANGE = (-150.0, 80.0)
_MAX_NEWTON_STEPS = 300
# The fraction of the distance to the spectrum that one Newton step may cover.
_MAX_STEP_FRACTION = 0.5


class Edges(NamedTuple):
    """The Hessian's nonzero eigenvalues lie in [low, top]. `floor` is just above k(0)."""

    low: Float[Array, ""]
    top: Float[Array, ""]
    floor: Float[Array, ""]


def compute_df(population: Population, k: Array) -> Array:
    return population.compute_sums(population.trace[None], k)[0]


def compute_inverse_s_transforms(population: Population, df: Array) -> tuple[Array, Array]:
    """1 - df / width and 1 - df / samples: the inverses of the two S-transforms."""
    return 1 - df * population.inverse_width, 1 - df * population.inverse_samples


def compute_ridge_and_derivative(
    population: Population, k: Array
) -> tuple[Array, Array, Array, Array]:
    """r(k), dr/dk, and the two inverse S-transforms."""
    a, b = compute_inverse_s_transforms(population, compute_df(population, k))
    negative_df_derivative = population.compute_sums(population.trace[None], k, order=2)[0]
    derivative = a * b + k * negative_df_derivative * (
        population.inverse_width * b + population.inverse_samples * a
    )
    return k * a * b, derivative, a, b


def compute_sample_ridge(population: Population, k: Array, ridge: Array, df: Array) -> Array:
    """k1, the ridge renormalized by the samples alone, in the form that does not cancel."""
    a, b = compute_inverse_s_transforms(population, df)
    width_is_limiting = population.inverse_width >= population.inverse_samples
    return jnp.where(
        width_is_limiting & (b != 0), ridge / jnp.where(width_is_limiting & (b != 0), b, 1.0), k * a
    )


def bisect(
    is_above: Callable[[Array], Array], low: Array, high: Array, iteration_count: int
) -> Array:
    """The upper end of a bracket around the point where `is_above` turns true."""

    def halve_bracket(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        above = is_above(middle)
        return jnp.where(above, bracket[0], middle), jnp.where(above, middle, bracket[1])

    return jax.lax.fori_loop(0, iteration_count, halve_bracket, (low, high))[1]


def compute_spectral_edges(population: Population) -> Edges:
    """The edges are where dr/dk = 0. They have two derivatives."""
    constant_population = jax.lax.stop_gradient(population)
    smallest = constant_population.eigenvalues.min()
    rank = jnp.sum(jnp.where(constant_population.eigenvalues > 0, constant_population.counts, 0.0))
    # With more width and samples than dimensions, k passes 0 on its way to the lower edge.
    is_full_rank = (
        rank * jnp.maximum(constant_population.inverse_width, constant_population.inverse_samples)
        < 1
    )

    def compute_edge_ks(log_distance: Array, smallest: Array, largest: Array) -> Array:
        distance = jnp.exp(log_distance)
        below = -smallest / (1 + 1e-13 + distance[0]) - 1e-150
        top = -largest * (1 + 1e-13 + distance[1])
        return jnp.array([jnp.where(is_full_rank, below, distance[0]), top, distance[2]])

    def is_physical(log_distance: Array) -> Array:
        _, derivative, a, b = compute_ridge_and_derivative(
            constant_population, compute_edge_ks(log_distance, smallest, jnp.ones(()))
        )
        remaining_fraction = jnp.array([jnp.maximum(a[0], b[0]), 1.0, jnp.minimum(a[2], b[2])])
        return (derivative > 0) & (remaining_fraction > 0)

    log_distance = bisect(
        is_physical, *(jnp.full(3, end) for end in _LOG_RANGE), iteration_count=30
    )
    k = compute_edge_ks(log_distance, population.eigenvalues.min(), population.eigenvalues.max())
    # A Newton step of zero length gives k its derivative, which is the edges' second one.
    derivative, curvature = jax.jvp(
        lambda k: compute_ridge_and_derivative(population, k)[1], (k,), (jnp.ones(3),)
    )
    stationary = (jnp.abs(derivative) < 1e-3) & (curvature != 0)
    newton_step = (derivative - jax.lax.stop_gradient(derivative)) / jax.lax.stop_gradient(
        jnp.where(stationary, curvature, 1.0)
    )
    ridge = compute_ridge_and_derivative(population, k - jnp.where(stationary, newton_step, 0.0))[0]
    return Edges(low=jnp.maximum(-ridge[0], 0.0), top=-ridge[1], floor=k[2])


def solve_real(population: Population, ridge: Float[Array, " points"]) -> Float[Array, " points"]:
    """k for positive ridges, by bisection."""
    constant_population, target = jax.lax.stop_gradient((population, ridge))

    def is_above(log_k: Array) -> Array:
        a, b = compute_inverse_s_transforms(
            constant_population, compute_df(constant_population, jnp.exp(log_k))
        )
        return (a > 0) & (b > 0) & (jnp.exp(log_k) * a * b > target)

    high = jnp.maximum(jnp.log(target) + 1, _LOG_RANGE[1])
    k = jnp.exp(bisect(is_above, jnp.log(target), high, iteration_count=64))
    return _attach_implicit_jvp(population, ridge, k)


def solve_complex(
    population: Population, ridge: Complex[Array, " points"], floor: Float[Array, ""]
) -> tuple[Complex[Array, " points"], Bool[Array, " points"]]:
    """k for complex ridges, and whether each converged.

    Plain Newton steps jump to wrong branches. But k(r) is one-to-one off the negative axis, so by
    Koebe's theorem a step that covers a fixed fraction of the distance to that axis stays on the
    branch.
    """
    constant_population, target, floor = jax.lax.stop_gradient((population, ridge, floor))
    modulus = jnp.abs(target)
    angle = jnp.clip(jnp.angle(target), 1e-11 - jnp.pi, jnp.pi - 1e-11)

    def take_newton_step(carry: tuple) -> tuple:
        k, done, iteration, k1 = carry
        current_ridge, derivative, a, b = compute_ridge_and_derivative(constant_population, k)
        current_angle = jnp.angle(current_ridge)
        log_modulus_error = jnp.log(modulus**2 / compute_squared_modulus(current_ridge)) / 2
        # Steps are long only far from the axis, so match the modulus before the full argument.
        log_error = jax.lax.complex(
            log_modulus_error,
            jnp.where(abs(log_modulus_error) > 2, angle / 2, angle) - current_angle,
        )
        distance, angle_to_axis = (
            jnp.sqrt(compute_squared_modulus(log_error)),
            jnp.pi - jnp.abs(current_angle),
        )
        log_step = log_error * jnp.minimum(
            1, _MAX_STEP_FRACTION * angle_to_axis / (distance + 1e-300)
        )
        # Solve for current_ridge * exp(log_step), through a Pade approximant of expm1.
        next_k = k + 12 * log_step * current_ridge * reciprocal(
            (12 - log_step * (6 - log_step)) * derivative
        )
        # Rounding error in a small inverse S-transform dominates r, so k cannot be improved.
        is_at_rounding_level = ~(
            distance**2
            * jnp.minimum(jnp.minimum(compute_squared_modulus(a), compute_squared_modulus(b)), 1)
            > 1e-28
        )
        converged = is_at_rounding_level | (distance < 1e-7 * angle_to_axis)
        return (
            jnp.where(done | is_at_rounding_level, k, next_k),
            done | converged,
            iteration + 1,
            jnp.where(done, k1, k * a),
        )

    start = (floor + modulus + jnp.sqrt(floor * modulus)).astype(target.dtype)
    k, done, _, k1 = jax.lax.while_loop(
        lambda carry: ~carry[1].all() & (carry[2] < _MAX_NEWTON_STEPS),
        take_newton_step,
        (start, jnp.zeros(modulus.shape, bool), 0, start),
    )
    # On the physical branch k, k1 and r lie in one half plane.
    ks = jnp.stack([k, k1])
    on_branch = jnp.all(
        ks.imag * jnp.sign(angle)[None] >= -1e-6 * jnp.sqrt(compute_squared_modulus(ks)), axis=0
    )
    return _attach_implicit_jvp(population, ridge, k), done & on_branch


def compute_squared_modulus(value: Array) -> Array:
    return value.real**2 + value.imag**2


@jax.custom_jvp
def reciprocal(value: Array) -> Array:
    """1 / value. XLA's complex division guards against overflow, and does not vectorize."""
    return (
        value.conj() * (1 / compute_squared_modulus(value))
        if jnp.iscomplexobj(value)
        else 1 / value
    )


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = reciprocal(*primals)
    return inverse, -(inverse * inverse) * tangents[0]


@jax.custom_jvp
def _attach_implicit_jvp(
    population: Population, ridge: Inexact[Array, " points"], k: Inexact[Array, " points"]
) -> Inexact[Array, " points"]:
    """The root k, with the derivatives that the implicit function theorem gives it."""
    return k


@_attach_implicit_jvp.defjvp
def _compute_implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    k = _attach_implicit_jvp(*primals)
    (_, derivative, _, _), (ridge_tangent, _, _, _) = jax.jvp(
        lambda population: compute_ridge_and_derivative(population, k), primals[:1], tangents[:1]
    )
    return k, (tangents[1] - ridge_tangent) * reciprocal(derivative)

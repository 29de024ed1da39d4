"""Transforms of the measures that drive the loss, at one ridge and at two.

A measure mu on the Hessian's spectrum has the transform `integral mu(dz) / (z + r)`, here up to a
constant. docs/theory.md derives each formula. Units are the population's `scale`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .population import Population
from .roots import (
    compute_inverse_s_transforms,
    compute_sample_ridge,
    compute_squared_modulus,
    reciprocal,
)


class Point(NamedTuple):
    """Functions of one ridge. With g = 1 / (s + k), the last four are sums of a weight times g."""

    ridge: Inexact[Array, "*points"]
    k: Inexact[Array, "*points"]
    k1: Inexact[Array, "*points"]
    df: Inexact[Array, "*points"]
    power: Inexact[Array, "*points"]
    test_trace: Inexact[Array, "*points"]
    test_power: Inexact[Array, "*points"]


class Risk(NamedTuple):
    """The test loss's bilinear form between the ridge solutions at two ridges, in parts."""

    bias: Array
    feature_variance: Array
    sample_variance: Array
    label_variance: Array


def _stack_weights(population: Population) -> Array:
    return jnp.stack(
        [population.trace, population.power, population.test_trace, population.test_power]
    )


def evaluate_point(population: Population, ridge: Array, k: Array) -> Point:
    df, *sums = population.compute_sums(_stack_weights(population), k)
    return Point(ridge, k, compute_sample_ridge(population, k, ridge, df), df, *sums)


def compute_point_inverse_s_transforms(population: Population, point: Point) -> tuple[Array, Array]:
    """The two inverse S-transforms, as ratios of ridges where they are small and would cancel."""
    a, b = compute_inverse_s_transforms(population, point.df)
    small_a, small_b = compute_squared_modulus(a) < 1e-8, compute_squared_modulus(b) < 1e-8
    a = jnp.where(small_a, point.k1 / jnp.where(small_a, point.k, 1.0), a)
    return a, jnp.where(small_b, point.ridge / jnp.where(small_b, point.k1, 1.0), b)


def compute_point_derivatives(population: Population, point: Point) -> Point:
    """The derivative of each field of `point` in k."""
    df, *sums = -population.compute_sums(_stack_weights(population), point.k, order=2)
    a, b = compute_inverse_s_transforms(population, point.df)
    k1 = a - point.k * df * population.inverse_width
    ridge = k1 * b - point.k1 * df * population.inverse_samples
    return Point(ridge, jnp.ones_like(df), k1, df, *sums)


def compute_train_forcing(population: Population, point: Point) -> Array:
    """The transform of the labels' weight on each eigenvalue."""
    return (point.k * point.power + population.noise_variance) * reciprocal(point.k1)


def compute_train_kernel(point: Point) -> Array:
    """The transform of z^2 times the count of eigenvalues."""
    return -point.ridge * point.df


def compute_test_kernel(point: Point) -> Array:
    """The transform of z times the test variance along each eigenvector."""
    return -point.k1 * point.test_trace


def compute_test_marginal(population: Population, point: Point) -> Array:
    """The transform of the test forcing, summed over its second eigenvalue."""
    return (point.k * point.test_power + population.noise_variance) * reciprocal(point.ridge)


def compute_divided_differences(
    first: Point, first_derivatives: Point, second: Point, second_derivatives: Point
) -> Point:
    """(f(k) - f(k')) / (k - k') for each field, broadcast between the two points.

    These are the two-point sums, since g g' = -(g - g') / (k - k'): each pair then costs O(1).
    """
    gap = first.k - second.k
    is_close = compute_squared_modulus(gap) <= 1e-22 * compute_squared_modulus(first.k)
    inverse = reciprocal(jnp.where(is_close, 1.0, gap))

    def compute_difference(
        f: Array, derivative: Array, other: Array, other_derivative: Array
    ) -> Array:
        return jnp.where(is_close, (derivative + other_derivative) / 2, (f - other) * inverse)

    return jax.tree.map(compute_difference, first, first_derivatives, second, second_derivatives)


def compute_two_point_risk(
    population: Population, first: Point, second: Point, differences: Point
) -> Risk:
    """The two-point risk, without the label noise itself or the off-diagonal test covariance."""
    k_product = first.k * second.k
    inverse_k1_difference = reciprocal(differences.k1)
    # The width feeds the part of the target that is still unlearned back into every direction.
    width_feedback = k_product * inverse_k1_difference * population.inverse_width
    learned = first.k * differences.power + second.power
    unshifted = -k_product * differences.power - width_feedback * learned * differences.df
    test_overlap = first.k * differences.test_trace + second.test_trace
    overfit = test_overlap + width_feedback * differences.df * differences.test_trace
    # 1 - gamma = (r - r') / (k1 - k1'), which does not cancel at the interpolation threshold.
    overfit *= population.inverse_samples * differences.k1 * reciprocal(differences.ridge)
    return Risk(
        bias=-k_product * differences.test_power,
        feature_variance=-width_feedback * learned * differences.test_trace,
        sample_variance=overfit * unshifted,
        label_variance=overfit * population.noise_variance,
    )


def compute_risk(population: Population, first: Point, second: Point) -> Risk:
    """The whole two-point risk, pair by pair, for lists of points."""
    derivatives = (
        compute_point_derivatives(population, first),
        compute_point_derivatives(population, second),
    )
    differences = compute_divided_differences(first, derivatives[0], second, derivatives[1])
    risk = compute_two_point_risk(population, first, second, differences)
    if population.test_matrix is None:
        return risk
    left, right = (
        compute_mean_residuals(population, first.k),
        compute_mean_residuals(population, second.k),
    )
    return risk._replace(bias=risk.bias + jnp.sum(left * (population.test_matrix @ right), axis=0))


def compute_mean_residuals(population: Population, k: Array) -> Inexact[Array, "dim points"]:
    """The unlearned fraction of each target weight, on which off-diagonal test terms depend."""
    return k[None] * reciprocal(population.eigenvalues[:, None] + k[None])

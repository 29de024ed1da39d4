"""The test forcing: weights for pairs of nodes, from the double transform risk(r, r') / (r r')."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from ..resolvent import transforms
from ..resolvent.population import Population
from ..resolvent.roots import compute_squared_modulus, reciprocal
from ..resolvent.transforms import Point
from .contour import Contour
from .panels import ORDER

# The weights of one panel's nodes at its points, and then at their conjugates.
Weights = Complex[Array, "order panel_points"]


def compute_pair_weights(
    population: Population,
    contour: Contour,
    point: Point,
    row_sums: Float[Array, " modes"],
    has_shift: bool,
) -> tuple[Float[Array, "modes modes"], Float[Array, ""]]:
    """The weights, whose rows add up to `row_sums`, and their error."""
    derivatives = transforms.compute_point_derivatives(population, point)
    inverse_ridge = reciprocal(point.ridge) * (1 / population.scale)
    values: Any = (
        (point, derivatives) if has_shift else _compute_factors(population, point, derivatives)
    )
    integrate_panel = (
        functools.partial(_integrate_shifted_risk, population)
        if has_shift
        else _integrate_unshifted_risk
    )

    def compute_panel_rows(panel: tuple[Any, Weights]) -> Array:
        # Each point is paired with the contour's upper half, and so is its conjugate.
        rows = jax.tree.map(lambda x: jnp.append(x, x.conj()), panel[0])
        inner = integrate_panel(values, rows, jnp.hstack([panel[1], -panel[1].conj()]))
        return contour.integrate(inner * inverse_ridge[None] * -0.5j)

    weights = (contour.weights * contour.gather_by_panel(inverse_ridge)[None]).swapaxes(0, 1)
    rows = jax.lax.map(
        jax.checkpoint(compute_panel_rows), (jax.tree.map(contour.gather_by_panel, values), weights)
    )
    matrix = rows.swapaxes(0, 1).reshape(ORDER * len(weights), -1)
    matrix = (matrix + matrix.T) / 2
    # Near samples = width, slow modes have huge weights that cancel until those modes move. Exact
    # row sums keep the quadrature's error in them out of the early steps.
    defects = row_sums - matrix.sum(0)
    matrix += jnp.diag(defects)
    excess = jnp.maximum(jnp.abs(defects.sum()) - 1e-7 * jnp.abs(row_sums).sum(), 0)
    if population.test_matrix is not None:
        residuals = transforms.compute_mean_residuals(population, point.k)
        projected = contour.integrate(residuals * inverse_ridge[None])
        matrix += projected.T @ population.test_matrix @ projected
    return matrix, 1e-3 * excess


def _integrate_shifted_risk(
    population: Population, columns: tuple[Point, Point], rows: Any, weights: Weights
) -> Complex[Array, "order points"]:
    row, row_derivatives = jax.tree.map(lambda x: x[:, None], rows)
    column, column_derivatives = jax.tree.map(lambda x: x[None], columns)
    differences = transforms.compute_divided_differences(
        row, row_derivatives, column, column_derivatives
    )
    risk = sum(transforms.compute_two_point_risk(population, row, column, differences))
    return weights @ (risk + population.noise_variance)


class _Factors(NamedTuple):
    """With no shift, the risk is (k1 v' - v k1') / (r - r'), and `diagonal` where r' is r."""

    ridge: Array
    k1: Array
    v: Array
    diagonal: Array


def _compute_factors(population: Population, point: Point, derivatives: Point) -> _Factors:
    v = point.k * point.power + population.noise_variance
    numerator_derivative = v * derivatives.k1 - point.k1 * (
        point.power + point.k * derivatives.power
    )
    return _Factors(point.ridge, point.k1, v, numerator_derivative * reciprocal(derivatives.ridge))


def _integrate_unshifted_risk(
    columns: _Factors, rows: _Factors, weights: Weights
) -> Complex[Array, "order points"]:
    # The contour does not depend on any parameter.
    gap = jax.lax.stop_gradient(rows.ridge[:, None] - columns.ridge[None])
    is_diagonal = (
        compute_squared_modulus(gap) <= 1e-22 * compute_squared_modulus(columns.ridge)[None]
    )
    # As two matrix products, these terms would have 100 times the rounding error.
    numerator = rows.k1[:, None] * columns.v[None] - rows.v[:, None] * columns.k1[None]
    return weights @ jnp.where(
        is_diagonal, columns.diagonal[None], numerator * jnp.where(is_diagonal, 0, reciprocal(gap))
    )

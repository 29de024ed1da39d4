"""Gauss rules for sums over a range of integers, of any length."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def compute_uniform_rule(
    point_count: int, spacing: float, *, radau: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for the mean over 0, spacing, ..., 1 - spacing.

    A Radau rule has the last of those as a node. Spacing 0 gives the rules for an integral.
    """
    degree = np.arange(1, point_count)
    coupling = degree**2 * (1 - (degree * spacing) ** 2) / (4 * (4 * degree**2 - 1))
    diagonal = np.full(point_count, (1 - spacing) / 2)
    if radau:
        pivot = 1 - spacing - diagonal[0]
        for value in coupling[:-1]:
            pivot = 1 - spacing - diagonal[0] - value / pivot
        diagonal[-1] = 1 - spacing - coupling[-1] / pivot
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(np.sqrt(coupling), -1))
    return nodes, vectors[0] ** 2


def build_interpolant(
    function: Callable[[float], np.ndarray], upper_bound: float, degree: int
) -> Callable[[Float[Array, "*batch"]], Float[Array, "*batch values"]]:
    """A smooth NumPy function on [0, largest], as a Chebyshev series that JAX can trace.

    A rule for a traced length then costs one small product, and no eigendecomposition.
    """
    # The margin keeps arccos differentiable at both ends.
    centre, radius = upper_bound / 2, 0.505 * upper_bound
    grid = np.polynomial.chebyshev.chebpts1(degree + 1)
    samples = np.stack([function(centre + radius * x) for x in grid])
    series = np.polynomial.chebyshev.chebfit(grid, samples, degree)

    def evaluate_series(x: Array) -> Array:
        angle = jnp.arccos((x - centre) / radius)
        return jnp.cos(angle[..., None] * np.arange(degree + 1.0)) @ series

    return evaluate_series

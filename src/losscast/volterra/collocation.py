"""Radau collocation of the difference equations, over a block of many steps.

The moments are a polynomial in the step that satisfies the equations at a few stages: the
right-Radau points of the block's steps. That is stable for any stiffness, and its end value has
twice the polynomial's order. Modes couple only through the noise, at low rank, so a block costs
one small inverse for each mode, and one more for the coupling.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..resolvent.quadrature import build_interpolant, compute_uniform_rule
from .elimination import Factorization, factorize
from .moments import Equations, Moments, combine_powers, compute_ridge_drift, sum_weighted


class Tableau(NamedTuple):
    """Linear maps of a polynomial's values at the block's start and at its stages.

    `stages` are fractions of the block. `difference` gives the increment over one step at each
    stage, times the block's length. `monomials` gives the coefficients in x, from -1 to 1 over the
    block.
    """

    stages: Float[Array, " stages"]
    difference: Float[Array, "stages points"]
    monomials: Float[Array, "points points"]
    end: Float[Array, " points"]


def get_min_block_length(stages: int) -> int:
    return 2 * stages


@functools.cache
def _build_tableau_interpolant(stages: int) -> Callable[[Array], Array]:
    powers = np.arange(stages + 1)
    binomials = np.array([[math.comb(n, i) for n in powers] for i in powers])

    def compute_flat_tableau(spacing: float) -> np.ndarray:
        nodes = compute_uniform_rule(stages, spacing, radau=True)[0]
        vandermonde = np.vander(2 * np.append(0.0, nodes) - 1, increasing=True)
        monomials = np.linalg.inv(vandermonde)
        # ((x + 2 spacing)^n - x^n) / spacing, expanded so that it holds at spacing 0.
        lower = np.maximum(powers[None] - powers[:, None] - 1, 0)
        shift = 2 * np.triu(binomials * (2 * spacing) ** lower, 1)
        difference = vandermonde[1:] @ shift @ monomials
        return np.concatenate([nodes, difference.ravel(), monomials.ravel(), monomials.sum(0)])

    return build_interpolant(compute_flat_tableau, 1 / get_min_block_length(stages), degree=23)


def get_tableau(stages: int, length: Float[Array, ""]) -> Tableau:
    flat = _build_tableau_interpolant(stages)(1 / jnp.maximum(length, get_min_block_length(stages)))
    points = stages + 1
    nodes, difference, monomials, end = jnp.split(
        flat, np.cumsum([stages, stages * points, points**2])
    )
    return Tableau(
        nodes, difference.reshape(stages, points), monomials.reshape(points, points), end
    )


Solve = Callable[[Array], Array]


class Coupling(Protocol):
    """The noise that all modes' moments at the stages feed back into each mode's equations."""

    def __call__(self, moments: Float[Array, "channels n modes"], /) -> Array: ...

    def build_solvers(self, factorization: Factorization, /) -> tuple[Solve, Solve]:
        """The solve and its transpose for the coupled system, by Woodbury's identity."""
        ...


def solve_stages(
    polynomial: Float[Array, "stages powers size size"],
    nodes: Float[Array, "*terms modes"],
    start: Float[Array, "channels size modes"],
    source: Float[Array, "stages channels size #modes"] | None,
    tableau: Tableau,
    length: Array,
    *,
    node_column_count: int,
    coupling: Coupling | None = None,
) -> Float[Array, "stages channels size modes"]:
    """The stage values of x, which changes by `polynomial(nodes) x + source + coupling(x)` a step.

    Only the first `node_column_count` columns of `polynomial` may depend on the nodes.
    """
    (stages, powers, size, _), (channels, _, modes) = polynomial.shape, start.shape
    rhs = start[:, :, None] * -tableau.difference[None, None, :, :1]
    if source is not None:
        rhs += length * source.transpose(1, 2, 0, 3)
    # `difference - length * polynomial`, with unknowns ordered by entry and then by stage.
    constant = np.einsum("p,ij->pij", np.arange(powers) == 0, np.eye(size))
    differences = tableau.difference[None, None, :, None, 1:] * constant[:, :, None, :, None]
    local = polynomial.transpose(1, 2, 0, 3)[..., None] * np.eye(stages)[None, None, :, None]
    matrices = jnp.reshape(differences - length * local, (powers, size * stages, -1))

    def apply_operator(x: Array) -> Array:
        terms = (matrices.reshape(-1, size * stages) @ x).reshape(channels, powers, -1, modes)
        value = combine_powers([terms[:, power] for power in range(powers)], nodes)
        return value if coupling is None else value - coupling(x)

    # Derivatives come from `apply_operator`, so the elimination is never differentiated.
    factorization = factorize(*jax.lax.stop_gradient((matrices, nodes)), node_column_count * stages)
    solve, solve_transposed = factorization.solve, factorization.solve_transposed
    if coupling is not None:
        solve, solve_transposed = jax.lax.stop_gradient(coupling).build_solvers(factorization)
    solution = jax.lax.custom_linear_solve(
        apply_operator,
        rhs.reshape(channels, -1, modes),
        lambda _, b: solve(b),
        lambda _, b: solve_transposed(b),
    )
    return solution.reshape(rhs.shape).transpose(2, 0, 1, 3)


def solve_mean_stages(
    equations: Equations,
    nodes: Array,
    ridges: Array | None,
    start: Array,
    tableau: Tableau,
    length: Array,
) -> Float[Array, "stages state modes"]:
    drift = None if equations.drift is None else equations.drift[:, None, :, None]
    if drift is not None and ridges is not None:
        drift += compute_ridge_drift(equations, ridges)[:, None]
    # The node acts on the residual alone.
    arguments = equations.mean, nodes, start[None], drift, tableau, length
    return solve_stages(*arguments, node_column_count=1)[:, 0]


def extend_to_end(start: Moments, stages: Moments, tableau: Tableau) -> tuple[Moments, Moments]:
    """The moments at the start and the stages, and at the block's end."""
    path = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), start, stages)
    return path, jax.tree.map(functools.partial(sum_weighted, tableau.end), path)

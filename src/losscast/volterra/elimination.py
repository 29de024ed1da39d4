"""Small linear systems, one for each mode, whose matrix is a polynomial in the mode's node."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .moments import batched_matvec, evaluate_at_nodes


def invert_matrices(matrices: Float[Array, "n n modes"]) -> Float[Array, "n n modes"]:
    """Gauss-Jordan elimination with the modes innermost, where it vectorizes.

    That is ten times as fast as batched LAPACK. Implicit steps of stable modes have positive
    leading minors, so there is no pivoting.
    """
    if len(matrices) == 1:
        return 1 / matrices
    for _ in range(len(matrices)):
        matrices = _eliminate_column(matrices)
    return matrices


@jax.jit
def _eliminate_column(a: Array) -> Array:
    # Rows and columns rotate by one, so every pass is the same kernel, compiled once.
    pivot = 1 / a[0, :1]
    row = jnp.concatenate([a[0, 1:] * pivot, pivot])
    rest = jnp.pad(a[1:, 1:], ((0, 0), (0, 1), (0, 0))) - a[1:, :1] * row[None]
    # Without the barrier, XLA fuses the passes and recomputes each one many times.
    return jax.lax.optimization_barrier(jnp.concatenate([rest, row[None]]))


class Factorization(NamedTuple):
    """A system whose last unknowns have the same columns for every mode.

    Those `shared` unknowns are eliminated once, which leaves each mode the smaller `inverse` of a
    Schur complement. For momentum that is a third of the work.
    """

    inverse: Float[Array, "reduced reduced modes"]
    reduction: Float[Array, "reduced shared"]
    shared_inverse: Float[Array, "shared shared"]
    shared_rows: Float[Array, "powers shared reduced"]
    nodes: Float[Array, " modes"]

    def reduce_impulses(self, noise: Float[Array, "size stages"]) -> Float[Array, "reduced stages"]:
        """The right-hand side of `inverse` for a unit of `noise` at each stage."""
        stages, reduced_size = noise.shape[1], len(self.inverse)
        impulses = (noise[:, :, None] * np.eye(stages)[None]).reshape(-1, stages)
        return (
            impulses[:reduced_size] + self.reduction @ impulses[reduced_size:]
            if self.reduction.size
            else impulses
        )

    def solve_reduced(
        self, rhs: Float[Array, "channels n modes"]
    ) -> Float[Array, "channels reduced modes"]:
        """Solve for the mode-dependent unknowns only."""
        reduced_size = len(self.inverse)
        if self.reduction.size:
            rhs = rhs[:, :reduced_size] + _apply_shared_matrix(
                self.reduction, rhs[:, reduced_size:]
            )
        return batched_matvec(self.inverse[None], rhs)

    def solve(self, rhs: Float[Array, "channels n modes"]) -> Float[Array, "channels n modes"]:
        reduced_solution = self.solve_reduced(rhs)
        if not self.reduction.size:
            return reduced_solution
        rest = rhs[:, len(self.inverse) :] - batched_matvec(
            evaluate_at_nodes(self.shared_rows, self.nodes)[None], reduced_solution
        )
        return jnp.concatenate(
            [reduced_solution, _apply_shared_matrix(self.shared_inverse, rest)], axis=1
        )

    def solve_transposed(self, rhs: Float[Array, "channels n modes"]) -> Array:
        transposed, size = self.inverse.swapaxes(0, 1)[None], len(self.inverse)
        if not self.reduction.size:
            return batched_matvec(transposed, rhs)
        rest = _apply_shared_matrix(self.shared_inverse.T, rhs[:, size:])
        columns = evaluate_at_nodes(self.shared_rows.swapaxes(1, 2), self.nodes)
        reduced_solution = batched_matvec(
            transposed, rhs[:, :size] - batched_matvec(columns[None], rest)
        )
        return jnp.concatenate(
            [reduced_solution, rest + _apply_shared_matrix(self.reduction.T, reduced_solution)],
            axis=1,
        )


def _apply_shared_matrix(matrix: Array, vectors: Array) -> Array:
    return jax.lax.optimization_barrier(batched_matvec(matrix[None, :, :, None], vectors))


def factorize(
    polynomial: Float[Array, "powers n n"], nodes: Float[Array, " modes"], reduced_size: int
) -> Factorization:
    """Only the first `reduced_size` columns of `polynomial` may depend on the node."""
    reduced, shared_rows = (
        polynomial[:, :reduced_size, :reduced_size],
        polynomial[:, reduced_size:, :reduced_size],
    )
    shared_inverse = reduction = np.zeros((0, 0))
    if reduced_size < polynomial.shape[1]:
        shared_inverse = invert_matrices(polynomial[0, reduced_size:, reduced_size:, None])[..., 0]
        reduction = -polynomial[0, :reduced_size, reduced_size:] @ shared_inverse
        reduced = reduced + reduction[None] @ shared_rows
    return Factorization(
        invert_matrices(evaluate_at_nodes(reduced, nodes)),
        reduction,  # pyright: ignore[reportArgumentType]
        shared_inverse,  # pyright: ignore[reportArgumentType]
        shared_rows,
        nodes,
    )

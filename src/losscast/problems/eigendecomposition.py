"""The eigendecomposition of a Gram matrix, with accurate small eigenvalues and derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.masking import with_nan_gradient

# Repeated eigenvalues are separated by this relative gap; see `eigendecompose`.
_RELATIVE_SEPARATION = 1e-9
# One `eigh` gives an eigenvalue above this fraction of the largest to a relative error of 1e-7.
_RESOLVED_FRACTION = 1e-9
# Enough deflation passes for entries from 1e-70 to 1e70.
_MAX_PASSES = 40


class _Deflation(NamedTuple):
    """Eigenpairs in ascending order. The `resolved` ones are final, and come last."""

    eigenvalues: Float[Array, " n"]
    basis: Float[Array, "n n"]
    resolved: Bool[Array, " n"]
    is_finished: Bool[Array, ""]
    pass_count: Int[Array, ""]


@jax.custom_jvp
def eigendecompose(
    gram: Float[Array, "n n"], factor: Float[Array, "rows n"] | None
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Compute `eigh` of `gram = factor.T @ factor`, with exact zeros and finite derivatives.

    `gram` does not resolve eigenvalues below 1e-16 of the largest, so they are computed from
    `factor` unless it is None. Derivatives use only the tangent of `gram`.

    A function of the matrix has the derivative (f(a) - f(b)) / (a - b) between two eigenvalues,
    which autodiff turns into 0 / 0 when they repeat. Separating them slightly gives f'(a).
    """
    eigenvalues, basis = jnp.linalg.eigh(gram, symmetrize_input=False)
    rounding_error = (4 + len(gram) ** 0.5) * jnp.finfo(gram.dtype).eps
    if factor is None:
        eigenvalues = jnp.where(eigenvalues > rounding_error * eigenvalues[-1], eigenvalues, 0.0)
    else:
        norms = jnp.sqrt(jnp.diagonal(gram))
        norms = jnp.where(norms > 0, norms, jnp.min(norms, where=norms > 0, initial=norms.max()))
        eigenvalues, basis = _deflate_eigenpairs(
            factor, eigenvalues, basis, 16 * rounding_error * norms
        )
    separation_factors = (1 + _RELATIVE_SEPARATION) ** jnp.arange(len(gram))
    return jax.lax.cummax(eigenvalues / separation_factors) * separation_factors, basis


def _deflate_eigenpairs(
    factor: Array, eigenvalues: Array, basis: Array, column_rounding: Array
) -> tuple[Array, Array]:
    """Resolve the small eigenvalues, by repeating `eigh` on their own subspace.

    An eigenvalue is zero if its vector's image under `factor` is within the rounding error of
    the columns that it combines. That test does not depend on the columns' scales.
    """
    size = len(basis)

    def get_null_bounds(basis: Array) -> Array:
        return (column_rounding @ jnp.abs(basis)) ** 2

    def solve_unresolved(state: _Deflation) -> _Deflation:
        images = factor @ state.basis
        gram, is_active = images.T @ images, ~state.resolved
        squared_norms = jnp.where(is_active, jnp.diagonal(gram), 0.0)
        is_finished = ~jnp.any(squared_norms > get_null_bounds(state.basis))

        def rotate_basis() -> _Deflation:
            # Gram-Schmidt removes the resolved directions that rounding left in the images.
            pivots = jnp.where(state.eigenvalues > 0, jnp.diagonal(gram), jnp.inf)
            projection = jnp.where(is_active[None], gram / pivots[:, None], 0.0)
            is_block = is_active[:, None] & is_active[None]
            schur = jnp.where(is_block, gram - gram.T @ projection, 0.0) / squared_norms.max()
            # The block's eigenvalues are at most `size`, so this padding keeps its position.
            padding = jnp.where(is_active, 0.0, 2.0 * size + jnp.arange(size))
            values, rotation = jnp.linalg.eigh(schur + jnp.diag(padding))
            rotation = jnp.where(is_block, rotation, jnp.eye(size))
            basis = (state.basis - state.basis @ projection) @ rotation
            is_new = is_active & (values > size * _RESOLVED_FRACTION)
            values *= squared_norms.max()
            is_nonzero = is_new & (values > get_null_bounds(basis))
            return state._replace(
                eigenvalues=jnp.where(is_nonzero, values, state.eigenvalues),
                basis=basis,
                resolved=state.resolved | is_new,
            )

        state = jax.lax.cond(is_finished, lambda: state, rotate_basis)
        return state._replace(
            is_finished=is_finished | state.resolved.all(), pass_count=state.pass_count + 1
        )

    resolved = eigenvalues > _RESOLVED_FRACTION * eigenvalues[-1]
    eigenvalues = jnp.where(resolved, eigenvalues, 0.0)
    final = jax.lax.while_loop(
        lambda state: ~state.is_finished & (state.pass_count < _MAX_PASSES),
        solve_unresolved,
        _Deflation(eigenvalues, basis, resolved, resolved.all(), jnp.asarray(0)),
    )
    order = jnp.argsort(final.eigenvalues)
    return final.eigenvalues[order], final.basis[:, order]


@eigendecompose.defjvp
def _eigendecompose_jvp(
    primals: tuple[Array, Array | None], tangents: tuple[Array, Array | None]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    eigenvalues, basis = eigendecompose(*primals)
    gram_tangent = basis.T @ (tangents[0] + tangents[0].T) @ basis / 2
    gaps = eigenvalues[None, :] - eigenvalues[:, None]
    inverse_gaps = jnp.where(gaps == 0, 0.0, 1 / jnp.where(gaps == 0, 1.0, gaps))
    # A second derivative would divide by so small a gap twice, and be dominated by rounding.
    is_separated = (gaps == 0) | (jnp.abs(gaps) > 1e-6 * eigenvalues[None])
    rotation = gram_tangent * with_nan_gradient(inverse_gaps, primals[0], ~is_separated)
    return (eigenvalues, basis), (jnp.diagonal(gram_tangent), basis @ rotation)

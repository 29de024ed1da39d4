"""A low-rank basis over the training rows that spans their squared residuals in any run.

SGD's gradient noise is `mean_p e_p x_p x_p'`, for the rows' squared residuals e. At a Laplace
frequency s, these satisfy `e = source + strength * K(s) e`, with

    K(s) e = x' [mean_p(e_p x_p x_p') / (s + z_k + z_l)] x

The basis is built by Davidson's method: each new vector is the residual of one Galerkin solution
in the basis so far. It depends on the data alone, so every optimizer and batch shares it.
"""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The loop gain of the surrogate problem: near the stable lr, where the basis matters most.
_LOOP_GAIN = 0.9
# A pair of eigenvalues a and b, in units of the largest, relaxes at the rate
# a + b + detuning * (a - b)^2 - curvature * a * b. The rows are (detuning, curvature) for small
# steps, for underdamped momentum, and for a large batch near its stable lr.
_REGIMES = np.array([[0.0, 0.0], [30.0, 0.0], [0.0, 1.5]])
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Target(enum.IntEnum):
    """The problem whose residual gives the next vector."""

    EIGENVECTOR = 0
    """The top eigenvector of K(0), which sets the stable lr."""
    TRAIN_ADJOINT = 1
    SOURCE = 2
    TEST_ADJOINT = 3


def compute_weighted_gram(x: Float[Array, "rows modes"], weights: Float[Array, " rows"]) -> Array:
    """`mean_p weights_p x_p x_p'`, in the precision of `x`."""
    return (x * weights.astype(x.dtype)[:, None]).T @ x / len(x)


def build_row_basis(
    whitened: Float[Array, "rows modes"],
    y: Float[Array, "rows outputs"],
    eigenvalues: Float[Array, " modes"],
    test_covariance: Float[Array, "modes modes"] | None,
    rank: int,
) -> tuple[Float[Array, "rank rows"], Float[Array, "rank modes modes"]]:
    """Return vectors of mean square 1, the first constant, and their weighted Gram matrices.

    `whitened` contains the rows in the eigenbasis, divided by `sqrt(eigenvalues)`. Every
    prefix of the basis is itself a basis of lower rank.
    """
    row_count, dtype = len(whitened), whitened.dtype
    max_eigenvalue = jnp.where(eigenvalues[-1] > 0, eigenvalues[-1], 1.0)
    z, is_nonzero = eigenvalues / max_eigenvalue, eigenvalues > 0
    min_eigenvalue = jnp.min(z, where=is_nonzero, initial=1.0)
    sqrt_z = jnp.sqrt(z)
    minimizer = whitened.T @ (y / _get_scale(y)).astype(dtype) / row_count
    test = jnp.zeros(()) if test_covariance is None else test_covariance / max_eigenvalue

    def add_vector(state: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[Any, None]:
        (basis, grams), (index, target, position, (detuning, curvature)) = state, step
        frequency = min_eigenvalue / 4 * (16 / min_eigenvalue) ** position
        a, b = z[:, None], z[None]
        rates = a + b + detuning * (a - b) ** 2 - curvature * a * b

        def get_resolvent(frequency: Any) -> Array:
            return sqrt_z[:, None] * sqrt_z[None] / (frequency + rates + 1e-300)

        def project_kernel(resolvent: Array) -> Array:
            kernel = resolvent * sqrt_z[:, None] * sqrt_z[None]
            return jnp.einsum("ikl,jkl->ij", grams * kernel.astype(dtype), grams).astype(float)

        gains, vectors = jnp.linalg.eigh(project_kernel(get_resolvent(0.0)))
        strength = _LOOP_GAIN / (gains[-1] + 1e-300)
        is_eigenvector = target == _Target.EIGENVECTOR
        resolvent = get_resolvent(jnp.where(is_eigenvector, 0.0, frequency))

        # The source is the squared residual of ridge regression, with the frequency as its ridge.
        fitted = whitened @ (minimizer * (z / (z + frequency))[:, None]).astype(dtype)
        source = jnp.sum((fitted - y / _get_scale(y)) ** 2, axis=1) * (target == _Target.SOURCE)
        adjoint = jnp.where(target == _Target.TRAIN_ADJOINT, jnp.diag(z), 0.0)
        adjoint = resolvent * jnp.where(target == _Target.TEST_ADJOINT, test, adjoint)
        adjoint /= _get_scale(adjoint)

        right_hand_side = basis @ source / row_count + jnp.tensordot(
            grams, adjoint.astype(dtype), 2
        )
        solution = jnp.linalg.solve(
            jnp.eye(rank) - strength * project_kernel(resolvent), right_hand_side
        )
        coefficients = strength * jnp.where(is_eigenvector, vectors[:, -1], solution)
        noise = jnp.tensordot(coefficients.astype(dtype), grams, 1)
        covariance = adjoint + resolvent * sqrt_z[:, None] * sqrt_z[None] * noise
        vector = source + jnp.sum((whitened @ covariance.astype(dtype)) * whitened, axis=1)
        vector = _orthonormalize(vector, basis, index)
        gram = compute_weighted_gram(whitened, vector)
        return (basis.at[index].set(vector), grams.at[index].set(gram)), None

    target_count = len(_Target) - (test_covariance is None)
    cycles, targets = np.divmod(np.arange(rank - 1), target_count)
    # Each target visits the frequencies in a low-discrepancy order, on a logarithmic scale.
    positions = (cycles * _GOLDEN_RATIO + np.array([0.0, 0.99, 0.0, 0.3])[targets]) % 1
    identity = jnp.diag(is_nonzero.astype(dtype))
    initial = (
        jnp.zeros((rank, row_count)).at[0].set(1.0),
        jnp.zeros((rank, *identity.shape), dtype).at[0].set(identity),
    )
    steps: Any = (
        np.arange(1, rank),
        targets,
        positions,
        _REGIMES[(cycles + targets) % len(_REGIMES)],
    )
    return jax.lax.scan(add_vector, initial, steps)[0]


def _get_scale(array: Array) -> Array:
    return jnp.abs(array).max() + 1e-300


def _orthonormalize(vector: Array, basis: Array, index: Array) -> Array:
    # If `vector` is already in the span of `basis`, this pseudorandom perturbation replaces it.
    perturbation = jnp.sin(jnp.arange(1.0, vector.size + 1) ** 2 * (index + _GOLDEN_RATIO))
    vector = vector / _get_scale(vector) + 1e-12 * perturbation
    for _ in range(3):
        vector -= (basis @ vector / vector.size) @ basis
        vector /= jnp.sqrt(jnp.mean(vector**2))
    return vector

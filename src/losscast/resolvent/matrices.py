"""One- and two-point equivalents as matrices, for any covariance A.

H is the sample covariance of `samples` Gaussian draws from A, and B that of draws from the
identity. With kappa from the fixed point, G = (kappa + A)^-1.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._core.validation import (
    Scalar,
    all_checks_pass,
    as_real_array,
    check_magnitude,
    raise_on_failed_check,
    require_flags,
    require_scalar,
    require_x64,
)
from ..problems.covariance import check_covariance
from ..problems.eigendecomposition import eigendecompose
from ..problems.instance import MAX_WEIGHTS
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import Spectrum
from .equivalents import as_ridge, fixed_point, iterate_ridge_checks


def one_point(covariance: Any, ridge: Scalar, *, samples: Scalar) -> Inexact[Array, "dim dim"]:
    """The equivalent of (ridge + H)^-1, which is (kappa / ridge) G.

    `covariance` is a matrix or its diagonal. `ridge` is positive or complex.

    >>> lc.resolvent.one_point([1.0], 1.0, samples=1e12).round(6).tolist()
    [[0.5]]
    """
    return _compute_resolvent(_as_matrix(covariance), ridge, samples, "ridge")[0]


def two_point(
    covariance: Any,
    matrix: Any,
    ridge: Scalar,
    other_ridge: Scalar,
    *,
    samples: Scalar,
    product: bool = False,
) -> Inexact[Array, "dim dim"]:
    """The equivalent of (ridge + H)^-1 M (other_ridge + H)^-1, for any `matrix` M.

    With `product`, that of (ridge + A B)^-1 M (other_ridge + B A)^-1. Primes mark the other ridge,
    S = kappa / ridge, and D = samples - Tr[A^2 G G']:

        S S' (G M G' + G A G' Tr[A G M G'] / D)        S S' (G M G' + G A^2 G' Tr[G M G'] / D)

    >>> lc.resolvent.two_point([1.0], [[2.0]], 1.0, 3.0, samples=1e12).round(6).tolist()
    [[0.25]]
    """
    require_flags(product=product)
    a, matrix = _as_matrix(covariance), as_real_array(matrix, "matrix")
    matrix = jnp.diag(matrix) if matrix.shape == a.shape[:1] else matrix
    if matrix.shape != a.shape:
        raise ValueError(
            f"`matrix` must have the covariance's shape {a.shape}, not {matrix.shape}."
        )
    raise_on_failed_check([check_magnitude(matrix, "matrix")])
    left, s_left = _compute_resolvent(a, ridge, samples, "ridge")
    right, s_right = _compute_resolvent(a, other_ridge, samples, "other_ridge")
    leading_term = left @ matrix @ right
    denominator = samples * s_left * s_right - jnp.trace(a @ left @ a @ right)
    if product:
        return leading_term + left @ a @ a @ right * jnp.trace(leading_term) / denominator
    return leading_term + left @ a @ right * jnp.trace(a @ leading_term) / denominator


def _as_matrix(covariance: Any) -> Array:
    require_x64()
    covariance = as_real_array(covariance, "covariance")
    if (
        covariance.size == 0
        or covariance.shape not in ((covariance.size,), covariance.shape[:1] * 2)
        or covariance.ndim == 0
    ):
        raise ValueError(
            f"`covariance` must be a square matrix or its diagonal, not shape {covariance.shape}."
        )
    if len(covariance) > MAX_WEIGHTS:
        raise ValueError(
            f"`covariance` may have {MAX_WEIGHTS} rows. For more, use lc.resolvent.fixed_point."
        )
    checks = list(check_covariance(covariance, "covariance"))
    checks.append((covariance.max() > 0, "`covariance` must have a positive variance."))
    raise_on_failed_check(checks)
    matrix = jnp.diag(covariance) if covariance.ndim == 1 else covariance
    return matrix * jnp.where(all_checks_pass(checks), 1.0, jnp.nan)


def _compute_resolvent(
    covariance: Array, ridge: Scalar, samples: Scalar, name: str
) -> tuple[Array, Array]:
    """S G, and S."""
    require_scalar(samples, "samples")
    ridge = as_ridge(ridge, name)
    if ridge.ndim != 0:
        raise ValueError(f"`{name}` must be one number. Use jax.vmap for many values.")
    raise_on_failed_check(iterate_ridge_checks(ridge, name))
    raise_on_failed_check(
        [(ridge != 0, f"`{name}` must not be 0: the resolvent may not exist there.")]
    )
    eigenvalues = eigendecompose(covariance, None)[0]
    problem = LeastSquares(Spectrum(eigenvalues, eigenvalues), samples=samples)
    kappa = fixed_point(problem, ridge).kappa
    return jnp.linalg.inv(
        covariance + kappa * jnp.eye(len(covariance))
    ) * kappa / ridge, kappa / ridge

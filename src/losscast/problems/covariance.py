"""Validation of a user-supplied covariance."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.validation import Check, check_magnitude
from .spectrum import EIGENVALUE_RTOL


def check_covariance(
    covariance: Float[Array, "*dims"], name: str = "test_covariance"
) -> Iterator[Check]:
    yield check_magnitude(covariance, name)
    message = f"`{name}` must be positive semidefinite: a variance cannot be negative."
    scale = jnp.abs(covariance).max()
    if covariance.ndim == 1:
        yield covariance >= -EIGENVALUE_RTOL * scale, message
        return
    yield jnp.abs(covariance - covariance.T) <= 1e-6 * scale, f"`{name}` must be symmetric."
    jitter = (EIGENVALUE_RTOL * scale + 1e-300) * len(covariance) * jnp.eye(len(covariance))
    yield jnp.isfinite(jnp.linalg.cholesky(covariance + jitter)), message

"""The test loss, test error and cosine of a student, from the second moments of its fields."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.masking import mask_failed_values
from .instance import safe_sqrt
from .teacher_student import TeacherStudent

# Relative to a variance. It keeps the Cholesky factor nonsingular if units coincide or the student
# equals the teacher.
_JITTER = 1e-13


class Moments(NamedTuple):
    """Covariances of the fields of a new input: `w_k.x` for each unit, and the teacher's."""

    student: Float[Array, "hidden hidden"]
    overlap: Float[Array, " hidden"]
    teacher: Float[Array, ""]


def compute_test_observables(
    problem: TeacherStudent, moments: Moments, normals: Float[Array, "hidden+1 points"]
) -> dict[str, Array]:
    """Return "test_loss", "cosine" and "test_error", averaged over the whitened `normals`."""
    label_variance = moments.teacher + problem.noise_variance
    labels = safe_sqrt(label_variance) * normals[0]
    # The label is the first normal, so that its sign does not depend on any parameter.
    label_loadings = _divide_by_std(moments.overlap, label_variance)
    residual_factor = compute_clamped_cholesky(
        moments.student - jnp.outer(label_loadings, label_loadings),
        _JITTER * jnp.diag(moments.student),
    )
    fields = jnp.outer(label_loadings, normals[0]) + residual_factor @ normals[1:]

    overlap, variance = moments.overlap.mean(), moments.student.mean()
    if problem.activation is None:
        correlation = _divide_by_std(overlap, variance * label_variance)
        error = jnp.arccos(jnp.clip(correlation, -1 + _JITTER, 1 - _JITTER)) / jnp.pi
    else:
        error_fraction = jnp.mean(1 - jnp.sign(problem.prediction(fields)) * jnp.sign(labels)) / 2
        # Autodiff would give a count the derivative 0.
        error = mask_failed_values(
            error_fraction, jnp.asarray(False), jax.lax.stop_gradient(error_fraction), fields
        )
    return {
        "test_loss": problem.losses(fields, labels).mean(),
        "cosine": jnp.clip(_divide_by_std(overlap, variance * moments.teacher), -1, 1),
        "test_error": error,
    }


def compute_clamped_cholesky(covariance: Float[Array, "q q"], jitter: Float[Array, " q"]) -> Array:
    """Return the Cholesky factor of `covariance + diag(jitter)`, with pivots clamped against NaN.

    A variable of zero variance gets a zero column.
    """
    index = jnp.arange(len(covariance))

    def eliminate_column(schur_complement: Array, k: Array) -> tuple[Array, Array]:
        pivot = jnp.maximum(schur_complement[k, k], -jitter[k] / 2) + jitter[k]
        column = _divide_by_std(
            jnp.where(index > k, schur_complement[k], (index == k) * pivot), pivot
        )
        return schur_complement - jnp.outer(column, column), column

    return jax.lax.scan(eliminate_column, covariance, index, unroll=len(index) <= 2)[1].T


def _divide_by_std(value: Array, variance: Array) -> Array:
    """Return `value / sqrt(variance)`, or 0 where `variance` is not positive."""
    is_positive = variance > 0
    return jnp.where(is_positive, value / jnp.sqrt(jnp.where(is_positive, variance, 1.0)), 0.0)

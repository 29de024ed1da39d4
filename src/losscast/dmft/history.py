"""The history buffers of a process: their matrix products and incremental Cholesky factor.

Each process is driven by the other's covariance and response, one step's rows at a time:

    input(t) = Gaussian(t) + sum_s response(t, s) output(s)

Row 0 of every kernel is the teacher's. Step t has the `hidden` rows from `get_first_row(t)` on.
Nothing here reads a row at or after the current step, so the final history is valid at any step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problems.generalization import compute_clamped_cholesky

# The fraction of each Gaussian's variance that is independent noise. It keeps Cholesky factors
# nonsingular.
JITTER = 1e-9
# On a CPU, a matrix product first repacks the history, which costs 10 to 40 matrix-vector products.
_MAX_MATVEC_ROWS = 8


class KernelRows(NamedTuple):
    """The kernel rows that one process passes to the other at one step."""

    covariance: Float[Array, "hidden rows"]
    response: Float[Array, "hidden rows"]
    multiplicative_noise: Float[Array, ""] | None = None
    """From the samples only: c in the term `c g g'` of the batch gradient's covariance."""


class History(NamedTuple):
    """A process's outputs, and the Cholesky factor of the Gaussian that drives it.

    The factor is kept as its inverse, `whitener`, and as the running `sums` of each unit's rows.
    """

    outputs: Float[Array, "rows particles"]
    whitener: Float[Array, "rows rows"]
    sums: Float[Array, "rows rows"]

    def resize_rows(self, rows: int) -> "History":
        outputs, *squares = (resize_axis(array, rows, 0) for array in self)
        return History(outputs, *(resize_axis(square, rows) for square in squares))


def resize_axis(array: Array, size: int, axis: int = -1) -> Array:
    """Truncate or zero-pad `array` to `size` along `axis`."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis], 0)
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def get_first_row(step: Any, hidden: int) -> Any:
    return 1 + step * hidden


def mask_past_rows(rows: Float[Array, "q rows"], step: Array) -> Float[Array, "q rows"]:
    """Keep the entries for the teacher and the steps before `step`, and zero the others."""
    return jnp.where(jnp.arange(rows.shape[1])[None] < get_first_row(step, len(rows)), rows, 0.0)


def get_current_block(rows: Float[Array, "q rows"], step: Array) -> Float[Array, "q q"]:
    return jax.lax.dynamic_slice_in_dim(rows, get_first_row(step, len(rows)), len(rows), 1)


def set_current_block(
    rows: Float[Array, "q rows"], block: Float[Array, "q q"], step: Array
) -> Array:
    """Return `rows` with `block` at `step`, and zeros at later steps."""
    return jax.lax.dynamic_update_slice_in_dim(
        mask_past_rows(rows, step), block, get_first_row(step, len(rows)), 1
    )


def multiply_history(
    coefficients: Float[Array, "q rows"], history: Array
) -> Float[Array, "q columns"]:
    """`coefficients @ history`."""
    return _materialize(_materialize(coefficients) @ history)


def multiply_history_transposed(
    values: Float[Array, "q columns"], history: Array
) -> Float[Array, "q rows"]:
    """`values @ history.T`, without the copy that XLA makes to transpose a history."""
    values = _materialize(values)
    if len(values) > _MAX_MATVEC_ROWS:
        return _materialize(jnp.inner(values, history))
    return _materialize(jnp.stack([history @ row for row in values]))


@jax.custom_jvp
def _materialize(vector: Array) -> Array:
    """Return `vector`, and force reverse mode to store it.

    Reverse mode adds outer products of these vectors to a history's cotangent, and XLA would
    recompute them for each row of it. It drops barriers on a CPU, but not a product with I.
    """
    return vector


@_materialize.defjvp
def _materialize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    def multiply_by_identity(vector: Array) -> Array:
        size = vector.shape[1]
        padded = resize_axis(vector, size + -size % 8).reshape(-1, 8)
        return resize_axis((padded @ jnp.eye(8)).reshape(len(vector), -1), size)

    return multiply_by_identity(*primals), multiply_by_identity(*tangents)


def compute_inner_products(
    outputs: Array, weighted: Array, current_outputs: Array, step: Array
) -> Array:
    """The inner products of `weighted` with the earlier `outputs`, and with `current_outputs`."""
    return set_current_block(
        multiply_history_transposed(weighted, outputs), jnp.inner(weighted, current_outputs), step
    )


def extend_factor(
    whitener: Float[Array, "rows rows"], covariance: Float[Array, "q rows"], step: Array
) -> tuple[Float[Array, "q rows"], Float[Array, "q rows"]]:
    """The rows that `covariance` adds to its Cholesky factor, and to that factor's inverse.

    Keeping the inverse makes every solve a product, which needs no copy of the factor.
    """
    off_diagonal = mask_past_rows(
        multiply_history_transposed(mask_past_rows(covariance, step), whitener), step
    )
    variance = get_current_block(covariance, step)
    pivots = compute_clamped_cholesky(
        variance - off_diagonal @ off_diagonal.T, JITTER * jnp.diag(variance)
    )
    residuals = set_current_block(
        multiply_history(-off_diagonal, whitener), jnp.eye(len(pivots)), step
    )
    # A row of zero variance gets a unit pivot, and no response.
    has_variance = jnp.diag(pivots) > 0
    regularized_pivots = pivots + jnp.diag(jnp.where(has_variance, 0.0, 1.0))
    if len(pivots) == 1:
        inverse = residuals / regularized_pivots
    else:
        inverse = jax.scipy.linalg.solve_triangular(regularized_pivots, residuals, lower=True)
    return set_current_block(off_diagonal, pivots, step), jnp.where(
        has_variance[:, None], inverse, 0.0
    )

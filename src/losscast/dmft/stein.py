"""Shrinkage of the sampling noise in a response estimated by Stein's lemma.

Step t estimates t correlations with normals. Their errors would act as t more weights, which
overfit the particles: a bias of order steps / particles. But a response is smooth at long lags, so
the true correlations lie almost wholly in the span of a few block sums of the factor's rows. The
residual is shrunk by its noise-to-signal ratio, which vanishes as the particle count grows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .history import JITTER, get_first_row

# Each block of the past ends at this many times the lag at which it starts.
_BLOCK_GROWTH_FACTOR = 1.7
# The residual is kept above this multiple of its noise. At 1, retained noise is amplified.
_NOISE_THRESHOLD = 3


def extend_factor_sums(sums: Float[Array, "rows rows"], factor: Array, step: Array) -> Array:
    """The rows that `factor` adds to the running sums of each unit's rows."""
    return _get_sums_before(sums, step[None], len(factor))[0] + factor


def denoise_correlations(
    correlations: Float[Array, "q rows"],
    squares: Float[Array, " q"],
    particles: int,
    sums: Float[Array, "rows rows"],
    current_sums: Float[Array, "q rows"],
    steps: Array,
) -> Float[Array, "q rows"]:
    """`correlations`, sums over `particles` of values times the first `steps` steps' normals.

    `squares` is the sum of the squared values.
    `current_sums` is the running sum over all those steps, which `sums` need not hold yet.
    """
    hidden, rows = correlations.shape
    lags = np.unique(
        np.ceil(
            _BLOCK_GROWTH_FACTOR
            ** np.arange(np.log(rows / hidden) / np.log(_BLOCK_GROWTH_FACTOR) + 1)
        )
    )
    # Step 0 and the teacher each form a separate block.
    edges = jnp.maximum(steps - lags.astype(int), jnp.minimum(steps - 1, 1))
    totals = jnp.concatenate([current_sums[None], _get_sums_before(sums, edges, hidden)])
    blocks = jnp.concatenate([totals[:-1] - totals[1:], totals[-1:]]).reshape(-1, rows)
    blocks = jnp.concatenate([jnp.eye(1, rows), blocks])

    gram = jnp.inner(blocks, blocks)
    is_empty = jnp.diag(gram) == 0
    factor = jnp.linalg.cholesky(gram + jnp.diag(JITTER * jnp.diag(gram) + is_empty))
    weights = jax.scipy.linalg.cho_solve((factor, True), jnp.inner(blocks, correlations))
    residual = correlations - weights.T @ blocks

    # As in a regression, what the normals leave unexplained gives each estimate's variance.
    estimate_count = get_first_row(steps, hidden)
    unexplained = jnp.maximum(particles * squares - jnp.sum(correlations**2, axis=1), 0)
    noise = (
        unexplained
        * jnp.maximum(estimate_count - jnp.sum(~is_empty), 0)
        / (particles - estimate_count)
    )
    residual_variation = jnp.sum(residual**2, axis=1)
    is_significant = residual_variation > _NOISE_THRESHOLD * noise
    shrinkage = (
        jnp.where(
            is_significant,
            _NOISE_THRESHOLD * noise / jnp.where(is_significant, residual_variation, 1.0),
            1.0,
        )
        ** 2
    )
    return correlations - shrinkage[:, None] * residual


def _get_sums_before(sums: Array, steps: Array, hidden: int) -> Float[Array, "steps hidden rows"]:
    rows = get_first_row(jnp.maximum(steps - 1, 0), hidden)[:, None] + jnp.arange(hidden)[None]
    return jnp.where((steps > 0)[:, None, None], sums[rows], 0.0)

"""An empirical estimate of the adaptive closure's relative error in the loss.

The closure replaces sums over modes by their means. Each term measures one way in which a few modes
or a few samples dominate such a sum. docs/theory.md says how the weights were calibrated.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..optimizers.adaptive import Adam, Lion, SignSGD
from .gains import Vector
from .groups import ModeGroups

_MIN_ERROR = 0.01
# Times 1 / width: the averages over weights are those of a large width.
_WIDTH_ERROR = 0.2
# One weight for each term of `estimate_adaptive_error`: with features, and without.
_WEIGHTS = {
    Adam: (
        (0.048, 0.04, 0.08, 0, 9.0, 0, 0.13, 0, 0.015, 0.12, 2.0),
        (0.004, 0.14, 0.25, 0, 0, 0.06, 0.42, 0.71, 0.1, 0.52, 2.0),
    ),
    SignSGD: (
        (0.028, 0.08, 0, 0.95, 5.0, 0.05, 0, 0.02, 0, 0, 0),
        (0.003, 0.028, 0.1, 0.42, 3.5, 0.01, 0, 0, 0, 0, 0),
    ),
    Lion: (
        (0.04, 0.012, 0, 2.1, 0, 0.37, 0, 0.37, 0.01, 0.064, 0),
        (0.004, 0.08, 0.32, 0, 0, 0.39, 0, 0.2, 0, 0.18, 0),
    ),
}


def estimate_adaptive_error(
    optimizer_type: type,
    groups: ModeGroups,
    mean_square: Vector,
    variance: Vector,
    *,
    step: Array,
    slope: Array,
    batch: Array,
    b1: Array | float,
    b2: Array | float,
    eps: Array | float,
) -> Float[Array, ""]:
    """`slope` is |d log loss / d log step|."""
    counts, z = groups.counts, groups.eigenvalues / groups.eigenvalues.max()
    loss = groups.floor + counts @ (mean_square + variance) + 1e-290
    initial_loss = groups.floor + counts @ groups.targets**2 + 1e-290
    progress = jnp.maximum(jnp.log(initial_loss / loss), 0.0)
    # Each mode's fractions of the loss, and of the gradient's second moment.
    variance = jnp.maximum(variance, 0.0) / loss
    excess = mean_square / loss + variance
    gradient = z * (excess + 1 / batch)
    total_gradient, total_variance = counts @ gradient, counts @ variance
    spectral_concentration = counts @ z**2 / (counts @ z) ** 2
    gradient_concentration = counts @ gradient**2 / total_gradient**2
    # The relative variance of the scale by which an update is normalized.
    scale_variance = (1 - b2) / (1 + b2)
    if optimizer_type is Lion:
        scale_variance = jnp.maximum(scale_variance, (1 - b1) ** 4)
    scale_variance *= 1 + 3 / batch
    # A steeper slope is a decaying lr or a sum of many modes' decays, unless a few hold the loss.
    loss_concentration = jnp.sqrt(counts @ excess**2)
    slope = jnp.minimum(slope, 2.5) + jnp.maximum(slope - 2.5, 0) * loss_concentration**1.5
    slope = slope if groups.width is None else jnp.minimum(slope, 4.0)
    terms = [
        # A small error in the time scale.
        slope,
        # A few modes hold the loss while they converge.
        jnp.minimum(progress, 3) * loss_concentration * spectral_concentration,
        # A mode's own fluctuation exceeds the gradient's noise, so it is not Gaussian.
        counts @ (variance**2 / (variance + 1 / batch)),
        # The top modes oscillate.
        total_variance * (counts @ (z * variance)) / total_gradient * gradient_concentration,
        # The noise floor, on a steep spectrum or at a small batch.
        jnp.minimum(total_variance, 0.12) * spectral_concentration**2,
        total_variance / jnp.sqrt(batch),
        # The second moment decays faster than the momentum, which causes loss spikes.
        total_variance * jnp.clip((1 - b2) / (1 - b1) - 1, 0, 3),
        # The first few samples.
        progress * (counts @ excess) / jnp.sqrt(batch * (1 + step)),
        # The scale averages few samples.
        scale_variance * slope,
        scale_variance * jnp.minimum(progress, 1) * (counts @ excess),
        # The momentum over the root of about one squared gradient has no finite variance.
        jnp.sqrt(b1) * (1 - b2) ** 6,
    ]
    weights = jnp.array(_WEIGHTS[optimizer_type][groups.width is None])
    # Where eps dominates the gradient's entries, the update is linear and the closure is exact.
    square = gradient.max() if groups.width is None else total_gradient / groups.width
    scale = jnp.sqrt(square * loss * groups.eigenvalues.max())
    min_error = _MIN_ERROR + (0.0 if groups.width is None else _WIDTH_ERROR / groups.width)
    return min_error + weights @ jnp.stack(terms) * jnp.minimum(5 * scale / (scale + eps), 1.0)

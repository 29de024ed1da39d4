"""Lyapunov stability test of the second moments, with the rates frozen at one step."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .elimination import invert_matrices
from .moments import batched_matvec, evaluate_at_nodes


def compute_growth_bounds(
    second: Float[Array, "times powers packed packed"],
    noise: Float[Array, "times packed"],
    nodes: Float[Array, "*terms modes"],
    kernel: Float[Array, " modes"],
    rate: Float[Array, ""] | float,
) -> tuple[Bool[Array, "times modes"], Float[Array, " times"]]:
    """Whether each mode alone grows by less than `rate` a step, and the noise's loop gain.

    The gain is the kernel's sum over all lags, discounted at `rate`. The whole system grows more
    slowly than `rate` if every mode does and the gain is under 1. A mode does exactly when its
    Lyapunov equation has a positive definite solution.
    """
    times, packed = noise.shape
    rows, columns = np.triu_indices(int((2 * packed) ** 0.5))
    matrices = rate * np.eye(packed)[None, :, :, None] - evaluate_at_nodes(second, nodes)
    inverse = invert_matrices(jnp.moveaxis(matrices, 0, 2).reshape(packed, packed, -1))
    inverse = jnp.moveaxis(inverse.reshape(packed, packed, times, -1), 2, 0)
    gain = batched_matvec(inverse[:, :1], noise[:, :, None])[:, 0] @ kernel

    lyapunov = batched_matvec(inverse, jnp.asarray(rows == columns)[None, :, None])
    pairs = list(zip(rows.tolist(), columns.tolist(), strict=True))
    entries = {pair: lyapunov[:, index] for index, pair in enumerate(pairs)}
    size, diagonal = pairs[-1][0] + 1, dict(entries)
    is_bounded = entries[0, 0] > 0
    for pivot in range(size - 1):
        for i, j in pairs:
            if i > pivot:
                entries[i, j] -= entries[pivot, i] * entries[pivot, j] / entries[pivot, pivot]
        # A slow mode's solution has rank one, up to rounding.
        next_pivot = (pivot + 1, pivot + 1)
        entries[next_pivot] += 1e-9 * jnp.abs(diagonal[next_pivot])
        is_bounded &= entries[next_pivot] > 0
    return is_bounded, gain

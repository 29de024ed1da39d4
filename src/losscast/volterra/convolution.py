"""The convolution Volterra equation, for user-supplied forcing and kernel arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.masking import mask_failed_values
from .._core.validation import as_real_array, check_finite, raise_on_failed_check, require_x64
from .._core.vanishing_gradient import flag_vanishing_gradient

MAX_POINTS = 2**24
# Lags under this are summed directly. Each further level of FFTs covers `_BRANCHING_FACTOR` times
# as many.
_DIRECT_LAG_COUNT = 64
_BRANCHING_FACTOR = 8


def solve(forcing: Any, kernel: Any) -> Float[Array, " steps"]:
    """The solution of `loss[t] = forcing[t] + sum(kernel[t - 1 - s] * loss[s] for s < t)`.

    It takes O(T log T) time for up to 2^24 points, and is differentiable. A short `kernel` is
    padded with zeros. The early part of a curve that diverges stays accurate, and so does the
    late part of one that decays, by up to 200 orders of magnitude. Past an overflow it is inf.

    >>> lc.volterra.solve([1.0, 1.0, 1.0], [0.5, 0.25]).tolist()
    [1.0, 1.5, 2.0]
    """
    require_x64()
    forcing, kernel = as_real_array(forcing, "forcing"), as_real_array(kernel, "kernel")
    for name, array in {"forcing": forcing, "kernel": kernel}.items():
        if array.ndim != 1 or not 1 <= array.size <= MAX_POINTS:
            raise ValueError(
                f"`{name}` must be a 1-D array of 1 to {MAX_POINTS:,} numbers, but has shape "
                f"{array.shape}. Use jax.vmap for several, and lc.predict for longer runs."
            )
    raise_on_failed_check([check_finite(forcing, "forcing"), check_finite(kernel, "kernel")])
    return _solve_convolution(forcing, kernel)


@jax.jit
def _solve_convolution(forcing: Array, kernel: Array) -> Array:
    size = forcing.size
    # A solved block contributes to the later blocks of its level through FFTs of its own size. A
    # single FFT would lose small values in the rounding error of large ones.
    block_sizes = [_DIRECT_LAG_COUNT]
    while block_sizes[-1] * _BRANCHING_FACTOR < size:
        block_sizes.append(block_sizes[-1] * _BRANCHING_FACTOR)
    padded_size = -(-size // block_sizes[-1]) * block_sizes[-1]
    lagged_kernel = jnp.pad(kernel[: size - 1], (1, max(size - 1 - kernel.size, 0)))
    # Rounding error does not decay, so divide out any exponential decay first.
    tilt = jnp.exp(
        _estimate_decay_rate(*jax.lax.stop_gradient((forcing, lagged_kernel))) * jnp.arange(size)
    )
    lagged_kernel = jnp.pad(lagged_kernel * tilt, (0, padded_size - size))

    def compute_spectra(block_size: int) -> Array:
        """Row d is the FFT of the lags from block i to block i + d + 1."""
        kernel_blocks = lagged_kernel[: block_size * _BRANCHING_FACTOR].reshape(-1, block_size)
        return jnp.fft.rfft(jnp.hstack([kernel_blocks[:-1], kernel_blocks[1:]]))

    near_matrix, far_spectra = (
        _build_toeplitz(lagged_kernel, _DIRECT_LAG_COUNT),
        [compute_spectra(block_size) for block_size in block_sizes if block_size < padded_size],
    )

    def apply_operator(loss: Array) -> Array:
        return (
            loss
            - _convolve_blocks(near_matrix, far_spectra, jnp.pad(loss, (0, padded_size - size)))[
                :size
            ]
        )

    def solve_forward(_: Any, rhs: Array) -> Array:
        fixed_near, fixed_far = jax.lax.stop_gradient((near_matrix, far_spectra))
        identity = jnp.eye(_DIRECT_LAG_COUNT)
        inverse = jax.scipy.linalg.solve_triangular(identity - fixed_near, identity, lower=True)
        return _substitute_forward(inverse, fixed_far, jnp.pad(rhs, (0, padded_size - size)))[:size]

    def solve_transposed(_: Any, rhs: Array) -> Array:
        return solve_forward(None, rhs[::-1])[::-1]

    with jax.default_matmul_precision("highest"):
        loss = (
            jax.lax.custom_linear_solve(
                apply_operator, forcing * tilt, solve_forward, solve_transposed
            )
            / tilt
        )
    # With finite input, only an overflow makes NaN.
    overflowed = jnp.isfinite(forcing).all() & jnp.isfinite(kernel).all()
    fill_value = jnp.where(overflowed, jnp.inf, jnp.nan)
    return flag_vanishing_gradient(
        mask_failed_values(loss, ~jnp.isnan(loss), fill_value, (forcing, kernel))
    )


def _build_toeplitz(entries: Array, size: int) -> Array:
    """The lower triangular matrix with `entries[d]` on its d-th subdiagonal."""
    lags = np.subtract.outer(np.arange(size), np.arange(size))
    is_lower = (lags >= 0).reshape(size, size, *[1] * (entries.ndim - 1))
    return jnp.where(is_lower, entries[np.maximum(lags, 0)], 0)


def _convolve_blocks(near_matrix: Array, far_spectra: list[Array], loss: Array) -> Array:
    result = (loss.reshape(-1, _DIRECT_LAG_COUNT) @ near_matrix.T).ravel()
    for spectra in far_spectra:
        block_count, block_size = len(spectra) + 1, spectra.shape[1] - 1
        sources = jnp.fft.rfft(loss.reshape(-1, block_count, block_size)[:, :-1], 2 * block_size)
        contributions = jnp.sum(
            _build_toeplitz(spectra, block_count - 1)[None] * sources[:, None], axis=2
        )
        result += jnp.pad(
            jnp.fft.irfft(contributions)[..., block_size:], ((0, 0), (1, 0), (0, 0))
        ).ravel()
    return result


def _substitute_forward(inverse: Array, far_spectra: list[Array], rhs: Array) -> Array:
    """Forward substitution over the largest blocks, each of which is solved the same way."""
    if not far_spectra:
        return inverse @ rhs
    spectra = far_spectra[-1]
    size = spectra.shape[1] - 1

    def solve_block(incoming: Array, part: Array) -> tuple[Array, Array]:
        loss = _substitute_forward(
            inverse, far_spectra[:-1], part + jnp.fft.irfft(incoming[0])[size:]
        )
        outgoing = spectra * jnp.fft.rfft(loss, 2 * size)[None]
        return jnp.pad(incoming[1:], ((0, 1), (0, 0))) + outgoing, loss

    return jax.lax.scan(solve_block, jnp.zeros_like(spectra), rhs.reshape(-1, size))[1].ravel()


def _estimate_decay_rate(forcing: Array, lagged_kernel: Array) -> Array:
    """Return a lower bound on the solution's decay rate, from `forcing` and the kernel."""
    steps, size = jnp.arange(float(forcing.size)), forcing.size
    log_forcing, log_kernel = jnp.log(jnp.abs(forcing) + 1e-300), jnp.log(jnp.abs(lagged_kernel))
    forcing_rates = (log_forcing.max() - log_forcing) / jnp.maximum(steps, 1)
    max_rate = jnp.minimum(
        jnp.min(jnp.where(steps >= size // 2, forcing_rates, jnp.inf)), 500 / size
    )

    def take_newton_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # The log of the tilted kernel's sum is convex, so steps from above stay above its root.
        weights = jnp.exp(log_kernel + state[0] * steps)
        newton_step = jnp.nan_to_num(jnp.log(weights.sum()) * weights.sum() / (weights @ steps))
        newton_step = jnp.clip(newton_step, 0, state[0])
        return state[0] - newton_step, newton_step

    return jax.lax.while_loop(
        lambda state: state[1] * size > 0.1, take_newton_step, (max_rate, jnp.ones(()))
    )[0]

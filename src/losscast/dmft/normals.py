"""Standard normals for every particle and row, which are white and are never stored.

Within a block of particles, each row's normals are one sequence with a flat spectrum, rotated by
that row's own shift. Such rotations are exactly orthogonal, and a product with all of them is a
convolution. A few directions among the rows carry most of the variance, and get Sobol points.
"""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray

from .history import multiply_history_transposed


class Normals(eqx.Module):
    """A matrix Z of shape (rows, particles), with `Z Z' / particles = I + O(1 / particles)`.

    Z = mixing' leading + (I - directions' directions) signs rotations
    """

    leading: Float[Array, "leading particles"]
    mixing: Float[Array, "leading rows"]
    directions: Float[Array, "leading rows"]
    spectra: Complex[Array, "blocks frequencies"]
    shifts: Int[Array, " rows"]
    signs: Float[Array, " rows"]

    @property
    def particles(self) -> int:
        return self.leading.shape[1]

    def combine_normals(self, coefficients: Float[Array, "q rows"]) -> Float[Array, "q particles"]:
        """`coefficients @ Z`, over the first rows."""
        q, rows = coefficients.shape
        length = self.particles // len(self.spectra)
        coefficients = jnp.pad(coefficients, ((0, 0), (0, len(self.shifts) - rows)))
        scattered = jnp.zeros((q, length)).at[:, self.shifts]
        impulses = scattered.set(
            self._project_out_directions(coefficients) * self.signs[None], unique_indices=True
        )
        rotations = jnp.fft.irfft(jnp.fft.rfft(impulses)[:, None] * self.spectra[None], length)
        return rotations.reshape(q, -1) + jnp.inner(coefficients, self.mixing) @ self.leading

    def correlate_normals(
        self, values: Float[Array, "q particles"], rows: int
    ) -> Float[Array, "q rows"]:
        """`values @ Z'`, over the first rows: a sum over particles."""
        blocks = values.reshape(len(values), len(self.spectra), -1)
        cross = (jnp.fft.rfft(blocks) * self.spectra.conj()[None]).sum(1)
        lags = jnp.fft.irfft(cross, blocks.shape[-1]).at[:, self.shifts].get(unique_indices=True)
        leading_component = multiply_history_transposed(values, self.leading) @ self.mixing
        return (self._project_out_directions(lags * self.signs[None]) + leading_component)[:, :rows]

    def _project_out_directions(self, coefficients: Array) -> Array:
        return coefficients - jnp.inner(coefficients, self.directions) @ self.directions


def sample_white_normals(
    key: PRNGKeyArray,
    leading: Float[Array, "leading particles"],
    directions: Float[np.ndarray, "leading rows"],
) -> Normals:
    """Normals that equal the white rows of `leading` along the orthonormal `directions`.

    Along every other direction they are orthogonal to `leading`. A direction may be zero.
    """
    (count, particles), rows = leading.shape, directions.shape[1]
    length = next(
        n for n in range(min(max(rows, 128), particles), particles + 1) if particles % n == 0
    )
    # From normals, whose phases alone are uniform and independent: so the result is Gaussian.
    spectra = jnp.fft.rfft(jax.random.normal(key, (particles // length, length)))
    spectra *= math.sqrt(length) / jnp.abs(spectra)
    # Scattered shifts and signs keep a smooth row of coefficients from correlating neighbours.
    shifts = jnp.asarray(get_permutation(length, seed=0)[:rows])
    signs = np.where(get_permutation(length, seed=1)[:rows] % 2, 1.0, -1.0)
    # Compensate for the norm that projecting out `leading` removes.
    signs = jnp.asarray(signs / math.sqrt(1 - count / particles))
    axes = jnp.asarray(directions)
    unmixed = Normals(leading, jnp.zeros_like(axes), axes, spectra, shifts, signs)
    mixing = axes - unmixed.correlate_normals(leading, rows) / particles
    return Normals(leading, mixing, axes, spectra, shifts, signs)


def make_smooth_directions(
    steps: int, hidden: int, cosine_count: int
) -> Float[np.ndarray, "leading rows"]:
    """The label's row, step 0's rows, and `cosine_count` cosines in log time per unit.

    A weight's response to its steps' innovations is smooth in log time, so these directions span
    the persistent part of a field. They depend on no parameter, so results are smooth in each.
    """
    times = np.arange(1.0, steps)
    angles = np.pi * np.log(times + 0.5) / np.log(steps + 0.5)
    cosines = np.cos(np.outer(angles, np.arange(cosine_count))) / np.sqrt(times)[:, None]
    basis = np.linalg.qr(cosines)[0].T if steps > 1 else np.zeros((0, 0))
    time_basis = np.zeros((1 + len(basis), steps))
    time_basis[0, 0], time_basis[1:, 1:] = 1, basis
    directions = np.pad(np.kron(time_basis, np.eye(hidden)), ((1, 0), (1, 0)))
    directions[0, 0] = 1
    return directions


@functools.lru_cache(maxsize=16)
def get_permutation(size: int, seed: int) -> np.ndarray:
    """A fixed permutation. XLA's sort would take longer than a short march."""
    return np.random.default_rng(seed).permutation(size).astype(np.int32)

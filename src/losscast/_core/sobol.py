"""Scrambled Sobol sequences, for quasi-Monte Carlo integration."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

_BIT_COUNT = 30
_BLOCK_SIZE = 128


class Sobol(NamedTuple):
    """Scrambled Sobol points. The bits of point `128 i + j` are `coarse[i] ^ fine[j]`."""

    coarse: Int[Array, "dims blocks"]
    fine: Int[Array, "dims block_size"]

    @staticmethod
    def draw(key: PRNGKeyArray, dims: int, points: int) -> "Sobol":
        coarse, fine = _build_bit_tables(dims, points)
        shift = (jax.random.bits(key, (dims, 1), jnp.uint32) >> 32 - _BIT_COUNT).astype(jnp.int32)
        return Sobol(shift ^ coarse, jnp.asarray(fine))

    def uniforms(self, dims: slice | Array, points: int) -> Float[Array, "*dims points"]:
        bits = self.coarse[dims][..., None] ^ self.fine[dims][..., None, :]
        return (bits.reshape(*bits.shape[:-2], -1)[..., :points] + 0.5) / 2**_BIT_COUNT

    def normals(self, dims: int, points: int) -> Float[Array, "dims points"]:
        """Return the first `dims` dimensions as normals, whitened to an identity second moment."""
        normals = jax.scipy.special.ndtri(self.uniforms(slice(dims), points))
        factor = jnp.linalg.cholesky(jnp.inner(normals, normals) / points)
        # The factor is lower triangular, so the first row, the label's, is only rescaled.
        return jax.scipy.linalg.solve_triangular(factor, jnp.eye(dims), lower=True) @ normals


def sample_sobol_normals(key: PRNGKeyArray, dims: int, points: int) -> Float[Array, "dims points"]:
    return Sobol.draw(key, dims, points).normals(dims, points)


@functools.lru_cache(maxsize=16)
def _build_bit_tables(dims: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.stats import qmc

    uniforms = qmc.Sobol(dims, bits=_BIT_COUNT, rng=0).random_base2(
        (max(points, _BLOCK_SIZE) - 1).bit_length()
    )
    bits = (uniforms.T * 2**_BIT_COUNT).astype(np.int32)
    return bits[:, :points:_BLOCK_SIZE].copy(), bits[:, :_BLOCK_SIZE] ^ bits[:, :1]

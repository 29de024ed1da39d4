"""A counter-based random number generator for use inside a training loop.

Sampling is most of a step's cost, and on CPU `jax.random` runs a separate loop for every
call. This is a few vector instructions that XLA fuses into the step: SplitMix64 (Steele, Lea
and Flood, 2014) for the bits, and Box-Muller for normals.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt64

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
# The gamma sampler accepts over 95% of its proposals, so all 8 are rejected once in 1e10 draws.
_PROPOSAL_COUNT = 8


class CounterRng(NamedTuple):
    """A stateless generator, like a JAX key: sample from it once, or derive others with `fold_in`.

    >>> draws = CounterRng.from_key(jax.random.key(0)).fold_in(7).normal(100_000)
    >>> round(float(draws.std()), 1)
    1.0
    """

    seed: UInt64[Array, ""]

    @staticmethod
    def from_key(key: PRNGKeyArray) -> "CounterRng":
        return CounterRng(jax.random.bits(key, dtype=jnp.uint64))

    def fold_in(self, label: Any) -> "CounterRng":
        """Return an independent generator for each integer `label`, such as a step."""
        return CounterRng(
            _mix_bits(self.seed + jnp.asarray(label).astype(jnp.uint64) * _GOLDEN_GAMMA)
        )

    def uniform(self, *shape: int) -> Float[Array, "*shape"]:
        """Sample uniformly from the open interval (0, 1)."""
        return ((self._generate_bits(shape) >> 12).astype(jnp.int64) + 0.5) * 2.0**-52

    def normal(self, *shape: int) -> Float[Array, "*shape"]:
        """Sample float64 standard normals, accurate to float32's 7 digits and out to 6.6 sigma."""
        bits = self._generate_bits(shape)
        radial_uniform = ((bits >> 33).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
        angle = bits.astype(jnp.int32).astype(jnp.float32) * (math.pi * 2.0**-32)
        return (jnp.sqrt(-2 * jnp.log(radial_uniform)) * _approximate_sine(angle)).astype(float)

    def chi_squared(self, degrees: Any) -> Float[Array, ""]:
        """Sample with any positive `degrees` of freedom, differentiably in `degrees`."""
        return 2 * _sample_gamma(jnp.asarray(degrees, float) / 2, self)

    def _generate_bits(self, shape: tuple[int, ...]) -> UInt64[Array, "*shape"]:
        counter = jnp.arange(math.prod(shape), dtype=jnp.uint64).reshape(shape)
        return _mix_bits(self.seed + counter * _GOLDEN_GAMMA)


def _mix_bits(bits: Array) -> Array:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _approximate_sine(angle: Array) -> Array:
    """Sum the Taylor series, to 6e-8 for |angle| <= pi/2. XLA does not vectorize `sin` on CPU."""
    series = 0.0
    for power in range(5, -1, -1):
        series = series * (angle * angle) + (-1) ** power / math.factorial(2 * power + 1)
    return series * angle


@jax.custom_jvp
def _sample_gamma(shape: Array, rng: CounterRng) -> Array:
    """Sample by Marsaglia and Tsang's rejection method at `shape + 1`, and rescale to `shape`."""
    normal, uniform = (
        rng.fold_in(0).normal(_PROPOSAL_COUNT),
        rng.fold_in(1).uniform(_PROPOSAL_COUNT),
    )
    centre = shape + 2 / 3
    cube = jnp.maximum(1 + normal / jnp.sqrt(9 * centre), 1e-30) ** 3
    accepted = jnp.log(uniform) < normal**2 / 2 + centre * (1 - cube + jnp.log(cube))
    return centre * cube[jnp.argmax(accepted)] * rng.fold_in(2).uniform() ** (1 / shape)


@_sample_gamma.defjvp
def _sample_gamma_jvp(
    primals: tuple[Array, CounterRng], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    # Differentiating the accepted proposal would ignore that acceptance also depends on `shape`.
    value = _sample_gamma(*primals)
    derivative = jax.lax.random_gamma_grad(primals[0], value)  # pyright: ignore[reportCallIssue]
    return value, derivative * tangents[0]

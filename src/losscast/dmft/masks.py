"""Batch masks: the multiplicity of each particle in each step's batch."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.sobol import Sobol
from .._core.validation import Scalar
from ..optimizers.batch import Batch
from ..optimizers.schedules import rate_at
from .normals import get_permutation

# The largest `batch / samples`: a table of Poisson counts then covers all but 1e-12 of them.
MAX_DRAWS = 16
_POISSON_TABLE_SIZE = 54
# Later steps' masks gain nothing from Sobol points, whose high dimensions are nearly duplicates.
SOBOL_STEPS = 48
# Between these rates, the forces' covariance changes from the mean over the current mask to the
# sampled mask.
_AVERAGED_RATE, _SAMPLED_RATE = 0.05, 0.1
# Above this rate a Bernoulli mask adds too little variance to keep an averaged covariance positive.
_MAX_LATER_RATE = 0.8
# With fewer particles than this in a batch, a sampled mask misses the batch's noise altogether.
_MIN_BATCH_PARTICLES = 4


class Masks(eqx.Module):
    """A sample's weight in a batch is its count over its mean count, `rates[step]`.

    Counts are Bernoulli for a `batch_fraction`, and Poisson for a `batch` drawn with replacement.
    Each step spreads its uniforms over equal strata, so a batch has its expected size. The first
    steps take further dimensions of the normals' Sobol points, and so are balanced against those.
    """

    rates: Float[Array, " steps"]
    sobol: Sobol
    strata: Float[Array, " twice_particles"]
    rotations: Int[Array, " steps"]
    offsets: Float[Array, " steps"]
    poisson: bool = eqx.field(static=True)

    def __init__(
        self, rates: Array, poisson: bool, sobol: Sobol, particles: int, key: PRNGKeyArray
    ) -> None:
        steps = len(rates)
        rotation, offsets = jnp.split(jax.random.uniform(key, (1 + steps,)), [1])
        self.rates = rates
        self.sobol = sobol
        self.strata = jnp.tile(jnp.asarray(get_permutation(particles, seed=2), float), 2)
        start = (rotation * particles).astype(int)
        self.rotations = (start + get_permutation(particles, seed=3)[:steps]) % particles
        self.offsets = offsets
        self.poisson = poisson

    def sample_counts(self, step: Array) -> Float[Array, " particles"]:
        particles = len(self.strata) // 2
        strata = jax.lax.dynamic_slice_in_dim(self.strata, self.rotations[step], particles)
        uniforms = (strata + self.offsets[step]) / particles
        sobol_uniforms = self.sobol.uniforms(
            jnp.minimum(step, SOBOL_STEPS - 1) - SOBOL_STEPS, particles
        )
        uniforms = jnp.where(step < SOBOL_STEPS, sobol_uniforms, uniforms)
        rate = self.rates[step]
        if not self.poisson:
            return (uniforms < rate).astype(float)
        poisson_cdf = jax.scipy.special.gammaincc(jnp.arange(1.0, _POISSON_TABLE_SIZE), rate)
        return jnp.searchsorted(poisson_cdf, uniforms, method="compare_all").astype(float)

    def get_averaging_weight(self, step: Array) -> Array:
        """The weight, from 0 to 1, of the mean over the mask of `step` in the forces' covariance.

        A small batch holds few particles or none, so its sampled covariance is mostly noise.
        """
        rate, particles = self.rates[step], len(self.strata) // 2
        weight = jnp.clip((_SAMPLED_RATE - rate) / (_SAMPLED_RATE - _AVERAGED_RATE), 0, 1)
        stays_positive = self.poisson | (self.rates.max() <= _MAX_LATER_RATE)
        is_allowed = stays_positive | (rate * particles < _MIN_BATCH_PARTICLES)
        return jax.lax.stop_gradient(weight * is_allowed)

    def get_mean_square_weight(self, step: Array) -> Array:
        """The second moment of a sample's weight at `step`."""
        return 1 / self.rates[step] + self.poisson


def compute_mean_counts(
    batch: Batch, samples: Scalar, horizon: Array | int, capacity: int
) -> Float[Array, " capacity+1"]:
    """A sample's mean count in each update's batch. Steps from `horizon` on repeat the last."""
    steps = jnp.minimum(jnp.arange(capacity + 1), jnp.maximum(horizon - 1, 0))
    rate, total = (batch.size, samples) if batch.fraction is None else (batch.fraction, 1.0)
    return jax.vmap(lambda step: rate_at(rate, step) / total)(steps)

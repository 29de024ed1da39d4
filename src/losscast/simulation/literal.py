"""The literal simulator: draw a batch of inputs, and take the gradient on it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problems.instance import safe_sqrt
from .counter_rng import CounterRng
from .draws import Population, TrainingSet, Weights


class SampledBatch(NamedTuple):
    """The `rows` of one update, and the weight of each in their mean.

    With a `population`, the rows are in input space, and their labels are only the label noise.
    """

    rows: TrainingSet
    sample_weights: Float[Array, "rows 1"]
    population: Population | None = None

    def compute_loss(self, weights: Weights) -> Float[Array, ""]:
        """Return half the mean squared error, whose gradient is `compute_gradient`."""
        residuals = self._compute_residuals(weights)
        return jnp.sum(self.sample_weights.astype(weights.dtype) * residuals**2) / 2

    def compute_gradient(self, weights: Weights) -> Weights:
        residuals = self.sample_weights.astype(weights.dtype) * self._compute_residuals(weights)
        # In this order XLA does not transpose the inputs.
        gradient = residuals.T @ self.rows.x
        features = None if self.population is None else self.population.features
        return (gradient if features is None else gradient @ features).T

    def _compute_residuals(self, weights: Weights) -> Float[Array, "rows outputs"]:
        weights = weights if self.population is None else self.population.compute_error(weights)
        return self.rows.x @ weights - self.rows.y


def draw_batch(
    data: Population | TrainingSet, size: Any, capacity: int, rng: CounterRng, dtype: Any
) -> SampledBatch:
    """Draw `size` samples, at most `capacity`: fresh ones, or rows with replacement."""
    sample_weights = compute_sample_weights(size, capacity)[:, None]
    if isinstance(data, TrainingSet):
        indices = (rng.uniform(capacity) * len(data.x)).astype(int)
        return SampledBatch(TrainingSet(data.x[indices], data.y[indices]), sample_weights)
    spectrum = data.spectrum
    inputs = rng.fold_in(0).normal(capacity, spectrum.dim).astype(dtype)
    inputs *= safe_sqrt(spectrum.eigenvalues)[None]
    label_noise = safe_sqrt(data.noise_variance) * rng.fold_in(1).normal(capacity, 1).astype(dtype)
    if capacity == 1 and data.features is not None:
        # One input costs one product with the features, where the form below costs two.
        labels = inputs @ spectrum.target[:, None] + label_noise
        return SampledBatch(TrainingSet(inputs @ data.features, labels), sample_weights)
    return SampledBatch(TrainingSet(inputs, label_noise), sample_weights, data)


def draw_fraction(rows: TrainingSet, fraction: Any, rng: CounterRng) -> SampledBatch:
    """Draw a batch that includes each row with probability `fraction`."""
    included = rng.uniform(len(rows.x), 1) < fraction
    return SampledBatch(rows, included / (fraction * len(rows.x)))


def sample_gradient_noise(rows: TrainingSet, weights: Weights, rng: CounterRng) -> Weights:
    """Sample a centred Gaussian with the covariance of a random row's gradient."""
    draws = rng.normal(len(rows.x), 1)
    return SampledBatch(rows, (draws - draws.mean()) / len(rows.x) ** 0.5).compute_gradient(weights)


def compute_sample_weights(size: Any, capacity: int) -> Float[Array, " capacity"]:
    """Return each sample's weight in the mean. They sum to 1, and their squares to `1 / size`.

    So a non-integer `size` still has the gradient noise that theory gives it: one more sample is
    included, with a smaller weight.
    """
    count = jnp.floor(size)
    weight = (1 + jnp.sqrt((count + 1 - size) / (count * size))) / (count + 1)
    index = jnp.arange(capacity)
    return jnp.where(index < count, weight, jnp.where(index == count, 1 - count * weight, 0.0))

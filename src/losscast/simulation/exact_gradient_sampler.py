"""The fast simulator: one pass over Gaussian data, at O(width) a step for any dim and batch.

In the Hessian's eigenbasis, with eigenvalues z, let d be the distance to the minimizer and
R = floor + d.(z d) the loss. A sample's input splits into a multiple of its residual and an
independent remainder u, so the summed gradient of B samples has exactly the distribution of

    X z d + sqrt(R X) u,        u = x - z d (x.d + sqrt(floor) xi) / R,

for x ~ N(0, diag(z)), xi ~ N(0, 1), and X chi-squared with B degrees of freedom.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problems.instance import safe_sqrt
from .counter_rng import CounterRng
from .draws import Draw
from .precision import cast_floats

Modes = Float[Array, "modes 1"]

# From 4,096 entries on, XLA's CPU backend calls a library for a sum, and a step is 2.5x slower.
MAX_FUSED_SUM_LENGTH = 4000


class GradientSampler(NamedTuple):
    """A one-pass instance, reduced to the parameters of its gradient's distribution."""

    eigenvalues: Modes
    standard_deviations: Modes
    minimizer: Modes
    floor: Float[Array, ""]

    def compute_loss(self, weights: Modes) -> Float[Array, ""]:
        distance = weights - self.minimizer
        return self.floor + _compute_dot(distance, self.eigenvalues * distance)

    def sample_batch_gradient(self, weights: Modes, size: Any, rng: CounterRng) -> Modes:
        """Sample the mean gradient of `size` fresh samples. `size` need not be an integer."""
        distance, loss = weights - self.minimizer, self.compute_loss(weights)
        draws = rng.fold_in(0).normal(*weights.shape), rng.fold_in(1).normal()
        normals, label_noise, chi_squared, size = cast_floats(
            (*draws, rng.fold_in(2).chi_squared(size), size), weights.dtype
        )
        inputs = self.standard_deviations * normals
        residual = _compute_dot(inputs, distance) + safe_sqrt(self.floor) * label_noise
        orthogonal = safe_sqrt(loss * chi_squared)
        parallel = chi_squared - orthogonal * residual / jnp.where(loss > 0, loss, 1.0)
        return (parallel / size) * self.eigenvalues * distance + (orthogonal / size) * inputs

    def sample_gradient_noise(self, weights: Modes, rng: CounterRng) -> Modes:
        """Sample a centred Gaussian with the covariance of one sample's gradient, R H + g g'."""
        inputs = self.standard_deviations * rng.fold_in(0).normal(*weights.shape)
        gradient = self.eigenvalues * (weights - self.minimizer)
        return safe_sqrt(self.compute_loss(weights)) * inputs + rng.fold_in(1).normal() * gradient


def make_gradient_sampler(draw: Draw) -> GradientSampler:
    eigenvalues = draw.diagonalized.eigenvalues[:, None]
    minimizer = draw.diagonalized.correlation / jnp.where(eigenvalues > 0, eigenvalues, jnp.inf)
    # Evaluated directly: the labels' power minus the learned part would suffer cancellation.
    floor = draw.data.compute_loss(draw.from_modes(minimizer))
    return GradientSampler(eigenvalues, safe_sqrt(eigenvalues), minimizer, floor)


def _compute_dot(left: Modes, right: Modes) -> Float[Array, ""]:
    """Return the dot product. Up to 16 slices are added elementwise first, to shorten the sum."""
    slice_count = min(math.ceil(left.size / MAX_FUSED_SUM_LENGTH), 16)
    length = left.size // slice_count
    products = (left * right).ravel()
    partial_sums = sum(products[i * length : (i + 1) * length] for i in range(slice_count))
    return jnp.sum(partial_sums) + jnp.sum(products[slice_count * length :])

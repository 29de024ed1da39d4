"""The derivative in the batch, from coupled particles that differ in one mask."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .samples import SampleProcess

# The finite-difference step that approximates g', in units of one count.
_PERTURBATION_SCALE = 1e-4


class CoupledSampleProcess(SampleProcess):
    """The same process, with the derivative in the masks' rates that autodiff omits.

    For any function g of one step's weight `count / rate`, Bernoulli or Poisson,

        d E[g] / d rate = E[ g(top) - g(base) - g'(top) / rate ],    top = base + 1 / rate,

    where `base` is 0 for Bernoulli, and the weight itself for Poisson. So each particle gets three
    coupled copies, which differ from it at one step: at `base`, at `top`, and just under `top`.
    Their weights in every mean are 0, but the weights' derivative is that formula. First-order
    terms cancel within each set, so the variance is far below a score-function estimator's.
    """

    rate_offsets: Float[Array, " steps"]
    """Zeros, which carry the rates' tangents."""

    def __init__(self, process: SampleProcess, rate_offsets: Array) -> None:
        for name, value in vars(process).items():
            setattr(self, name, value)
        self.rate_offsets = rate_offsets

    @property
    def copy_count(self) -> int:
        return 4

    def _get_perturbation_steps(self) -> Array:
        return jnp.arange(self.particles) % max(len(self.rate_offsets) - 1, 1)

    def get_batch_weights(self, step: Array) -> Array:
        counts = self.masks.sample_counts(step)
        base = counts * self.masks.poisson
        perturbed_counts = jnp.stack([counts, base, base + 1, base + 1 - _PERTURBATION_SCALE])
        is_perturbed = self._get_perturbation_steps() == step
        return (
            jnp.where(is_perturbed[None], perturbed_counts, counts[None]).ravel()
            / self.masks.rates[step]
        )

    def _get_coupled_terms(self, values: Array) -> Float[Array, "q 3 particles"]:
        perturbation_steps = self._get_perturbation_steps()
        rate_offsets = (
            self.rate_offsets
            / jnp.bincount(perturbation_steps, length=len(self.rate_offsets)).clip(1)
        )[perturbation_steps]
        stencil = jnp.array([-1, 1 - 1 / _PERTURBATION_SCALE, 1 / _PERTURBATION_SCALE])
        return values.reshape(len(values), 4, -1)[:, 1:] * jnp.outer(stencil, rate_offsets)[None]

    def get_mean_terms(self, values: Array) -> Array:
        return values[:, : self.particles] / self.particles + self._get_coupled_terms(values).sum(1)

    def compute_covariance_terms(
        self, loss_derivatives: Array, forces: Array, step: Array
    ) -> tuple[Array, Array]:
        base_derivatives, base_forces = (
            loss_derivatives[:, : self.particles],
            forces[:, : self.particles],
        )
        weighted, variance = super().compute_covariance_terms(base_derivatives, base_forces, step)
        coupled_terms = self._get_coupled_terms(loss_derivatives).reshape(len(loss_derivatives), -1)
        # Coupled copies omit the current mask, whose mean square is differentiated exactly.
        variance += (
            self._get_variance_change(step) * base_derivatives @ base_derivatives.T / self.particles
        )
        variance += (
            self.masks.get_mean_square_weight(step)
            * coupled_terms
            @ loss_derivatives[:, self.particles :].T
        )
        return jnp.concatenate([weighted, coupled_terms], axis=1), variance

    def get_mask_variance(self, step: Array) -> Array:
        return super().get_mask_variance(step) + self._get_variance_change(step)

    def _get_variance_change(self, step: Array) -> Array:
        return -self.rate_offsets[step] / self.masks.rates[step] ** 2

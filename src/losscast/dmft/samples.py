"""The effective process of one training sample, represented by particles.

h(t) = u(t) + sum_{s<t} R_w(t, s) f(s),    f(t) = mask(t) l'(h(t), y),    Cov u = C_w
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.sobol import Sobol
from ..optimizers.parts import OptimizerParts
from ..problems.instance import safe_sqrt
from ..problems.teacher_student import TeacherStudent
from .history import (
    History,
    KernelRows,
    extend_factor,
    get_current_block,
    mask_past_rows,
    multiply_history,
    multiply_history_transposed,
    set_current_block,
)
from .masks import SOBOL_STEPS, Masks
from .normals import Normals, make_smooth_directions, sample_white_normals
from .recurrence import reuse_primal
from .stein import denoise_correlations, extend_factor_sums

# Sobol directions among the steps, shared between the units. More gain nothing.
_COSINE_COUNT = 6
# A variance or a force above this has diverged, and is clamped before it overflows.
OVERFLOW_THRESHOLD = 1e60


class SampleObservables(NamedTuple):
    fields: Float[Array, "hidden particles"]
    train_loss: Float[Array, ""]
    force_moments: Float[Array, "2"]
    """The second and fourth moments of a sample's force, without its mask."""


class SampleProcess(eqx.Module):
    """Turns the weights' kernels into the forces' kernels, a step at a time."""

    problem: TeacherStudent
    optimizer_parts: OptimizerParts
    masks: Masks
    normals: Normals
    label_scale: Float[Array, ""]

    def __init__(
        self,
        problem: TeacherStudent,
        optimizer_parts: OptimizerParts,
        teacher_variance: Array,
        rates: Float[Array, " steps"],
        poisson: bool,
        particles: int,
        key: PRNGKeyArray,
    ) -> None:
        sobol_key, normal_key, mask_key = jax.random.split(key, 3)
        directions = make_smooth_directions(
            len(rates), problem.hidden, -(-_COSINE_COUNT // problem.hidden)
        )
        sobol = Sobol.draw(sobol_key, len(directions) + SOBOL_STEPS, particles)
        leading = sobol.normals(len(directions), particles)
        self.problem = problem
        self.optimizer_parts = optimizer_parts
        self.masks = Masks(rates, poisson, sobol, particles, mask_key)
        self.normals = sample_white_normals(normal_key, leading, directions)
        # The noisy teacher field is the first normal. Were the noise a normal of its own, a sign
        # label would jump with its variance, and autodiff would return 0.
        self.label_scale = safe_sqrt(teacher_variance + problem.noise_variance)

    @property
    def particles(self) -> int:
        return self.normals.particles

    @property
    def copy_count(self) -> int:
        """How many trajectories share each particle's Gaussians."""
        return 1

    def get_labels(self) -> Array:
        return self.label_scale * jnp.tile(self.normals.leading[0], self.copy_count)

    def initialize_process(self) -> tuple[tuple[Array, ...], History]:
        width = self.copy_count * self.particles
        is_positive = self.label_scale > 0
        pivot = jnp.where(is_positive, 1 / jnp.where(is_positive, self.label_scale, 1.0), 0.0)
        averages = self.optimizer_parts.init_averages(jnp.zeros((self.problem.hidden, width)))
        return averages, History(jnp.zeros((1, width)), pivot.reshape(1, 1), jnp.zeros((1, 1)))

    def advance_step(
        self,
        averages: tuple[Array, ...],
        history: History,
        weights: KernelRows,
        step: Array,
        saved_results: tuple[Array, Array] | None = None,
    ) -> tuple[tuple[Array, ...], History, KernelRows, SampleObservables]:
        """The next state, the history's new rows, the forces' rows, and the observables.

        `saved_results` holds the fields and the covariance, if an earlier pass computed them.
        """
        factor, whitener = extend_factor(history.whitener, weights.covariance, step)
        gaussian = jnp.tile(self.normals.combine_normals(factor), (1, self.copy_count))
        fields = gaussian + multiply_history(
            mask_past_rows(weights.response, step), history.outputs
        )
        fields = fields if saved_results is None else reuse_primal(fields, saved_results[0])
        loss_derivatives = jnp.clip(
            self.problem.slopes(fields, self.get_labels()), -OVERFLOW_THRESHOLD, OVERFLOW_THRESHOLD
        )
        forces = self.get_batch_weights(step)[None] * loss_derivatives

        # Stein's lemma needs no second derivative of the loss, so it also captures a jump in the
        # first. The current mask has mean 1, and is omitted.
        mean_terms, sums = (
            self.get_mean_terms(loss_derivatives),
            extend_factor_sums(history.sums, factor, step),
        )
        stein = self._correlate_with_normals(mean_terms, gaussian, factor)
        stein = set_current_block(stein, get_current_block(stein, step), step)
        stein = denoise_correlations(
            stein, jnp.sum(mean_terms**2, axis=1), self.particles, history.sums, sums, step + 1
        )
        response = (
            multiply_history(mask_past_rows(stein, step), history.whitener)
            + get_current_block(stein, step) @ whitener
        )
        covariance = self.compute_covariance(history.outputs, loss_derivatives, forces, step)
        covariance = (
            covariance if saved_results is None else reuse_primal(covariance, saved_results[1])
        )

        averages, reported = self.optimizer_parts.averaged(averages, fields, step)
        loss = self.get_mean_terms(self.problem.losses(reported, self.get_labels())[None]).sum()
        squares = jnp.mean(jax.lax.stop_gradient(loss_derivatives) ** 2, axis=0)
        return (
            averages,
            History(forces, whitener, sums),
            KernelRows(covariance, response, self._get_multiplicative_noise(step)),
            SampleObservables(fields, loss, jnp.stack([squares.mean(), jnp.mean(squares**2)])),
        )

    def _correlate_with_normals(self, terms: Array, gaussian: Array, factor: Array) -> Array:
        """The sum of `terms` times each normal. `factor` combines the normals into `gaussian`."""
        rows = factor.shape[1]
        if not self.problem.is_quadratic:
            return self.normals.correlate_normals(terms, rows)
        # The Gaussian residual is a control variate: its correlations are known. The normals are
        # white only to 1 / particles, which a run near the stability limit would amplify.
        residual = (gaussian.mean(0) - self.get_labels())[: self.particles]
        expected = factor.mean(0).at[0].add(-self.label_scale)
        squared_norm = residual @ residual
        coefficients = terms @ residual / jnp.where(squared_norm > 0, squared_norm, 1.0)
        remainder = self.normals.correlate_normals(terms - jnp.outer(coefficients, residual), rows)
        return remainder + self.particles * jnp.outer(coefficients, expected)

    def get_batch_weights(self, step: Array) -> Array:
        return self.masks.sample_counts(step) / self.masks.rates[step]

    def get_mean_terms(self, values: Array) -> Float[Array, "q particles"]:
        """Each particle's contribution to the mean of `values`."""
        return values / self.particles

    def compute_covariance(
        self, earlier_forces: Array, loss_derivatives: Array, forces: Array, step: Array
    ) -> Array:
        weighted, variance = self.compute_covariance_terms(loss_derivatives, forces, step)
        return set_current_block(
            multiply_history_transposed(weighted, earlier_forces), variance, step
        )

    def compute_covariance_terms(
        self, loss_derivatives: Array, forces: Array, step: Array
    ) -> tuple[Float[Array, "hidden particles"], Float[Array, "hidden hidden"]]:
        """The coefficients of the earlier forces in their covariance, and the current block."""
        averaging = self.masks.get_averaging_weight(step)
        masks = self.get_batch_weights(step)[: self.particles]
        squares = masks**2 + averaging * (self.masks.get_mean_square_weight(step) - masks**2)
        weighted = forces + averaging * (loss_derivatives - forces)
        return weighted / self.particles, multiply_history_transposed(
            loss_derivatives * squares[None], loss_derivatives
        ) / self.particles

    def get_mask_variance(self, step: Array) -> Array:
        return self.masks.get_mean_square_weight(step) - 1

    def _get_multiplicative_noise(self, step: Array) -> Array:
        """`Batch.noise`'s c, from the rates. For other losses the term has no closed form."""
        if not self.problem.is_quadratic:
            return jnp.zeros(())
        return (2 - self.masks.poisson) * self.get_mask_variance(step) / self.problem.samples

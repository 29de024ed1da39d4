"""The effective process of one weight, with theta = Sigma^(1/2) w:

    v(t) = xi(t) + sum_{s<=t} R_f(t, s) theta(s) + R_f(t, *) theta*,    Cov xi = C_f / samples

For a quadratic loss, v also has white noise in proportion to its response terms: the part of a
batch's noise along the mean gradient, which matters where a few eigenvalues dominate.

The optimizer receives `Sigma^(1/2) v` and the penalty's gradient. Subclasses represent the
randomness: coefficients, where the rule is linear, and particles otherwise.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..optimizers.parts import OptimizerParts
from ..optimizers.rules import State
from ..problems.generalization import Moments
from ..problems.teacher_student import TeacherStudent
from .history import (
    History,
    KernelRows,
    compute_inner_products,
    extend_factor,
    get_current_block,
    mask_past_rows,
    multiply_history,
    multiply_history_transposed,
)
from .stein import extend_factor_sums


class WeightState(NamedTuple):
    rule: State
    averages: tuple[Array, ...]


class Fluctuations(NamedTuple):
    """How theta varies between runs, before any averaging. Scalars are means over the units."""

    moments: Moments
    covariance: Float[Array, "hidden hidden"]
    """Summed over the eigenmodes."""
    squared_variances: Float[Array, ""]
    """The sum of each eigenmode's squared variance."""
    teacher_mode_variance: Float[Array, ""]
    """The variance along the teacher."""
    mean_displacement: Float[Array, ""]
    """The squared norm of the next update of theta's mean."""
    noise_displacement: Float[Array, ""]
    """The same for theta's deviation from its mean."""


class WeightProcess(eqx.Module):
    """Turns the forces' kernels into the weights' kernels, a step at a time.

    Arrays have a row for each unit and a column for each slot. A sum over the real weights is a
    plain sum over slots.
    """

    problem: TeacherStudent
    optimizer_parts: OptimizerParts
    teacher: Float[Array, " slots"]

    @abc.abstractmethod
    def init(self) -> State:
        """The rule's state at step 0."""

    @abc.abstractmethod
    def get_theta(self, state: State) -> Float[Array, "hidden slots"]: ...

    @abc.abstractmethod
    def combine_normals(self, coefficients: Float[Array, "q rows"]) -> Float[Array, "q slots"]:
        """A combination of the standard normals that generate xi."""

    @abc.abstractmethod
    def correlate_normals(
        self, values: Float[Array, "q slots"], rows: int
    ) -> Float[Array, "q rows"]:
        """The transpose of `combine_normals`."""

    @abc.abstractmethod
    def update(self, state: State, drive: Float[Array, "hidden slots"], step: Array) -> State:
        """The rule's state after the update that v = `drive` makes."""

    @abc.abstractmethod
    def sample_multiplicative_noise(
        self, mean_drive: Float[Array, "hidden slots"], strength: Array, step: Array
    ) -> Float[Array, " slots"]:
        """Independent noise in v, shared by the units, of variance `strength * mean_drive^2`."""

    @abc.abstractmethod
    def subtract_mean(self, theta: Float[Array, "hidden slots"]) -> Float[Array, "hidden slots"]:
        """The deviation of `theta` from its mean over runs with one teacher."""

    @abc.abstractmethod
    def summarize_mode_variances(self, squares: Float[Array, " slots"]) -> tuple[Array, Array]:
        """`squared_variances` and `teacher_mode_variance`, from a deviation's `squares`."""

    def measure_fluctuations(self, state: State, next_state: State) -> Fluctuations:
        theta, next_theta = jax.lax.stop_gradient(
            (self.get_theta(state), self.get_theta(next_state))
        )
        deviation, update = self.subtract_mean(theta), next_theta - theta
        noise_update = self.subtract_mean(update)
        return Fluctuations(
            self._compute_moments(theta),
            multiply_history_transposed(deviation, deviation),
            *self.summarize_mode_variances(jnp.mean(deviation**2, axis=0)),
            jnp.sum((update - noise_update) ** 2) / len(theta),
            jnp.sum(noise_update**2) / len(theta),
        )

    def _compute_moments(self, theta: Float[Array, "hidden slots"]) -> Moments:
        return Moments(theta @ theta.T, theta @ self.teacher, self.get_teacher_variance())

    def initialize_process(self) -> tuple[WeightState, History]:
        state = self.init()
        averages = self.optimizer_parts.init_averages(self.get_theta(state))
        return WeightState(state, averages), History(self.teacher[None], *jnp.zeros((2, 1, 1)))

    def compute_stein_correlations(
        self, theta: Array, history: History, step: Array
    ) -> Float[Array, "hidden rows"]:
        """The correlations of `theta` with the normals of earlier steps."""
        return mask_past_rows(self.correlate_normals(theta, len(history.whitener)), step)

    def compute_kernel_rows(self, state: WeightState, history: History, step: Array) -> KernelRows:
        theta = self.get_theta(state.rule)
        response = multiply_history(
            self.compute_stein_correlations(theta, history, step), history.whitener
        )
        response /= jnp.sqrt(self.problem.samples)
        return KernelRows(compute_inner_products(history.outputs, theta, theta, step), response)

    def advance_step(
        self, state: WeightState, history: History, forces: KernelRows, step: Array
    ) -> tuple[WeightState, History, Moments, Float[Array, "hidden slots"]]:
        """The next state, the history's new rows, the moments that `step` reports, and v."""
        theta = self.get_theta(state.rule)
        factor, whitener = extend_factor(history.whitener, forces.covariance, step)
        mean_drive = multiply_history(mask_past_rows(forces.response, step), history.outputs)
        mean_drive += get_current_block(forces.response, step) @ theta
        drive = mean_drive + self.combine_normals(factor / jnp.sqrt(self.problem.samples))
        if self.problem.is_quadratic:
            assert forces.multiplicative_noise is not None
            noise = self.sample_multiplicative_noise(mean_drive, forces.multiplicative_noise, step)
            drive += noise[None]
        averages, reported = self.optimizer_parts.averaged(state.averages, theta, step)
        moments = self._compute_moments(reported)
        next_state = WeightState(self.update(state.rule, drive, step), averages)
        rows = History(theta, whitener, extend_factor_sums(history.sums, factor, step))
        return next_state, rows, moments, drive

    def get_teacher_variance(self) -> Array:
        return self.teacher @ self.teacher

"""The weight process by sampling, for any optimizer and any regularizer.

Particles are whole replicas of the real weights, so that a rule which couples them, such as
clipping by the global norm, keeps its meaning.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.sobol import sample_sobol_normals
from ..optimizers.parts import OptimizerParts
from ..optimizers.rules import State
from ..problems.instance import safe_sqrt
from ..problems.spectrum import Isotropic
from ..problems.teacher_student import TeacherStudent
from .history import History, get_first_row
from .normals import Normals, sample_white_normals
from .stein import denoise_correlations, extend_factor_sums
from .weights import WeightProcess


class SampledWeights(WeightProcess):
    """Replicas come in pairs with opposite noise.

    That cancels the noise's correlation with the teacher at every eigenvalue, which whitening
    does only for their sum.
    """

    scales: Float[Array, " dim"]
    normals: Normals
    noise_key: PRNGKeyArray

    def __init__(
        self,
        problem: TeacherStudent,
        optimizer_parts: OptimizerParts,
        horizon: int,
        pairs: int,
        key: PRNGKeyArray,
    ) -> None:
        sobol_key, normal_key, self.noise_key = jax.random.split(key, 3)
        spectrum = problem.spectrum.listed()
        # A random teacher's entries, then each unit's initial weights.
        leading = sample_sobol_normals(sobol_key, 1 + problem.hidden, pairs * spectrum.dim)
        draws = leading[0] if isinstance(problem.spectrum, Isotropic) else 1.0
        self.problem = problem
        self.optimizer_parts = optimizer_parts
        self.scales = safe_sqrt(spectrum.eigenvalues)
        teacher = draws * jnp.tile(self.scales * spectrum.target, pairs)
        self.teacher = jnp.tile(teacher, 2) / math.sqrt(2 * pairs)
        rows = get_first_row(horizon + 1, problem.hidden)
        self.normals = sample_white_normals(normal_key, leading, np.zeros((len(leading), rows)))

    @property
    def _replica_count(self) -> int:
        return len(self.teacher) // len(self.scales)

    def _as_replicas(self, slots: Array) -> Array:
        by_unit = slots.reshape(len(slots), self._replica_count, -1).swapaxes(0, 1)
        return by_unit[:, 0] if len(slots) == 1 else by_unit

    def _get_slot_scales(self) -> Array:
        return jnp.tile(self.scales, self._replica_count)[None]

    def init(self) -> State:
        scale = self.problem.init_scale / math.sqrt(len(self.scales))
        weights = self._as_replicas(scale * _append_antithetic(self.normals.leading[1:]))
        return jax.vmap(self.optimizer_parts.rule.init)(weights)

    def get_theta(self, state: State) -> Array:
        weights = state[0].reshape(self._replica_count, self.problem.hidden, -1).swapaxes(0, 1)
        return (
            weights.reshape(len(weights), -1)
            * self._get_slot_scales()
            / math.sqrt(self._replica_count)
        )

    def combine_normals(self, coefficients: Array) -> Array:
        return _append_antithetic(self.normals.combine_normals(coefficients)) / math.sqrt(
            self._replica_count
        )

    def correlate_normals(self, values: Array, rows: int) -> Array:
        return self.normals.correlate_normals(self._get_odd_part(values), rows)

    def _get_odd_part(self, values: Array) -> Array:
        first, second = jnp.split(values, 2, axis=1)
        return (first - second) / math.sqrt(self._replica_count)

    def compute_stein_correlations(self, theta: Array, history: History, step: Array) -> Array:
        stein, odd = (
            super().compute_stein_correlations(theta, history, step),
            self._get_odd_part(theta),
        )
        # The normals are orthogonal to the initial weights, so that part of theta adds no noise.
        particles, initial_components = self.normals.particles, jnp.inner(odd, self.normals.leading)
        squares = jnp.sum(odd**2, axis=1) - jnp.sum(initial_components**2, axis=1) / particles
        current_sums = extend_factor_sums(history.sums, jnp.zeros_like(stein), step)
        return denoise_correlations(stein, squares, particles, history.sums, current_sums, step)

    def sample_multiplicative_noise(self, mean_drive: Array, strength: Array, step: Array) -> Array:
        # `update` draws the thermal noise from the first-level keys.
        key = jax.random.fold_in(jax.random.fold_in(self.noise_key, step), 0)
        draws = _append_antithetic(jax.random.normal(key, (1, len(self.teacher) // 2)))
        return safe_sqrt(strength) * mean_drive[0] * draws[0]

    def subtract_mean(self, theta: Array) -> Array:
        first, second = jnp.split(theta, 2, axis=1)
        return _append_antithetic(first - second) / 2

    def summarize_mode_variances(self, squares: Array) -> tuple[Array, Array]:
        variances, teacher = (
            x.reshape(self._replica_count, -1).sum(0) for x in (squares, self.teacher**2)
        )
        # A variance from n pairs has a mean square that is 1 + 2 / n times too large.
        squared = variances @ variances / (1 + 4 / self._replica_count)
        return squared, teacher @ variances / jnp.where(teacher.any(), teacher.sum(), 1.0)

    def update(self, state: State, drive: Array, step: Array) -> State:
        gradients = self._as_replicas(
            drive * self._get_slot_scales() * math.sqrt(self._replica_count)
        )
        noise_increments = None
        if self.optimizer_parts.thermal:
            shape = (self.problem.hidden, len(self.teacher) // 2)
            draws = jax.random.normal(jax.random.fold_in(self.noise_key, step), shape)
            scale = jnp.sqrt(self.optimizer_parts.thermal_variance(step, len(self.scales)))
            noise_increments = self._as_replicas(scale * _append_antithetic(draws))

        def update_replica(state: State, gradient: Array, noise_increment: Array | None) -> State:
            gradient += self.problem.penalty_gradient(state[0])
            return self.optimizer_parts.update(state, gradient, step, noise_increment)

        return jax.vmap(update_replica)(state, gradients, noise_increments)


def _append_antithetic(values: Array) -> Array:
    return jnp.concatenate([values, -values], axis=1)

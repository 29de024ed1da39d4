"""The weight process without sampling, for a linear rule and no regularizer but the ridge.

Each weight is then a combination of the teacher's entry and of independent normals. A slot holds
the coefficient of one of these at one eigenvalue, and the rule runs on slots as on weights.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..optimizers.parts import OptimizerParts
from ..optimizers.rules import State
from ..problems.teacher_student import TeacherStudent
from .history import get_first_row, resize_axis
from .nodes import (
    Nodes,
    compute_fine_nodes,
    compute_gauss_nodes,
    compute_projection,
    get_spectral_measures,
)
from .weights import WeightProcess


class LinearWeights(WeightProcess):
    """Slots hold theta: the teacher's nodes, each unit's `initial` nodes, then the `noise` nodes.

    The `noise` nodes repeat for each normal: the rows of xi, then for a quadratic loss each step's
    multiplicative noise, then any thermal noise. `projection` maps the earlier slots onto them.
    """

    initial: Nodes
    noise: Nodes
    eigenvalues: Float[Array, " slots"]
    projection: Float[Array, "nodes fine_slots"]
    signal_slots: int = eqx.field(static=True)
    first_multiplicative_normal: int = eqx.field(static=True)
    first_thermal_normal: int = eqx.field(static=True)

    def __init__(
        self, problem: TeacherStudent, optimizer_parts: OptimizerParts, horizon: int, nodes: int
    ) -> None:
        signal, trace = get_spectral_measures(problem.spectrum)
        signal, self.initial = (compute_fine_nodes(x, horizon) for x in (signal, trace))
        self.problem = problem
        self.optimizer_parts = optimizer_parts
        self.noise = compute_gauss_nodes(trace, nodes, horizon)
        self.signal_slots = len(signal.eigenvalues)
        self.first_multiplicative_normal = get_first_row(horizon + 1, problem.hidden)
        self.first_thermal_normal = self.first_multiplicative_normal
        self.first_thermal_normal += problem.is_quadratic * (horizon + 1)
        normals = self.first_thermal_normal + optimizer_parts.thermal * problem.hidden * (
            horizon + 1
        )
        fine = jnp.append(signal.eigenvalues, jnp.tile(self.initial.eigenvalues, problem.hidden))
        self.projection = compute_projection(fine, self.noise, horizon)
        self.eigenvalues = jnp.append(fine, jnp.tile(self.noise.eigenvalues, normals))
        self.teacher = resize_axis(signal.amplitudes, len(self.eigenvalues))

    def _get_first_slot(self, normal: Array | int) -> Array | int:
        return self.projection.shape[1] + normal * len(self.noise.eigenvalues)

    def _fill_slots(self, coefficients: Array, amplitudes: Array, first_slot: Array | int) -> Array:
        """Slots with `coefficients` times `amplitudes` from `first_slot` on, and zeros."""
        values = (coefficients[:, :, None] * amplitudes[None, None]).reshape(len(coefficients), -1)
        slots = jnp.zeros((len(coefficients), len(self.teacher)))
        return jax.lax.dynamic_update_slice_in_dim(slots, values, first_slot, 1)

    def _sum_by_node(self, values: Float[Array, " slots"]) -> Float[Array, " nodes"]:
        fine, coarse = jnp.split(values, [self.projection.shape[1]])
        return self.projection @ fine + coarse.reshape(-1, len(self.projection)).sum(0)

    def _get_sqrt_counts(self) -> Array:
        """The square root of the number of weights at each node."""
        is_positive = self.noise.eigenvalues > 0
        return self.noise.amplitudes / jnp.sqrt(jnp.where(is_positive, self.noise.eigenvalues, 1.0))

    def init(self) -> State:
        scale = self.problem.init_scale / jnp.sqrt(self.problem.spectrum.dim)
        scales = scale * jnp.eye(self.problem.hidden)
        theta = self._fill_slots(scales, self.initial.amplitudes, self.signal_slots)
        return self.optimizer_parts.rule.init(theta)

    def get_theta(self, state: State) -> Array:
        return state[0]

    def combine_normals(self, coefficients: Array) -> Array:
        return self._fill_slots(coefficients, self._get_sqrt_counts(), self._get_first_slot(0))

    def correlate_normals(self, values: Array, rows: int) -> Array:
        counts = self._get_sqrt_counts()
        slots = values[:, self._get_first_slot(0) : self._get_first_slot(rows)]
        return slots.reshape(len(values), rows, -1) @ counts

    def sample_multiplicative_noise(self, mean_drive: Array, strength: Array, step: Array) -> Array:
        # The projection conserves the variance of the gradient, which is eigenvalue times v.
        max_eigenvalue = self.noise.eigenvalues.max()
        variances = strength * self._sum_by_node(
            (self.eigenvalues / max_eigenvalue * mean_drive[0]) ** 2
        )
        is_positive = self.noise.eigenvalues > 0
        scales = (
            is_positive
            * max_eigenvalue
            / jnp.where(is_positive, self.noise.eigenvalues, max_eigenvalue)
        )
        first_slot = self._get_first_slot(self.first_multiplicative_normal + step)
        amplitudes = _get_standard_deviation(variances) * scales
        return self._fill_slots(jnp.ones((1, 1)), amplitudes, first_slot)[0]

    def subtract_mean(self, theta: Array) -> Array:
        return theta.at[:, : self.signal_slots].set(0)

    def summarize_mode_variances(self, squares: Array) -> tuple[Array, Array]:
        totals, teacher = self._sum_by_node(squares), self._sum_by_node(self.teacher**2)
        variances = totals / jnp.maximum(self._get_sqrt_counts() ** 2, 1)
        return totals @ variances, teacher @ variances / jnp.where(teacher.any(), teacher.sum(), 1)

    def update(self, state: State, drive: Array, step: Array) -> State:
        gradient = self.eigenvalues[None] * drive + self.problem.ridge * state[0]
        noise_increment = None
        if self.optimizer_parts.thermal:
            variance = self.optimizer_parts.thermal_variance(step, self.problem.spectrum.dim)
            hidden = self.problem.hidden
            first_slot = self._get_first_slot(self.first_thermal_normal + step * hidden)
            scales = _get_standard_deviation(variance) * jnp.eye(hidden)
            noise_increment = self._fill_slots(scales, self.noise.amplitudes, first_slot)
        return self.optimizer_parts.update(state, gradient, step, noise_increment)


def _get_standard_deviation(variance: Array) -> Array:
    """The kernels depend only on its square, so the offset keeps their derivative correct at 0."""
    return jnp.sqrt(variance + 1e-100)

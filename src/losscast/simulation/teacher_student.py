"""Simulation of SGD, or any other optimizer, on a `TeacherStudent`."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.masking import with_nan_gradient
from .._core.sobol import sample_sobol_normals
from .._core.validation import Check, Scalar, all_checks_pass, as_arrays, as_static_size
from ..optimizers.batch import Batch
from ..optimizers.parts import OptimizerParts
from ..optimizers.rates import check_rate
from ..optimizers.rules import Optimizer, State, bind_objective, needs_objective
from ..optimizers.schedules import rate_at
from ..problems.generalization import Moments, compute_test_observables
from ..problems.instance import MAX_ENTRIES, safe_sqrt
from ..problems.smoothness import check_smoothness
from ..problems.spectrum import Spectrum
from ..problems.teacher_student import TeacherStudent
from ..problems.teacher_student_curve import TeacherStudentCurve
from .counter_rng import CounterRng
from .driver import Metrics, Run, Simulator
from .least_squares import compute_batch_capacity, mask_label_noise_gradient
from .literal import compute_sample_weights
from .loop import run_bounded_loop
from .precision import cast_floats, clamp_overflow, match_dtypes
from .teacher_student_data import DenseMatrix, ImplicitMatrix

# Quadrature points for a run's test loss, from the exact distribution of a new input's fields.
_TEST_POINTS = 4096


class TeacherStudentSimulator(Simulator):
    """`capacity` is the maximum size of a `batch`. `product_count` is 0 for the literal method."""

    problem: TeacherStudent
    optimizer_parts: OptimizerParts
    batch: Batch
    capacity: int
    product_count: int

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from self.problem.checks()
        yield from self.optimizer_parts.checks(horizon)
        yield from self.batch.checks(horizon)
        if self.batch.size is not None:
            requirement = "1 or more in a simulation"
            yield from check_rate(self.batch.size, "batch", horizon, lambda x: x >= 1, requirement)

    def count_entries(self) -> int:
        return _count_entries(self.problem.samples, self.problem.spectrum.dim, self.product_count)

    def make_curve(
        self, steps: Array, means: Metrics, errors: Metrics, status: Array
    ) -> TeacherStudentCurve:
        return TeacherStudentCurve(
            steps=steps,
            status=status,
            uncertainty=errors["test_loss"],
            cosine_uncertainty=errors["cosine"],
            **means,  # pyright: ignore[reportArgumentType]
        )

    def init_run(self, key: PRNGKeyArray, max_steps: int, dtype: Any) -> Run:
        problem, optimizer_parts = self.problem, self.optimizer_parts
        samples, dim, hidden = problem.samples, problem.spectrum.dim, problem.hidden
        target_key, test_key, rng_key = jax.random.split(key, 3)
        data_rng, label_rng, init_rng, batch_rng, thermal_rng = (
            CounterRng.from_key(rng_key).fold_in(i) for i in range(5)
        )
        spectrum = problem.spectrum.listed(target_key)
        scales, target = cast_floats(
            (safe_sqrt(spectrum.eigenvalues)[None], spectrum.target[None]), dtype
        )
        teacher = scales * target
        data: Any = ImplicitMatrix(samples, dim, self.product_count, data_rng, dtype)
        if not self.product_count:
            data = DenseMatrix(data_rng.normal(samples, dim).astype(dtype))
        matrix_state, (teacher_fields,) = data.multiply(data.init_state(), teacher, 0)
        labels = teacher_fields + safe_sqrt(problem.noise_variance) * label_rng.normal(samples)

        def build_state(rule_state: State, matrix_state: Any, averages: Any, step: Array) -> State:
            theta = scales * rule_state[0].reshape(hidden, dim)
            matrix_state, fields = data.multiply(matrix_state, theta, 1 + step * hidden)
            reported = jnp.hstack([theta, fields])
            if not optimizer_parts.rule.reports_weights(rule_state[0].shape):
                theta = scales * optimizer_parts.rule.report(rule_state).reshape(hidden, dim)
                reported = jnp.hstack([theta, data.multiply(matrix_state, theta, 0)[1]])
            averages, reported = optimizer_parts.averaged(averages, reported, step)
            return (
                rule_state[0],
                rule_state[1:],
                matrix_state,
                fields,
                *cast_floats((averages, reported), dtype),
            )

        def apply_step(step: Array, state: State) -> State:
            weights, buffers, matrix_state, fields, averages, _ = state
            sample_weights = self._draw_sample_weights(step, batch_rng.fold_in(step))[None]
            field_gradients = cast_floats(
                sample_weights * problem.slopes(cast_floats(fields, float), labels), dtype
            )
            matrix_state, gradient = data.multiply_transposed(
                matrix_state, field_gradients, step * hidden
            )
            gradient = (scales * gradient).reshape(weights.shape) + problem.penalty_gradient(
                weights
            )
            noise_increment = None
            if optimizer_parts.thermal:
                scale = jnp.sqrt(optimizer_parts.thermal_variance(step, dim))
                noise_increment = scale * thermal_rng.fold_in(step).normal(*weights.shape)

            def compute_batch_objective(weights: Array) -> Array:
                fields = data.multiply(matrix_state, scales * weights.reshape(hidden, dim), 0)[1]
                loss = _compute_objective(problem, weights, fields, labels, sample_weights[0])
                return loss.astype(dtype)

            bound_optimizer = bind_objective(optimizer_parts, compute_batch_objective)
            new_weights, *updated = bound_optimizer.update(
                (weights, *buffers), gradient, step, noise_increment
            )
            rule_state = clamp_overflow(weights, new_weights), *match_dtypes([*buffers], updated)
            return build_state(rule_state, matrix_state, averages, step + 1)

        def advance(state: State, start: Array, stop: Array) -> State:
            return run_bounded_loop(
                apply_step, state, start.astype(int), stop.astype(int), max_steps
            )

        normals, nan_gradient = (
            sample_sobol_normals(test_key, 1 + hidden, _TEST_POINTS),
            self._mask_gradient(),
        )

        def compute_metrics(state: State) -> Metrics:
            theta, fields = jnp.split(cast_floats(state[-1], float), [dim], axis=1)
            moments = Moments(
                jnp.inner(theta, theta),
                theta @ teacher[0],
                jnp.sum(cast_floats(teacher, float) ** 2),
            )
            metrics = compute_test_observables(problem, moments, normals)
            metrics["train_loss"] = problem.losses(fields, labels).mean()
            return {name: value + nan_gradient for name, value in metrics.items()}

        weights = problem.init_scale / math.sqrt(dim) * init_rng.normal(*problem.weight_shape())
        averages = optimizer_parts.init_averages(jnp.zeros((hidden, dim + samples)))
        state = build_state(
            optimizer_parts.rule.init(cast_floats(weights, dtype)),
            matrix_state,
            averages,
            jnp.array(0),
        )
        return Run(state, advance, compute_metrics)

    def _draw_sample_weights(self, step: Array, rng: CounterRng) -> Float[Array, " samples"]:
        """Return each sample's weight in the batch's mean."""
        samples = self.problem.samples
        if self.batch.size is None:
            fraction = rate_at(self.batch.fraction, step)
            return (rng.uniform(samples) < fraction) / (fraction * samples)
        indices = (rng.uniform(self.capacity) * samples).astype(int)
        sample_weights = compute_sample_weights(rate_at(self.batch.size, step), self.capacity)
        return jnp.zeros(samples).at[indices].add(sample_weights)

    def _mask_gradient(self) -> Array:
        """Return 0, with a NaN derivative at a run's discontinuities, which autodiff misses."""
        problem = self.problem
        smooth = all_checks_pass(check_smoothness(problem)) & self.optimizer_parts.rule.linear
        # Conditioning draws the matrix in directions that can turn abruptly with any parameter.
        nan_gradient = mask_label_noise_gradient(problem)
        nan_gradient += with_nan_gradient(0.0, self, ~smooth | bool(self.product_count))
        nan_gradient += with_nan_gradient(0.0, self.batch.fraction)
        if problem.named_loss == "square":
            return nan_gradient
        return nan_gradient + with_nan_gradient(0.0, (problem.spectrum, problem.noise_variance))


def make_teacher_student_simulator(
    problem: TeacherStudent, optimizer: Optimizer, batch: Batch, method: str, horizon: int | None
) -> TeacherStudentSimulator:
    """Build the simulator for `method`: "literal", "fast" (conditioning) or "auto" (the faster)."""
    samples, dim = (
        as_static_size(problem.samples, "samples"),
        as_static_size(problem.spectrum.dim, "dim"),
    )
    product_count = 0 if horizon is None else 1 + (horizon + 1) * problem.hidden
    if method == "fast" and horizon is None:
        raise ValueError('`method` "fast" sizes its arrays by `steps`, which cannot be traced.')
    optimizer_parts, shape = OptimizerParts(optimizer), problem.weight_shape()
    # Conditioning has capacity only for the products of the trained weights.
    if needs_objective(optimizer, shape) or not optimizer_parts.rule.reports_weights(shape):
        if method == "fast":
            raise ValueError(
                '`method` "fast" evaluates only the trained weights, and this `optimizer` needs '
                'the loss at other points. Use "auto" or "literal".'
            )
        method = "literal"
    # A step reads a dense matrix twice, and the state of an implicit one about four times.
    is_conditioning_slower = 2 * _count_entries(samples, dim, product_count) > _count_entries(
        samples, dim, 0
    )
    if method == "literal" or (
        method == "auto" and is_conditioning_slower and samples * dim <= MAX_ENTRIES
    ):
        product_count = 0
    if (
        max(_count_entries(samples, dim, product_count), problem.hidden * (samples + dim))
        > MAX_ENTRIES
    ):
        raise ValueError(
            f"A run may hold at most {MAX_ENTRIES:.0e} numbers. Lower `samples`, `dim`, `hidden` "
            "or `steps`, or use `predict`."
        )
    problem = eqx.tree_at(lambda problem: problem.samples, as_arrays(problem), samples)
    if not isinstance(problem.spectrum, Spectrum):
        problem = eqx.tree_at(lambda problem: problem.spectrum.dim, problem, dim)
    capacity = 0 if batch.size is None else compute_batch_capacity(batch.size, horizon, 1)
    return TeacherStudentSimulator(problem, optimizer_parts, batch, capacity, product_count)


def _compute_objective(
    problem: TeacherStudent, weights: Array, fields: Array, labels: Array, sample_weights: Array
) -> Array:
    """Return the function of one batch whose gradient the optimizer receives."""
    loss = sample_weights @ problem.losses(cast_floats(fields, float), labels)
    loss = loss / 2 if problem.named_loss == "square" else loss
    penalty = 0.0 if problem.regularizer is None else problem.regularizer(weights)
    return loss + problem.ridge * jnp.sum(weights**2) / 2 + penalty


def _count_entries(samples: int, dim: int, product_count: int) -> int:
    return 2 * product_count * (samples + dim) if product_count else samples * dim

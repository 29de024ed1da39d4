"""Simulation of SGD, or any other optimizer, on a least-squares problem."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._core.masking import replace_invalid_floats, with_nan_gradient
from .._core.validation import Check, Scalar, is_traced
from ..optimizers.adaptive import has_sign_update
from ..optimizers.batch import Batch
from ..optimizers.preconditioned import Preconditioner, split_preconditioner
from ..optimizers.rates import Rate, check_rate
from ..optimizers.rules import Optimizer, State, bind_objective
from ..optimizers.schedules import rate_at
from ..problems.instance import MAX_ENTRIES
from .counter_rng import CounterRng
from .draws import (
    Draw,
    Population,
    Problem,
    TrainingSet,
    Weights,
    check_problem,
    count_entries_per_run,
    count_weights,
    draw_instance,
    replace_invalid_problem,
)
from .driver import Metrics, Run, Simulator, make_discrete_run
from .exact_gradient_sampler import MAX_FUSED_SUM_LENGTH, make_gradient_sampler
from .literal import SampledBatch, draw_batch, draw_fraction
from .precision import cast_floats


class LeastSquaresSimulator(Simulator):
    """`capacity` is the maximum number of samples in a batch; None selects the fast simulator."""

    problem: Problem
    optimizer: Optimizer
    batch: Batch
    capacity: int | None

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from check_problem(self.problem)
        yield from self.optimizer.checks(horizon)
        yield from self.batch.checks(horizon)
        if self.batch.size is not None:
            requirement = "1 or more in a simulation"
            yield from check_rate(self.batch.size, "batch", horizon, lambda x: x >= 1, requirement)

    def replace_invalid_inputs(self, valid: Array) -> "LeastSquaresSimulator":
        optimizer, batch = replace_invalid_floats((self.optimizer, self.batch), valid)
        problem = replace_invalid_problem(self.problem, valid)
        return LeastSquaresSimulator(problem, optimizer, batch, self.capacity)

    def count_entries(self) -> int:
        return count_entries_per_run(self.problem) + (self.capacity or 0) * get_input_size(
            self.problem
        )

    def get_max_vectorized_runs(self) -> int:
        maximum = super().get_max_vectorized_runs()
        if self.capacity is None and self.optimizer.linear and jax.default_backend() == "cpu":
            return min(maximum, max(MAX_FUSED_SUM_LENGTH // count_weights(self.problem), 1))
        return maximum

    def init_run(self, key: PRNGKeyArray, max_steps: int, dtype: Any) -> Run:
        draw_key, rng_key = jax.random.split(key)
        draw, rng = draw_instance(self.problem, draw_key), CounterRng.from_key(rng_key)
        data, compute_losses = cast_floats(draw.data, dtype), draw.compute_losses
        sample_fast_gradient = None
        if self.capacity is None:
            sample_fast_gradient, compute_losses = self._make_fast_sampler(draw, dtype)
        weights, ridge = cast_floats((draw.initial_weights, self.problem.ridge), dtype)
        rule, preconditioner = split_preconditioner(self.optimizer)
        precondition = self._make_gradient_transform(preconditioner, draw, dtype)

        def update_state(state: State, step: Array) -> State:
            optimizer = rule
            if sample_fast_gradient is not None:
                gradient = sample_fast_gradient(state[0], step, rng.fold_in(step))
            else:
                batch = self._draw_batch(data, step, rng.fold_in(step), dtype)
                gradient = batch.compute_gradient(state[0])
                optimizer = bind_objective(
                    optimizer, lambda w: batch.compute_loss(w) + ridge * jnp.sum(w**2) / 2
                )
            return optimizer.update(state, precondition(gradient + ridge * state[0]), step)

        def compute_metrics(weights: Weights) -> Metrics:
            # A batch's rows are a discontinuous function of the fraction, which autodiff misses.
            nan_gradient = with_nan_gradient(0.0, self.batch.fraction) + mask_label_noise_gradient(
                self.problem
            )
            if has_sign_update(rule):
                # Autodiff misses the jumps of a sign too.
                nan_gradient += with_nan_gradient(0.0, self)
            return {name: loss + nan_gradient for name, loss in compute_losses(weights).items()}

        return make_discrete_run(rule, weights, update_state, compute_metrics, max_steps)

    def _make_gradient_transform(
        self, preconditioner: Preconditioner | None, draw: Draw, dtype: Any
    ) -> Callable[[Weights], Weights]:
        """Return the multiplication by `preconditioner`, in the basis of the trained weights."""
        if preconditioner is None:
            return lambda gradient: gradient
        eigenvalues = draw.diagonalized.eigenvalues[:, None], jnp.zeros(())
        gains, null_gain = cast_floats(list(map(preconditioner.compute_gains, eigenvalues)), dtype)
        if self.optimizer.linear and self.capacity is None:
            return lambda gradient: gains * gradient
        # A linear rule keeps the weights in the span of the inputs.
        null_gain, draw = None if self.optimizer.linear else null_gain, cast_floats(draw, dtype)
        return lambda gradient: draw.scale_modes(gradient, gains, null_gain)

    def _draw_batch(
        self, data: Population | TrainingSet, step: Array, rng: CounterRng, dtype: Any
    ) -> SampledBatch:
        if self.batch.size is None:
            assert isinstance(data, TrainingSet)
            return draw_fraction(data, rate_at(self.batch.fraction, step), rng)
        return draw_batch(data, rate_at(self.batch.size, step), self.capacity or 1, rng, dtype)

    def _make_fast_sampler(self, draw: Draw, dtype: Any) -> tuple[Any, Any]:
        assert isinstance(draw.data, Population)
        sampler = make_gradient_sampler(draw)
        cast_sampler, cast_draw = cast_floats((sampler, draw), dtype)

        def sample_gradient(modes: Weights, step: Array, rng: CounterRng) -> Weights:
            return cast_sampler.sample_batch_gradient(modes, rate_at(self.batch.size, step), rng)

        def sample_rotated_gradient(weights: Weights, step: Array, rng: CounterRng) -> Weights:
            return cast_draw.from_modes(sample_gradient(cast_draw.to_modes(weights), step, rng))

        def compute_losses(modes: Weights) -> Metrics:
            return draw.compute_losses(draw.from_modes(modes), train=sampler.compute_loss(modes))

        # A linear rule is invariant under rotation. Adam is not, and needs the original basis.
        if self.optimizer.linear:
            return sample_gradient, compute_losses
        return sample_rotated_gradient, draw.compute_losses


def mask_label_noise_gradient(problem: Any) -> Array:
    """Return 0, with a NaN gradient at `noise_variance` 0, where its square root has none."""
    variance = getattr(getattr(problem, "source", problem), "noise_variance", 1.0)
    return with_nan_gradient(jnp.zeros(()), variance, where=variance == 0)


def get_input_size(problem: Problem) -> int:
    """Return the length of one input that the literal simulator draws."""
    if (x := getattr(problem, "x", None)) is not None:
        return x.shape[1]
    source: Any = getattr(problem, "source", problem)
    return source.spectrum.dim


def compute_batch_capacity(size: Rate, horizon: int | None, input_size: int) -> int:
    """Return the largest batch that the literal simulator draws in the first `horizon` updates."""
    if is_traced(size) or (callable(size) and horizon is None):
        raise ValueError(
            "`batch` sets the size of an array here, so it cannot be traced, nor can `steps` if "
            "it is a schedule. One pass with the fast `method` has no such limit."
        )
    largest = _find_maximum(size, horizon or 1) if callable(size) else float(size)
    # A batch out of range is reported with the other checks.
    capacity = math.ceil(largest) if 1 <= largest < math.inf else 1
    if capacity * input_size > MAX_ENTRIES:
        raise ValueError(
            f"A batch's inputs may hold at most {MAX_ENTRIES:.0e} numbers. Lower `batch`, or use "
            "`predict`, which has no such limit."
        )
    return capacity


def _find_maximum(schedule: Any, horizon: int) -> float:
    chunk_size = 2**16
    with jax.ensure_compile_time_eval():
        return max(
            float(schedule(jnp.minimum(start + jnp.arange(chunk_size), horizon - 1)).max())
            for start in range(0, horizon, chunk_size)
        )

"""Gradient flow: exact at temperature 0, and a stochastic differential equation above it.

    dv = -(gradient + ridge v) dt + sqrt(temperature C(v)) dW

C is the covariance of one sample's gradient. Each substep is a Strang splitting: the exact flow for
half its length, the noise increment of the whole substep, and the flow for the other half.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._core.masking import replace_invalid_floats, with_nan_gradient
from .._core.validation import Check, Scalar
from ..optimizers.rates import Rate, check_rate
from ..optimizers.rules import GradientFlow, State
from ..optimizers.schedules import rate_at
from ..problems.instance import safe_sqrt
from ..problems.least_squares import LeastSquares
from .counter_rng import CounterRng
from .draws import (
    Draw,
    Problem,
    TrainingSet,
    Weights,
    check_problem,
    count_entries_per_run,
    draw_instance,
    replace_invalid_problem,
)
from .driver import Metrics, Run, Simulator
from .exact_gradient_sampler import make_gradient_sampler
from .least_squares import mask_label_noise_gradient
from .literal import sample_gradient_noise
from .loop import MAX_STEPS, run_bounded_loop
from .precision import clamp_overflow

# The substep length, in units of the fastest relaxation time. The bias is of first order in it.
_SUBSTEP_LENGTH = 0.01


class FlowSimulator(Simulator):
    """`temperature` is None when it is statically 0. If `valid` is false, no substep runs."""

    problem: Problem
    temperature: Rate | None
    valid: Array | bool = True

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from check_problem(self.problem)
        if self.temperature is None:
            return
        yield from GradientFlow(self.temperature).checks(horizon)
        source = self.problem
        source = source.spectrum if isinstance(source, LeastSquares) else source.diagonalized
        max_scaled_time = MAX_STEPS * _SUBSTEP_LENGTH / 10
        yield (
            horizon * (source.eigenvalues.max() + self.problem.ridge) <= max_scaled_time,
            f"With a temperature, `steps` times the top eigenvalue must be at most "
            f"{max_scaled_time:.0e} in a simulation. `predict` has no such limit.",
        )
        # The noise shortens the substeps too.
        noise_scale = horizon * jnp.sum(source.eigenvalues**2)
        requirement = (
            f"at most {max_scaled_time:.0e} over `steps` and the sum of squared eigenvalues, "
            "to simulate it"
        )
        yield from check_rate(
            self.temperature,
            "temperature",
            horizon,
            lambda x: x * noise_scale <= max_scaled_time,
            requirement,
        )

    def replace_invalid_inputs(self, valid: Array) -> "FlowSimulator":
        temperature = replace_invalid_floats(self.temperature, valid)
        return FlowSimulator(replace_invalid_problem(self.problem, valid), temperature, valid)

    def count_entries(self) -> int:
        return count_entries_per_run(self.problem)

    def init_run(self, key: PRNGKeyArray, max_steps: int, dtype: Any) -> Run:
        draw_key, rng_key = jax.random.split(key)
        draw, rng = draw_instance(self.problem, draw_key), CounterRng.from_key(rng_key)
        eigenvalues = draw.diagonalized.eigenvalues[:, None]
        rates = eigenvalues + self.problem.ridge
        sample_noise = _make_noise_sampler(draw)

        def apply_flow(modes: Weights, time: Array) -> Weights:
            # The second branch is the first one's Taylor series, for the derivative at rate 0.
            integrated_decay = -jnp.expm1(-rates * time) / jnp.where(rates > 0, rates, 1.0)
            integrated_decay = jnp.where(rates > 0, integrated_decay, time * (1 - rates * time / 2))
            return modes + integrated_decay * (draw.diagonalized.correlation - rates * modes)

        def advance(state: State, start: Array, stop: Array) -> State:
            modes, substeps_done = state
            if self.temperature is None:
                return apply_flow(modes, stop - start), substeps_done
            times = jnp.linspace(start, stop, 9)
            peak = jax.vmap(lambda time: rate_at(self.temperature, time))(times).max()
            max_rate = rates.max() + peak * jnp.sum(eigenvalues**2)
            substep_count = jnp.ceil((stop - start) * max_rate / _SUBSTEP_LENGTH)
            substep_count = jnp.where(self.valid, jnp.minimum(substep_count, MAX_STEPS), 0.0)
            length = (stop - start) / jnp.maximum(substep_count, 1)

            def apply_substep(index: Array, modes: Weights) -> Weights:
                temperature = rate_at(
                    self.temperature, start + (index - substeps_done + 0.5) * length
                )
                midpoint = apply_flow(modes, length / 2)
                midpoint += safe_sqrt(temperature * length) * sample_noise(
                    midpoint, rng.fold_in(index)
                )
                return clamp_overflow(modes, apply_flow(midpoint, length / 2))

            total = substeps_done + substep_count.astype(int)
            return run_bounded_loop(apply_substep, modes, substeps_done, total, MAX_STEPS), total

        def compute_metrics(state: State) -> Metrics:
            nan_gradient = mask_label_noise_gradient(self.problem)
            if self.temperature is not None and not callable(self.temperature):
                nan_gradient += with_nan_gradient(
                    0.0, self.temperature, where=self.temperature == 0
                )
            losses = draw.compute_losses(draw.from_modes(state[0]))
            return {name: loss + nan_gradient for name, loss in losses.items()}

        return Run((draw.to_modes(draw.initial_weights), jnp.asarray(0)), advance, compute_metrics)


def _make_noise_sampler(draw: Draw) -> Callable[[Weights, CounterRng], Weights]:
    """Return a function that samples N(0, C(v)) in the eigenbasis."""
    if not isinstance(draw.data, TrainingSet):
        return make_gradient_sampler(draw).sample_gradient_noise
    rows = TrainingSet(draw.to_modes(draw.data.x.T).T, draw.data.y)
    return lambda modes, rng: sample_gradient_noise(rows, modes, rng)

"""The simulators' shared driver: evaluate each run at the requested steps, and average the runs."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.curve import Curve, Status, detect_divergence, finalize_status
from .._core.masking import mask_failed_values, replace_invalid_floats, with_nan_gradient
from .._core.progress import report_progress
from .._core.validation import Check, Scalar
from ..optimizers.rules import Optimizer, State
from ..problems.instance import safe_sqrt
from .loop import run_bounded_loop
from .precision import cast_floats, clamp_overflow, is_bounded, match_dtypes

# Runs are vectorized while their arrays hold at most this many entries in total.
_MAX_VECTORIZED_ENTRIES = 2 * 10**6
_PROGRESS_TICKS = 50

Metrics = dict[str, Array]


class Run(NamedTuple):
    """One training run, from step 0.

    `advance(state, start, stop)` applies the updates between two steps. `compute_metrics(state)`
    returns "train_loss", "test_loss", and any other values to average over runs.
    """

    state: State
    advance: Callable[[State, Array, Array], State]
    compute_metrics: Callable[[State], Metrics]


class Simulator(eqx.Module):
    """A problem with its optimizer and batch. Float leaves are traced, and Python ints static."""

    @abc.abstractmethod
    def checks(self, horizon: Scalar) -> Iterator[Check]:
        """Yield the checks of the inputs for `horizon` updates."""

    @abc.abstractmethod
    def count_entries(self) -> int:
        """Estimate the array entries of one run, excluding those that all runs share."""

    @abc.abstractmethod
    def init_run(self, key: PRNGKeyArray, max_steps: int, dtype: Any) -> Run:
        """Draw one run, of at most `max_steps` steps, that trains in `dtype`."""

    def replace_invalid_inputs(self, valid: Bool[Array, ""]) -> Self:
        """Replace every float leaf with a finite placeholder if `valid` is false."""
        return replace_invalid_floats(self, valid)

    def get_max_vectorized_runs(self) -> int:
        """Return the maximum number of runs in one `vmap`."""
        return max(_MAX_VECTORIZED_ENTRIES // self.count_entries(), 1)

    def make_curve(self, steps: Array, means: Metrics, errors: Metrics, status: Array) -> Curve:
        """Build the result from each metric's mean over runs and its standard error."""
        return Curve(steps, means["train_loss"], means["test_loss"], errors["test_loss"], status)


def make_discrete_run(
    optimizer: Optimizer,
    weights: Array,
    update: Callable[[State, Array], State],
    compute_metrics: Callable[[Array], Metrics],
    max_steps: int,
) -> Run:
    """Build a run that calls `update(state, step)`, and evaluates the reported weights."""

    def apply_step(step: Array, state: State) -> State:
        new_weights, *buffers = update(state, step)
        return clamp_overflow(state[0], new_weights), *match_dtypes([*state[1:]], buffers)

    def advance(state: State, start: Array, stop: Array) -> State:
        return run_bounded_loop(apply_step, state, start.astype(int), stop.astype(int), max_steps)

    def compute_state_metrics(state: State) -> Metrics:
        return compute_metrics(cast_floats(optimizer.report(state), float))

    return Run(optimizer.init(weights), advance, compute_state_metrics)


@eqx.filter_jit
def average_runs(
    simulator: Simulator,
    steps: Float[Array, "*steps"],
    valid_steps: Float[Array, "*steps"],
    valid: Bool[Array, ""],
    key: PRNGKeyArray,
    runs: int,
    max_steps: int,
    dtype: Any,
    progress: bool,
) -> Curve:
    """Return the mean of `runs` runs at `steps`, or NaN if the inputs are not `valid`.

    `valid_steps` is `steps`, or zeros if those are out of range.
    """
    float_leaves = eqx.filter(simulator, eqx.is_inexact_array)
    simulator = simulator.replace_invalid_inputs(valid)

    # Step 0 is the reference for divergence. Extra stops, for the progress bar, change no run.
    requested = valid_steps.ravel()
    ticks = jnp.floor(jnp.linspace(0, requested.max(), _PROGRESS_TICKS if progress else 1))
    stops = jax.lax.stop_gradient(jnp.concatenate([ticks, requested]))
    order = jnp.argsort(stops)
    # A GPU would otherwise multiply float32 matrices with 10 bits.
    with jax.default_matmul_precision("highest"):
        metrics = _evaluate_runs(simulator, stops[order], key, runs, max_steps, dtype, progress)
    indices = jnp.argsort(order)[ticks.size :].reshape(steps.shape)

    bounded = metrics.pop("bounded").all(0)[indices]
    means = {name: values.mean(0) for name, values in metrics.items()}
    errors = {name: _compute_standard_error(values) for name, values in metrics.items()}
    train, test = means["train_loss"], means["test_loss"]
    bounded &= jnp.isfinite(train + test)[indices]
    status = detect_divergence(train, test, train[0], test[0])[indices]
    status = finalize_status(jnp.where(bounded, status, Status.DIVERGED), valid)

    def mask_failures(values: Array, overflow_value: float) -> Array:
        failure = jnp.where(valid, overflow_value, jnp.nan)
        # A run is not a smooth function of `steps`, so that derivative is NaN too.
        values = values[indices] + with_nan_gradient(0.0, steps)
        return mask_failed_values(values, valid & bounded, failure, float_leaves)

    means = {
        name: mask_failures(values, math.inf if name.endswith("loss") else math.nan)
        for name, values in means.items()
    }
    errors = {name: mask_failures(values, math.inf) for name, values in errors.items()}
    return simulator.make_curve(steps, means, errors, status)


def _evaluate_runs(
    simulator: Simulator,
    stops: Array,
    key: PRNGKeyArray,
    runs: int,
    max_steps: int,
    dtype: Any,
    progress: bool,
) -> dict[str, Float[Array, "runs stops"]]:
    group_count = math.ceil(runs / simulator.get_max_vectorized_runs())
    group_size = math.ceil(runs / group_count)

    def evaluate_run(index: Array, group: Array) -> Metrics:
        run = simulator.init_run(jax.random.fold_in(key, index), max_steps, dtype)

        def advance_to_stop(state: State, interval: Array) -> tuple[State, Metrics]:
            state = run.advance(state, interval[0], interval[1])
            if progress:
                report_progress((group + interval[1] / (stops[-1] + 1)) / group_count)
            return state, run.compute_metrics(state) | {"bounded": is_bounded(state[0])}

        starts = jnp.concatenate([stops[:1], stops[:-1]])
        return jax.lax.scan(advance_to_stop, run.state, jnp.stack([starts, stops], 1))[1]

    def evaluate_group(group: Array) -> Metrics:
        if group_size == 1:
            return evaluate_run(group, group)
        return jax.vmap(evaluate_run, (0, None))(group * group_size + jnp.arange(group_size), group)

    metrics = jax.lax.map(evaluate_group, jnp.arange(group_count))
    if progress:
        # Reading a result makes this call wait for the runs.
        report_progress(1.0 + jnp.isnan(metrics["test_loss"]).sum())
    return {name: values.reshape(-1, stops.size)[:runs] for name, values in metrics.items()}


def _compute_standard_error(values: Float[Array, "runs stops"]) -> Float[Array, " stops"]:
    """Return the standard error of the mean over runs, or inf for a single run."""
    if len(values) == 1:
        return jnp.full_like(values[0], jnp.inf)
    # Normalize by the largest run, since the square of a diverging loss can overflow.
    scale = jax.lax.stop_gradient(jnp.abs(values).max(0))
    scale = jnp.where(scale > 0, scale, 1.0)
    return scale * safe_sqrt((values / scale[None]).var(0, ddof=1) / len(values))

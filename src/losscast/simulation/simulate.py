"""`simulate`: validate the arguments, and select the simulator."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.curve import Curve
from .._core.steps import as_steps
from .._core.validation import (
    all_checks_pass,
    as_arrays,
    as_static_size,
    check_nonnegative,
    is_traced,
    raise_on_failed_check,
    require_choice,
    require_flags,
    require_key,
    require_x64,
)
from .._core.vanishing_gradient import flag_vanishing_gradient
from ..optimizers.batch import make_batch
from ..optimizers.preconditioned import split_preconditioner
from ..optimizers.rates import Rate, has_untabulated_callable, tabulate_callables
from ..optimizers.rules import GradientFlow, as_optimizer, needs_objective
from ..problems.teacher_student import TeacherStudent, make_teacher_student_batch
from .draws import Problem, count_weights, has_finite_data, with_static_sizes
from .driver import Simulator, average_runs
from .flow import FlowSimulator
from .least_squares import LeastSquaresSimulator, compute_batch_capacity, get_input_size
from .loop import MAX_STEPS, SHORT_LOOP_MAX_STEPS
from .precision import as_dtype
from .teacher_student import make_teacher_student_simulator

MAX_EVALUATIONS = 10**8
MAX_TABULATED_STEPS = 2**24

Method = Literal["auto", "fast", "literal"]


def simulate(
    problem: Any,
    optimizer: Any,
    steps: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    key: PRNGKeyArray,
    runs: int = 8,
    method: Method = "auto",
    dtype: Any = "float64",
    progress: bool = False,
    throw: bool = True,
) -> Curve:
    """Run the training, and return the mean loss of `runs` runs, with its standard error.

    Arguments:
        problem: what `predict` takes. Each run draws its own features and data, unless `problem`
            is one instance already. Sizes cannot be traced.
        optimizer: one of losscast's, or any Optax optimizer.
        steps: integer update counts, up to 1e9, in any order and shape. Memory does not grow
            with them. For `GradientFlow` they are times.
        batch: samples in an update, fresh or drawn with replacement; 1 by default. If it is not
            an integer, the gradient still has the variance of one sample's, divided by `batch`.
        batch_fraction: instead of `batch`, the probability that a sample is in an update.
        key: a JAX random key. The same key gives every optimizer the same instances and batches.
        runs: the number of runs to average. With 1, `uncertainty` is inf.
        method: for least squares. "literal" draws every input. "fast" draws the batch's gradient
            from its exact distribution, at O(width) a step; it needs one pass, and "auto" then
            selects it, unless the optimizer reads the batch's loss.
            For a TeacherStudent, "fast" samples the data lazily, by Gaussian conditioning.
        dtype: "float32" keeps the weights, the data and their products in single precision, on
            the same random numbers. Losses are still measured in float64.
        progress: whether to show a progress bar.
        throw: whether a value out of range raises in an eager call, or gives status INVALID.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> curve = lc.simulate(problem, lc.SGD(0.1), 1, key=jax.random.key(0), runs=10_000)
    >>> bool(abs(curve.test_loss - 0.83) < 4 * curve.uncertainty)  # 1 - 2 lr + 3 lr^2
    True
    """
    require_x64()
    steps, runs = as_steps(steps), as_static_size(runs, "runs")
    steps = steps if is_traced(steps) else np.asarray(steps)
    require_key(key)
    require_choice(method, "method", ("auto", "fast", "literal"))
    require_flags(progress=progress, throw=throw)
    dtype = as_dtype(dtype)
    if isinstance(optimizer, GradientFlow) and dtype != np.float64:
        raise ValueError("GradientFlow is integrated in float64, so leave out `dtype`.")
    if runs * steps.size > MAX_EVALUATIONS:
        raise ValueError(
            f"`runs` times the number of `steps` must be at most {MAX_EVALUATIONS:.0e}."
        )

    checks = [check_nonnegative(steps, "steps")]
    if not isinstance(optimizer, GradientFlow):
        checks += [
            (steps == steps.round(), "`steps` must be integers in a simulation: round them."),
            (
                steps <= MAX_STEPS,
                f"`steps` must be at most {MAX_STEPS:.0e} in a simulation, which makes every "
                "update. `predict` has no such limit.",
            ),
        ]
    # Steps out of range are not run, so they cannot delay the call that reports them.
    horizon = None
    if not is_traced(steps):
        horizon = math.ceil(np.max(steps)) if all(np.all(ok) for ok, _ in checks) else 0
    is_eager = throw and not is_traced((problem, optimizer, steps, batch, batch_fraction))
    if is_eager:
        raise_on_failed_check(checks)
    valid_steps = jnp.where(all_checks_pass(checks), steps, 0.0)

    simulator = _build_simulator(problem, optimizer, batch, batch_fraction, method, horizon)
    checks += simulator.checks(valid_steps.max())
    if is_eager:
        raise_on_failed_check(checks)
    max_steps = (
        SHORT_LOOP_MAX_STEPS
        if horizon is not None and horizon <= SHORT_LOOP_MAX_STEPS
        else MAX_STEPS
    )
    curve = average_runs(
        simulator,
        steps,
        valid_steps,
        all_checks_pass(checks),
        key,
        runs,
        max_steps,
        dtype,
        progress,
    )
    return flag_vanishing_gradient(curve)


def _build_simulator(
    problem: Any,
    optimizer: Any,
    batch: Rate | None,
    batch_fraction: Rate | None,
    method: Method,
    horizon: int | None,
) -> Simulator:
    if isinstance(problem, TeacherStudent):
        rates = as_optimizer(optimizer), make_teacher_student_batch(batch, batch_fraction)
        with jax.ensure_compile_time_eval():
            optimizer, batches = make_traceable(rates, horizon)
        return make_teacher_student_simulator(problem, optimizer, batches, method, horizon)
    if not isinstance(problem, Problem):
        raise ValueError(
            "`problem` must be a problem such as lc.LeastSquares(spectrum) or lc.Dataset(x, y), "
            f"not {problem!r:.60}."
        )
    problem = with_static_sizes(problem)
    finite_data = has_finite_data(problem)
    if method == "fast" and finite_data:
        raise ValueError('`method` "fast" needs fresh samples: with a training set, use "auto".')

    if isinstance(optimizer, GradientFlow):
        temperature = optimizer.prepared(batch, batch_fraction).temperature
        is_zero_temperature = (
            not callable(temperature) and not is_traced(temperature) and not float(temperature)
        )
        return FlowSimulator(problem, None if is_zero_temperature else as_arrays(temperature))

    batches = make_batch(batch, batch_fraction, finite_data=finite_data)
    with jax.ensure_compile_time_eval():
        optimizer, batches = make_traceable((as_optimizer(optimizer), batches), horizon)
    shape = count_weights(problem), 1
    if split_preconditioner(optimizer)[1] is not None and needs_objective(optimizer, shape):
        raise ValueError(
            "This Optax `optimizer` evaluates the batch's loss, whose gradient is not the "
            "preconditioned one. Pass it to lc.simulate without lc.Preconditioned."
        )
    capacity = None
    if batches.size is None:
        capacity = 0
    elif (
        finite_data
        or method == "literal"
        # The fast method draws a gradient, but no batch whose loss could be evaluated.
        or (method == "auto" and needs_objective(optimizer, shape))
    ):
        capacity = compute_batch_capacity(batches.size, horizon, get_input_size(problem))
    return LeastSquaresSimulator(problem, optimizer, batches, capacity)


def make_traceable[Tree](rates: Tree, horizon: int | None) -> Tree:
    """Convert the numbers of `rates` to arrays, and its arbitrary callables to lookup tables."""
    if has_untabulated_callable(rates):
        if horizon is None or horizon > MAX_TABULATED_STEPS:
            raise ValueError(
                "A callable schedule is tabulated, so `steps` must be concrete and at most "
                f"{MAX_TABULATED_STEPS:.1e}. Wrap the function in lc.schedules.from_function."
            )
        step_count = max(horizon, 1)
        # Round the length up to a power of two, to limit recompilation.
        rates = tabulate_callables(rates, max(1 << (step_count - 1).bit_length(), 1024), step_count)
    return as_arrays(rates)

"""`predict` for a `TeacherStudent`: the main march, its uncertainty, and each step's status."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.curve import Status, detect_divergence, finalize_status
from .._core.masking import mask_failed_values, replace_invalid_inputs, with_nan_gradient
from .._core.progress import report_progress
from .._core.sobol import sample_sobol_normals
from .._core.solver import RunSpec
from .._core.steps import as_steps
from .._core.validation import (
    MAX_MAGNITUDE,
    Check,
    all_checks_pass,
    check_nonnegative,
    is_traced,
    raise_on_failed_check,
)
from ..problems.generalization import compute_test_observables
from ..problems.kernels import Kernels
from ..problems.teacher_student_curve import TeacherStudentCurve
from .derivatives import run_with_custom_jvp
from .finite_size import estimate_finite_size_errors
from .forward_solve import MarchSolution, run_march
from .history import JITTER
from .layout import as_kernels
from .plan import Plan, StaticSizes
from .probes import estimate_responses
from .recurrence import scan_prefix
from .samples import SampleProcess
from .setup import Setup, as_setup
from .unsupported import RelativeErrors, raise_if_unsupported
from .weights import WeightProcess

if TYPE_CHECKING:
    from .solver import March

Observables = dict[str, Array]
_OBSERVABLE_BATCH_SIZE = 16
# An eager call pads `steps` to a multiple of this size. Interpolating them costs microseconds.
_STEP_BLOCK_SIZE = 1024


def predict_curve(
    spec: RunSpec, solver: "March", steps: Any, *, throw: bool
) -> TeacherStudentCurve:
    """See `lc.predict`."""
    steps = as_steps(steps)
    setup = make_validated_setup(spec, solver, steps, throw=throw)
    solve = _solve_curve if is_traced((setup, steps)) else _solve_padded_curve
    curve, diagnostics = solve(setup, steps)
    if throw and not is_traced(curve.status):
        raise_if_unsupported(spec.problem, curve, diagnostics)
    return curve


def make_validated_setup(spec: RunSpec, solver: "March", steps: Array, *, throw: bool) -> Setup:
    """Build the `Setup` for `steps`. Raise ValueError for arguments that `predict` rejects."""
    horizon = solver.horizon
    if horizon is None:
        if is_traced(steps):
            raise ValueError(
                "A TeacherStudent's last step sets the size of its arrays. To trace `steps`, give "
                "that step as solver=lc.dmft.March(horizon=...)."
            )
        step_array = np.asarray(steps)
        horizon = math.ceil(np.max(step_array, initial=0, where=step_array <= MAX_MAGNITUDE))
    batches = spec.batch, spec.batch_fraction
    setup = as_setup(spec.problem, spec.optimizer, horizon, *batches, solver, spec.key)
    if throw and not is_traced((setup, steps)):
        raise_on_failed_check(_get_checks(setup, steps))
        raise_on_failed_check(
            [(steps <= horizon, f"`steps` must not exceed the solver's `horizon`, {horizon}.")]
        )
    return setup


def _get_checks(setup: Setup, steps: Array) -> Iterator[Check]:
    yield check_nonnegative(steps, "steps")
    yield from setup.checks()


def _solve_padded_curve(setup: Setup, steps: Array) -> tuple[TeacherStudentCurve, RelativeErrors]:
    """`_solve_curve` for concrete arguments, compiled once for similar horizons and any `steps`."""
    padded_steps = np.pad(np.asarray(steps).ravel(), (0, -steps.size % _STEP_BLOCK_SIZE))
    results = _solve_curve(setup.pad_to_capacity(), jax.device_put(padded_steps))
    # Slice on the host, since JAX compiles a slice for each shape. Only an outer `jit` traces them.
    curve, errors = results if is_traced(results) else jax.device_get(results)
    rows = (setup.plan.main.horizon + 1) * setup.problem.hidden
    kernels = jax.tree.map(lambda x: x[(slice(rows),) * x.ndim], curve.kernels)
    columns = {name: x[: steps.size].reshape(steps.shape) for name, x in curve.columns().items()}
    curve = jax.device_put(dataclasses.replace(curve, kernels=kernels, **columns))
    return curve, jax.tree.map(lambda x: x[: steps.size], errors)


@eqx.filter_jit
def _solve_curve(
    unchecked_setup: Setup, steps: Float[Array, "*steps"]
) -> tuple[TeacherStudentCurve, RelativeErrors]:
    plan, valid = unchecked_setup.plan, all_checks_pass(_get_checks(unchecked_setup, steps))
    float_leaves, other_leaves = eqx.partition(unchecked_setup, eqx.is_inexact_array)
    setup = eqx.combine(replace_invalid_inputs(float_leaves, valid), other_leaves)
    detached_setup = eqx.combine(
        jax.lax.stop_gradient(replace_invalid_inputs(float_leaves, valid)), other_leaves
    )
    # Step 0 gives the reference loss for divergence.
    all_steps = jnp.append(0.0, jnp.where(valid, steps, 0.0))
    is_within_horizon = (all_steps <= setup.horizon)[1:].reshape(steps.shape)

    solution = run_with_custom_jvp(functools.partial(_run_march, plan, 0), setup, setup.last_step)
    observables = _compute_observables(setup, plan.main, solution, all_steps)
    detached_solution, detached_observables = jax.lax.stop_gradient((solution, observables))
    detached_steps = jax.lax.stop_gradient(all_steps)
    solver_errors = _estimate_solver_errors(detached_setup, detached_observables, detached_steps)
    finite_size_errors = estimate_finite_size_errors(
        detached_setup, detached_solution, detached_steps
    )
    errors = jax.tree.map(jnp.add, solver_errors, finite_size_errors)
    if plan.progress:
        # Reading a result makes this call wait for the marches.
        report_progress(1.0 + jnp.isnan(errors["cosine"] + observables["cosine"]).sum(), "Solving")

    train, test = observables["train_loss"], observables["test_loss"]
    is_bounded = (observables.pop("overflowed") == 0) & jnp.isfinite(train + test)
    status = jnp.where(
        is_bounded, detect_divergence(train, test, train[0], test[0]), Status.DIVERGED
    )
    loss_scale = jnp.abs(detached_observables["test_loss"])
    closure_error = jnp.where(errors["test_loss"] == 0, 0.0, errors["test_loss"] / loss_scale)
    relative_errors = RelativeErrors(
        finite_size=(finite_size_errors["test_loss"] / loss_scale)[1:],
        solver=(solver_errors["test_loss"] / loss_scale)[1:],
    )
    # Without pilots the sampling error is unknown, and the other errors alone decide the status.
    if plan.pilots == 0:
        errors = {name: jnp.full_like(error, jnp.inf) for name, error in errors.items()}
    is_bounded, status, closure_error = (
        values[1:].reshape(steps.shape) for values in (is_bounded, status, closure_error)
    )
    status = finalize_status(
        status, valid, is_resolved=is_within_horizon, closure_error=closure_error
    )

    def mask_failed_steps(values: Array, overflowed: float) -> Array:
        has_value = status <= Status.DIVERGED
        failure, ok = jnp.where(has_value, overflowed, jnp.nan), has_value & is_bounded
        return mask_failed_values(
            values[1:].reshape(steps.shape), ok, failure, (float_leaves, steps)
        )

    errors = with_nan_gradient(errors, (float_leaves, steps))
    kernels = _get_kernels(detached_setup, solution, float_leaves)
    curve = TeacherStudentCurve(
        steps=steps,
        train_loss=mask_failed_steps(train, jnp.inf),
        test_loss=mask_failed_steps(test, jnp.inf),
        uncertainty=mask_failed_steps(errors["test_loss"], jnp.inf),
        status=status,
        cosine=mask_failed_steps(observables["cosine"], jnp.nan),
        cosine_uncertainty=mask_failed_steps(errors["cosine"], jnp.inf),
        test_error=mask_failed_steps(observables["test_error"], jnp.nan),
        kernels=jax.tree.map(
            lambda x: mask_failed_values(x, valid, jnp.nan, float_leaves), kernels
        ),
    )
    return curve, relative_errors


def _run_march(
    plan: Plan,
    march_index: Array | int,
    samples: SampleProcess,
    weights: WeightProcess,
    stage_ends: list[int],
    last_step: Array | None,
) -> MarchSolution:
    horizon = plan.main.horizon if last_step is None else last_step
    on_step = (
        functools.partial(_show_progress, plan, horizon, march_index) if plan.progress else None
    )
    return run_march(samples, weights, stage_ends, on_step, last_step)


def _show_progress(plan: Plan, horizon: Array | int, march_index: Array | int, step: Array) -> None:
    """`march_index` 0 is the main march, the others are pilots. A step's cost is O(`step`)."""
    pilot_cost = plan.pilot.particles / plan.main.particles
    completed_fraction = (step / (horizon + 1)) ** 2
    work = jnp.where(
        march_index == 0,
        completed_fraction,
        1 + (march_index - 1 + completed_fraction) * pilot_cost,
    )
    report_progress(work / (1 + plan.pilots * pilot_cost), "Solving")


def _compute_observables(
    setup: Setup, sizes: StaticSizes, solution: MarchSolution, steps: Array, draw: Array | int = 0
) -> Observables:
    """Every observable at `steps`, linearly interpolated between integer steps."""
    key = jax.random.fold_in(jax.random.fold_in(setup.key, draw), 2)
    normals = sample_sobol_normals(key, 1 + sizes.hidden, max(sizes.particles // 4, 128))

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def evaluate_step(step: Array) -> Observables:
        step_values = jax.tree.map(
            lambda x: x[step], (solution.moments, solution.train_loss, solution.overflowed)
        )
        observables = compute_test_observables(setup.problem, step_values[0], normals)
        return observables | {"train_loss": step_values[1], "overflowed": step_values[2]}

    # The last step belongs to the interval before it, so that it too has a derivative.
    lower_steps = jnp.clip(jnp.floor(steps), 0, jnp.maximum(setup.horizon - 1, 0)).astype(int)
    endpoints = jnp.stack([lower_steps, jnp.minimum(lower_steps + 1, setup.horizon)])
    if setup.last_step is not None:
        # `steps` is padded, so only the distinct endpoints are evaluated.
        is_endpoint = jnp.zeros(sizes.horizon + 1, bool).at[endpoints].set(True)
        distinct_steps = jnp.flatnonzero(is_endpoint, size=is_endpoint.size)
        _, table = scan_prefix(
            lambda _, step: (None, evaluate_step(step)), None, distinct_steps, is_endpoint.sum()
        )
        endpoints = jnp.cumsum(is_endpoint)[endpoints] - 1
    elif endpoints.size <= sizes.horizon:
        table = jax.lax.map(evaluate_step, endpoints.ravel(), batch_size=_OBSERVABLE_BATCH_SIZE)
        endpoints = jnp.arange(endpoints.size).reshape(endpoints.shape)
    else:
        table = jax.lax.map(
            evaluate_step, jnp.arange(sizes.horizon + 1), batch_size=_OBSERVABLE_BATCH_SIZE
        )
    fraction = steps - lower_steps
    return {
        name: (1 - fraction) * x[endpoints[0]] + fraction * x[endpoints[1]]
        for name, x in table.items()
    }


def _estimate_solver_errors(setup: Setup, observables: Observables, steps: Array) -> Observables:
    """Standard errors, from the pilots' deviations from the main march, which include bias."""
    plan = setup.plan
    # All marches share the error from `JITTER`, which accumulates over the steps.
    floor = JITTER * (1 + steps)
    floors = {"cosine": floor, "test_loss": floor * jnp.abs(observables["test_loss"][0])}
    if plan.pilots == 0:
        return floors

    def run_pilot(draw: Array) -> Observables:
        processes = setup.make_processes(plan.pilot, setup.get_mask_rates(), draw)
        solution = _run_march(plan, draw, *processes, plan.pilot.get_stage_ends(), setup.last_step)
        return _compute_observables(setup, plan.pilot, solution, steps, draw)

    pilots = jax.lax.map(run_pilot, jnp.arange(1, plan.pilots + 1))
    # A variance from n pilots is itself uncertain: n - 2 gives error / uncertainty unit variance.
    variance_divisor = max(plan.pilots - 2, 1) * (1 + plan.pilot_variance)
    errors = {
        name: jnp.sqrt(((pilots[name] - observables[name][None]) ** 2).sum(0) / variance_divisor)
        for name in floors
    }
    return {
        name: jnp.nan_to_num(errors[name] + floors[name], nan=jnp.inf, posinf=jnp.inf)
        for name in floors
    }


def _get_kernels(setup: Setup, solution: MarchSolution, inputs: Any) -> Kernels:
    if not setup.plan.responses:
        return as_kernels(solution.weights, solution.forces, responses=False)
    sizes, rates = setup.plan.main, setup.get_mask_rates()
    perturbation_process = setup.make_processes(sizes, rates, setup.plan.pilots + 1)[1]
    key = jax.random.fold_in(jax.random.fold_in(setup.key, 0), 3)
    processes = setup.make_processes(sizes, rates)
    estimated = estimate_responses(
        *processes,
        perturbation_process,
        jax.lax.stop_gradient(solution),
        sizes.get_stage_ends(),
        key,
        setup.last_step,
    )
    responses = with_nan_gradient((estimated.weights.response, estimated.forces.response), inputs)
    return as_kernels(
        solution.weights._replace(response=responses[0]),
        solution.forces._replace(response=responses[1]),
    )

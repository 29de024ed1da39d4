"""Derivatives of a march that are correct, or NaN, or raise ValueError."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.masking import mask_failed_values
from .._core.validation import all_checks_pass, is_traced, raise_on_failed_check
from ..problems.smoothness import check_smoothness
from .batch_derivative import CoupledSampleProcess
from .recurrence import instantiate_zeros
from .samples import SampleProcess
from .setup import Setup
from .weights import WeightProcess

# The sampling error of a derivative in the fraction b grows as 1 / (1 - b), so above this it is
# extrapolated, with an error of at most a few percent.
_MAX_FRACTION = 0.9

# (samples, weights, stage_ends, extra_input) -> results
RunFunction = Callable[[SampleProcess, WeightProcess, list[int], Any], Any]


def run_with_custom_jvp(run: RunFunction, setup: Setup, extra_input: Any = None) -> Any:
    """Call `run` on the main processes of `setup` and on `extra_input`.

    Autodiff holds the masks fixed, and a coupled-particle run adds the derivative in their rates.
    """
    return _run_processes((setup, setup.get_mask_rates(), extra_input), run=run)


def _run_main(run: RunFunction, setup: Setup, rates: Array, extra_input: Any) -> Any:
    sizes = setup.plan.main
    return run(*setup.make_processes(sizes, rates), sizes.get_stage_ends(), extra_input)


@eqx.filter_custom_jvp
def _run_processes(inputs: tuple[Setup, Array, Any], *, run: RunFunction) -> Any:
    return _run_main(run, *inputs)


@_run_processes.def_jvp
def _run_processes_jvp(
    primals: tuple[Any], tangents: tuple[Any], *, run: RunFunction
) -> tuple[Any, Any]:
    setup, rates, extra_input = jax.tree.map(_forbid_second_derivative, primals[0])
    setup_tangents, rate_tangents, extra_tangents = tangents[0]
    is_smooth = _require_smooth(setup)

    # The batch acts only through the rates.
    no_batch_tangents = jax.tree.map(lambda _: None, setup_tangents.batch)
    input_tangents = (
        eqx.tree_at(lambda setup: setup.batch, setup_tangents, no_batch_tangents),
        extra_tangents,
    )
    if jax.tree.leaves(input_tangents):
        run_main = lambda setup, extra_input: _run_main(run, setup, rates, extra_input)  # noqa: E731
        results, result_tangents = eqx.filter_jvp(run_main, (setup, extra_input), input_tangents)
    else:
        results = _run_main(run, setup, rates, extra_input)
        result_tangents = jax.tree.map(lambda _: None, results)
    result_tangents = instantiate_zeros(results, result_tangents)
    if rate_tangents is not None:
        # Per-particle arrays have another shape in the coupled run. Callers mask their derivative.
        result_tangents = jax.tree.map(
            lambda dx, extra: dx + extra if dx.shape == extra.shape else dx,
            result_tangents,
            _compute_batch_tangents(run, setup, rates, extra_input, rate_tangents),
        )
    # Added, since a factor of NaN would miss an input whose tangent is a symbolic zero.
    _, nan_if_nonsmooth = eqx.filter_jvp(
        lambda inputs: mask_failed_values(jnp.zeros(()), is_smooth, 0.0, inputs),
        (eqx.filter((setup, rates, extra_input), eqx.is_inexact_array),),
        tangents,
    )
    return results, jax.tree.map(lambda dx: dx + nan_if_nonsmooth, result_tangents)


def _compute_batch_tangents(
    run: RunFunction, setup: Setup, rates: Array, extra_input: Any, tangents: Array
) -> Any:
    if setup.batch.fraction is not None:
        # The batch's noise is 1 / rate - 1, and the derivative in it is reused at the true rate.
        capped = jnp.minimum(rates, _MAX_FRACTION)
        rates, tangents = capped, tangents * (capped / rates) ** 2
    sizes = setup.plan.coupled
    samples, weights = setup.make_processes(sizes, rates)

    def run_coupled(rate_offsets: Array) -> Any:
        return run(
            CoupledSampleProcess(samples, rate_offsets),
            weights,
            sizes.get_stage_ends(),
            extra_input,
        )

    tangents = tangents[: sizes.horizon + 1]
    return jax.jvp(run_coupled, (jnp.zeros_like(tangents),), (tangents,))[1]


def _require_smooth(setup: Setup) -> Array:
    """Return whether autodiff is valid. Raise ValueError if tracing already shows it is not."""
    if not setup.optimizer_parts.rule.linear:
        raise ValueError(
            "There is no derivative with an Optax or nonlinear `optimizer`: its update may jump, "
            "as Adam's first does, and autodiff would miss that. Use lc.SGD, or take finite "
            "differences with one `key`."
        )
    # The ridge is smooth, and as a constant it lets the checks run while tracing.
    problem = eqx.tree_at(lambda problem: problem.ridge, setup.problem, 0.0)
    with jax.ensure_compile_time_eval():
        checks = list(check_smoothness(problem))
    raise_on_failed_check(checks)
    return all_checks_pass(checks)


def _forbid_second_derivative(leaf: Any) -> Any:
    return _raise_on_tangent(leaf) if is_traced(leaf) and eqx.is_inexact_array(leaf) else leaf


@jax.custom_jvp
def _raise_on_tangent(value: Array) -> Array:
    return value


@_raise_on_tangent.defjvp
def _raise_on_tangent_jvp(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "A TeacherStudent has first derivatives only. For a second one, take finite differences "
        "of the gradient with one `key`."
    )

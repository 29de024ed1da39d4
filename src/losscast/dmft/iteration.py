"""The paper's form of the theory: two processes, and kernels that must be consistent with both.

Each function here is pure. With the same arguments, `solver` and `key`, they all use the same
particles, so the kernels of `march` are a fixed point of `iterate` to rounding.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.masking import call_with_validation, with_nan_gradient
from .._core.validation import (
    as_arrays,
    as_static_size,
    is_traced,
    raise_on_failed_check,
    require_x64,
)
from ..optimizers.rates import Rate
from ..problems.instance import MAX_ENTRIES
from ..problems.kernels import Kernels
from ..problems.teacher_student import TeacherStudent
from .derivatives import RunFunction, run_with_custom_jvp
from .forward_solve import run_march
from .history import History, KernelRows, resize_axis
from .layout import as_kernels, as_rows
from .recurrence import Histories, run_recurrence
from .samples import SampleProcess
from .setup import Setup, as_setup
from .solver import March
from .weights import WeightProcess


class Samples(NamedTuple):
    """What `sample_process` returns. `labels` are `w*.x + noise`, before any sign is taken."""

    kernels: Kernels
    train_loss: Float[Array, " steps"]
    fields: Float[Array, "steps hidden particles"]
    labels: Float[Array, " particles"]


def march(
    problem: TeacherStudent,
    optimizer: Any,
    horizon: int,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: March | None = None,
    key: PRNGKeyArray | None = None,
) -> Kernels:
    """The fixed point of `iterate` up to step `horizon`, from one pass forward in time.

    Its responses come from Stein's lemma. They are accurate in their sums with the correlations,
    which is all that the processes use. For single entries, use the kernels of `lc.predict`.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="logistic")
    >>> kernels = lc.dmft.march(problem, lc.SGD(0.5), 10, batch_fraction=0.2)
    >>> again = lc.dmft.iterate(kernels, problem, lc.SGD(0.5), batch_fraction=0.2)
    >>> bool(jnp.allclose(again.correlation, kernels.correlation))
    True
    """
    horizon = as_static_size(horizon, "horizon")
    setup = as_setup(
        problem, optimizer, horizon, batch, batch_fraction, March.from_argument(solver), key
    )
    return _validate_and_run(_compute_march_kernels, setup, None)


def zero_kernels(horizon: int, hidden: int = 1) -> Kernels:
    """An initial value for `iterate`. By causality, n iterations from any value make n steps exact.

    >>> lc.dmft.zero_kernels(horizon=10).correlation.shape
    (11, 11)
    """
    require_x64()
    horizon, hidden = as_static_size(horizon, "horizon"), as_static_size(hidden, "hidden")
    if (horizon + 1) * hidden > (max_rows := math.isqrt(MAX_ENTRIES)):
        raise ValueError(f"`horizon` times `hidden` must be under {max_rows:,}, to fit in memory.")
    zero_vector = jnp.zeros((horizon + 1) * hidden)
    zero_matrix = jnp.outer(zero_vector, zero_vector)
    return Kernels(
        zero_matrix,
        zero_vector,
        zero_matrix,
        zero_matrix,
        zero_matrix,
        zero_vector,
        hidden,
        zero_vector,
    )


def sample_process(
    kernels: Kernels,
    problem: TeacherStudent,
    optimizer: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: March | None = None,
    key: PRNGKeyArray | None = None,
) -> Samples:
    """Run one sample's process on the weights' kernels, and replace the forces' kernels.

        h(t) = u(t) + sum_{s<t} response[t, s] f(s),    f(t) = mask(t) l'(h(t), y)

    u is Gaussian, with `correlation`, and with `overlap` to the teacher's field.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="hinge")
    >>> kernels = lc.dmft.march(problem, lc.SGD(0.2), 10)
    >>> lc.dmft.sample_process(kernels, problem, lc.SGD(0.2)).fields.shape
    (11, 1, 32768)
    """
    setup = as_setup(
        problem,
        optimizer,
        _get_validated_horizon(kernels, problem),
        batch,
        batch_fraction,
        March.from_argument(solver),
        key,
    )
    samples = _validate_and_run(_run_sample_process, setup, kernels)
    # Means have a derivative in the batch, but single particles do not.
    return samples._replace(
        fields=samples.fields + with_nan_gradient(jnp.zeros(()), setup.get_mask_rates())
    )


def weight_process(
    kernels: Kernels,
    problem: TeacherStudent,
    optimizer: Any,
    *,
    solver: March | None = None,
    key: PRNGKeyArray | None = None,
) -> Kernels:
    """Run one weight's process on the forces' kernels, and replace the weights' kernels.

        v(t) = xi(t) + sum_{s<=t} force_response[t, s] theta(s) + teacher_response[t] theta*

    xi is Gaussian, with `force_correlation / samples`. The optimizer receives `Sigma^(1/2) v`.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="square", ridge=1)
    >>> decayed = lc.dmft.weight_process(lc.dmft.zero_kernels(2), problem, lc.SGD(0.5))
    >>> decayed.correlation[0].round(6).tolist()
    [1.0, 0.5, 0.25]
    """
    setup = as_setup(
        problem,
        optimizer,
        _get_validated_horizon(kernels, problem),
        None,
        None,
        March.from_argument(solver),
        key,
    )
    return _validate_and_run(_run_weight_process, setup, kernels)


def iterate(
    kernels: Kernels,
    problem: TeacherStudent,
    optimizer: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: March | None = None,
    key: PRNGKeyArray | None = None,
) -> Kernels:
    """One undamped iteration of arXiv:2210.06591: `weight_process`, and then `sample_process`."""
    kernels = weight_process(kernels, problem, optimizer, solver=solver, key=key)
    batches = {"batch": batch, "batch_fraction": batch_fraction}
    return sample_process(kernels, problem, optimizer, **batches, solver=solver, key=key).kernels


def _get_validated_horizon(kernels: Kernels, problem: TeacherStudent) -> int:
    if not isinstance(kernels, Kernels) or kernels.response is None:
        raise ValueError(
            "`kernels` must be Kernels with responses: from lc.dmft.march, lc.dmft.zero_kernels, "
            "or lc.predict with solver=lc.dmft.March(responses=True)."
        )
    if kernels.overlap.ndim != 1:
        raise ValueError(
            "`kernels` come from vmap: index one batch element, or use jax.vmap here too."
        )
    if kernels.hidden != getattr(problem, "hidden", kernels.hidden):
        raise ValueError(f"`kernels` are for {kernels.hidden} `hidden` units, unlike `problem`.")
    return kernels.horizon


def _validate_and_run(run: RunFunction, setup: Setup, kernels: Kernels | None) -> Any:
    if not is_traced(setup):
        raise_on_failed_check(setup.checks())
    return _run_with_validation(run, setup, as_arrays(kernels))


@eqx.filter_jit
def _run_with_validation(run: RunFunction, setup: Setup, kernels: Kernels | None) -> Any:
    float_leaves, other_leaves = eqx.partition(setup, eqx.is_inexact_array)
    return call_with_validation(
        lambda float_leaves: run_with_custom_jvp(
            run, eqx.combine(float_leaves, other_leaves), kernels
        ),
        float_leaves,
        setup.checks(),
    )


def _compute_march_kernels(
    samples: SampleProcess, weights: WeightProcess, stage_ends: list[int], _: None
) -> Kernels:
    solution = run_march(samples, weights, stage_ends)
    kernels = as_kernels(solution.weights, solution.forces)
    # The state stops updating at an overflow, so later rows are not the solution.
    overflowed = jnp.repeat(solution.overflowed, kernels.hidden) > 0
    return jax.tree.map(lambda x: jnp.where(overflowed, jnp.nan, x.T).T, kernels)


def _get_rows_at_step(rows: KernelRows, history: History, step: Array) -> KernelRows:
    covariance, response, noise = jax.tree.map(lambda part: part[step], rows)
    size = len(history.outputs)
    return KernelRows(resize_axis(covariance, size), resize_axis(response, size), noise)


def _run_sample_process(
    samples: SampleProcess, _: WeightProcess, stage_ends: list[int], input_kernels: Kernels
) -> Samples:
    def advance_process(
        inputs: Any, state: Any, histories: Histories, step: Array, saved_results: Any
    ) -> Any:
        (process, input_rows), (history,) = inputs, histories
        state, new_rows, rows, observed = process.advance_step(
            state, history, _get_rows_at_step(input_rows, history, step), step
        )
        return state, (new_rows,), (rows, observed)

    weights, (state, history) = as_rows(input_kernels)[0], samples.initialize_process()
    forces, observed = run_recurrence(
        advance_process, (samples, weights), state, (history,), stage_ends, input_kernels.hidden
    )
    kernels = as_kernels(weights, forces)
    return Samples(kernels, observed.train_loss, observed.fields, samples.get_labels())


def _run_weight_process(
    _: SampleProcess, weights: WeightProcess, stage_ends: list[int], input_kernels: Kernels
) -> Kernels:
    def advance_process(
        inputs: Any, state: Any, histories: Histories, step: Array, saved_results: Any
    ) -> Any:
        (process, input_rows), (history,) = inputs, histories
        next_state, new_rows, *_ = process.advance_step(
            state, history, _get_rows_at_step(input_rows, history, step), step
        )
        return next_state, (new_rows,), process.compute_kernel_rows(state, history, step)

    forces, (state, history) = as_rows(input_kernels)[1], weights.initialize_process()
    rows = run_recurrence(
        advance_process, (weights, forces), state, (history,), stage_ends, input_kernels.hidden
    )
    return as_kernels(rows, forces)

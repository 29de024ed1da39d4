"""Forward substitution in time: row t of each kernel depends only on earlier rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problems.generalization import Moments
from .history import History, KernelRows, get_current_block
from .recurrence import run_recurrence
from .samples import OVERFLOW_THRESHOLD, SampleProcess
from .weights import Fluctuations, WeightProcess


class MarchSolution(NamedTuple):
    """The outputs of a march, with a leading step axis."""

    weights: KernelRows
    forces: KernelRows
    moments: Moments
    train_loss: Float[Array, " steps"]
    fields: Float[Array, "steps hidden particles"]
    drives: Float[Array, "steps hidden slots"]
    overflowed: Float[Array, " steps"]
    fluctuations: Fluctuations
    force_moments: Float[Array, "steps 2"]


def run_march(
    samples: SampleProcess,
    weights: WeightProcess,
    stage_ends: list[int],
    on_step: Callable[[Array], None] | None = None,
    last_step: Array | None = None,
) -> MarchSolution:
    """Advance both processes together, for the steps before `stage_ends[-1]`.

    See `run_recurrence` for `last_step`.
    """

    def advance_processes(
        processes: tuple[SampleProcess, WeightProcess],
        state: tuple[Any, Any, Array],
        histories: tuple[History, ...],
        step: Array,
        saved_results: MarchSolution | None,
    ) -> tuple[Any, tuple[History, History], MarchSolution]:
        samples, weights = processes
        sample_state, weight_state, overflowed = state
        weight_rows = weights.compute_kernel_rows(weight_state, histories[1], step)
        sample_state, new_forces, force_rows, observed = samples.advance_step(
            sample_state,
            histories[0],
            weight_rows,
            step,
            saved_results and (saved_results.fields, saved_results.forces.covariance),
        )
        next_state, new_weights, moments, drive = weights.advance_step(
            weight_state, histories[1], force_rows, step
        )
        if on_step is not None:
            on_step(step)
        solution = MarchSolution(
            weight_rows,
            force_rows,
            moments,
            observed.train_loss,
            observed.fields,
            drive,
            overflowed,
            weights.measure_fluctuations(weight_state.rule, next_state.rule),
            observed.force_moments,
        )
        # A floating-point overflow would turn the gradients of earlier steps into NaN.
        squared_norm = (
            jnp.sum(weights.get_theta(next_state.rule) ** 2)
            + get_current_block(force_rows.covariance, step).sum()
        )
        overflowed = jnp.where(squared_norm < OVERFLOW_THRESHOLD, overflowed, 1.0)
        next_state = jax.tree.map(
            lambda a, b: jnp.where(overflowed > 0, a, b), weight_state, next_state
        )
        return (sample_state, next_state, overflowed), (new_forces, new_weights), solution

    (sample_state, forces), (weight_state, thetas) = (
        samples.initialize_process(),
        weights.initialize_process(),
    )
    state, histories = (sample_state, weight_state, jnp.zeros(())), (forces, thetas)
    hidden = samples.problem.hidden
    return run_recurrence(
        advance_processes, (samples, weights), state, histories, stage_ends, hidden, last_step
    )

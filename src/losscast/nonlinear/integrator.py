"""The adaptive integrator of a closure: exact steps where it changes quickly, and else blocks.

It shares the Volterra solver's step-size controller, dense output and adjoint.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..volterra.adjoint import AdjointInputs, attach_segment_jvp
from ..volterra.controller import (
    ControllerState,
    adapt_step_size,
    is_segment_accepted,
    limit_rate_change,
    propose_segment,
)
from ..volterra.integrator import OVERFLOW_LOSS
from ..volterra.segments import Segment, SegmentSolution, StaticSizes, evaluate_where, read_records
from .extrapolation import compute_log_loss, solve_block, sum_modes
from .system import AbstractClosure, State

# The local error estimate is of the lower order, so this keeps the global error under `rtol`.
_LOCAL_TOLERANCE_FACTOR = 0.15
# The closure's error is estimated at segment boundaries, and changes quickly in the first steps.
EARLY_EDGES = np.array([1.0, 3.0, 10.0])


class Trajectory(NamedTuple):
    """The logarithm of the loss, in the records of `read_records`, up to the step `reached`.

    `closure_errors` are those of the state at the start of each segment.
    """

    segments: Segment
    records: Float[Array, "segments entries 1"]
    closure_errors: Float[Array, " segments"]
    reached: Float[Array, ""]
    overflowed: Bool[Array, ""]


class _LoopState(NamedTuple):
    trial_count: Int[Array, ""]
    step: Float[Array, ""]
    state: State
    controller: ControllerState
    tape: tuple[Segment, State, Array]


def _solve_segment(
    closure: AbstractClosure,
    step: Array,
    start: State,
    length: Array,
    is_block: bool,
    entry_count: int,
) -> tuple[SegmentSolution, Array]:
    """Also return the local error estimate."""
    if is_block:
        # An inactive batch element has length 0, and must stay finite.
        end, coefficients, error = solve_block(closure, start, step, jnp.maximum(length, 8.0))
        record = jnp.pad(coefficients, (0, entry_count - coefficients.size))
        return SegmentSolution(end, record[:, None]), error

    def take_step(state: State, offset: Array) -> tuple[State, Array]:
        time = step + jnp.clip(length - 1, 0, offset)
        change = closure.compute_increment(state, time, sum_modes)
        return state + jnp.where(offset < length, change, 0.0), compute_log_loss(closure, state)

    end, record = jax.lax.scan(take_step, start, jnp.arange(float(entry_count)))
    return SegmentSolution(end, record[:, None]), jnp.zeros(())


def integrate_closure(
    closure: AbstractClosure,
    edges: Float[Array, " edges"],
    get_rates: Callable[[Array], Array] | None,
    rtol: Array,
    sizes: StaticSizes,
) -> Trajectory:
    """Integrate to `edges[-1]`, with a segment boundary at every edge.

    `get_rates` gives the scheduled rates at some steps, whose change limits a block's length.
    """
    start = closure.initialize_state()
    edges = jnp.concatenate([jnp.minimum(EARLY_EDGES, edges[-1]), edges])
    solve = functools.partial(_solve_segment, entry_count=sizes.exact_steps + 1)
    constant_closure, constant_start, edges, rtol = jax.lax.stop_gradient(
        (closure, start, edges, rtol)
    )

    def is_bounded(state: State) -> Array:
        return constant_closure.compute_loss(state) < OVERFLOW_LOSS

    def is_running(loop: _LoopState) -> Array:
        return (loop.step < edges[-1]) & is_bounded(loop.state)

    def take_adaptive_step(loop: _LoopState) -> _LoopState:
        running, step = is_running(loop), loop.step
        limit_length = get_rates and functools.partial(limit_rate_change, get_rates, step)
        segment = propose_segment(loop.controller, step, edges, sizes, limit_length)
        segment = jax.lax.stop_gradient(segment)
        trial = SegmentSolution(loop.state, loop.tape[2][0]), jnp.asarray(jnp.inf)
        for is_block in (False, True) if sizes.stages else (False,):
            arguments = constant_closure, step, loop.state, segment.length, is_block
            is_selected = running & (segment.is_block == is_block)
            trial = evaluate_where(is_selected, functools.partial(solve, *arguments), trial)
        (end, record), error_ratio = trial[0], trial[1] / (_LOCAL_TOLERANCE_FACTOR * rtol)
        accepted = is_segment_accepted(segment, error_ratio)
        length = jnp.where(accepted, segment.length, 0.0)
        write = functools.partial(
            jax.lax.dynamic_update_index_in_dim, index=loop.trial_count, axis=0
        )
        row = segment._replace(length=length), loop.state, jnp.where(accepted, record, 0.0)
        return _LoopState(
            loop.trial_count + 1,
            step + length,
            jnp.where(accepted, end, loop.state),
            adapt_step_size(loop.controller, segment, accepted, error_ratio, jnp.zeros(()), sizes),
            jax.tree.map(write, loop.tape, row),
        )

    zero = jnp.zeros(())
    row = (
        Segment(zero, zero, jnp.asarray(False)),
        constant_start,
        jnp.zeros((sizes.exact_steps + 1, 1)),
    )
    tape = jax.tree.map(lambda x: jnp.broadcast_to(x, (sizes.segments, *x.shape)), row)
    # One counter for all batch elements lets them write their rows in place.
    final = jax.lax.while_loop(
        lambda loop: eqxi.unvmap_any(is_running(loop)) & (loop.trial_count < sizes.segments),
        take_adaptive_step,
        _LoopState(
            jnp.asarray(0), zero, constant_start, ControllerState(zero + 1, zero, zero), tape
        ),
    )
    segments, starts, records = final.tape
    is_used = jnp.arange(sizes.segments) < final.trial_count
    segments = segments._replace(start=jnp.where(is_used, segments.start, final.step))
    records = attach_segment_jvp(
        lambda closure, step, *rest: solve(closure, jax.lax.stop_gradient(step), *rest)[0],
        *(segments, starts, records, AdjointInputs(closure, segments.start, start)),
        has_blocks=sizes.stages > 0,
    )
    states = jnp.where(is_used[:, None, None], starts, final.state[None])
    errors = _estimate_errors(
        *jax.lax.stop_gradient((closure, states, segments, records)), sizes.stages
    )
    return Trajectory(segments, records, errors, final.step, ~is_bounded(final.state))


def _estimate_errors(
    closure: AbstractClosure, states: Array, segments: Segment, records: Array, degree: int
) -> Float[Array, " segments"]:
    """The closure's error at each segment's start. It decays no faster than `step ** -2`."""
    steps, fractions = segments.start, np.array([1.0, 0.9, 0.6])
    logs = read_records(segments, records, jnp.outer(fractions, steps).ravel(), degree)[0]
    logs = logs.reshape(fractions.size, -1)
    slopes = jnp.abs((logs[1:] - logs[:1]) / np.log(fractions[1:, None])).max(0)
    errors = jax.vmap(closure.estimate_error)(states, steps, slopes)
    return jax.lax.cummax(errors * steps**2) / jnp.maximum(steps, 1) ** 2

"""The adaptive integrator.

Each iteration proposes a segment, estimates its local error (error_estimate.py), accepts or rejects
it, and updates the step size (controller.py). adjoint.py differentiates the accepted segments.
"""

import functools
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..optimizers.rates import find_schedules
from .controller import (
    GROWTH_PER_STAGE,
    ControllerState,
    adapt_step_size,
    is_segment_accepted,
    limit_rate_change,
    propose_segment,
)
from .error_estimate import make_rejected_step, try_collocation_step, try_exact_segment
from .moments import Moments, Update, UpdateRule
from .segments import Segment, StaticSizes, evaluate_where, get_block_updates, get_exact_updates
from .system import AbstractSystem

# Losses are in units of the initial train loss. Above `OVERFLOW_LOSS` they are reported as inf.
OVERFLOW_LOSS = 1e200
# Above this loss the tolerance is relaxed, to reach `OVERFLOW_LOSS` within `sizes.segments`.
_RELAXED_TOLERANCE_LOSS = 1e12
_DIVERGING_LOSS = 10.0


class Tape(NamedTuple):
    """One row per trial step. `errors` are relative, and `starts` are the initial moments."""

    segments: Segment
    records: Float[Array, "segments entries losses"]
    errors: Float[Array, "segments entries losses"]
    starts: Moments


class IntegrationResult(NamedTuple):
    """`final_step` is below the horizon if the loss overflowed or the tape is full.

    `needs_exact_steps` is true if a numerically damped mode became unstable, or if the accumulated
    error of the blocks' end values exceeds `rtol / 2`.
    """

    tape: Tape
    final_step: Float[Array, ""]
    overflowed: Bool[Array, ""]
    needs_exact_steps: Bool[Array, ""]


class _IntegratorState(NamedTuple):
    trial_count: Int[Array, ""]
    step: Float[Array, ""]
    moments: Moments
    max_loss: Float[Array, ""]
    controller: ControllerState
    # The train loss and its spectral error, summed over the steps so far.
    sums: Float[Array, " 2"]
    # Relative errors accumulated by earlier blocks, in their end values and in damped modes.
    end_error: Float[Array, ""]
    damping_error: Float[Array, ""]
    damped: Bool[Array, " modes"]
    unstable_after_damping: Bool[Array, " modes"]
    tape: Tape


def integrate_adaptively(
    system: AbstractSystem,
    update_rule: UpdateRule,
    start: Moments,
    edges: Float[Array, " edges"],
    rtol: Float[Array, ""],
    *,
    sizes: StaticSizes,
) -> IntegrationResult:
    """Integrate to `edges[-1]`, with a segment boundary at every edge. Not differentiable."""
    horizon, entry_count = edges[-1], sizes.exact_steps + 1
    loss_count = 1 if system.modes.test_forcing is None else 2

    def is_running(state: _IntegratorState) -> Array:
        return (state.step < horizon) & (state.max_loss < OVERFLOW_LOSS)

    def take_adaptive_step(state: _IntegratorState) -> _IntegratorState:
        running = is_running(state)
        segment = _propose_segment(update_rule, state, edges, sizes)
        step, length, is_block = segment
        # Exact segments need the growth test too, for the error that the noise feeds back.
        stability_sizes = sizes._replace(stages=sizes.stages or 2)
        updates, tableau = jax.lax.stop_gradient(
            get_block_updates(update_rule, segment, stability_sizes)
        )
        rate = (
            GROWTH_PER_STAGE
            * stability_sizes.stages
            / jnp.where(is_block, length, step + length + 1)
        )
        growing, margin = _compute_stability_margin(system, update_rule, updates, rate)
        unstable_after_damping = state.unstable_after_damping | (growing & state.damped & running)

        def try_exact() -> object:
            updates = jax.lax.stop_gradient(get_exact_updates(update_rule, segment, sizes))
            return try_exact_segment(system, state.moments, updates, unstable_after_damping)

        skipped = make_rejected_step(
            state.moments, entry_count, loss_count, unstable_after_damping.size
        )
        trial_step = evaluate_where(running & ~is_block, try_exact, skipped)
        if sizes.stages:
            shape = {"tableau": tableau, "length": length, "entry_count": entry_count}
            try_collocation = functools.partial(
                try_collocation_step,
                system,
                state.moments,
                updates,
                unstable_after_damping,
                **shape,
            )
            trial_step = evaluate_where(
                running & is_block & (margin > 0), try_collocation, trial_step
            )
        error_ratio = trial_step.time_error.max() / jnp.where(
            trial_step.min_loss > _RELAXED_TOLERANCE_LOSS, 1e-2, rtol / 2
        )
        accepted = is_segment_accepted(segment, error_ratio)

        # Current and earlier errors in the train loss are amplified by the noise feedback.
        propagated_error = trial_step.noise_fraction * state.sums[1] / (state.sums[0] + 1e-300)
        errors = (trial_step.spectral_errors + propagated_error + system.modes.error) / jnp.where(
            margin > 0, jnp.clip(margin, 1 / jnp.minimum(2 + (step + length) / 3, 1e3), 1), 0.1
        )
        time_error = jnp.maximum(trial_step.time_error, state.damping_error) + state.end_error
        errors += (time_error + trial_step.instability_error)[None]
        recorded_segment = segment._replace(length=jnp.where(accepted, length, 0.0))
        row = Tape(recorded_segment, trial_step.solution.record, errors, state.moments)
        # An oscillation that a block damped was already decaying, so its error decays too.
        decay_factor = ((step + 1) / (step + length + 1)) ** 2
        advanced_state = state._replace(
            step=step + length,
            moments=trial_step.solution.end,
            max_loss=trial_step.max_loss,
            sums=state.sums + length * trial_step.means,
            end_error=state.end_error + trial_step.time_error.max() ** 2,
            damping_error=jnp.maximum(state.damping_error * decay_factor, trial_step.damping_error),
            damped=state.damped | trial_step.damped,
        )
        next_state = jax.tree.map(
            functools.partial(jnp.where, accepted),
            *(each._replace(trial_count=None, tape=None) for each in (advanced_state, state)),
        )
        log_growth = jnp.where(
            accepted & (state.max_loss > _DIVERGING_LOSS),
            jnp.log(trial_step.max_loss / state.max_loss),
            0.0,
        )
        write_row = functools.partial(
            jax.lax.dynamic_update_index_in_dim, index=state.trial_count, axis=0
        )
        return next_state._replace(
            trial_count=state.trial_count + 1,
            controller=adapt_step_size(
                state.controller, segment, accepted, error_ratio, log_growth, sizes
            ),
            unstable_after_damping=unstable_after_damping,
            tape=jax.tree.map(write_row, state.tape, row),
        )

    zero, no_modes = jnp.zeros(()), jnp.zeros(system.modes.nodes.shape, bool)
    record = jnp.zeros((entry_count, loss_count))
    empty_tape = jax.tree.map(
        lambda x: jnp.zeros((sizes.segments, *x.shape), x.dtype),
        Tape(Segment(zero, zero, jnp.asarray(False)), record, record, start),
    )
    controller = ControllerState(zero + 1, zero, zero)
    initial_errors = jnp.zeros(2), zero, zero, no_modes, no_modes
    # A counter shared by all vmap batch elements allows in-place updates of the tape.
    final = jax.lax.while_loop(
        lambda state: eqxi.unvmap_any(is_running(state)) & (state.trial_count < sizes.segments),
        take_adaptive_step,
        _IntegratorState(
            jnp.asarray(0), zero, start, zero + 1, controller, *initial_errors, empty_tape
        ),
    )
    segments = final.tape.segments
    starts = jnp.where(jnp.arange(sizes.segments) < final.trial_count, segments.start, final.step)
    return IntegrationResult(
        tape=final.tape._replace(segments=segments._replace(start=starts)),
        final_step=final.step,
        overflowed=~(final.max_loss < OVERFLOW_LOSS),
        needs_exact_steps=final.unstable_after_damping.any() | (final.end_error > rtol / 2),
    )


def _propose_segment(
    update_rule: UpdateRule, state: _IntegratorState, edges: Array, sizes: StaticSizes
) -> Segment:
    schedules = find_schedules(update_rule.optimizer)

    def get_rates(steps: Array) -> Array:
        update = jax.lax.stop_gradient(update_rule.get_updates(steps))
        return jnp.hstack([update.decay.reshape(steps.size, -1), update.response])

    def limit_length(length: Array) -> Array:
        is_constant = jnp.array([getattr(rate, "is_constant", False) for rate in schedules]).all()
        limit = functools.partial(limit_rate_change, get_rates, state.step, length)
        return evaluate_where(~is_constant, limit, length)

    arguments = state.controller, state.step, edges, sizes
    return propose_segment(*arguments, limit_length if schedules else None)


def _compute_stability_margin(
    system: AbstractSystem, update_rule: UpdateRule, updates: Update, rate: Array
) -> tuple[Array, Array]:
    """The modes that grow faster than `rate`, and a margin that is positive if nothing does."""
    modes, stages = system.modes, len(updates.response)
    schedules = find_schedules((update_rule.optimizer, update_rule.batch))
    stage_slice = np.s_[:: max((stages - 1) // 2, 1)] if schedules else np.s_[:1]
    bounded, gain = system.compute_growth(jax.tree.map(lambda x: x[stage_slice], updates), rate)
    # A mode with no forcing and no noise may be unstable, and still stay at zero.
    excited = (modes.train_forcing != 0) | (updates.loss_noise.max() * modes.train_kernel != 0)
    growing = ~bounded.all(0) & excited
    return growing, jnp.where(growing.any(), 0.0, 1 - gain.max())

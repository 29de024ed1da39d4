"""The dense solution of the moment equations, at a cost logarithmic in the step count."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..modes import Modes
from ..optimizers.rates import find_schedules
from ..problems.pair_modes import PairModes
from .adjoint import AdjointInputs, attach_segment_jvp
from .error_estimate import NEGLIGIBLE_LOSS
from .gaussian_system import GaussianSystem
from .integrator import OVERFLOW_LOSS, IntegrationResult, Tape, integrate_adaptively
from .moments import Moments, UpdateRule
from .pair_system import PairSystem
from .segments import (
    Segment,
    SegmentSolution,
    StaticSizes,
    get_block_updates,
    get_exact_updates,
    read_records,
    solve_collocation_step,
    solve_exact_segment,
)
from .system import AbstractSystem

# Under this fraction of the initial loss, a loss is OK whatever its relative error.
SMALL_LOSS = 1e-9


class DenseSolution(eqx.Module):
    """A run's losses at every step, in `unit`s: the train loss, and the test loss if it differs.

    `coarse` is the same run under a coarser closure, or None if the equations are exact.
    """

    segments: Segment
    records: Float[Array, "segments entries losses"]
    errors: Float[Array, "segments entries losses"]
    rounding: Float[Array, " losses"]
    unit: Float[Array, ""]
    final_step: Float[Array, ""]
    overflowed: Bool[Array, ""]
    out_of_segments: Bool[Array, ""]
    needs_exact_steps: Bool[Array, ""]
    stages: int = eqx.field(static=True)
    coarse: "DenseSolution | None" = None

    @property
    def initial_losses(self) -> Float[Array, " losses"]:
        return jax.lax.stop_gradient(self.records[0, 0]) * self.unit

    def evaluate(self, steps: Float[Array, " steps"]) -> tuple[Float[Array, "steps losses"], Array]:
        """Return the losses at `steps` and their absolute error estimates.

        A loss that overflowed is inf. A step beyond `final_step` has an infinite error.
        """
        losses, index, entry = read_records(self.segments, self.records, steps, self.stages)
        magnitude, rounding_error = jnp.abs(jax.lax.stop_gradient(losses)), self.rounding[None]
        relative = jnp.maximum(self.errors[index, entry], self.errors[index, entry + 1])
        errors = (relative + 1e-12) * (
            magnitude + rounding_error + NEGLIGIBLE_LOSS
        ) + rounding_error
        is_unreached = (steps > self.final_step)[:, None]
        is_infinite = (is_unreached & self.overflowed) | ~(magnitude < OVERFLOW_LOSS)
        losses = jnp.where(is_infinite, jnp.inf, jnp.where(is_unreached, 0.0, losses * self.unit))
        return losses, jnp.where(is_infinite | is_unreached, jnp.inf, errors * self.unit)

    def estimate_closure_error(self, steps: Array) -> Float[Array, "steps losses"]:
        """The largest relative difference from `coarse` so far: the two may cross at any step."""
        assert self.coarse is not None
        starts = self.segments.start
        times = jax.lax.stop_gradient(jnp.append(starts, steps))
        fine, coarse = jax.lax.stop_gradient(
            (self.evaluate(times)[0], self.coarse.evaluate(times)[0])
        )
        errors = jnp.abs(fine - coarse) / (
            jnp.abs(fine) + SMALL_LOSS * self.initial_losses[None] + 1e-300
        )
        errors = jnp.where(jnp.isfinite(fine), errors, 0.0)
        running_max = jax.lax.cummax(errors[: starts.size])
        index = jnp.searchsorted(starts, times[starts.size :], side="right") - 1
        return jnp.maximum(running_max[index], errors[starts.size :])


def collect_breakpoints(rates: Any) -> Float[Array, " breakpoints"]:
    schedules = find_schedules(rates)
    return jnp.concatenate([jnp.zeros(0), *(schedule.breakpoints() for schedule in schedules)])  # pyright: ignore[reportFunctionMemberAccess]


def solve_moments(
    modes: Modes,
    pairs: PairModes | None,
    update_rule: UpdateRule,
    horizon: Float[Array, ""],
    sizes: StaticSizes,
    rtol: Float[Array, ""],
) -> DenseSolution:
    """The losses up to `horizon`, an integer step count of at least 1."""
    unit = jax.lax.stop_gradient(modes.train_forcing.sum())
    unit = jnp.where(unit > 0, unit, 1.0)
    modes = eqx.tree_at(
        lambda modes: [modes.train_forcing, modes.test_forcing, modes.rounding],
        modes,
        replace_fn=lambda weights: None if weights is None else weights / unit,
        is_leaf=lambda leaf: leaf is None,
    )
    readout = update_rule.get_readout()
    # The mesh is not differentiated: derivatives are those of the solution on fixed segments.
    edges = jnp.append(
        jnp.minimum(
            jnp.ceil(collect_breakpoints((update_rule.optimizer, update_rule.batch))), horizon
        ),
        horizon,
    )

    def integrate_system(system: AbstractSystem) -> IntegrationResult:
        arguments = system, update_rule, system.initialize_moments(update_rule), edges, rtol
        return integrate_adaptively(*jax.lax.stop_gradient(arguments), sizes=sizes)

    def build_dense_solution(
        result: IntegrationResult, system: AbstractSystem | None
    ) -> DenseSolution:
        tape, final_step, overflowed, needs_exact_steps = result
        records = tape.records
        if system is not None:
            start = system.initialize_moments(update_rule)
            records = _attach_derivatives(tape, system, update_rule, start, sizes)
        return DenseSolution(
            segments=tape.segments,
            records=records,
            errors=tape.errors,
            rounding=jax.lax.stop_gradient(modes.rounding[: records.shape[-1]]),
            unit=unit,
            final_step=final_step,
            overflowed=overflowed,
            out_of_segments=(final_step < horizon) & ~overflowed,
            needs_exact_steps=needs_exact_steps,
            stages=sizes.stages,
        )

    if pairs is None:
        system = GaussianSystem(modes, readout)
        return build_dense_solution(integrate_system(system), system)

    scaled: PairModes = eqx.tree_at(
        lambda x: x.weights.mean_weight, pairs, replace_fn=lambda x: x / unit
    )
    # One loop over both closures compiles the integrator once.
    indices = jnp.arange(len(scaled.weights.inputs))
    results = jax.lax.map(
        lambda index: integrate_system(PairSystem(modes, readout, scaled.select_model(index))),
        indices,
    )
    system = PairSystem(modes, readout, scaled.select_model(0))
    fine = build_dense_solution(jax.tree.map(lambda x: x[0], results), system)
    if indices.size == 1:
        return fine
    coarse = build_dense_solution(jax.tree.map(lambda x: x[1], results), None)
    return dataclasses.replace(
        fine,
        coarse=coarse,
        final_step=jnp.minimum(
            fine.final_step, jnp.where(coarse.overflowed, jnp.inf, coarse.final_step)
        ),
        overflowed=fine.overflowed & ~coarse.out_of_segments,
        out_of_segments=fine.out_of_segments | coarse.out_of_segments,
    )


def _attach_derivatives(
    tape: Tape, system: AbstractSystem, update_rule: UpdateRule, start: Moments, sizes: StaticSizes
) -> Float[Array, "segments entries losses"]:
    """Return `tape.records`, differentiable in `system`, `update_rule` and `start`."""

    def get_segment_rates(segment: Segment) -> tuple[Any, Any]:
        exact_segment = segment._replace(length=jnp.where(segment.is_block, 0.0, segment.length))
        block = get_block_updates(update_rule, segment, sizes) if sizes.stages else None
        return get_exact_updates(update_rule, exact_segment, sizes), block

    def solve_segment(
        system: AbstractSystem, rates: Any, start: Moments, length: Array, is_block: bool
    ) -> SegmentSolution:
        if not is_block:
            return solve_exact_segment(system, start, rates[0])[0]
        updates, tableau = rates[1][0], jax.lax.stop_gradient(rates[1][1])
        entry_count = sizes.exact_steps + 1
        return solve_collocation_step(system, start, updates, tableau, length, entry_count)[0]

    # Rates are read outside the custom rule, since a schedule may close over traced values.
    inputs = AdjointInputs(system, jax.vmap(get_segment_rates)(tape.segments), start)
    outputs = tape.segments, tape.starts, tape.records
    return attach_segment_jvp(solve_segment, *outputs, inputs, has_blocks=sizes.stages > 0)

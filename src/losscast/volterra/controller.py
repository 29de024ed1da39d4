"""The step-size controller, which chooses between blocks and exact steps, and sizes the blocks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .collocation import get_min_block_length
from .segments import Segment, StaticSizes

# An implicit step damps a mode that grows by more than about an e-fold for each stage.
GROWTH_PER_STAGE = 0.7
# float64 cannot resolve a block much shorter than this fraction of its start step.
MIN_RELATIVE_STEP = 1e-14
_MAX_STEP_FACTOR = 8.0
_MAX_RATE_CHANGE = 20.0


class ControllerState(NamedTuple):
    """The state of the step-size controller.

    `proposed_length` is the next block's length. No block is tried before `next_block_step`. The
    current sequence of exact steps began at `exact_start_step`.
    """

    proposed_length: Float[Array, ""]
    next_block_step: Float[Array, ""]
    exact_start_step: Float[Array, ""]


def _get_min_efficient_length(sizes: StaticSizes) -> int:
    """A shorter block would cost more than its exact steps."""
    return max(get_min_block_length(sizes.stages), sizes.exact_steps // 2)


def propose_segment(
    controller: ControllerState,
    step: Array,
    edges: Array,
    sizes: StaticSizes,
    limit_length: Callable[[Array], Array] | None,
) -> Segment:
    """Return the next trial segment. `limit_length` may shorten a block."""
    min_length = MIN_RELATIVE_STEP * step
    next_edge = jnp.min(jnp.where(edges > step, edges, step + jnp.maximum(edges[-1] - step, 1)))
    steps_to_breakpoint = next_edge - step
    # Equal blocks up to the next edge avoid a very short last block.
    count = jnp.ceil(steps_to_breakpoint / jnp.maximum(controller.proposed_length, min_length))
    length = jnp.ceil(steps_to_breakpoint / count)
    if limit_length is not None:
        length = jnp.maximum(limit_length(length), min_length)
    length = jnp.minimum(jnp.ceil(step + length) - step, steps_to_breakpoint)
    is_block = (length >= _get_min_efficient_length(sizes)) & (step >= controller.next_block_step)
    is_block &= sizes.stages > 0
    exact_length = jnp.minimum(steps_to_breakpoint, sizes.exact_steps)
    return Segment(step, jnp.where(is_block, length, exact_length), is_block)


def limit_rate_change(
    get_rates: Callable[[Array], Float[Array, "steps rates"]], start: Array, length: Array
) -> Array:
    """Shorten `length` until no rate changes by more than a factor of `_MAX_RATE_CHANGE`.

    As a rate nears zero, fast modes freeze in a boundary layer too thin for the error estimate to
    detect.
    """
    fractions = np.array([0, 1e-3, 0.01, 0.1, 0.25, 0.5, 0.65, 0.77, 0.94, 1])
    rates = jnp.abs(get_rates(start + jnp.maximum(fractions * length - 1, 0)))
    steady = (rates <= _MAX_RATE_CHANGE * rates[:1]) & (rates[:1] <= _MAX_RATE_CHANGE * rates)
    first_unsteady = jnp.min(jnp.where(steady.all(1), jnp.inf, fractions))
    return length * jnp.max(jnp.where(fractions < first_unsteady, fractions, 0.0))


def is_segment_accepted(segment: Segment, error_ratio: Array) -> Array:
    """Return whether the error is within tolerance, or is finite at the minimum length."""
    return (error_ratio <= 1) | (
        jnp.isfinite(error_ratio) & (segment.length <= 2 * MIN_RELATIVE_STEP * segment.start)
    )


def adapt_step_size(
    controller: ControllerState,
    segment: Segment,
    accepted: Array,
    error_ratio: Array,
    log_growth: Array,
    sizes: StaticSizes,
) -> ControllerState:
    """Update the step-size controller after a trial step.

    `error_ratio` is the error estimate over the tolerance. `log_growth` is the increase of a
    diverging loss's logarithm over the segment.
    """
    start, length, is_block = segment
    step = jnp.where(accepted, start + length, start)
    # An error far over the tolerance indicates a transient, which needs a much shorter block.
    step_factor = 0.88 * (error_ratio + 1e-30) ** (-1 / max(sizes.stages, 1))
    step_factor = jnp.where(
        error_ratio < 100, step_factor, jnp.where(jnp.isfinite(error_ratio), 0.1, 0.25)
    )
    # Limit the next block's log-growth: longer blocks fail the stability test and exhaust
    # `segments` before the loss overflows.
    max_log_growth = 0.85 * GROWTH_PER_STAGE * sizes.stages
    step_factor = jnp.where(
        log_growth * step_factor > max_log_growth, max_log_growth / log_growth, step_factor
    )
    # An exact segment that was truncated at an edge may have crossed a discontinuity.
    restarts = jnp.where(is_block, accepted, length < sizes.exact_steps)
    exact_start_step = jnp.where(restarts, step, controller.exact_start_step)
    length_after_exact = jnp.maximum(
        (step - exact_start_step) / 2, 2 * _get_min_efficient_length(sizes)
    )
    proposed_length = jnp.where(
        is_block, length * jnp.minimum(step_factor, _MAX_STEP_FACTOR), length_after_exact
    )
    use_exact_steps = is_block & (proposed_length < _get_min_efficient_length(sizes))
    return ControllerState(
        proposed_length,
        jnp.where(
            use_exact_steps, step + (step - exact_start_step) / 3, controller.next_block_step
        ),
        exact_start_step,
    )

"""Segments of the integration: exact steps or one collocation block, and their loss records."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .collocation import Tableau, get_tableau
from .losses import Term, sum_losses
from .moments import Moments, Update, UpdateRule
from .system import AbstractSystem


class StaticSizes(NamedTuple):
    """The segment limit, exact steps per segment, and stages per block (0 disables blocks)."""

    segments: int
    exact_steps: int
    stages: int


class Segment(NamedTuple):
    """Steps `start` to `start + length`. A rejected trial step has length 0."""

    start: Float[Array, "*segments"]
    length: Float[Array, "*segments"]
    is_block: Bool[Array, "*segments"]


class SegmentSolution(NamedTuple):
    """`record` holds the loss at each exact step, or a block's polynomial coefficients."""

    end: Any
    record: Float[Array, "entries losses"]


def evaluate_where(condition: Array, function: Callable[[], Any], otherwise: Any) -> Any:
    """Return `function()` where `condition`, else `otherwise`; skip the call if all are false."""

    def select_result() -> Any:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), function(), otherwise)

    return jax.lax.cond(eqxi.unvmap_any(condition), select_result, lambda: otherwise)


def get_exact_updates(update_rule: UpdateRule, segment: Segment, sizes: StaticSizes) -> Update:
    """Return an exact segment's updates, padded with zero updates that record its last loss."""
    offsets = np.arange(sizes.exact_steps + 1.0)
    updates = update_rule.get_updates(segment.start + jnp.clip(segment.length - 1, 0, offsets))
    is_active = offsets < segment.length
    return jax.tree.map(
        lambda x: jnp.where(is_active.reshape(-1, *[1] * (x.ndim - 1)), x, 0), updates
    )


def get_block_updates(
    update_rule: UpdateRule, segment: Segment, sizes: StaticSizes
) -> tuple[Update, Tableau]:
    tableau = get_tableau(sizes.stages, segment.length)
    return update_rule.get_updates(segment.start + segment.length * tableau.stages), tableau


def solve_exact_segment(
    system: AbstractSystem, start: Moments, updates: Update
) -> tuple[SegmentSolution, list[list[Term]]]:
    path, end = system.step_exactly(updates, start)
    terms = system.compute_terms(path, has_drift=updates.drift is not None)
    return SegmentSolution(end, sum_losses(terms)), terms


def solve_collocation_step(
    system: AbstractSystem,
    start: Moments,
    updates: Update,
    tableau: Tableau,
    length: Array,
    entry_count: int,
) -> tuple[SegmentSolution, list[list[Term]]]:
    path, end = system.solve_block(updates, start, tableau, length)
    terms = system.compute_terms(path, has_drift=updates.drift is not None)
    polynomial = jnp.sum(tableau.monomials[:, :, None] * sum_losses(terms)[None], axis=1)
    return SegmentSolution(
        end, jnp.pad(polynomial, ((0, entry_count - len(polynomial)), (0, 0)))
    ), terms


def read_records(
    segments: Segment, records: Float[Array, "segments entries losses"], steps: Array, stages: int
) -> tuple[Float[Array, "steps losses"], Array, Array]:
    """The losses at `steps`, with the segment index and entry index of each."""
    ends = segments.start + segments.length
    constant_steps = jax.lax.stop_gradient(steps)
    # A step on an edge belongs to the later segment, but the last edge has none.
    last_index = jnp.argmax(ends)
    index = jnp.minimum(jnp.searchsorted(ends, constant_steps, side="right"), last_index)
    start, length, is_block = (field[index] for field in segments)
    offset = jnp.where(constant_steps <= start + length, steps - start, length)
    entry = jnp.where(is_block, 0, jnp.clip(jnp.floor(offset), 0, length - 1)).astype(int)
    before, after = records[index, entry], records[index, entry + 1]
    fraction = jnp.where(is_block, 0.0, offset - entry)[:, None]
    losses = (1 - fraction) * before + fraction * after
    if stages:
        x = jnp.where(is_block, 2 * offset / jnp.maximum(length, 1) - 1, 0.0)[:, None]
        coefficients = records[:, : stages + 1][index]
        polynomial = coefficients[:, stages]
        for power in reversed(range(stages)):
            polynomial = polynomial * x + coefficients[:, power]
        losses = jnp.where(is_block[:, None], polynomial, losses)
    return losses, index, entry

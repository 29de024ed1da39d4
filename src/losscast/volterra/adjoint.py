"""The discrete adjoint: derivatives of the adaptive integration on its accepted segments.

The integrator's `while_loop` has no static trip count, so JAX cannot reverse it. Its tape holds the
state at the start of every segment. A custom JVP scans the linearized segments from those
checkpoints, and JAX transposes that scan into the adjoint.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .segments import (
    Segment,
    SegmentSolution,
)

# Unused tape rows are skipped in groups of this size.
SEGMENT_GROUP_SIZE = 16
checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)


# Maps (shared inputs, the segment's inputs, its start state, its length, is_block) to its solution.
SolveSegment = Callable[[Any, Any, Any, Array, bool], SegmentSolution]


class AdjointInputs(NamedTuple):
    """The differentiable inputs of the records. `rows` has a leading axis over the segments."""

    shared: Any
    rows: Any
    start: Any


def attach_segment_jvp(
    solve_segment: SolveSegment,
    segments: Segment,
    starts: Any,
    records: Float[Array, "segments entries losses"],
    inputs: AdjointInputs,
    *,
    has_blocks: bool,
) -> Float[Array, "segments entries losses"]:
    """Return `records`, differentiable in `inputs`. `starts` holds each segment's start state."""
    outputs = starts, records
    return _identity_with_segment_jvp(solve_segment, has_blocks, segments, outputs, inputs)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _identity_with_segment_jvp(
    solve_segment: SolveSegment,
    has_blocks: bool,
    segments: Segment,
    primal_outputs: tuple[Any, Array],
    inputs: AdjointInputs,
) -> tuple[Any, Array]:
    return primal_outputs


@_identity_with_segment_jvp.defjvp
def _compute_segment_jvp(
    solve_segment: SolveSegment, has_blocks: bool, primals: tuple, tangents: tuple
) -> tuple[Any, Any]:
    segments, _, (shared, rates, _) = primals
    shared_tangent, rate_tangents, start_tangent = tangents[2]
    # Calling the function itself gives the states their own derivatives, for higher orders.
    starts, records = _identity_with_segment_jvp(solve_segment, has_blocks, *primals)

    def linearize_segment(row: tuple, tangent: Any, *, is_block: bool) -> SegmentSolution:
        segment, start, rate, rate_tangent = row
        is_active = (segment.length > 0) & (segment.is_block == is_block)
        # Under vmap, each batch element also runs the others' branches, and must stay finite.
        length = jnp.where(is_active, segment.length, 0.0)
        output_tangent = jax.jvp(
            lambda shared, rate, start: solve_segment(shared, rate, start, length, is_block),
            (shared, rate, start),
            (shared_tangent, rate_tangent, tangent),
        )[1]
        identity_tangent = SegmentSolution(tangent, jnp.zeros(records.shape[1:]))
        return jax.tree.map(
            functools.partial(jnp.where, is_active), output_tangent, identity_tangent
        )

    # Without these checkpoints, each `cond` would store a copy of the system for every row.
    @checkpoint
    def propagate_row(tangent: Any, row: tuple) -> tuple[Any, tuple[Any, Array]]:
        solution_tangent = SegmentSolution(tangent, jnp.zeros(records.shape[1:]))
        segment = row[0]
        for is_block in (False, True) if has_blocks else (False,):
            # The checkpoint recomputes a segment in the backward pass instead of storing
            # intermediates.
            end, record = jax.lax.cond(
                eqxi.unvmap_any((segment.length > 0) & (segment.is_block == is_block)),
                checkpoint(functools.partial(linearize_segment, is_block=is_block)),
                lambda _, tangent: SegmentSolution(tangent, jnp.zeros(records.shape[1:])),
                row,
                solution_tangent.end,
            )
            solution_tangent = SegmentSolution(end, solution_tangent.record + record)
        return solution_tangent.end, (tangent, solution_tangent.record)

    @checkpoint
    def propagate_group(tangent: Any, rows: tuple) -> tuple[Any, Any]:
        skipped = jax.tree.map(
            lambda x: jnp.zeros((SEGMENT_GROUP_SIZE, *x.shape[1:])), (starts, records)
        )
        return jax.lax.cond(
            eqxi.unvmap_any(jnp.any(rows[0].length > 0)),
            lambda: jax.lax.scan(propagate_row, tangent, rows),
            lambda: (tangent, skipped),
        )

    rows = jax.tree.map(
        lambda x: x.reshape(-1, SEGMENT_GROUP_SIZE, *x.shape[1:]),
        (segments, starts, rates, rate_tangents),
    )
    _, output_tangent = jax.lax.scan(propagate_group, start_tangent, rows)
    return (starts, records), jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), output_tangent)

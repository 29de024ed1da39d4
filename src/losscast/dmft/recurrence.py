"""A scan over histories that gain a few rows at each step, and never change them.

Default reverse mode would keep a copy of every history for every step. But the final history
contains all the earlier ones, so the JVP rule here reads only that one.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .history import History, get_first_row, resize_axis

Histories = tuple[History, ...]
# The state, the histories, and the rows that are yet to be written.
Carry = tuple[Any, Histories, Histories]
# (parameters, state, histories, step, saved_results) -> (state, the histories' new rows, results).
# `saved_results` is None, or in the JVP rule the step's primal results, which it can reuse.
StepFunction = Callable[[Any, Any, Histories, jax.Array, Any], tuple[Any, Histories, Any]]


def run_recurrence(
    advance: StepFunction,
    parameters: Any,
    state: Any,
    histories: Histories,
    stage_ends: list[int],
    hidden: int,
    last_step: jax.Array | None = None,
) -> Any:
    """The results of `advance` at each step before `stage_ends[-1]`, stacked.

    Histories grow at the `stage_ends`, so that early steps do not multiply zeros. Results
    whose last axis grows with them are padded with zeros.

    A traced `last_step` ends the loop early: later results are zero, and there is no derivative.
    """
    staged_scan = _StagedScan(
        advance, list(zip([0, *stage_ends[:-1]], stage_ends, strict=True)), hidden
    )
    if last_step is not None:
        return staged_scan.scan_primals(parameters, state, histories, last_step)[0]
    return _run_recurrence((parameters, state, histories), staged_scan=staged_scan)


def scan_prefix(body: Callable, carry: Any, inputs: Any, count: jax.Array) -> tuple[Any, Any]:
    """`jax.lax.scan` over the first `count` of `inputs`. The remaining outputs are zero."""
    # With `jit`, the output shapes and the loop share one trace of `body`.
    body, length = jax.jit(body, inline=True), len(jax.tree.leaves(inputs)[0])

    def apply_body(index: jax.Array | int, carry: Any) -> tuple[Any, Any]:
        return body(carry, jax.tree.map(lambda x: x[index], inputs))

    def write_output(index: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, output = apply_body(index, state[0])
        return carry, jax.tree.map(
            lambda stacked, x: jax.lax.dynamic_update_index_in_dim(stacked, x, index, 0),
            state[1],
            output,
        )

    shapes = jax.eval_shape(apply_body, 0, carry)[1]
    outputs = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, jnp.minimum(count, length), write_output, (carry, outputs))


class _StagedScan:
    def __init__(self, advance: StepFunction, stages: list[tuple[int, int]], hidden: int) -> None:
        self.advance, self.stages, self.hidden = advance, stages, hidden

    def resize_histories(self, histories: Histories, stop: int) -> Histories:
        return tuple(history.resize_rows(get_first_row(stop, self.hidden)) for history in histories)

    def make_zero_rows(self, histories: Histories) -> Histories:
        return jax.tree.map(lambda x: jnp.zeros((self.hidden, x.shape[1])), histories)

    def scan_stage(
        self,
        body: Callable,
        carry: Carry,
        stage: tuple[int, int],
        stage_inputs: Any,
        last_step: jax.Array | None = None,
    ) -> Any:
        """One stage of `body(state, histories, step, step_input) -> (state, rows, results)`."""

        def write_then_step(carry: Carry, scan_input: tuple[jax.Array, Any]) -> tuple[Carry, Any]:
            # Writing rows is deferred to the next step: XLA copies an array that a step reads
            # and then writes. At step 0 they are zero.
            state, histories, rows = carry
            first_index = get_first_row(jnp.maximum(scan_input[0] - 1, 0), self.hidden)
            histories = jax.tree.map(functools.partial(_add_rows, first_index), histories, rows)
            state, rows, results = body(state, histories, *scan_input)
            return (state, histories, rows), results

        histories = self.resize_histories(carry[1], stage[1])
        rows = jax.tree.map(lambda new, old: resize_axis(new, old.shape[1]), carry[2], histories)
        carry, inputs = (carry[0], histories, rows), (jnp.arange(*stage), stage_inputs)
        if last_step is None:
            return jax.lax.scan(write_then_step, carry, inputs)
        return scan_prefix(write_then_step, carry, inputs, last_step + 1 - stage[0])

    def scan_primals(
        self, parameters: Any, state: Any, histories: Histories, last_step: jax.Array | None = None
    ) -> tuple[Any, list, Histories]:
        """The results, each stage's states with its results, and the final histories."""

        def body(state: Any, histories: Histories, step: jax.Array, _: None) -> tuple[Any, ...]:
            next_state, rows, results = self.advance(parameters, state, histories, step, None)
            return next_state, rows, (results, state)

        carry, results, states = (state, histories, self.make_zero_rows(histories)), [], []
        for stage in self.stages:
            carry, (result, stage_states) = self.scan_stage(body, carry, stage, None, last_step)
            results.append(result)
            states.append((stage_states, result))
        return _stack_stages(results), states, carry[1]

    def scan_tangents(
        self, stage: tuple[int, int], primals: tuple[Any, Any, Histories], tangents: Any, carry: Any
    ) -> tuple[Carry, Any]:
        """One stage of a scan that is linear in `tangents` and `carry`, which JAX can transpose."""
        parameters, states, final_histories = primals
        final_histories = self.resize_histories(final_histories, stage[1])

        # Reverse mode recomputes each step from its state, instead of storing its intermediates.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def body(
            state_tangents: Any, history_tangents: Histories, step: jax.Array, step_input: Any
        ) -> tuple[Any, ...]:
            state, saved_results = step_input
            return instantiate_zeros(
                *eqx.filter_jvp(
                    lambda parameters, state, histories: self.advance(
                        parameters, state, histories, step, saved_results
                    ),
                    (parameters, state, final_histories),
                    (tangents, state_tangents, history_tangents),
                )
            )

        return self.scan_stage(body, carry, stage, states)


@eqx.filter_custom_jvp
def _run_recurrence(inputs: tuple[Any, Any, Histories], *, staged_scan: _StagedScan) -> Any:
    return staged_scan.scan_primals(*inputs)[0]


@_run_recurrence.def_jvp
def _run_recurrence_jvp(
    primals: tuple[Any], tangents: tuple[Any], *, staged_scan: _StagedScan
) -> tuple[Any, Any]:
    (parameters, *start), (parameter_tangents, *state_tangents) = primals[0], tangents[0]
    results, states, final_histories = staged_scan.scan_primals(parameters, *start)
    state_tangents = instantiate_zeros(start, state_tangents)
    carry, result_tangents = (*state_tangents, staged_scan.make_zero_rows(start[1])), []
    for stage, stage_states in zip(staged_scan.stages, states, strict=True):
        run = eqx.filter_checkpoint(functools.partial(staged_scan.scan_tangents, stage))
        carry, stage_tangents = run(
            (parameters, stage_states, final_histories), parameter_tangents, carry
        )
        result_tangents.append(stage_tangents)
    return results, _stack_stages(result_tangents)


def _add_rows(first_index: jax.Array, history: jax.Array, rows: jax.Array) -> jax.Array:
    """Add to zero rows: its transpose is a gather, while that of a set would also zero them."""
    dimension_numbers = jax.lax.ScatterDimensionNumbers((0, 1), (), (0,))
    return jax.lax.scatter_add(
        history, first_index[None], rows, dimension_numbers, mode="promise_in_bounds"
    )


@jax.custom_jvp
def reuse_primal(computed: jax.Array, saved_results: jax.Array) -> jax.Array:
    """Return `saved_results` with the tangent of `computed`, whose equal primal is dead code."""
    return saved_results


reuse_primal.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def instantiate_zeros(primals: Any, tangents: Any) -> Any:
    """Replace Equinox's None leaves of `tangents` with zeros."""
    return jax.tree.map(lambda x, dx: jnp.zeros_like(x) if dx is None else dx, primals, tangents)


def _stack_stages(stages: list[Any]) -> Any:
    def concatenate_parts(*parts: jax.Array) -> jax.Array:
        if parts[0].ndim > 1:
            parts = tuple(resize_axis(part, parts[-1].shape[-1]) for part in parts)
        return jnp.concatenate(parts)

    return jax.tree.map(concatenate_parts, *stages)

"""A loop with traced bounds that supports every JAX transformation."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array

_NESTING_DEPTH = 3
SHORT_LOOP_MAX_STEPS = 128**_NESTING_DEPTH
MAX_STEPS = 1024**_NESTING_DEPTH


def run_bounded_loop[Tree](
    body: Callable[[Array, Tree], Tree], state: Tree, start: Array, stop: Array, max_steps: int
) -> Tree:
    """Run `fori_loop(start, stop, body, state)` with traced bounds, at most `max_steps` apart.

    Reverse mode stores O(`max_steps` ** (1/3)) checkpoints, and recomputes the other states.
    """
    # A custom derivative needs the closure of `body`, such as an Optax rate, as explicit arguments.
    converted = eqx.filter_closure_convert(body, start, state)
    return _run_differentiable_loop(
        converted, state, start, stop, width=round(max_steps ** (1 / _NESTING_DEPTH))
    )


def _run_loop(body: Any, state: Any, start: Array, stop: Array) -> Any:
    return jax.lax.fori_loop(start, stop, lambda step, state: body(step, state), state)


def _run_checkpointed_loop(body: Any, state: Any, start: Array, stop: Array, *, width: int) -> Any:
    """Run a checkpointed loop, which is fast in reverse mode and has no forward mode."""
    return eqxi.while_loop(
        lambda carry: carry[0] < stop,
        lambda carry: (carry[0] + 1, body(*carry)),
        (start, state),
        kind="checkpointed",
        checkpoints=_NESTING_DEPTH * width,
    )[1]


def _run_nested_scans(body: Any, state: Any, start: Array, stop: Array, *, width: int) -> Any:
    """Run nested scans. They have every derivative, but in reverse mode each `cond` copies data."""
    # Under vmap, a `cond` skips work only if all members share its predicate.
    max_step_count = eqxi.unvmap_max(stop - start)

    def run_level(level: int, offset: Array, state: Any) -> Any:
        if level == 0:
            new_state = body(start + offset, state)
            is_active = start + offset < stop
            return jax.tree.map(lambda new, old: jnp.where(is_active, new, old), new_state, state)

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def run_block(state: Any, offset: Array) -> tuple[Any, None]:
            run = functools.partial(run_level, level - 1, offset)
            return jax.lax.cond(offset < max_step_count, run, lambda state: state, state), None

        return jax.lax.scan(run_block, state, offset + jnp.arange(width) * width ** (level - 1))[0]

    run_checkpointed = jax.checkpoint(run_level, static_argnums=0)  # pyright: ignore[reportPrivateImportUsage]
    return run_checkpointed(_NESTING_DEPTH, jnp.asarray(0), state)


@eqx.filter_custom_jvp
def _run_differentiable_loop(
    body: Any, state: Any, start: Array, stop: Array, *, width: int
) -> Any:
    return _run_loop(body, state, start, stop)


@_run_differentiable_loop.def_jvp
def _run_differentiable_loop_jvp(primals: Any, tangents: Any, *, width: int) -> Any:
    leaves, structure = jax.tree.flatten(primals)
    leaf_tangents = {i: x for i, x in enumerate(structure.flatten_up_to(tangents)) if x is not None}
    inputs = {i: leaves[i] for i in leaf_tangents}

    def evaluate_loop(loop: Callable[..., Any], inputs: dict[int, Array]) -> Any:
        arguments = structure.unflatten(inputs.get(i, leaf) for i, leaf in enumerate(leaves))
        return eqx.filter(loop(*arguments), eqx.is_inexact_array)

    def push_forward(loop: Callable[..., Any], pair: Any, combine: Callable[..., Array]) -> Any:
        derivative = jax.jvp(functools.partial(evaluate_loop, loop), (inputs,), (pair[0],))[1]
        return _add_false_dependency((pair[0], jax.tree.map(combine, pair[1], derivative)))

    def pull_back(_: Any, pair: Any) -> Any:
        loop = functools.partial(_run_checkpointed_loop, width=width)
        (derivative,) = jax.vjp(functools.partial(evaluate_loop, loop), inputs)[1](pair[1])
        return jax.tree.map(jnp.add, pair[0], derivative), pair[1]

    # A custom solve is JAX's public way to define the transpose of a linear map. This one
    # solves (x, y - J x) = (leaf_tangents, 0), and only second derivatives call its matvec.
    final_state = _run_differentiable_loop(*primals, width=width)
    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(final_state, eqx.is_inexact_array))
    return final_state, jax.lax.custom_linear_solve(
        lambda pair: push_forward(
            functools.partial(_run_nested_scans, width=width), pair, jnp.subtract
        ),
        _add_false_dependency((leaf_tangents, zeros)),
        lambda _, pair: push_forward(_run_loop, pair, jnp.add),
        pull_back,
    )[1]


def _add_false_dependency[Tree](tree: Tree) -> Tree:
    """Make each leaf formally depend on all others: JAX cannot transpose a solve of a constant."""
    zero = jnp.where(False, sum(jnp.sum(leaf) for leaf in jax.tree.leaves(tree)), 0.0)
    return jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), tree)

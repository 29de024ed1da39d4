"""An optimizer's evaluation point as a moving average of its weights, which DMFT supports."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.validation import Check, Scalar
from .parts import OptimizerParts
from .rates import Table
from .rules import Averaged, Optax, Optimizer, State

_UNSUPPORTED_MESSAGE = (
    "Mean-field theory needs an `optimizer` that reports the weights it trains, or a moving "
    "average of them, as lc.Averaged, optax.lookahead and the schedule-free optimizers do without "
    "lc.Langevin. Use lc.simulate to run this one."
)


class _EvaluationAverage(Averaged):
    """`decay` is a table, with NaN wherever no decay reproduces the evaluation point."""

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield jnp.isfinite(self.decay.values), _UNSUPPORTED_MESSAGE  # pyright: ignore[reportAttributeAccessIssue, reportFunctionMemberAccess]


def average_to_evaluation_point(
    optimizer: Optimizer, shape: tuple[int, ...], horizon: int
) -> Optimizer:
    """Wrap the update rule in `optimizer` in the average that equals its evaluation point.

    Schedule-free optimizers report such an average. So does lookahead, with a decay of 0 at each
    synchronization and of 1 between them.
    """
    parts = OptimizerParts(optimizer)
    rule = parts.rule
    if isinstance(rule, Optax):
        rule.require_no_objective(shape)
    if rule.reports_weights(shape):
        return optimizer
    if parts.thermal or not isinstance(rule, Optax):
        raise ValueError(_UNSUPPORTED_MESSAGE)
    averaged = _EvaluationAverage(rule, Table(_measure_decays(rule, shape, horizon)))
    return jax.tree.map(
        lambda node: averaged if node is rule else node, optimizer, is_leaf=lambda x: x is rule
    )


def _measure_decays(rule: Optimizer, shape: tuple[int, ...], horizon: int) -> Array:
    """Run `rule` on random gradients, and solve for the decay of each of `horizon` updates."""

    def measure_decay(state: State, key: Array) -> tuple[State, Any]:
        updated = rule.update(state, jax.random.normal(key, shape), 0)
        previous_offset, next_offset = (
            rule.report(state) - updated[0],
            rule.report(updated) - updated[0],
        )
        squared_norm = jnp.vdot(previous_offset, previous_offset)
        decay = jnp.vdot(previous_offset, next_offset) / jnp.where(
            squared_norm > 0, squared_norm, 1.0
        )
        # The tolerance allows for an Optax state in float32.
        tolerance = 1e-5 * (jnp.abs(previous_offset) + jnp.abs(updated[0])).max()
        return updated, jnp.where(
            jnp.abs(next_offset - decay * previous_offset).max() <= tolerance, decay, jnp.nan
        )

    keys = jax.random.split(jax.random.key(0), horizon + 1)
    return jax.lax.scan(measure_decay, rule.init(jnp.zeros(shape)), keys)[1]

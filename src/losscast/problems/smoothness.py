"""Detection of discontinuities that invalidate autodiff through a `TeacherStudent`'s training.

If a gradient is discontinuous, as for the hinge loss, a change of any parameter moves some samples
across the discontinuity. That has a first-order effect on every mean, which autodiff omits.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core.validation import Check
from .teacher_student import TeacherStudent

_REASON = "so autodiff would omit the samples that cross the jump"
_SUGGESTION = "or take finite differences with one `key`"


def check_smoothness(problem: TeacherStudent) -> Iterator[Check]:
    """Yield checks that the loss, its derivative and the regularizer's gradient are continuous."""
    if problem.named_loss == "hinge":
        yield (
            False,
            f'The derivative of `loss` "hinge" jumps, {_REASON}. Use "logistic", {_SUGGESTION}.',
        )
    if problem.custom_loss is not None or problem.activation is not None:
        yield (
            _is_loss_continuous(problem),
            f"The derivative of `loss` or of `activation` jumps, {_REASON}. Smooth it, as "
            f"softplus does for relu, {_SUGGESTION}.",
        )
    if problem.regularizer is not None:
        direction = np.random.default_rng(0).normal(size=problem.weight_shape())
        direction /= np.sqrt(direction.shape[-1])
        yield (
            _is_continuous(lambda x: problem.penalty_gradient(x * direction), _make_grid(1024)),
            f"The gradient of `regularizer` jumps, {_REASON}. Smooth it, as sqrt(w^2 + c) does "
            f"for abs(w), {_SUGGESTION}.",
        )


def _is_loss_continuous(problem: TeacherStudent) -> Bool[Array, ""]:
    def evaluate_loss_and_gradient(fields: Array, label: Array) -> Array:
        return jnp.append(problem.slopes(fields, label), problem.losses(fields, label))

    fields, grid = np.linspace(1, 0.6, problem.hidden), _make_grid(8192)
    is_continuous = jnp.asarray(True)
    for sign in (-1, 1):
        is_continuous &= _is_continuous(
            lambda x, y=0.7 * sign: evaluate_loss_and_gradient(x * fields, jnp.array(y)), grid
        )
        # A discontinuity at label 0 has no effect: no parameter changes a label's sign.
        is_continuous &= _is_continuous(
            lambda y: evaluate_loss_and_gradient(jnp.array(0.3 * fields), y), sign * grid[grid > 0]
        )
    return is_continuous


def _make_grid(point_count: int) -> np.ndarray:
    """Return a grid from -100 to 100, with uniform relative spacing down to 0.01."""
    return 0.01 * np.sinh(np.linspace(-9.9, 9.9, point_count))


def _is_continuous(function: Callable[[Array], Array], grid: np.ndarray) -> Bool[Array, ""]:
    """Return whether the derivatives of `function` bound its change on each interval of `grid`."""

    def has_discontinuity(endpoints: Array) -> Array:
        values, derivatives = jax.vmap(lambda x: jax.jvp(function, (x,), (jnp.ones(()),)))(
            endpoints
        )
        linear_increments = derivatives * (endpoints[1] - endpoints[0])
        defect = jnp.abs(values[1] - values[0] - linear_increments.mean(0))
        return (
            defect > (2 * jnp.abs(linear_increments) + 1e-6 * jnp.abs(values) + 1e-9).sum(0)
        ).any()

    return ~jax.lax.map(has_discontinuity, jnp.stack([grid[:-1], grid[1:]], axis=1)).any()

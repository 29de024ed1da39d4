"""Validation and tabulation of rates: numbers, `Schedule`s, or arbitrary callables of the step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Check, Scalar, as_real_array, require_arguments, require_scalar
from .schedules import Schedule

Rate = Scalar | Schedule | Callable[[Any], Any]


class Table(Schedule):
    """A callable's value at every step. It may be discontinuous, so solvers take exact steps."""

    values: Float[Array, " steps"]

    def __call__(self, step: Any) -> Array:
        return jnp.take(self.values, jnp.asarray(step).astype(int), mode="clip")


def require_rate(rate: Rate, name: str) -> None:
    if not callable(rate):
        require_scalar(rate, name, "For a value at each step, pass `lambda step: values[step]`. ")
    elif not isinstance(rate, Schedule):
        require_arguments(rate, name, "step")


def check_rate(
    rate: Rate, name: str, horizon: Scalar, predicate: Callable[[Any], Any], requirement: str
) -> Iterator[Check]:
    """Yield the checks that `rate` satisfies `predicate` for the first `horizon` updates."""
    values = rate
    if callable(rate):
        if isinstance(rate, Schedule):
            yield from rate.checks()
        values = jax.vmap(rate)(_get_validation_steps(rate, horizon))
    yield (
        predicate(values),
        f"`{name}` must be {requirement}{' at every step' if callable(rate) else ''}.",
    )


def _get_validation_steps(rate: Callable[[Any], Any], horizon: Scalar) -> Array:
    last = jnp.maximum(jnp.ceil(horizon) - 1, 0)
    if isinstance(rate, Table):
        return jnp.minimum(jnp.arange(rate.values.size), last)
    fractions = np.linspace(0, 1, 17)
    steps = jnp.round(jnp.concatenate([fractions * last, last**fractions]))
    if not isinstance(rate, Schedule):
        return jnp.minimum(steps, last).astype(int)
    breakpoints = jnp.ceil(rate.breakpoints())
    return jnp.clip(jnp.concatenate([steps, breakpoints, breakpoints - 1]), 0, last)


def find_schedules(tree: Any) -> list[Callable[[Any], Any]]:
    """Return the schedules and other callables among the rates of an optimizer or a batch."""
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=callable) if callable(leaf)]


def has_untabulated_callable(tree: Any) -> bool:
    return any(not isinstance(rate, Schedule) for rate in find_schedules(tree))


def tabulate_callables[Tree](tree: Tree, length: int, step_count: int) -> Tree:
    """Replace each callable in `tree` that is not a `Schedule` with a `Table` of `length` steps.

    Only the first `step_count` entries are evaluated; the last of them pads the table. A table is
    an array, so a new callable reuses the compiled code, and gradients reach its captured values.
    """

    def tabulate(rate: Any) -> Any:
        if not callable(rate) or isinstance(rate, Schedule):
            return rate
        values = as_real_array(_evaluate_callable(rate, length, step_count), "a schedule's values")
        if values.shape != (length,):
            raise ValueError(f"A schedule must return one number, not shape {values.shape[1:]}.")
        return Table(values)

    return jax.tree.map(tabulate, tree, is_leaf=callable)


def _evaluate_callable(function: Callable[[Any], Any], length: int, step_count: int) -> Any:
    steps = jnp.minimum(jnp.arange(length), step_count - 1)
    # Floats do not overflow in `step**4`, but only integers index an array.
    for dtype in (float, int):
        with contextlib.suppress(TypeError, IndexError):
            return jax.vmap(function)(steps.astype(dtype))
    try:
        # Untraceable Python: `if step < 100`, `math.cos`, or a list.
        values = [function(step) for step in range(step_count)]
    except IndexError as error:
        raise ValueError(
            f"A schedule must have a value at each of {step_count:,} `steps`. Extend it; or, if "
            "`steps` is traced, index a JAX array."
        ) from error
    return values + values[-1:] * (length - step_count)

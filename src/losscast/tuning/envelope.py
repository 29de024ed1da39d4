"""Derivatives of a minimum, without differentiating the search that found it."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.masking import with_nan_gradient

Objective = Callable[[Array], Float[Array, ""]]


def attach_envelope_derivative(
    objective: Objective, point: Array, value: Array, converged: Bool[Array, ""]
) -> tuple[Array, Array]:
    """Return a minimum's `point` and `value`, differentiable in the leaves of `objective`.

    By the envelope theorem, the derivative of `value` is the partial derivative at a fixed `point`.
    That of `point` would need a Hessian, and is NaN; so is that of `value` unless `converged`.
    """
    point = with_nan_gradient(point, objective)
    return point, with_nan_gradient(
        _attach_value_jvp(objective, point, value), objective, ~converged
    )


@eqx.filter_custom_jvp
def _attach_value_jvp(objective: Objective, point: Array, value: Array) -> Array:
    return value


@_attach_value_jvp.def_jvp
def _compute_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    objective, point, _ = primals
    tangent = eqx.filter_jvp(lambda objective: objective(point), (objective,), tangents[:1])[1]
    value = _attach_value_jvp(*primals)
    return value, jnp.zeros_like(value) if tangent is None else tangent

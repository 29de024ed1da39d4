"""Masking that isolates a failed `vmap` member from the other members and their gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .validation import Check, all_checks_pass


def clip_negative_rounding(value: Array) -> Array:
    """Clip negative rounding errors in `value` to 0, with a straight-through derivative."""
    return value - jax.lax.stop_gradient(jnp.minimum(value, 0.0))


def call_with_validation[Tree](
    function: Callable[[Tree], Any], inputs: Tree, checks: Iterable[Check]
) -> Any:
    """Return `function(inputs)`, with NaN in every leaf if one of `checks` fails."""
    valid = all_checks_pass(checks)
    values = function(replace_invalid_inputs(inputs, valid))
    return jax.tree.map(lambda value: mask_failed_values(value, valid, jnp.nan, inputs), values)


def replace_invalid_inputs[Tree](tree: Tree, valid: Bool[Array, ""]) -> Tree:
    """Replace every leaf of `tree` with 1.0 unless `valid`.

    Loops then terminate, and the cotangents of `tree` stay finite.
    """
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, 1.0), tree)


def replace_invalid_floats[Tree](tree: Tree, valid: Bool[Array, ""]) -> Tree:
    """Apply `replace_invalid_inputs` to the inexact arrays of `tree`, keeping static sizes."""
    floats, static = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(replace_invalid_inputs(floats, valid), static)


def stop_array_gradients[Tree](tree: Tree) -> Tree:
    """Apply `stop_gradient` to the arrays of `tree`, keeping functions and static sizes."""
    arrays, static = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), static)


def with_nan_gradient[Tree](values: Tree, inputs: Any, where: Any = True) -> Tree:
    """Return `values`, with a NaN derivative with respect to `inputs` where `where` is true.

    Use this where autodiff would return an incorrect value or a spurious 0.
    """
    floats, is_exact = eqx.filter(inputs, eqx.is_inexact_array), jnp.logical_not(where)
    return jax.tree.map(
        lambda x: mask_failed_values(x, is_exact, jax.lax.stop_gradient(x), floats), values
    )


def mask_failed_values(value: Array, is_ok: Array, fill_value: Any, inputs: Any) -> Array:
    """Return `value` where `is_ok`, else `fill_value` with a NaN derivative in all of `inputs`.

    `where(is_ok, value, nan)` would give a spurious gradient of 0, and multiplying by NaN would
    propagate NaN to gradients that do not use the failed entries. Here only a nonzero tangent or
    cotangent becomes NaN.
    """
    # The exponential propagates the NaN to derivatives of every order.
    token = jnp.where(is_ok, 0.0, jnp.exp(make_dependency_token(inputs)))
    return jnp.where(is_ok, value, fill_value + _nan_if_nonzero_tangent(token))


def make_dependency_token(inputs: Any) -> Array:
    """Return a scalar 0 that has a nonzero derivative with respect to every leaf of `inputs`."""
    leaf_tokens = [jnp.sum(_zero_with_tangent(leaf)) for leaf in jax.tree.leaves(inputs)]
    # Unequal weights prevent the tangents of two inputs from cancelling.
    terms = [(token.real + 2 * token.imag) / (i + jnp.pi) for i, token in enumerate(leaf_tokens)]
    return sum(terms, jnp.zeros(()))


def _make_batched_zeros(value: Array) -> Array:
    # Unlike `zeros_like`, the result is batched with `value`, like the tangent of a custom rule.
    return jnp.where(jnp.isnan(value), 0, jnp.zeros_like(value))


@jax.custom_jvp
def _zero_with_tangent(value: Array) -> Array:
    """Return zeros with the tangent of `value`, even if `value` is NaN or inf."""
    return _make_batched_zeros(value)


_zero_with_tangent.defjvp(lambda primals, tangents: (_zero_with_tangent(*primals), tangents[0]))


@jax.custom_jvp
def _nan_if_nonzero_tangent(value: Array) -> Array:
    """Return zeros whose tangent is NaN wherever the tangent of `value` is nonzero."""
    return _make_batched_zeros(value)


@_nan_if_nonzero_tangent.defjvp
def _nan_if_nonzero_tangent_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # A custom solve is JAX's public way to declare a map linear and its own transpose.
    nan_tangent = jax.lax.custom_linear_solve(
        lambda x: x, tangents[0], lambda _, x: jnp.where(x == 0, x, jnp.nan), symmetric=True
    )
    return _nan_if_nonzero_tangent(*primals), nan_tangent

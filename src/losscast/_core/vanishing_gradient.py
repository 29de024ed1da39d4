"""A NaN gradient, instead of 0, for a function of an infinite loss that is flat at infinity.

In reverse mode, `log(loss)` and `1 / loss` give an infinite loss the cotangent 0, as an unused one
has. Unused entries must not propagate NaN, since they share inputs with the other steps and the
other members of a `vmap`. But if every cotangent of a result is 0, no such entry is in use either,
and the infinite entries can propagate NaN.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from .validation import is_traced


def flag_vanishing_gradient[Tree](result: Tree) -> Tree:
    """Return `result`. If all its cotangents are 0, those of its infinite entries become NaN.

    `mask_failed_values` then propagates that NaN to every input.
    """
    if not is_traced(result):
        return result
    arrays, static = eqx.partition(result, lambda x: eqx.is_inexact_array(x) and is_traced(x))
    values, structure = jax.tree.flatten(arrays)
    flagged = _identity.bind(*values, *map(jnp.isinf, values))
    return eqx.combine(structure.unflatten(flagged), static)


def _get_values(*operands: Any) -> list[Any]:
    """The operands are the values, followed by a mask of the infinite entries of each."""
    return list(operands[: len(operands) // 2])


def _compute_jvp(operands: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    tangents, masks = _get_values(*tangents), operands[len(operands) // 2 :]
    indices = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    flagged = _identity.bind(*(tangents[i] for i in indices), *(masks[i] for i in indices))
    for index, tangent in zip(indices, flagged, strict=True):
        tangents[index] = tangent
    return _identity.bind(*operands), tangents


def _transpose_cotangents(cotangents: list[Any], *operands: Any) -> list[Any]:
    masks = operands[len(cotangents) :]
    instantiated = [x for x in cotangents if not isinstance(x, ad.Zero)]
    all_zero = jnp.array([jnp.all(x == 0) for x in instantiated]).all()
    return [
        None
        if isinstance(cotangent, ad.Zero) or not ad.is_undefined_primal(value)
        else jnp.where(all_zero & mask, jnp.nan, cotangent)
        for cotangent, value, mask in zip(cotangents, _get_values(*operands), masks, strict=True)
    ] + [None] * len(masks)


def _batch_operands(operands: Any, axes: Any) -> tuple[list[Array], list[int | None]]:
    # A `vmap` inside `grad` enlarges the result, so the transpose rule receives all members.
    # That requires a primitive: a custom rule would be mapped over the members.
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands, axes, value_count = list(operands), list(axes), len(operands) // 2
    for value, mask in zip(range(value_count), range(value_count, 2 * value_count), strict=True):
        if axes[value] is not None or axes[mask] is not None:
            for i in (value, mask):
                operands[i], axes[i] = batching.bdim_at_front(operands[i], axes[i], size), 0
    return _identity.bind(*operands), axes[:value_count]


_identity = Primitive("flag_vanishing_gradient")
_identity.multiple_results = True
_identity.def_impl(_get_values)
_identity.def_abstract_eval(_get_values)
mlir.register_lowering(_identity, lambda _, *operands: _get_values(*operands))
ad.primitive_jvps[_identity] = _compute_jvp
ad.primitive_transposes[_identity] = _transpose_cotangents
batching.primitive_batchers[_identity] = _batch_operands

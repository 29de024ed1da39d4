"""The float type in which a run trains. Instances are drawn, and losses measured, in float64."""

import contextlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

# A weight saturates at this limit, and its run's loss is inf from then on. A true overflow
# would turn the gradients of earlier steps into NaN.
_OVERFLOW_LIMITS = {np.dtype(np.float64): 1e100, np.dtype(np.float32): 1e12}


def as_dtype(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(dtype) in _OVERFLOW_LIMITS:
            return np.dtype(dtype)
    raise ValueError(f'`dtype` must be "float64" or "float32", not {dtype!r:.60}.')


def cast_floats[Tree](tree: Tree, dtype: Any) -> Tree:
    """Cast the float arrays of `tree` to `dtype`."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def clamp_overflow(old: Array, new: Array) -> Array:
    """Return the `new` weights, clamped to the overflow limit. A saturated weight stays fixed."""
    limit = _OVERFLOW_LIMITS[old.dtype]
    return jnp.where(jnp.abs(old) < limit, jnp.clip(new, -limit, limit).astype(old.dtype), old)


def is_bounded(weights: Array) -> Bool[Array, ""]:
    return (jnp.abs(weights) < _OVERFLOW_LIMITS[weights.dtype]).all()


def match_dtypes[Tree](old: Tree, new: Tree) -> Tree:
    """Cast `new` to the dtypes of `old`: float64 rates would promote the buffers they multiply."""
    return jax.tree.map(lambda before, after: cast_floats(after, jnp.result_type(before)), old, new)

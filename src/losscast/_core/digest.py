"""A digest of numbers, strings and arrays that is the same in every process.

Stores hold the digest of their grid, so its definition is part of their format.
"""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_numpy(value: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def compute_digest(value: Any) -> str:
    return hashlib.sha256(_serialize(value).encode()).hexdigest()


def _serialize(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(_serialize, value))})"
    if hasattr(value, "__array__") and not isinstance(value, str | int | float):
        array = as_numpy(value)
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    return repr(value)

"""Conversion of user input to arrays, and argument validation.

Constructors validate shapes and types. Values may be traced, so their conditions are `Check`s.
A failed `Check` raises ValueError in an eager call, and gives the status INVALID otherwise.
"""

import inspect
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

# A Python number, a NumPy or JAX scalar, or a tracer.
Scalar = Any
# A condition that must be true elementwise, and the error message if it is false.
Check = tuple[Any, str]

# The upper bound on a size or a scale. Solvers multiply several, and the product must not overflow.
MAX_MAGNITUDE = 1e60


def require_x64() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(
            "losscast needs float64. Add this line at the start of your program:\n"
            '    jax.config.update("jax_enable_x64", True)'
        )


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_static_zero(value: Any) -> bool:
    """Return whether `value` is None or the default integer 0, whose terms solvers omit.

    A float 0.0 keeps its terms, so that it shares compiled code with every other float.
    """
    return value is None or (isinstance(value, int) and value == 0)


def as_real_array(value: Any, name: str) -> Any:
    """Convert `value` to a float array. Host input stays in NumPy, hence concrete under `jit`."""
    if isinstance(value, jax.Array) and not jnp.iscomplexobj(value):
        return value if value.dtype == float and not value.weak_type else jnp.asarray(value, float)
    try:
        if value is None or isinstance(value, str) or (not is_traced(value) and _is_complex(value)):
            raise TypeError
        return jnp.asarray(value, float) if is_traced(value) else np.asarray(value, np.float64)
    except (TypeError, ValueError, OverflowError):  # fmt: skip
        raise ValueError(f"`{name}` must hold real numbers, not {value!r:.60}.") from None


def _is_complex(value: Any) -> bool:
    return not isinstance(value, int | float) and np.iscomplexobj(value)


def as_nonempty_array(value: Any, name: str, example: str) -> Any:
    """Apply `as_real_array`, and raise ValueError if the result is empty."""
    array = as_real_array(value, name)
    if array.size == 0:
        raise ValueError(f"`{name}` is empty: give {example}.")
    return array


def require_broadcast(**arrays: Any) -> None:
    shapes = [np.shape(array) for array in arrays.values()]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        names = " and ".join(f"`{name}`" for name in arrays)
        raise ValueError(f"{names} must have shapes that broadcast, not {shapes}.") from None


def require_scalar(value: Any, name: str, hint: str = "") -> None:
    if callable(value):
        raise ValueError(f"`{name}` must be one number here, not a schedule or a function.")
    shape = as_real_array(value, name).shape
    if shape != ():
        raise ValueError(
            f"`{name}` must be one number, but has shape {shape}. {hint}Use jax.vmap for many."
        )


def require_numbers(**values: Any) -> None:
    """Apply `require_scalar` to each of the `values` that is not None."""
    for name, value in values.items():
        if value is not None:
            require_scalar(value, name)


def require_flags(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"`{name}` must be True or False, not {value!r:.60}.")


def require_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        choice_list = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"`{name}` must be one of {choice_list}, not {value!r:.60}.")


def require_arguments(function: Any, name: str, *arguments: str) -> None:
    """Raise ValueError unless `function` can be called with exactly these `arguments`."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # fmt: skip
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ValueError(
            f"`{name}` must be a function of ({', '.join(arguments)}), not of "
            f"({', '.join(signature.parameters)}). If it is a factory, pass its return value."
        ) from None


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`path` must be a file's path, not {path!r:.60}.")
    return Path(path)


def require_key(key: Any) -> None:
    try:
        is_single_key = jax.random.key_data(key).ndim == 1
    except TypeError:
        is_single_key = False
    if not is_single_key:
        raise ValueError(f"`key` must be one key, such as jax.random.key(0), not {key!r:.60}.")


def as_static_size(
    value: Any, name: str, *, minimum: int = 1, maximum: float = MAX_MAGNITUDE
) -> int:
    """Convert `value` to an array size: a concrete integer from `minimum` to `maximum`."""
    if is_traced(value):
        raise ValueError(f"`{name}` sets the size of an array here, so it cannot be traced.")
    require_scalar(value, name)
    if not (minimum <= float(value) <= maximum and value == int(value)):
        raise ValueError(
            f"`{name}` must be an integer from {minimum} to {maximum:g} here; got {float(value):g}."
        )
    return int(value)


def as_arrays[Tree](tree: Tree) -> Tree:
    """Convert every leaf to a float array, so that a new value reuses the compiled code."""
    return jax.tree.map(lambda leaf: as_real_array(leaf, "every parameter"), tree)


def check_positive(value: Any, name: str) -> Check:
    return (value > 0) & (
        value <= MAX_MAGNITUDE
    ), f"`{name}` must be positive, and at most {MAX_MAGNITUDE:g}."


def check_nonnegative(value: Any, name: str) -> Check:
    return check_range(value, name, 0, MAX_MAGNITUDE)


def check_at_least_one(value: Any, name: str) -> Check:
    return check_range(value, name, 1, MAX_MAGNITUDE)


def check_magnitude(value: Any, name: str) -> Check:
    return abs(
        value
    ) <= MAX_MAGNITUDE, f"`{name}` must be finite, and at most {MAX_MAGNITUDE:g} in magnitude."


def check_range(value: Any, name: str, minimum: float, maximum: float) -> Check:
    return (value >= minimum) & (
        value <= maximum
    ), f"`{name}` must be between {minimum:g} and {maximum:g}."


def check_finite(value: Any, name: str) -> Check:
    return abs(value) < math.inf, f"`{name}` must be finite: it contains NaN or inf."


def all_checks_pass(checks: Iterable[Check]) -> Bool[Array, ""]:
    valid = jnp.asarray(True)
    for condition, _ in checks:
        valid &= jnp.all(condition)
    return valid


def raise_on_failed_check(checks: Iterable[Check]) -> None:
    """Raise ValueError for the first concrete check that fails."""
    for condition, message in checks:
        if not is_traced(condition) and not np.all(np.asarray(condition)):
            raise ValueError(message)

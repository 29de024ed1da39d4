"""Check that a trace computes with integer axes exactly as Python would.

Traced as floats, integers are rounded above 2^53. Traced as integers, they overflow at 2^63.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

# Larger than any machine integer. It keeps the bound of a power from growing without limit.
_MAX_BOUND = 2**128


class TracedInteger(NamedTuple):
    """A value that is an integer in Python. `is_emulated` if it comes from an axis of floats."""

    bound: int
    is_emulated: bool


def _bound_bitwise(*bounds: int) -> int:
    return 2 ** max(bounds).bit_length() - 1


# For each operation that maps integers to integers, a bound on the magnitude of its result.
_BOUNDS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "sub"), lambda a, b: a + b),
    **dict.fromkeys(("neg", "abs", "convert_element_type", "floor_divide"), lambda a, *_: a),
    **dict.fromkeys(("max", "min", "divmod"), max),
    **dict.fromkeys(("and", "or", "xor"), _bound_bitwise),
    **dict.fromkeys(("rem", "remainder"), lambda _, b: b),
    **dict.fromkeys(("pow", "integer_pow"), lambda a, b: a ** min(b, 128)),
    "mul": lambda a, b: a * b,
    "square": lambda a: a * a,
    "shift_left": lambda a, b: a << min(b, 128),
}
# Operations that expose the last digits. Others only pass on a relative error of 1e-16.
_EXACT_OPERATIONS = {"rem", "remainder", "floor_divide", "divmod", "sub", "eq", "ne"}


def get_integer_limits() -> tuple[int, int]:
    """Return the largest magnitudes that JAX's default float and integer types hold exactly."""
    float_type, integer_type = map(jax.dtypes.canonicalize_dtype, (float, int))
    return 2 ** (np.finfo(float_type).nmant + 1), np.iinfo(integer_type).max


def has_exact_integers(jaxpr: Any, inputs: Sequence[TracedInteger | None]) -> bool:
    """Propagate the bounds of `inputs`, and return whether no result is rounded or overflows."""
    max_float, max_integer = get_integer_limits()
    known_bounds = {x: integer for x, integer in zip(jaxpr.invars, inputs, strict=True) if integer}
    if not known_bounds:
        return True
    if any(x.aval.dtype.kind != "f" and known_bounds[x].bound > max_integer for x in known_bounds):
        return False

    def get_bound(atom: Any) -> TracedInteger | None:
        if not isinstance(atom, Literal):
            return known_bounds.get(atom)
        is_real = np.ndim(atom.val) == 0 and np.asarray(atom.val).dtype.kind in "iuf"
        is_integer = is_real and math.isfinite(atom.val) and atom.val == int(atom.val)
        return TracedInteger(abs(int(atom.val)), False) if is_integer else None

    for equation in jaxpr.eqns:
        operands = [x for x in map(get_bound, equation.invars) if x]
        if not operands or len(operands) < len(equation.invars):
            continue
        name = (
            equation.params.get("name", "")
            if equation.primitive.name == "jit"
            else equation.primitive.name
        )
        bounds, is_emulated = [x.bound for x in operands], any(x.is_emulated for x in operands)
        kind = getattr(equation.outvars[0].aval.dtype, "kind", "") if equation.outvars else ""
        is_cast = name == "convert_element_type"
        is_rounded = is_emulated and max(bounds) > max_float
        if is_rounded and (name in _EXACT_OPERATIONS or (is_cast and kind != "f")):
            return False
        if name == "integer_pow":
            bounds.append(equation.params["y"])
        # A float result of true integers is a float in Python too.
        if name in _BOUNDS and min(bounds) >= 0 and (kind == "i" or is_emulated or is_cast):
            bound = min(_BOUNDS[name](*bounds), _MAX_BOUND)
            if kind == "i" and bound > max_integer:
                return False
            known_bounds |= dict.fromkeys(
                equation.outvars, TracedInteger(bound, is_emulated and kind == "f")
            )
    # Above `max_integer`, a result is stored as a float in any case.
    outputs = filter(None, map(get_bound, jaxpr.outvars))
    if any(x.is_emulated and max_float < x.bound <= max_integer for x in outputs):
        return False
    return not (any(x and x.is_emulated for x in inputs) and _has_float_seed(jaxpr))


def _has_float_seed(jaxpr: Any) -> bool:
    """JAX traces `key(1.0)`, and rejects it only when it compiles."""
    return any(
        (equation.primitive.name == "random_seed" and equation.invars[0].aval.dtype.kind == "f")
        or any(map(_has_float_seed, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )

"""Static analysis of whether a function is linear, elementwise, and identical for all weights.

Sampling inputs would miss a rule that clips only huge gradients, or only after some step. The
analysis reads the jaxpr, so its result holds for every input, step and hyperparameter value.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal


class _Dependence(enum.IntEnum):
    """How a value depends on the weight-shaped arguments. A CONSTANT is equal for all weights."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    NONLINEAR = 3


_ZERO, _CONSTANT, _LINEAR, _NONLINEAR = _Dependence
# Primitives that are linear in all of their operands together.
_ADDITIVE = {"add", "add_any", "sub", "neg", "copy", "convert_element_type", "stop_gradient"}
_ADDITIVE |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "reduce_sum"}
_ADDITIVE |= {"concatenate", "split", "stack", "unstack"}
_BILINEAR = {"mul", "dot_general"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}


def is_elementwise_linear(function: Callable[..., Any], constants: Any, array_count: int) -> bool:
    """Return whether `function(constants, *arrays)` is linear and elementwise in the arrays.

    Arguments:
        function: returns a pytree of arrays with the shape of its array arguments.
        constants: a pytree of `jax.ShapeDtypeStruct`, on which the coefficients may depend.
        array_count: the number of array arguments.
    """
    # With symbolic sizes, an operation that mixes weights or reads their count alters a shape.
    rows, columns = jax.export.symbolic_shape("rows, columns")
    inputs = [_CONSTANT] * len(jax.tree.leaves(constants)) + [_LINEAR] * array_count
    for shape in ((rows,), (rows, columns)):
        arrays = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))] * array_count
        program = jax.make_jaxpr(function)(constants, *arrays)
        if not set(_propagate_dependence(program, inputs, math.prod(shape))) <= {_ZERO, _LINEAR}:
            return False
    return True


def _propagate_dependence(
    program: Any, inputs: Sequence[_Dependence], size: Any
) -> list[_Dependence]:
    """Return the dependence of each output of `program`, for `size` weights."""
    jaxpr = getattr(program, "jaxpr", program)
    environment = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_dependence(variable: Any) -> _Dependence:
        if isinstance(variable, Literal):
            return _CONSTANT if np.any(variable.val) else _ZERO
        return environment.get(variable, _CONSTANT)

    for equation in jaxpr.eqns:
        results = _apply_equation(equation, [get_dependence(x) for x in equation.invars], size)
        environment.update(zip(equation.outvars, results, strict=True))
    return [get_dependence(x) for x in jaxpr.outvars]


def _apply_equation(equation: Any, operands: list[_Dependence], size: Any) -> list[_Dependence]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALLS:
        return _propagate_dependence(
            parameters.get("jaxpr") or parameters["call_jaxpr"], operands, size
        )
    if name == "cond" and operands[0] <= _CONSTANT:
        branches = [
            _propagate_dependence(branch, operands[1:], size) for branch in parameters["branches"]
        ]
        return [_join_dependences(outputs) for outputs in zip(*branches, strict=True)]

    if name in _ADDITIVE:
        result = _join_dependences(operands)
    elif name == "select_n" and operands[0] <= _CONSTANT:
        result = _join_dependences(operands[1:])
    elif name in _BILINEAR and min(operands) <= _CONSTANT:
        result = _ZERO if _ZERO in operands else max(operands)
    elif name == "div" and operands[1] == _CONSTANT:
        result = operands[0]
    else:
        # `iota`, random bits and `dim_as_value` have no varying operand, but are not uniform.
        is_uniform = name != "dim_as_value" and all(
            _count_weights(x) == 1 for x in equation.outvars
        )
        result = (
            _CONSTANT if is_uniform and max(operands, default=_ZERO) <= _CONSTANT else _NONLINEAR
        )
    is_per_weight = any(_count_weights(x) != 1 for x in equation.invars)
    return [
        _NONLINEAR
        if (is_per_weight and _count_weights(output) != size)
        or (result == _LINEAR and output.aval.dtype.kind != "f")
        else result
        for output in equation.outvars
    ]


def _join_dependences(terms: Sequence[_Dependence]) -> _Dependence:
    # A linear term plus a constant is affine.
    return _NONLINEAR if {_CONSTANT, _LINEAR} <= set(terms) else max(terms)


def _count_weights(variable: Any) -> Any:
    """Return the product of the symbolic dimensions of `variable`."""
    return math.prod(filter(jax.export.is_symbolic_dim, variable.aval.shape))

"""The `optimizer` argument of theory and studies: its default, and the errors for other kinds."""

from typing import Any

import jax

from .._core.validation import Scalar, is_static_zero, require_flags
from .adaptive import AbstractAdaptiveOptimizer
from .rules import SGD, Optax

OPTAX_SUGGESTION = (
    "An Optax optimizer hides its hyperparameters: pass lc.SGD, lc.Adam, lc.SignSGD or lc.Lion "
    "instead, or run it with lc.simulate."
)


def select_optimizer(optimizer: Any, momentum: Scalar, nesterov: bool) -> Any:
    """Return `optimizer`, or if it is None, SGD with `momentum` and an lr of 1."""
    require_flags(nesterov=nesterov)
    if optimizer is None:
        return SGD(1.0, momentum, nesterov)
    if nesterov or not is_static_zero(momentum):
        raise ValueError("Give `momentum` and `nesterov`, or an `optimizer`, but not both.")
    return optimizer


def describe_nonlinear_optimizer(optimizer: Any) -> str:
    """Return the error message of a least-squares call that needs a linear `optimizer`."""
    requirement = "This call needs an `optimizer` that is linear in the gradient"
    if isinstance(optimizer, AbstractAdaptiveOptimizer):
        return (
            f"{requirement}, and {type(optimizer).__name__} is not. Use lc.predict for one pass of "
            "lc.Adam, lc.SignSGD or lc.Lion, and otherwise lc.simulate."
        )
    rule_types = AbstractAdaptiveOptimizer, Optax
    for rule in jax.tree.leaves(optimizer, is_leaf=lambda node: isinstance(node, rule_types)):
        if isinstance(rule, Optax):
            return f"{requirement}, or an adaptive one of losscast's. {OPTAX_SUGGESTION}"
        if isinstance(rule, AbstractAdaptiveOptimizer):
            return (
                f"Inside {type(optimizer).__name__}, least squares needs an `optimizer` that is "
                f"linear in the gradient. Use lc.simulate, or pass {type(rule).__name__} by itself."
            )
    return (
        "Least squares has no theory for this `optimizer`: it needs lc.Adam, lc.SignSGD, lc.Lion, "
        "or one that is linear in the gradient, such as lc.SGD, lc.Dana or lc.Averaged. Use "
        "lc.simulate to run it."
    )

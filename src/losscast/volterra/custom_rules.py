"""Introspection of user-defined optimizers."""

from typing import Any

import jax
import numpy as np

from ..optimizers.adaptive import Adam, Lion, SignSGD
from ..optimizers.preconditioned import Preconditioned, split_preconditioner
from ..optimizers.rules import SGD, Averaged, Dana, GradientFlow, Optimizer


def is_custom(optimizer: Optimizer | GradientFlow) -> bool:
    if type(optimizer) is Averaged or isinstance(optimizer, Preconditioned):
        return is_custom(optimizer.optimizer)
    return type(optimizer) not in (SGD, Dana, GradientFlow, Adam, SignSGD, Lion)


def depends_on_step(optimizer: Any) -> bool:
    """Whether `optimizer` reads `step` outside its schedules, and so may be discontinuous."""
    rule, _ = split_preconditioner(optimizer)
    constant = jax.tree.map(lambda rate: 0.5, rule, is_leaf=callable)
    try:
        jax.eval_shape(lambda w: constant.change(constant.init(w), w, _OpaqueStep()), np.ones(1))
    except (TypeError, AttributeError):  # fmt: skip
        return True
    return False


class _OpaqueStep:
    def __eq__(self, other: object) -> bool:
        raise TypeError

"""The coordinate transforms of `tune`'s parameters, and the cost of a step in each budget unit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.solver import RunSpec
from .._core.validation import Scalar, require_scalar
from ..optimizers.preconditioned import MAX_POWER
from ..optimizers.rates import Rate, has_untabulated_callable
from ..optimizers.rules import Optimizer
from ..optimizers.selection import OPTAX_SUGGESTION, select_optimizer
from ..problems.decomposition import AbstractInstance
from ..problems.teacher_student import TeacherStudent
from ..volterra.request import get_theory_inputs
from .schedule_parameterization import DURATION_FIELDS

_MIN_VALUE, _MAX_VALUE = 1e-30, 1e15
# The highest momentum whose oscillations the solver resolves at acceptable cost, and the highest
# averaging decay.
_MAX_VALUES_BY_NAME = {"momentum": 1 - 1e-4, "b1": 1 - 1e-4, "decay": 1 - 1e-14, "b2": 1 - 1e-14}


class ParameterTransform(NamedTuple):
    """The parameter equals `value(x)`, for a coordinate x between `lower` and `upper`."""

    value: Callable[[Array], Array]
    start: Array
    lower: Any
    upper: Any


def make_parameter_transform(
    name: str, value: Scalar, steps: Scalar, minimum: Any = None, maximum: Any = None
) -> ParameterTransform:
    """Return logarithmic coordinates for `name`, in which the loss is nearly quadratic."""
    kind = name.rpartition(".")[2]
    if name in _MAX_VALUES_BY_NAME:
        upper = -math.log1p(-_MAX_VALUES_BY_NAME[name])
        return ParameterTransform(
            lambda x: -jnp.expm1(-x), -jnp.log1p(-jnp.asarray(value, float)), 0.0, upper
        )
    if kind == "beta":
        return ParameterTransform(lambda x: x, jnp.asarray(value, float), -20.0, 20.0)
    if name == "power":
        return ParameterTransform(lambda x: x, jnp.asarray(value, float), 0.0, MAX_POWER)
    is_size = name in ("batch", "width", "samples", "dim")
    natural_maximum = (
        1.0 if name == "batch_fraction" else steps if kind in DURATION_FIELDS else _MAX_VALUE
    )
    lower = jnp.log(jnp.maximum(1.0 if is_size else _MIN_VALUE, 0 if minimum is None else minimum))
    upper = jnp.log(jnp.minimum(natural_maximum, jnp.inf if maximum is None else maximum))
    # 0 has no logarithm, so start from a small positive value.
    start = jnp.where(value > 0, value, 0.01 * steps if kind in DURATION_FIELDS else 1e-3)
    return ParameterTransform(jnp.exp, jnp.log(start), lower, upper)


def get_lr(optimizer: Any) -> Rate | None:
    """Return the lr of the base optimizer, inside any averaging or noise wrapper, or None."""
    return getattr(_get_base_optimizer(optimizer), "lr", None)


def replace_lr(optimizer: Any, lr: Rate) -> Any:
    return eqx.tree_at(get_lr, optimizer, lr)


def make_searched_optimizer(optimizer: Any, momentum: Scalar, nesterov: bool) -> Any:
    """Return the optimizer of a study that replaces the lr, with an lr of 1."""
    require_scalar(momentum, "momentum")
    optimizer = select_optimizer(optimizer, momentum, nesterov)
    if not isinstance(optimizer, Optimizer) or get_lr(optimizer) is None:
        raise ValueError(
            f"`optimizer` must have an `lr` to tune; got {optimizer!r:.60}. {OPTAX_SUGGESTION}"
        )
    optimizer = replace_lr(optimizer, 1.0)
    if has_untabulated_callable(optimizer):
        raise ValueError(
            "A rate of `optimizer` is an arbitrary callable: wrap it in lc.schedules.from_function."
        )
    return optimizer


def _get_base_optimizer(optimizer: Any) -> Any:
    return (
        _get_base_optimizer(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer
    )


def get_top_eigenvalue(problem: Any) -> Array:
    """Return the input covariance's largest eigenvalue: the scale of a ridge and of 1 / lr."""
    if isinstance(problem, AbstractInstance):
        return problem.diagonalized.eigenvalues.max()
    return jnp.max(problem.spectrum.sample_eigenvalues())


def count_weights(problem: Any) -> Scalar:
    """Return the weight count, which is the flops per sample in arXiv:2405.15074."""
    if isinstance(problem, AbstractInstance):
        return problem.basis.shape[0]
    if isinstance(problem, TeacherStudent):
        return problem.hidden * problem.spectrum.dim
    return problem.spectrum.dim if problem.width is None else problem.width


def compute_step_cost(spec: RunSpec, unit: str) -> Scalar:
    """Return the cost of one update in `unit`: "steps", "samples" or "flops"."""
    if unit == "steps":
        return 1.0
    rate = spec.batch if spec.batch_fraction is None else spec.batch_fraction
    if rate is None or callable(rate):
        raise ValueError(f"A budget in `{unit}` needs a `batch` that is one number. Give `steps`.")
    if spec.batch_fraction is not None:
        problem = get_theory_inputs(spec.problem)[0] if spec.solver.has_stable_lr else spec.problem
        if problem.samples is None:
            raise ValueError("`batch_fraction` needs a `problem` with a training set.")
        rate = rate * problem.samples
    return rate * (count_weights(spec.problem) if unit == "flops" else 1)

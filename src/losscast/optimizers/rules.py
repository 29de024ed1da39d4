"""Update rules with one definition each: simulators run them, and theory derives its matrices."""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.printing import ReprMixin
from .._core.validation import (
    Check,
    Scalar,
    check_finite,
    check_positive,
    is_static_zero,
    is_traced,
    raise_on_failed_check,
    require_flags,
    require_scalar,
)
from .linearity import is_elementwise_linear
from .optax_interface import Objective, OptaxInterface, infer_interface
from .rates import Rate, check_rate, has_untabulated_callable, require_rate
from .schedules import StepDecay, piecewise_linear, power_decay, rate_at

# The weights first, then any buffers of the same shape.
State = tuple[Any, ...]

_DANA_RATES = ("lr", "momentum_lr", "damping")
# The damping's delta and the momentum lr's scale in the examples of arXiv:2505.16098.
_DANA_DELTA, _DANA_SCALE = 5.0, 0.1


class Optimizer(ReprMixin):
    """The base class of update rules. A custom subclass defines `init` and `change`.

    Least-squares theory takes any rule whose `change` is linear in the state and the gradient, and
    identical for all weights. Simulators and mean-field theory also accept nonlinear rules.
    """

    @abc.abstractmethod
    def init(self, weights: Array) -> State:
        """Return the state before the first update: `weights`, then any buffers."""

    @abc.abstractmethod
    def change(self, state: State, gradient: Array, step: Any) -> State:
        """Return the increment of each entry of `state` in the update after `step` updates.

        It returns increments, not new values, because `1 - rate` rounds away a rate of 1e-15.
        """

    def report(self, state: State) -> Array:
        """Return the weights whose loss is reported."""
        return state[0]

    def update(self, state: State, gradient: Array, step: Any) -> State:
        """Return the state after one more update."""
        return _apply_changes(state, self.change(state, gradient, step))

    def reports_weights(self, shape: tuple[int, ...]) -> bool:
        """Return whether `report` returns the trained weights, if those have this `shape`."""
        return type(self).report is Optimizer.report

    @property
    def linear(self) -> bool:
        """Whether the rule is linear and identical for all weights, for every input and step."""
        if type(self) in (SGD, Dana):
            return True
        leaves, structure = jax.tree.flatten(self, is_leaf=callable)
        shapes = tuple(None if callable(leaf) else jnp.shape(leaf) for leaf in leaves)
        return type(self).update is Optimizer.update and _is_linear(structure, shapes)

    @property
    def pulls_to_origin(self) -> bool:
        """Whether the rule may change the weights at zero gradient, as weight decay does."""
        return True

    def simplified(self) -> "Optimizer":
        """Return this rule without its statically zero terms. Call it before tracing the rates."""
        return self

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        """Yield the checks on the rates for `horizon` updates."""
        static = {field.name for field in dataclasses.fields(self) if field.metadata.get("static")}
        for name, value in vars(self).items():
            if name in static:
                continue
            if isinstance(value, Optimizer):
                yield from value.checks(horizon)
            elif callable(value):
                yield from check_rate(value, name, horizon, jnp.isfinite, "finite")
            elif eqx.is_array_like(value):
                yield check_finite(value, name)


def _apply_changes(state: State, changes: State) -> State:
    # An Optax state is wrapped in a tuple, and is replaced instead of incremented.
    return tuple(
        new if isinstance(new, tuple) else old + new
        for old, new in zip(state, changes, strict=True)
    )


@functools.lru_cache(maxsize=256)
def _is_linear(structure: Any, shapes: tuple[tuple[int, ...] | None, ...]) -> bool:
    """Analyze the optimizers of one pytree `structure`. A shape of None denotes a schedule."""
    misused_schedules = []

    def evaluate_schedule(value: Array, step: Any) -> Array:
        if jnp.ndim(step):
            misused_schedules.append(step)
        return value

    def build_optimizer(parameters: list[Array]) -> Optimizer:
        return structure.unflatten(
            functools.partial(evaluate_schedule, parameter) if shape is None else parameter
            for parameter, shape in zip(parameters, shapes, strict=True)
        )

    def run_methods(constants: Any, gradient: Array, *state: Array) -> Any:
        rule, step = build_optimizer(constants[0]), constants[1]
        return rule.init(state[0]), rule.change(state, gradient, step), rule.report(state)

    example_shapes = jax.eval_shape(lambda: (jnp.zeros(1), jnp.zeros((), int)))
    parameters = [jax.ShapeDtypeStruct(shape or (), example_shapes[0].dtype) for shape in shapes]
    try:
        state = jax.eval_shape(
            lambda parameters, w: build_optimizer(parameters).init(w), parameters, example_shapes[0]
        )
        is_linear = is_elementwise_linear(
            run_methods, (parameters, example_shapes[1]), 1 + len(state)
        )
    except Exception:
        # The rule needs a concrete shape, or has a bug that a simulator will report.
        is_linear = False
    if misused_schedules:
        raise ValueError(
            "A function in a field of `optimizer` is a schedule of the step, but this rule applies "
            "one to an array. Declare that field with equinox.field(static=True)."
        )
    return is_linear


def check_nonnegative_rate(rate: Rate, name: str, horizon: Scalar) -> Iterator[Check]:
    requirement = "finite, and 0 or more"
    return check_rate(rate, name, horizon, lambda x: (x >= 0) & (x < math.inf), requirement)


def check_decay_rate(rate: Rate, name: str, horizon: Scalar) -> Iterator[Check]:
    return check_rate(rate, name, horizon, lambda x: (x >= 0) & (x < 1), "0 or more, and under 1")


class SGD(Optimizer):
    """Exactly `optax.sgd`'s update, with heavy-ball or Nesterov momentum.

        y <- momentum * y + g        w <- w - lr * (g + momentum * y if nesterov else y)

    >>> lc.SGD(lr=0.5).update((jnp.ones(1),), jnp.ones(1), step=0)[0].tolist()
    [0.5]
    """

    lr: Rate
    momentum: Rate = 0
    nesterov: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        require_rate(self.lr, "lr")
        require_flags(nesterov=self.nesterov)
        if self.momentum is not None:
            require_rate(self.momentum, "momentum")

    def init(self, weights: Array) -> State:
        return (weights,) if is_static_zero(self.momentum) else (weights, jnp.zeros_like(weights))

    def change(self, state: State, gradient: Array, step: Any) -> State:
        lr = rate_at(self.lr, step)
        if len(state) == 1:
            return (-lr * gradient,)
        momentum = rate_at(self.momentum, step)
        velocity = momentum * state[1] + gradient
        direction = gradient + momentum * velocity if self.nesterov else velocity
        return -lr * direction, (momentum - 1) * state[1] + gradient

    @property
    def pulls_to_origin(self) -> bool:
        # A subclass may add weight decay.
        return type(self) is not SGD

    def simplified(self) -> Optimizer:
        has_no_momentum = type(self) is SGD and is_static_zero(self.momentum)
        return SGD(self.lr, None) if has_no_momentum else self

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from check_nonnegative_rate(self.lr, "lr", horizon)
        if self.momentum is not None:
            yield from check_decay_rate(self.momentum, "momentum", horizon)


class Dana(Optimizer):
    """Dimension-adapted Nesterov acceleration (arXiv:2505.16098).

        y <- (1 - damping) * y + g        w <- w - lr * g - momentum_lr * y

    With `relative`, `momentum_lr` is in units of `lr`, so a schedule or a search scales both. The
    presets `Dana.constant` and `Dana.decaying` use that form.

    >>> decay = lc.schedules.power_decay
    >>> dana = lc.Dana(lr=0.2, momentum_lr=decay(0.04, 0.5), damping=decay(1.0, 1.0, timescale=4))
    >>> dana.update(dana.init(jnp.ones(1)), jnp.ones(1), step=0)[0].round(6).tolist()
    [0.76]
    """

    lr: Rate
    momentum_lr: Rate
    damping: Rate
    relative: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        require_flags(relative=self.relative)
        for name in _DANA_RATES:
            require_rate(getattr(self, name), name)

    @classmethod
    def constant(cls, lr: Rate, width: Scalar) -> Self:
        """DANA-constant: a momentum lr of `0.1 lr / width`, and a damping of `5 / (5 + step)`.

        >>> lc.Dana.constant(0.2, width=100).momentum_lr
        0.001
        """
        return cls._make_preset(lr, _DANA_SCALE / _require_positive(width, "width"))

    @classmethod
    def decaying(cls, lr: Rate, alpha: Scalar) -> Self:
        """DANA-decaying: a momentum lr of `0.1 lr (1 + step)^(-1 / (2 alpha))`, with that damping.

        >>> round(lc.Dana.decaying(0.2, alpha=1.0).momentum_lr(3).item(), 6)
        0.05
        """
        exponent = 1 / (2 * _require_positive(alpha, "alpha"))
        return cls._make_preset(lr, power_decay(_DANA_SCALE, exponent))

    @classmethod
    def _make_preset(cls, lr: Rate, momentum_lr: Rate) -> Self:
        return cls(lr, momentum_lr, power_decay(1.0, 1.0, _DANA_DELTA), relative=True)

    def init(self, weights: Array) -> State:
        return weights, jnp.zeros_like(weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        buffer_change = gradient - rate_at(self.damping, step) * state[1]
        momentum_step = rate_at(self.momentum_lr, step) * (state[1] + buffer_change)
        lr = rate_at(self.lr, step)
        return -lr * gradient - (
            lr * momentum_step if self.relative else momentum_step
        ), buffer_change

    @property
    def pulls_to_origin(self) -> bool:
        return type(self) is not Dana

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        for name in _DANA_RATES:
            yield from check_nonnegative_rate(getattr(self, name), name, horizon)


def _require_positive(value: Scalar, name: str) -> Scalar:
    """Return `value`. If it is not positive, raise ValueError, or return NaN if it is traced."""
    require_scalar(value, name)
    check = check_positive(value, name)
    raise_on_failed_check([check])
    return jnp.where(check[0], value, jnp.nan) if is_traced(check[0]) else value


class Averaged(Optimizer):
    """Train with `optimizer`, and report the loss of a moving average of its weights.

        average <- decay * average + (1 - decay) * w,    from the initial weights

    >>> averaged = lc.Averaged(lc.SGD(lr=1.0), decay=0.75)
    >>> averaged.report(averaged.update(averaged.init(jnp.ones(1)), jnp.ones(1), 0)).tolist()
    [0.75]
    """

    optimizer: Optimizer
    decay: Rate

    def __init__(self, optimizer: Any, decay: Rate) -> None:
        require_rate(decay, "decay")
        self.optimizer = _wrap_optimizer(optimizer)
        self.decay = decay

    def init(self, weights: Array) -> State:
        return (*self.optimizer.init(weights), weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        inner, average = state[:-1], state[-1]
        changes = self.optimizer.change(inner, gradient, step)
        if self.optimizer.linear:
            # In this order, a change far smaller than the weights is not rounded away.
            offset = self.optimizer.report(inner) - average + self.optimizer.report(changes)
        else:
            offset = self.optimizer.report(_apply_changes(inner, changes)) - average
        return (*changes, (1 - rate_at(self.decay, step)) * offset)

    def report(self, state: State) -> Array:
        return state[-1]

    @property
    def linear(self) -> bool:
        return self.optimizer.linear and (type(self) is Averaged or super().linear)

    @property
    def pulls_to_origin(self) -> bool:
        return self.optimizer.pulls_to_origin or type(self) is not Averaged

    def simplified(self) -> Optimizer:
        if type(self) is not Averaged:
            return self
        return Averaged(self.optimizer.simplified(), self.decay)

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from self.optimizer.checks(horizon)
        yield from check_decay_rate(self.decay, "decay", horizon)


class Optax(Optimizer):
    """An `optax.GradientTransformation` behind the same interface.

    It reports the evaluation point of a schedule-free optimizer, and lookahead's slow weights.
    `objective` is set by `bind_objective`, for the duration of one update.
    """

    transformation: Any = eqx.field(static=True)
    objective: Objective | None = eqx.field(default=None, static=True)

    def get_interface(self, shape: tuple[int, ...]) -> OptaxInterface:
        return infer_interface(self.transformation, shape)

    def require_no_objective(self, shape: tuple[int, ...]) -> None:
        if names := self.get_interface(shape).extra_arguments:
            raise ValueError(
                f"This Optax `optimizer` needs the batch's loss (as {', '.join(names)}), which "
                "only a simulation of every sample has. Use lc.simulate, with `method` "
                '"auto" or "literal".'
            )

    def init(self, weights: Array) -> State:
        return weights, self.get_interface(weights.shape).init(self.transformation, weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        weights, buffers = state
        if self.objective is None:
            self.require_no_objective(weights.shape)
        interface = self.get_interface(weights.shape)
        return interface.update(self.transformation, weights, buffers, gradient, self.objective)

    def report(self, state: State) -> Array:
        return self.get_interface(state[0].shape).get_evaluation_point(*state)

    def reports_weights(self, shape: tuple[int, ...]) -> bool:
        interface = self.get_interface(shape)
        return not (interface.is_lookahead or interface.is_schedule_free)

    @property
    def linear(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "<an Optax optimizer>"


class GradientFlow(ReprMixin):
    """Continuous time, for least squares: `steps` is lr * t, and `temperature` is lr / batch.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> lc.predict(problem, lc.GradientFlow(), 0.5).test_loss.round(4).item()  # exp(-1)
    0.3679
    """

    temperature: Rate = 0

    def __check_init__(self) -> None:
        require_rate(self.temperature, "temperature")

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        return check_nonnegative_rate(self.temperature, "temperature", horizon)

    def prepared(self, batch: Rate | None, batch_fraction: Rate | None) -> "GradientFlow":
        """Return the flow that solvers run. Raise ValueError if an option needs integer steps."""
        if batch is not None or batch_fraction is not None:
            raise ValueError("GradientFlow takes no `batch`: its `temperature` is lr / batch.")
        if has_untabulated_callable(self):
            raise ValueError(
                "GradientFlow has no whole steps at which to call an arbitrary function: wrap "
                "`temperature` in lc.schedules.from_function."
            )
        schedule = self.temperature
        if not isinstance(schedule, StepDecay):
            return self
        # In continuous time the drop is instantaneous: no update interpolates the two values.
        return GradientFlow(
            piecewise_linear(
                [schedule.at, schedule.at], [schedule.peak, schedule.peak * schedule.factor]
            )
        )


def as_optimizer(optimizer: Any) -> Optimizer:
    """Convert the user's `optimizer`, which may be an Optax transformation, to an `Optimizer`."""
    return _wrap_optimizer(optimizer).simplified()


def needs_objective(optimizer: Optimizer, shape: tuple[int, ...]) -> bool:
    """Return whether `optimizer` reads the batch's loss, for weights of `shape`."""
    nodes = jax.tree.leaves(optimizer, is_leaf=_is_optax)
    return any(_is_optax(node) and node.get_interface(shape).extra_arguments for node in nodes)


def bind_objective[Tree](optimizer: Tree, objective: Objective) -> Tree:
    """Return `optimizer` with the loss of the current batch available to its Optax rule."""
    return jax.tree.map(
        lambda node: dataclasses.replace(node, objective=objective) if _is_optax(node) else node,
        optimizer,
        is_leaf=_is_optax,
    )


def _is_optax(node: Any) -> bool:
    return isinstance(node, Optax)


def _wrap_optimizer(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    if isinstance(optimizer, GradientFlow):
        raise ValueError(
            "GradientFlow is for least squares, with no other `optimizer` around it. Use lc.SGD "
            "with a small lr."
        )
    has_methods = all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))
    if has_methods and not isinstance(optimizer, type):
        return Optax(optimizer)
    raise ValueError(
        "`optimizer` must be a discrete update rule, such as lc.SGD(lr=0.1) or optax.adam(1e-3), "
        f"not {optimizer!r:.60}."
    )

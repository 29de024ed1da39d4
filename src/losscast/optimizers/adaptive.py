"""Adam, sign SGD and Lion: rules that normalize each weight's update."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.validation import Check, Scalar
from .rates import Rate, require_rate
from .rules import Optimizer, State, check_decay_rate, check_nonnegative_rate
from .schedules import rate_at


def compute_bias_correction(decay: Any, step: Any) -> Array:
    """Return `1 - decay ** (step + 1)`, the total weight of a moving average that starts at 0."""
    count = jnp.asarray(step, float) + 1
    # The first update has its own branch, which keeps the derivative in `decay` at 0.
    logarithm = jnp.log(jnp.where(decay > 0, decay, 1e-300))
    return jnp.where(count == 1, 1 - decay, -jnp.expm1(count * logarithm))


class AbstractAdaptiveOptimizer(Optimizer):
    """A rule that `MomentClosure` solves. Its update does not scale with the gradient."""

    def __check_init__(self) -> None:
        for name, rate in vars(self).items():
            require_rate(rate, name)

    @property
    def linear(self) -> bool:
        return False

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        for name, rate in vars(self).items():
            check = check_decay_rate if name in ("b1", "b2") else check_nonnegative_rate
            yield from check(rate, name, horizon)


class Adam(AbstractAdaptiveOptimizer):
    """Exactly `optax.adamw`'s update (arXiv:1412.6980, arXiv:1711.05101). `b1=0` is RMSprop.

        m <- b1 * m + (1 - b1) * g        v <- b2 * v + (1 - b2) * g^2
        w <- w - lr * (m' / (sqrt(v') + eps) + weight_decay * w)

    where m' and v' are divided by `1 - b1^t` and `1 - b2^t`, in update t from 1.

    >>> adam = lc.Adam(lr=0.1)
    >>> round(adam.update(adam.init(jnp.ones(1)), jnp.array([3.0]), step=0)[0].item(), 6)
    0.9
    """

    lr: Rate
    b1: Rate = 0.9
    b2: Rate = 0.999
    eps: Rate = 1e-8
    weight_decay: Rate = 0

    def init(self, weights: Array) -> State:
        return weights, jnp.zeros_like(weights), jnp.zeros_like(weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        weights, momentum, second_moment = state
        lr, b1, b2, eps, weight_decay = (
            rate_at(rate, step) for rate in (self.lr, self.b1, self.b2, self.eps, self.weight_decay)
        )
        changes = (1 - b1) * (gradient - momentum), (1 - b2) * (gradient**2 - second_moment)
        mean, square = (
            (value + change) / compute_bias_correction(decay, step).astype(weights.dtype)
            for value, change, decay in zip(state[1:], changes, (b1, b2), strict=True)
        )
        # A weight that has had no gradient has no direction, and no derivative through the root.
        scale = jnp.sqrt(jnp.where(square > 0, square, 1.0)) * (square > 0) + eps
        direction = mean / jnp.where(scale > 0, scale, 1.0)
        return -lr * (direction + weight_decay * weights), *changes


class SignSGD(AbstractAdaptiveOptimizer):
    """Exactly `optax.sign_sgd`'s update (arXiv:1802.04434).

        w <- w - lr * sign(g)

    >>> lc.SignSGD(lr=0.25).update((jnp.ones(1),), jnp.array([3.0]), step=0)[0].tolist()
    [0.75]
    """

    lr: Rate

    def init(self, weights: Array) -> State:
        return (weights,)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        return (-rate_at(self.lr, step) * jnp.sign(gradient),)


class Lion(AbstractAdaptiveOptimizer):
    """Exactly `optax.lion`'s update (arXiv:2302.06675), with no weight decay by default.

        w <- w - lr * (sign(b1 * m + (1 - b1) * g) + weight_decay * w)
        m <- b2 * m + (1 - b2) * g

    >>> lion = lc.Lion(lr=0.25)
    >>> lion.update(lion.init(jnp.ones(1)), jnp.array([3.0]), step=0)[0].tolist()
    [0.75]
    """

    lr: Rate
    b1: Rate = 0.9
    b2: Rate = 0.99
    weight_decay: Rate = 0

    def init(self, weights: Array) -> State:
        return weights, jnp.zeros_like(weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        weights, momentum = state
        lr, b1, b2, weight_decay = (
            rate_at(rate, step) for rate in (self.lr, self.b1, self.b2, self.weight_decay)
        )
        direction = jnp.sign(b1 * momentum + (1 - b1) * gradient)
        return -lr * (direction + weight_decay * weights), (1 - b2) * (gradient - momentum)


def has_sign_update(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is or contains a rule that is discontinuous in the gradient."""
    nodes = jax.tree.leaves(optimizer, is_leaf=lambda node: isinstance(node, SignSGD | Lion))
    return any(isinstance(node, SignSGD | Lion) for node in nodes)

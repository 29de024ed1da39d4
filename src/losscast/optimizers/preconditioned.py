"""Preconditioning by a power of the training loss's Hessian."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.validation import Check, Scalar, check_nonnegative, check_range, require_numbers
from .rules import Averaged, Optimizer, State, as_optimizer

MAX_POWER = 2.0


class Preconditioner(eqx.Module):
    """The function of the Hessian that multiplies the gradient."""

    power: Scalar
    damping: Scalar

    def compute_gains(self, eigenvalues: Array) -> Array:
        """Return `(eigenvalues + damping) ** -power`, with a pseudo-inverse where the sum is 0."""
        shifted = eigenvalues + self.damping
        logarithm = jnp.log(jnp.where(shifted > 0, shifted, 1.0))
        return jnp.where(shifted > 0, jnp.exp(-self.power * logarithm), self.power == 0)

    def checks(self) -> Iterator[Check]:
        yield check_range(self.power, "power", 0, MAX_POWER)
        yield check_nonnegative(self.damping, "damping")


class Preconditioned(Optimizer):
    """Run `optimizer` on the gradient times a power of the Hessian. For least squares only.

        g <- (H + damping)^-power g

    H is the Hessian of the training loss without its ridge, and g includes the ridge's term.
    `power` is from 0 to 2: 1 is Newton's method, and 1/2 an idealized Shampoo. `damping=0` gives
    the pseudo-inverse.

    >>> problem = lc.LeastSquares(lc.Spectrum([0.01], [10.0]))
    >>> newton = lc.Preconditioned(lc.SGD(lr=0.1), power=1, damping=0)
    >>> lc.predict(problem, newton, 1).test_loss.round(6).item()  # 1 - 2 lr + 3 lr^2
    0.83
    """

    optimizer: Optimizer
    power: Scalar
    damping: Scalar

    def __init__(self, optimizer: Any, power: Scalar, damping: Scalar) -> None:
        for name, value in {"power": power, "damping": damping}.items():
            if value is None or callable(value):
                raise ValueError(
                    f"`{name}` must be one number, as in lc.Preconditioned(lc.SGD(lr), power=0.5, "
                    "damping=1e-4). Only the rates of the inner optimizer may be schedules."
                )
        require_numbers(power=power, damping=damping)
        # The inner optimizer keeps its own leaves, so that a study can vary a zero momentum.
        self.optimizer = optimizer if isinstance(optimizer, Optimizer) else as_optimizer(optimizer)
        self.power, self.damping = power, damping
        if split_preconditioner(self.optimizer)[1] is not None:
            raise ValueError(
                "`optimizer` is already preconditioned. Use one lc.Preconditioned, with the sum of "
                "the two powers."
            )

    def init(self, weights: Array) -> State:
        return self.optimizer.init(weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        raise ValueError(
            "A Preconditioned `optimizer` needs the Hessian. Pass it to lc.predict or lc.simulate "
            "with a least-squares problem, inside no optimizer but lc.Averaged."
        )

    @property
    def linear(self) -> bool:
        return self.optimizer.linear

    def simplified(self) -> Optimizer:
        return Preconditioned(self.optimizer.simplified(), self.power, self.damping)

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from self.optimizer.checks(horizon)
        yield from Preconditioner(self.power, self.damping).checks()


def split_preconditioner[Rule](optimizer: Rule) -> tuple[Rule | Optimizer, Preconditioner | None]:
    """Return `optimizer` without its `Preconditioned` layer, and that layer's preconditioner."""
    if isinstance(optimizer, Preconditioned):
        return optimizer.optimizer, Preconditioner(optimizer.power, optimizer.damping)
    if type(optimizer) is Averaged:
        inner, preconditioner = split_preconditioner(optimizer.optimizer)
        if preconditioner is not None:
            return Averaged(inner, optimizer.decay), preconditioner
    return optimizer, None

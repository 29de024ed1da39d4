"""Thermal noise on top of an optimizer."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import Array

from .._core.validation import Check, Scalar
from .preconditioned import Preconditioned
from .rates import Rate, require_rate
from .rules import Averaged, Optimizer, State, as_optimizer, check_nonnegative_rate
from .schedules import rate_at


class Langevin(Optimizer):
    """Runs `optimizer`, and then adds noise to each weight. For `TeacherStudent` only.

        w <- w + sqrt(2 lr temperature / dim) N(0, 1)

    An Optax optimizer does not expose its learning rate, so pass it as `lr` too.

    >>> lc.Langevin(lc.SGD(lr=0.5), temperature=0.1).variance(step=0, dim=10)
    0.01
    """

    optimizer: Optimizer
    temperature: Rate
    lr: Rate | None

    def __init__(self, optimizer: Any, temperature: Rate, *, lr: Rate | None = None) -> None:
        require_rate(temperature, "temperature")
        self.optimizer = as_optimizer(optimizer)
        self.temperature = temperature
        self.lr = lr
        if lr is not None:
            require_rate(lr, "lr")
        elif _find_lr(self.optimizer) is None:
            raise ValueError(
                "Langevin cannot read this optimizer's learning rate: give it as `lr`, as in "
                "lc.Langevin(optax.adam(1e-3), temperature=0.1, lr=1e-3)."
            )

    def variance(self, step: Any, dim: Scalar) -> Any:
        """Return the variance of the noise on each weight in the update after `step` updates."""
        lr = _find_lr(self.optimizer) if self.lr is None else self.lr
        return 2 * rate_at(lr, step) * rate_at(self.temperature, step) / dim

    def init(self, weights: Array) -> State:
        raise ValueError(LANGEVIN_PROBLEM_MESSAGE)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        raise ValueError(LANGEVIN_PROBLEM_MESSAGE)

    @property
    def linear(self) -> bool:
        return self.optimizer.linear

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from self.optimizer.checks(horizon)
        yield from check_nonnegative_rate(self.temperature, "temperature", horizon)
        if self.lr is not None:
            yield from check_nonnegative_rate(self.lr, "lr", horizon)


LANGEVIN_PROBLEM_MESSAGE = (
    "Langevin needs a TeacherStudent `problem`. For least squares, use "
    'lc.TeacherStudent(spectrum, samples=..., loss="square").'
)


def _find_lr(optimizer: Optimizer) -> Rate | None:
    lr = getattr(optimizer, "lr", None)
    if lr is None and isinstance(optimizer, Averaged | Langevin | Preconditioned):
        return _find_lr(optimizer.optimizer)
    return lr

"""One real training run."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._core.validation import (
    as_real_array,
    check_nonnegative,
    raise_on_failed_check,
    require_flags,
    require_x64,
)
from .._core.xarray_export import Variables, XarrayMixin, assign_dimensions
from ..optimizers.rates import require_rate
from ..optimizers.rules import check_nonnegative_rate
from ..optimizers.schedules import PiecewiseLinear, Schedule
from .blocks import as_schedule
from .row_order import select_surviving_rows


class LoggedRates(NamedTuple):
    """Learning rates at their own increasing steps, which need not be those of the loss."""

    steps: Float[np.ndarray, " rows"]
    values: Float[np.ndarray, " rows"]


class Log(XarrayMixin):
    """The loss of a real run after each of `steps` updates, and its learning rate.

    Arguments:
        steps: in any order. Where a restart repeats steps, the later rows count.
        lr: a schedule, a number, or a value for each row. Values are interpolated linearly. If
            they start in the first third of the run, the lr rises to them from 0 at step 0.
        loss: a value for each row. NaN or inf marks a divergence.
        name: what summaries and plots call the run.
        averaged: whether each loss is the mean over the updates since the previous row.

    `steps`, `lr` and `loss` are kept as arrays in increasing order of step, and `schedule` is the
    learning rate at every step. It was logged or given from `first_lr_step` on.

    >>> log = lc.Log([10, 20, 30], lr=[0.5, 0.5, 0.25], loss=[3.0, 2.5, 2.2])
    >>> log.schedule(jnp.array([5, 25])).tolist()
    [0.25, 0.375]
    """

    steps: Float[np.ndarray, " rows"]
    lr: Float[np.ndarray, " rows"]
    loss: Float[np.ndarray, " rows"]
    schedule: Schedule
    first_lr_step: float
    name: str | None
    averaged: bool

    def __init__(
        self, steps: Any, lr: Any, loss: Any, *, name: str | None = None, averaged: bool = False
    ) -> None:
        require_flags(averaged=averaged)
        if not isinstance(name, str | None):
            raise ValueError(f"`name` must be a string, not {name!r:.60}.")
        steps = np.asarray(as_real_array(steps, "steps"))
        if steps.ndim != 1:
            raise ValueError(f"`steps` must be a list of numbers, but has shape {steps.shape}.")
        if steps.size == 0:
            raise ValueError("The log is empty: `steps` and `loss` have no rows.")
        raise_on_failed_check([check_nonnegative(steps, "steps")])
        rows = select_surviving_rows(steps)
        self.steps, self.loss, self.name = steps[rows], _as_column(loss, "loss", steps)[rows], name
        self.averaged, self.first_lr_step = bool(averaged), 0.0
        if not callable(lr) and not isinstance(lr, LoggedRates):
            if as_real_array(lr, "lr").ndim == 0:
                lr = LoggedRates(np.zeros(1), np.full(1, float(lr)))
            else:
                values = _as_column(lr, "lr", steps)[rows]
                # A run that diverged may log NaN for everything.
                is_known = np.isfinite(values) | np.isfinite(self.loss)
                lr = LoggedRates(self.steps[is_known], values[is_known])
        if isinstance(lr, LoggedRates):
            self.first_lr_step = float(lr.steps[0]) if lr.steps.size else 0.0
            lr = _interpolate_rates(lr, has_warmup=not self.is_resumed)
        if isinstance(lr, PiecewiseLinear):
            # In NumPy, so that reading a file needs nothing of JAX.
            self.schedule = lr
            raise_on_failed_check([*lr.checks(), check_nonnegative(lr.values, "lr")])
            self.lr = np.interp(self.steps, lr.steps, lr.values)
        else:
            require_x64()
            require_rate(lr, "lr")
            self.schedule = as_schedule(lr, self.steps[-1] + 1)
            raise_on_failed_check(check_nonnegative_rate(self.schedule, "lr", self.steps[-1]))
            self.lr = np.asarray(_evaluate_schedule(self.schedule, self.steps))

    @property
    def is_resumed(self) -> bool:
        """Whether the logged lr starts too late for the steps before it to be a warm-up."""
        return bool(3 * self.first_lr_step > self.steps[-1])

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"Log({name}{self.steps.size} rows, steps {self.steps[0]:g} to {self.steps[-1]:g})"

    def _get_variables(self) -> Variables:
        return assign_dimensions("steps", {"steps": self.steps, "lr": self.lr, "loss": self.loss})


def _interpolate_rates(rates: LoggedRates, *, has_warmup: bool) -> PiecewiseLinear:
    steps, values = rates
    raise_on_failed_check([check_nonnegative(values, "lr")])
    if steps.size == 0 or (has_warmup and steps[0] > 0):
        steps, values = np.append(0.0, steps), np.append(0.0, values)
    return PiecewiseLinear(steps, values)  # pyright: ignore[reportArgumentType]


def _as_column(values: Any, name: str, steps: np.ndarray) -> np.ndarray:
    values = np.asarray(as_real_array(values, name))
    if values.shape != steps.shape:
        raise ValueError(
            f"`{name}` must have a value for each of the {steps.size} `steps`, "
            f"but has shape {values.shape}."
        )
    return values


@jax.jit
def _evaluate_schedule(schedule: Schedule, steps: np.ndarray) -> jax.Array:
    return schedule(steps)

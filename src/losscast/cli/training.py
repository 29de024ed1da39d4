"""Training on a least-squares problem, from options."""

import dataclasses
import math
from typing import Annotated, Any

import equinox as eqx
import jax
import numpy as np

from .._core.curve import Curve, Status
from .._core.solver import RunSpec
from .._core.steps import log_steps
from .._core.validation import Scalar
from .._predict import make_run_spec
from ..optimizers.rules import Optimizer
from ..problems.dataset import Dataset
from . import options
from .compilation import cache_on_disk
from .optimizer import OptimizerOptions
from .options import TRAINING, Number, make_option
from .schedule import ScheduleOptions, Shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    steps: Annotated[float, make_option(TRAINING, "The number of updates.", show_default="1e6")] = (
        1e6
    )
    lr: Annotated[
        Number,
        make_option(
            TRAINING,
            "The learning rate.",
            show_default="a quarter of the largest stable one, for sgd",
        ),
    ] = None
    batch: Annotated[Number, make_option(TRAINING, "Samples in an update.", show_default="1")] = (
        None
    )
    batch_fraction: Annotated[
        Number, make_option(TRAINING, "Instead: a fraction of the training set. 1 is full batch.")
    ] = None
    rule: OptimizerOptions
    schedule: ScheduleOptions

    def __post_init__(self) -> None:
        options.require_steps(self.steps)
        options.require_momentum(self.rule.momentum, self.rule.nesterov)

    @property
    def batch_arguments(self) -> dict[str, Any]:
        """`predict`'s two arguments for the batch."""
        is_unset = self.batch is None and self.batch_fraction is None
        return {"batch": 1.0 if is_unset else self.batch, "batch_fraction": self.batch_fraction}

    def build_optimizer(self, problem: Any) -> tuple[Optimizer, dict[str, Any]]:
        """Return the optimizer, and its settings for the title."""
        constant = self.rule.build_optimizer(1.0 if self.lr is None else self.lr)
        spec = make_run_spec(problem, constant, **self.batch_arguments)
        spec.validate(self.steps, throw=True)
        peak = self.lr
        if peak is None:
            peak = _compute_default_lr(spec, self.steps)
        settings = {**self.rule.get_settings(), "lr": peak, **self.batch_arguments}
        momentum_name = "Nesterov momentum" if self.rule.nesterov else "momentum"
        settings[momentum_name] = self.rule.momentum or None
        return self.build_scheduled_optimizer(peak), settings | self.schedule.get_settings()

    def build_scheduled_optimizer(self, peak: Scalar) -> Optimizer:
        return self.rule.build_optimizer(self.schedule.build_rate(peak, self.steps))

    def solve_curve(self, problem: Any, optimizer: Optimizer, steps: np.ndarray) -> Curve:
        """Return `predict`'s curve, in which UNSUPPORTED steps are NaN and other failures raise."""
        spec = make_run_spec(problem, optimizer, **self.batch_arguments)
        if spec.solver.is_closure:
            spec.validate(steps, throw=True)
            curve = spec.solve(steps)
            if not np.isin(curve.status, [Status.INVALID, Status.UNRESOLVED]).any():
                return curve
        return spec.solve(steps, throw=True)

    def make_grid(self, points: int = 100) -> tuple[np.ndarray, np.ndarray]:
        return make_step_grid(self.steps, points, decays=self.schedule.schedule != Shape.constant)


def _compute_default_lr(spec: RunSpec, steps: float) -> float:
    """Return a quarter of the reference lr: near the stable limit, losses are heavy-tailed."""

    def compute_stable_lr() -> float:
        return float(eqx.filter_jit(RunSpec.compute_stable_lr)(spec.precompute()))

    if not spec.solver.can_diverge:
        stable = float(spec.compute_reference_lr(steps))
    elif isinstance(spec.problem, Dataset):
        stable = compute_stable_lr()
    else:
        # Tracing the limit again would slow a repeated command.
        stable = cache_on_disk(f"stable_limit {jax.tree.flatten(spec)}", compute_stable_lr)
    if not 0 < stable < math.inf:
        raise ValueError("No stable learning rate was found for these settings. Give `lr`.")
    return float(f"{stable / 4:.2g}")


def make_step_grid(last_step: float, points: int, *, decays: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the curve's steps, and the printed subset: 0, powers of ten and `last_step`."""
    decades = 10.0 ** np.arange(math.ceil(math.log10(last_step)))
    printed_steps = np.concatenate(
        [[0], decades[:: math.ceil(decades.size / 12) or 1], [last_step]]
    )
    # Log-spaced steps would undersample the end of a schedule.
    linear_steps = np.rint(np.linspace(0, last_step, points // 4 if decays else 0))
    grid = log_steps(last_step, max(points - linear_steps.size, 2))
    # Printed steps replace their nearest neighbours, so that every horizon shares compiled code.
    nearest = np.abs(np.log1p(grid)[None] - np.log1p(printed_steps)[:, None]).argmin(axis=1)
    return np.unique(
        np.concatenate([np.delete(grid, nearest), printed_steps, linear_steps])
    ), printed_steps

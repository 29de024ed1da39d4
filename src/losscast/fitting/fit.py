"""What `fit_curves` returns."""

import os
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.curve import Curve
from .._core.printing import ReprMixin, format_table
from .._core.result import AbstractResult
from .._core.validation import require_scalar
from .._core.xarray_export import Variables, assign_dimensions
from .forecast import Posterior, compute_forecast
from .loss_model import LossModel
from .prior import FIXED_PRIOR_WIDTH, build_prior
from .storage import read_fit, write_fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A parameter is identified if its posterior standard deviation is below this fraction of the
# prior's.
_IDENTIFIED_STD_RATIO = 0.6
_PARAMETER_DESCRIPTIONS = {
    "floor": "the loss with endless training and no noise",
    "excess": "what is left to learn after the longest log's steps at the peak lr",
    "exponent": "it falls as this power of time",
    "onset": "steps at the peak lr before that power law sets in",
    "delay": "steps at the peak lr lost on the initial plateau",
    "progress_saturation": "above 0, progress grows more slowly than the lr",
    "noise": "the share of the loss that is noise, at the peak lr",
    "memory": "steps at the peak lr for which noise lingers",
    "memory_exponent": "after that it fades as this power of time",
    "noise_saturation": "above 0, noise grows more slowly than the lr",
}


class Parameter(NamedTuple):
    """A value in the logs' units, its 90% interval, and whether the logs, not the prior, fix it."""

    value: float
    low: float
    high: float
    fixed: bool


class Run(ReprMixin):
    """The binned points of one log, and the fitted loss at them."""

    name: str = eqx.field(static=True)
    steps: Float[np.ndarray, " points"]
    loss: Float[np.ndarray, " points"]
    fitted: Float[np.ndarray, " points"]

    @property
    def residuals(self) -> Float[np.ndarray, " points"]:
        """The logged loss over the fitted one, less 1."""
        return self.loss / self.fitted - 1


class CurveFit(AbstractResult):
    """A loss model fitted to logs: a pytree that prints its summary, for `optimal_schedule` too.

    `sgd` is whether the optimizer was taken to be SGD, and `notes` are the fit's warnings.
    """

    belief: Posterior
    runs: tuple[Run, ...]
    sgd: bool = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)

    def predict(self, optimizer: Any, steps: Any, *, throw: bool = True) -> Curve:
        """The loss of a new run after `steps` updates, in the logs' own units.

        `optimizer` is `SGD(lr)`, which carries the schedule: the forecast is for whichever
        optimizer and batch made the logs. The curve's `uncertainty` is a standard error,
        and a step at which that reaches 25% of the loss is UNSUPPORTED. `throw` is as in
        `lc.predict`, but unsupported steps before the first OK one do not raise.
        """
        return compute_forecast(self.belief, optimizer, steps, throw=throw)

    def interval(self, optimizer: Any, steps: Any, level: float = 0.9) -> tuple[Array, Array]:
        """The bounds that hold the loss of a new run with probability `level`, at each step."""
        _get_normal_quantile(level)
        return compute_bounds(self.predict(optimizer, steps), level)

    @property
    def max_lr(self) -> Float[Array, ""]:
        """The highest rate in the logs, without runs that diverged at a higher one than others."""
        return jnp.minimum(self.belief.units.lr, self.belief.limits.lr)

    @property
    def warmup_steps(self) -> Float[Array, ""]:
        """The logs' shortest warm-up. Stability with a shorter one is unknown."""
        return self.belief.warmup_steps

    @property
    def residuals(self) -> list[np.ndarray]:
        """Each run's relative residuals, at `runs[i].steps`."""
        return [run.residuals for run in self.runs]

    @property
    def parameters(self) -> dict[str, Parameter]:
        centre, units = np.asarray(self.belief.coordinates), self.belief.units
        std, prior = (
            np.sqrt(np.diag(self.belief.covariance)),
            build_prior(float(units.steps), self.sgd),
        )
        is_constant = prior.width == FIXED_PRIOR_WIDTH
        centre = np.where(is_constant, prior.centre, centre)
        margins = np.outer([0, -1, 1], np.where(is_constant, 0, _get_normal_quantile(0.9) * std))
        models = np.array(
            [
                LossModel.from_coordinates(x)
                for x in np.clip(centre + margins, prior.lower, prior.upper)
            ]
        )
        scales: dict[str, Any] = dict.fromkeys(("floor", "excess"), units.loss)
        scales |= dict.fromkeys(("onset", "delay", "memory"), units.steps)
        fixed = (is_constant | (std < _IDENTIFIED_STD_RATIO * prior.width)).tolist()
        return {
            name: Parameter(*(models[:, i] * float(scales.get(name, 1))).tolist(), fixed=fixed[i])
            for i, name in enumerate(LossModel._fields)
        }

    def summary(self) -> str:
        """The parameters, each run's errors, and the notes."""
        parameters = self.parameters
        values, lows, highs, fixed = zip(*parameters.values(), strict=True)
        columns = {"parameter": list(parameters), "value": values, "90% from": lows, "to": highs}
        lines = format_table(columns | {"": ["" if each else "?" for each in fixed]}).splitlines()
        descriptions = ["", *(_PARAMETER_DESCRIPTIONS[name] for name in parameters)]
        errors = [np.abs(residuals) for residuals in self.residuals]
        runs = {
            "log": [run.name for run in self.runs],
            "points": [error.size for error in errors],
            "mean error": [f"{error.mean():.3%}" for error in errors],
            "worst": [f"{error.max():.3%}" for error in errors],
        }
        optimizer_name = "SGD" if self.sgd else "Adam or its like"
        notes = [f"The optimizer is taken to be {optimizer_name}.", *self.notes]
        if unidentified := [name for name, each in parameters.items() if not each.fixed]:
            notes.insert(
                0, f"? The logs do not fix {', '.join(unidentified)}. Intervals allow for that."
            )
        described_lines = (
            f"{line}  {text}".rstrip() for line, text in zip(lines, descriptions, strict=True)
        )
        return "\n\n".join(
            filter(None, ["\n".join(described_lines), format_table(runs), "\n".join(notes)])
        )

    def plot(self, forecasts: dict[str, Curve] | None = None, ax: Any = None) -> "Figure":
        """Plot the logs, the fit and `forecasts`, and the residuals on second axes."""
        from ..plotting.fits import plot_fit

        self._require_single()
        if not isinstance(forecasts, dict | None):
            raise ValueError("`forecasts` must be a dict of curves by name. Pass axes as ax=...")
        return plot_fit(self.runs, forecasts or {}, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON, which `CurveFit.load` reads back exactly."""
        runs = [vars(run) for run in self.runs]
        write_fit(path, self.belief, runs, self.sgd, self.notes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        belief, runs, sgd, notes = read_fit(path)
        return cls(belief, tuple(Run(**run) for run in runs), sgd, notes)

    def _is_single(self) -> bool:
        return jnp.ndim(self.warmup_steps) == 0

    def _describe(self) -> str:
        return self.summary()

    def _get_variables(self) -> Variables:
        self._require_single()
        parameters = self.parameters
        columns = dict(zip(Parameter._fields, zip(*parameters.values(), strict=True), strict=True))
        return assign_dimensions("parameter", {"parameter": list(parameters), **columns})


def compute_bounds(curve: Curve, level: float = 0.9) -> tuple[Array, Array]:
    """A forecast's interval. It is normal in log(loss), so it stays positive."""
    is_valid = jnp.isfinite(curve.test_loss) & (curve.test_loss > 0)
    factor = jnp.exp(
        _get_normal_quantile(level) * jnp.where(is_valid, curve.uncertainty / curve.test_loss, 0)
    )
    return curve.test_loss / factor, curve.test_loss * factor


def _get_normal_quantile(level: float) -> float:
    require_scalar(level, "level")
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.9; got {level}.")
    return NormalDist().inv_cdf((1 + level) / 2)

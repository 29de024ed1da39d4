"""`fit_curves`: from logs to a fitted `LossModel`."""

import copy
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._core.validation import MAX_MAGNITUDE, as_arrays, as_static_size, require_flags, require_x64
from .blocks import Blocks, MeshSizes, as_schedule, build_blocks
from .fit import CurveFit, Run
from .forecast import PEAK_COUNT, PEAK_MARGIN, Limits, Posterior, get_early_steps
from .log import Log
from .loss_model import LossModel, Units
from .reading import read_log
from .resumption import complete_schedules

if TYPE_CHECKING:
    from .estimation import Levels
    from .points import Extraction, Points

Source = Log | str | os.PathLike[str]

_MESH = MeshSizes(uniform=48, geometric=32, knots=16, jumps=4)
_MIN_ROWS = len(LossModel._fields) + 2
# By how much log(loss) may differ between runs of one model: from the seed, as a constant or as a
# fraction of the loss's range, and from the model error for each e-fold between their peak lrs.
# In the Step Law runs that error is up to 0.05, and twice the size gives 0.03.
_SEED_TOLERANCE, _RANGE_TOLERANCE, _PEAK_TOLERANCE = 0.02, 0.03, 0.1
_CONSTANT_LR_NOTE = (
    "After warm-up the logs hold one learning rate, so they cannot fix how the loss depends on "
    "it. Forecasts of other schedules are guesses: add a run in which the rate decays."
)


def fit_curves(
    logs: Source | Iterable[Source], *, sgd: bool | None = None, starts: int = 3
) -> CurveFit:
    """Fit runs of one model under different schedules, to forecast it under any other.

    The runs must share everything but the learning rate. Two or three are enough, if the rate
    decays in one, and best if it drops at once in another. Spikes are discounted, and a run that
    diverged is used up to there. Logs of different models raise a ValueError.

    Arguments:
        logs: `Log`s, or paths for `read_log`.
        sgd: whether the optimizer was SGD, whose progress is proportional to its rate. Adam's
            is not. By default the logs decide, which runs with one peak rate can hardly do.
        starts: how many starting points the search takes. The result is repeatable.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.5, 10_000), noise_variance=0.1)
    >>> steps = jnp.arange(50, 4001, 50)
    >>> def run(lr):
    ...     return lc.Log(steps, lr, lc.predict(problem, lc.SGD(lr), steps).test_loss)
    >>> fit = lc.fit_curves([run(lc.schedules.step_decay(0.1, at, 0.3)) for at in (1e3, 3e3)])
    >>> new = lc.schedules.step_decay(0.1, 2e3, 0.1)
    >>> f"{fit.predict(lc.SGD(new), 4000).test_loss:.2f}", f"{run(new).loss[-1]:.2f}"
    ('0.11', '0.11')
    """
    # These import SciPy's optimizers and statistics, which would slow `import losscast`.
    from .estimation import estimate_model
    from .points import extract_points

    require_x64()
    if sgd is not None:
        require_flags(sgd=sgd)
    starts = as_static_size(starts, "starts", maximum=1000)
    notes, names, extractions, points, blocks, peaks = [], [], [], [], [], []
    for log in complete_schedules(_as_logs(logs)):
        extraction = extract_points(log, str(log.name))
        notes += extraction.notes
        if extraction.points is not None:
            horizon = np.asarray(max(np.ceil(extraction.points.steps[-1]), 1.0))
            log_blocks = jax.device_get(
                build_blocks(as_schedule(log.schedule, horizon), horizon, _MESH)
            )
            names.append(log.name)
            extractions.append(extraction)
            points.append(extraction.points)
            blocks.append(log_blocks)
            peaks.append(log.lr[log.steps < horizon].max(initial=log_blocks.lr.max()))
    if (row_count := sum(run.steps.size for run in points)) < _MIN_ROWS:
        message = f"`logs` have {row_count} usable rows, and a fit needs at least {_MIN_ROWS}."
        raise ValueError(" ".join([message, "Log the loss more often, or add runs.", *notes]))
    if max(peaks) == 0:
        raise ValueError("The `lr` of every log is 0. Check that it was not rounded when saved.")

    max_steps = max(float(run_blocks.edges[-1]) for run_blocks in blocks)
    units = as_arrays(Units(max_steps, max(peaks), min(np.quantile(p.loss, 0.02) for p in points)))  # pyright: ignore[reportArgumentType]
    estimate = estimate_model(points, blocks, units, sgd, starts)
    if estimate.levels is not None:
        _check_single_model(estimate.levels, names, peaks, points)
    warmups = [_get_warmup_steps(run_blocks) for run_blocks in blocks]
    if (lowest_lr := _get_lowest_lr(blocks, warmups)) > 0.9 * units.lr:
        notes.append(_CONSTANT_LR_NOTE)
    notes += estimate.notes
    runs = zip(names, points, estimate.fitted, strict=True)
    runs = tuple(Run(name, run.steps, run.loss, fitted) for name, run, fitted in runs)
    quantiles = np.quantile(peaks, np.linspace(0, 1, PEAK_COUNT), method="nearest")
    fields: tuple[Any, ...] = (
        *(
            estimate.coordinates,
            estimate.covariance,
            units,
            estimate.misfit,
            estimate.scatter,
            estimate.max_effective_time,
        ),
        *(min(warmups), lowest_lr, _get_limits(extractions, peaks)),
        _estimate_early_misfit(points, estimate.fitted, units),
        np.maximum(quantiles / max(peaks), 1e-12),
    )
    belief = Posterior._make(fields)
    return CurveFit(as_arrays(belief), runs, estimate.sgd, tuple(notes))


def _as_logs(logs: Source | Iterable[Source]) -> list[Log]:
    is_collection = isinstance(logs, Iterable) and not isinstance(logs, str)
    sources = list(logs) if is_collection else [logs]  # pyright: ignore[reportArgumentType]
    if not sources:
        raise ValueError("`logs` is empty: give two or three runs, as lc.Log or as paths.")
    for source in sources:
        if not isinstance(source, Log | str | os.PathLike):
            raise ValueError(f"`logs` must hold lc.Log objects or paths, not {source!r:.60}.")
    loaded_logs = [copy.copy(x) if isinstance(x, Log) else read_log(x) for x in sources]  # pyright: ignore[reportArgumentType]
    for number, log in enumerate(loaded_logs, 1):
        log.name = log.name or f"log {number}"
    return loaded_logs


def _check_single_model(
    levels: "Levels", names: list[str], peaks: list[float], points: list["Points"]
) -> None:
    """Raise if two runs' losses differ by a factor that their schedules do not explain."""
    differences = levels.values[:, None] - levels.values[None]
    variances = np.diag(levels.covariance)
    errors = np.sqrt(np.maximum(variances[:, None] + variances[None] - 2 * levels.covariance, 0))
    log_loss = np.log(np.concatenate([run.loss for run in points]))
    log_peaks = np.log(np.maximum(peaks, 1e-6 * max(peaks)))
    tolerance = max(_SEED_TOLERANCE, _RANGE_TOLERANCE * np.ptp(np.percentile(log_loss, [5, 95])))
    tolerance = tolerance + _PEAK_TOLERANCE * np.abs(log_peaks[:, None] - log_peaks[None])
    excess = differences - np.maximum(tolerance, 4 * errors)
    high, low = np.unravel_index(np.argmax(excess), excess.shape)
    if excess[high, low] > 0:
        if names[high] == names[low]:
            names = [f"{name} (log {number})" for number, name in enumerate(names, 1)]
        raise ValueError(
            f"The logs are not of one model: the loss of {names[high]} is "
            f"{np.expm1(differences[high, low]):.0%} above that of {names[low]}, beyond what their "
            "schedules explain. Runs must share the model size, batch, data and kind of loss. Fit "
            "each model's logs separately."
        )


def _estimate_early_misfit(
    points: list["Points"], fitted: list[np.ndarray], units: Units
) -> np.ndarray:
    """Return the smallest residual of any run, beyond its noise: a spike belongs to one run."""
    steps, errors = np.asarray(get_early_steps(units)), []
    for run, loss in zip(points, fitted, strict=True):
        error = np.maximum(np.abs(run.loss / loss - 1) - 2 * run.scatter, 0)
        errors.append(np.interp(steps, run.steps, error, left=np.nan, right=np.nan))
    return np.nan_to_num(np.fmin.reduce(errors))


def _get_limits(extractions: list["Extraction"], peaks: list[float]) -> Limits:
    stable = [peak for run, peak in zip(extractions, peaks, strict=True) if not run.diverged]
    ends = [run.points.steps[-1] for run in extractions if run.points and run.overfitted]
    # A run that diverged at the peak of a stable one does not show a limit on the lr.
    has_lr_limit = stable and max(peaks) > PEAK_MARGIN * max(stable)
    return Limits(max(stable) if has_lr_limit else MAX_MAGNITUDE, min(ends, default=MAX_MAGNITUDE))


def _get_warmup_steps(blocks: Blocks) -> float:
    """Return the first step at which the lr is within 0.5% of its peak."""
    block_start_lr = np.asarray(blocks.lr)[:, 0]
    return float(blocks.edges[np.argmax(block_start_lr >= 0.995 * block_start_lr.max())])


def _get_lowest_lr(blocks: list[Blocks], warmups: list[float]) -> float:
    """Return the lowest lr that any run used after its warm-up."""
    return min(
        float(lr[(edges[:-1] >= warmup) & (np.diff(edges) > 0)].min(initial=np.inf))
        for (edges, lr), warmup in zip(blocks, warmups, strict=True)
    )

"""From a log's rows to the few hundred points that are fitted."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import ndimage, stats

from .log import Log

MAX_POINTS = 256
# A spike is this many robust deviations above the median of the rows around it.
_SPIKE_THRESHOLD, _SPIKE_WINDOW = 6.0, 15
# Noisier rows are averaged, down to this many points, or a forecast's error would be their noise.
_MAX_SCATTER, _MIN_BINS = 0.1, 16
# A loss that ends this fraction above its minimum, and more than its noise, has turned upward.
_MIN_RISE = 0.03


class Points(NamedTuple):
    """Means over consecutive rows. `scatter` is the standard error of each `log(loss)`.

    Each loss is a mean over the `window` updates up to its step, or instantaneous if that is 0.
    """

    steps: Float[np.ndarray, " points"]
    window: Float[np.ndarray, " points"]
    loss: Float[np.ndarray, " points"]
    scatter: Float[np.ndarray, " points"]


class Extraction(NamedTuple):
    """The points, or None if no row is usable, and why later rows were left out."""

    points: Points | None
    notes: list[str]
    diverged: bool = False
    overfitted: bool = False


def extract_points(log: Log, name: str) -> Extraction:
    if (log.loss[np.isfinite(log.loss)] < 0).any():
        raise ValueError(
            f"The `loss` of {name} has negative values, but the fit weighs relative errors. "
            "Add a constant to every log's loss to make it positive."
        )
    usable = np.isfinite(log.loss) & (log.loss > 0)
    if not usable.any():
        return Extraction(None, [f"{name} has no finite, positive loss, and is left out."])
    rows, notes = np.stack([log.steps, _get_windows(log), log.loss])[:, usable], []
    if diverged := _has_diverged(log.loss, usable):
        # A quantile, because the minimum of a noisy loss may come long before the end.
        rows = rows[:, : np.flatnonzero(rows[2] <= 1.02 * np.quantile(rows[2], 0.05))[-1] + 1]
        notes.append(f"{name} blew up: it diverged after step {rows[0, -1]:.0f}, and is cut there.")
    if skipped := np.count_nonzero(~usable & (log.steps < rows[0, -1])):
        notes.append(f"{name} has {skipped} rows whose loss is NaN, inf or 0: they are left out.")

    points = _reduce_rows(rows)
    minimum = None if diverged else _find_turning_point(points, log)
    if minimum is not None:
        points = Points(*(field[: minimum + 1] for field in points))
        notes.append(
            f"The loss of {name} rises after step {points.steps[-1]:.0f}, as in overfitting. The "
            "log is cut there, and later steps are not forecast."
        )
    return Extraction(points, notes, diverged, minimum is not None)


def _get_windows(log: Log) -> np.ndarray:
    if not log.averaged:
        return np.zeros(log.steps.size)
    # Rows may be absent, before the first one too, so no window exceeds the usual spacing.
    gaps = np.diff(log.steps, prepend=0)
    windows = np.minimum(gaps, np.median(gaps))
    return np.where(windows > 1, windows, 0.0)


def _has_diverged(all_loss: np.ndarray, usable: np.ndarray) -> bool:
    loss, indices = all_loss[usable], np.flatnonzero(usable)
    tail = all_loss[indices[-1] + 1 :]
    # A loss that is evaluated in every tenth row is NaN in the nine between.
    gaps = np.diff(indices) - 1
    is_missing = np.isnan(tail).all() and gaps.size > 0 and tail.size <= np.median(gaps)
    # The Hugging Face Trainer logs 0 for NaN, whereas a loss that rounds to 0 was small before.
    is_rounded = (tail == 0).all() and loss[-1] < 1e-2 * loss.max()
    count = max(5, loss.size // 100)
    has_grown = np.median(loss[-count:]) > 1.25 * np.median(loss[:count])
    return bool(has_grown or (tail.size and not is_missing and not is_rounded))


def _find_turning_point(points: Points, log: Log) -> int | None:
    """Return the index of the minimum, if the loss then rises steadily while the lr does not."""
    size = points.steps.size
    smoothed = ndimage.median_filter(np.log(points.loss), max(5, size // 20) | 1, mode="mirror")
    minimum = int(np.argmin(smoothed))
    rise = smoothed[minimum:] - smoothed[minimum]
    if rise.size < max(5, size // 10) or rise[-1] < max(_MIN_RISE, 4 * points.scatter[-1]):
        return None
    lr = log.lr[log.steps >= points.steps[minimum]]
    is_steady = np.corrcoef(np.arange(rise.size), rise)[0, 1] > 0.9
    return minimum if is_steady and lr.max() <= 1.05 * lr[0] else None


def _reduce_rows(rows: np.ndarray) -> Points:
    """Average the (step, window, loss) columns of `rows` into bins, if they are many or noisy."""
    starts = np.arange(rows.shape[1])
    if starts.size > MAX_POINTS:
        rows = rows[:, ~_find_spikes(np.log(rows[2]))]
        starts = _get_bin_starts(rows[0])
    points = _average_bins(rows, starts)
    stride = math.ceil((np.median(points.scatter) / _MAX_SCATTER) ** 2)
    stride = min(stride, starts.size // _MIN_BINS)
    return _average_bins(rows, starts[::stride]) if stride > 1 else points


def _find_spikes(log_loss: np.ndarray) -> np.ndarray:
    """Mask the rows that would bias a mean. The fit itself discounts outlying points."""
    rise = log_loss - ndimage.median_filter(log_loss, _SPIKE_WINDOW, mode="nearest")
    # Differences, because a smooth curve equals its running median.
    noise = ndimage.median_filter(np.abs(np.diff(log_loss)), 4 * _SPIKE_WINDOW + 1, mode="mirror")
    return rise > _SPIKE_THRESHOLD * np.append(noise[0], noise)


def _get_bin_starts(steps: np.ndarray) -> np.ndarray:
    """Bins have equal length, except for shorter ones at the start, where the curve bends."""
    early_bin_count = MAX_POINTS // 4
    edges = np.linspace(steps[0], steps[-1], MAX_POINTS - early_bin_count + 1)
    uniform_start = edges[16]
    edges = np.append(
        np.geomspace(steps[0] + 1, uniform_start + 1, early_bin_count + 16)[:-1] - 1, edges[16:-1]
    )
    return np.unique(np.append(0, np.searchsorted(steps, edges[1:])))


def _average_bins(rows: np.ndarray, starts: np.ndarray) -> Points:
    counts = np.diff(starts, append=rows.shape[1])
    steps, window, loss = np.add.reduceat(rows, starts, axis=1) / counts
    scatter = _estimate_row_scatter(steps, np.log(loss), counts) / np.sqrt(counts)
    return Points(steps, window, loss, scatter)


def _estimate_row_scatter(steps: np.ndarray, log_loss: np.ndarray, counts: np.ndarray) -> float:
    """Estimate one row's noise from each point's distance to the line through its neighbours."""
    if steps.size < 3:
        return 0.0
    right_weight = (steps[1:-1] - steps[:-2]) / (steps[2:] - steps[:-2])
    deviation = log_loss[1:-1] - (1 - right_weight) * log_loss[:-2] - right_weight * log_loss[2:]
    variance = (
        1 / counts[1:-1] + (1 - right_weight) ** 2 / counts[:-2] + right_weight**2 / counts[2:]
    )
    return float(stats.median_abs_deviation(deviation / np.sqrt(variance), scale="normal"))  # pyright: ignore[reportArgumentType]

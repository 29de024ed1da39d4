"""The exponents alpha and beta: measured on data, and converted to other papers' terms."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._core.result import AbstractResult
from .._core.validation import (
    Scalar,
    as_real_array,
    as_static_size,
    check_magnitude,
    check_positive,
    raise_on_failed_check,
    require_broadcast,
    require_scalar,
)
from .._core.xarray_export import Variables, assign_dimensions
from ..problems.dataset import Dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_MODES = 8
# Beyond rank rows / 20, sampling noise visibly biases the eigenvalues.
_ROWS_PER_MODE = 20


def to_source_capacity(alpha: Scalar, beta: Scalar) -> tuple[Scalar, Scalar]:
    """The source r and the capacity a: eigenvalues j^(-a), with label power j^(-1 - 2 r a).

    >>> lc.to_source_capacity(alpha=1.0, beta=0.5)
    (0.5, 2.0)
    """
    alpha, beta = _validate_exponents(alpha=alpha, beta=beta)
    return (2 * alpha + 2 * beta - 1) / (4 * alpha), 2 * alpha


def from_source_capacity(source: Scalar, capacity: Scalar) -> tuple[Scalar, Scalar]:
    """(alpha, beta), the inverse of `to_source_capacity`.

    >>> lc.from_source_capacity(source=0.5, capacity=2.0)
    (1.0, 0.5)
    """
    capacity, source = _validate_exponents(capacity=capacity, source=source)
    return capacity / 2, source * capacity + (1 - capacity) / 2


def _validate_exponents(**exponents: Any) -> list[Scalar]:
    """Validate the spectrum's and the target's exponent. Python numbers are returned as is."""
    arrays = {name: as_real_array(value, name) for name, value in exponents.items()}
    require_broadcast(**arrays)
    spectrum, target = arrays
    # A flat spectrum has no source exponent.
    raise_on_failed_check(
        [check_positive(arrays[spectrum], spectrum), check_magnitude(arrays[target], target)]
    )
    return [x if isinstance(x, int | float) else arrays[name] for name, x in exponents.items()]


class Decay(NamedTuple):
    """`values`, by rank j from 1, fitted by `scale * j^(-exponent)` between two `ranks`."""

    values: np.ndarray
    ranks: tuple[int, int]
    scale: float
    exponent: float
    margin: float

    def average_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle rank and the mean value of bins that widen with the rank."""
        return _average_geometric_bins(self.values)[1:]


class Exponents(AbstractResult):
    """What `estimate_exponents` returns. `noise_level` is the power that noise gives each mode."""

    alpha: float
    beta: float
    alpha_interval: tuple[float, float]
    beta_interval: tuple[float, float]
    eigenvalues: Decay
    label_powers: Decay
    noise_level: float

    def _is_single(self) -> bool:
        return np.ndim(self.alpha) == 0

    def _describe(self) -> str:
        return "Exponents(alpha={:.3f} [{:.3f}, {:.3f}], beta={:.3f} [{:.3f}, {:.3f}])".format(
            self.alpha, *self.alpha_interval, self.beta, *self.beta_interval
        )

    def plot(self, ax: Any = None) -> "Figure":
        """Both decays beside their fits, on two axes. A power law puts the circles on the line."""
        from ..plotting.studies import plot_exponents

        return plot_exponents(self, ax)

    def _get_variables(self) -> Variables:
        numbers = {}
        for name in ("alpha", "beta"):
            low, high = getattr(self, f"{name}_interval")
            numbers |= {name: getattr(self, name), f"{name}_low": low, f"{name}_high": high}
        return assign_dimensions("", numbers | {"noise_level": self.noise_level})


def estimate_exponents(
    data: Dataset, *, ranks: tuple[int, int] | None = None, confidence: float = 0.95
) -> Exponents:
    """Fit eigenvalues by j^(-2 alpha), and the labels' power on them by j^(-2 alpha - 2 beta).

    An interval is the scatter about the fit, at this `confidence`, plus half the difference
    between the slopes of the first and the second half. So it is wide where there is no power law.

    Arguments:
        data: its training rows are used. They cannot be traced.
        ranks: the first and last rank to fit, from 1. By default they stop at a twentieth of the
            rows, and beta's where the labels' power falls below the noise level.

    >>> spectrum = lc.power_law(alpha=0.7, beta=0.3, dim=50)
    >>> drawn = lc.LeastSquares(spectrum, samples=20_000).draw(jax.random.key(0))
    >>> round(lc.estimate_exponents(lc.Dataset(drawn.x, drawn.y)).alpha, 1)
    0.7
    """
    if not isinstance(data, Dataset):
        raise ValueError(f"`data` must be an lc.Dataset, not {data!r:.60}.")
    require_scalar(confidence, "confidence")
    if ranks is not None and as_real_array(ranks, "ranks").shape != (2,):
        raise ValueError(f"`ranks` must be a first and a last, such as (1, 50), not {ranks!r:.60}.")
    if not 0 < confidence < 1:
        raise ValueError("`confidence` must be between 0 and 1, such as 0.95.")
    eigenvalues, powers, noise_variance = map(np.asarray, data.label_spectrum())
    rank, noise_level = np.count_nonzero(eigenvalues), float(noise_variance) / len(data.x)
    eigenvalues, powers = eigenvalues[:rank], powers[:rank] - noise_level

    if ranks is None:
        first, last = 1, int(min(rank, max(len(data.x) // _ROWS_PER_MODE, _MIN_MODES)))
        last_signal_rank = min(last, _find_last_rank_above(powers, noise_level))
    else:
        first, last = (as_static_size(end, "ranks") for end in ranks)
        last_signal_rank = last
    if last > rank or last - first + 1 < _MIN_MODES:
        raise ValueError(
            f"`ranks` must span at least {_MIN_MODES} of the {rank} nonzero modes of `data`, "
            f"but runs from {first} to {last}."
        )
    if last_signal_rank < _MIN_MODES or not powers[first - 1 : last_signal_rank].sum() > 0:
        raise ValueError(
            f"Fewer than {_MIN_MODES} modes of `data` carry more label power than its noise, "
            "so beta cannot be measured. Use more rows."
        )
    spectrum = _fit_decay(eigenvalues, 0.0, first, last, confidence)
    labels = _fit_decay(powers, noise_level, first, last_signal_rank, confidence)
    alpha, beta = spectrum.exponent / 2, (labels.exponent - spectrum.exponent) / 2
    alpha_margin, beta_margin = spectrum.margin / 2, (labels.margin + spectrum.margin) / 2
    alpha_interval = alpha - alpha_margin, alpha + alpha_margin
    beta_interval = beta - beta_margin, beta + beta_margin
    return Exponents(alpha, beta, alpha_interval, beta_interval, spectrum, labels, noise_level)


def _average_geometric_bins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last rank, middle rank and mean value of bins whose edges grow by 1.5 times."""
    starts = np.unique(np.floor(1.5 ** np.arange(60))).astype(int) - 1
    starts = starts[starts < values.size]
    ends = np.append(starts[1:], values.size)
    return ends, np.sqrt((starts + 1) * ends), np.add.reduceat(values, starts) / (ends - starts)


def _find_last_rank_above(values: np.ndarray, level: float) -> int:
    ends, _, means = _average_geometric_bins(values)
    return int(ends[means > level].max(initial=0))


def _fit_decay(
    values: np.ndarray, offset: float, first: int, last: int, confidence: float
) -> Decay:
    from scipy.special import stdtrit

    ranks = np.arange(first, last + 1)
    scale, exponent, error = _fit_gamma_regression(ranks, values[ranks - 1], offset)
    halves = np.split(ranks, [max(int((first * last) ** 0.5) - first + 1, _MIN_MODES // 2)])
    head_exponent, tail_exponent = (
        _fit_gamma_regression(half, values[half - 1], offset)[1] for half in halves
    )
    margin = (
        stdtrit(ranks.size - 2, (1 + confidence) / 2) * error
        + abs(head_exponent - tail_exponent) / 2
    )
    return Decay(values, (first, last), scale, exponent, float(margin))


def _fit_gamma_regression(
    ranks: np.ndarray, values: np.ndarray, offset: float
) -> tuple[float, float, float]:
    """Return the scale, the exponent and its standard error, for gamma-distributed values.

    The observations are `values + offset`. A label power is the square of a noisy number, so a fit
    to its logarithm would be biased.
    """
    from scipy.optimize import minimize

    design = np.stack([np.ones(ranks.size), -np.log(ranks)], axis=1)
    # A compromise between equal weight per mode, where the tail dominates, and per decade.
    weights = ranks**-0.5 / np.sum(ranks**-0.5)
    observed = np.maximum(values + offset, 1e-30 * np.max(values + offset, initial=1e-200))

    def compute_negative_log_likelihood(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        signal = np.exp(np.clip(design @ coefficients, -600, 600))
        ratio = observed / (signal + offset)
        log_signal_gradient = weights * (1 - ratio) * signal / (signal + offset)
        return float(weights @ (ratio + np.log(signal + offset))), log_signal_gradient @ design

    coefficients = minimize(
        compute_negative_log_likelihood,
        np.linalg.lstsq(design, np.log(observed))[0],
        jac=True,
        tol=1e-10,
    ).x
    signal = np.exp(np.clip(design @ coefficients, -600, 600))
    scaled = design * (signal / (signal + offset))[:, None]
    # The sandwich estimate, with each residual enlarged by its leverage (HC3).
    influence = np.linalg.pinv(scaled.T @ (weights[:, None] * scaled)) @ scaled.T * weights
    leverage = np.minimum(np.sum(scaled * influence.T, axis=1), 0.99)
    residuals = (observed / (signal + offset) - 1) / (1 - leverage)
    return (
        float(np.exp(coefficients[0])),
        float(coefficients[1]),
        float(np.linalg.norm(influence[1] * residuals)),
    )

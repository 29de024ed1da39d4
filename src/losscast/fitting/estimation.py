"""Maximum a posteriori estimation of a `LossModel`, with its Laplace covariance."""

import copy
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import optimize, stats

from .blocks import Blocks, average_over_windows
from .loss_model import DELAY_INDEX, LossModel, Units, compute_misfit_scale, solve_loss_model
from .points import MAX_POINTS, Points
from .prior import ODDS_AGAINST_SGD, RUN_LOG_DELAY_STD, Prior, build_prior

_SHARED_COUNT, _SATURATION_INDEX = (
    len(LossModel._fields),
    LossModel._fields.index("noise_saturation"),
)
# Residuals are taken to follow Student's t, whose heavy tails discount spikes.
_DEGREES_OF_FREEDOM = 4.0
# The minimum relative model error, which applies even to a log without noise.
_MIN_MISFIT = 3e-4
# Model error is smooth, so more rows do not average it out: each log counts as this many
# independent samples of it.
_MISFITS_PER_LOG = 4
# If every run's median residual is below this, the runs come from one model.
_NEGLIGIBLE_RESIDUAL = 1e-3
# The `ftol` of each refinement. The noise model is re-estimated before each.
_TOLERANCES = (1e-3, 1e-4, 1e-5)
_AMBIGUOUS_OPTIMIZER_NOTE = (
    "The logs hardly tell SGD from Adam, which matters most at another peak lr. Say which with "
    "sgd=True or False (--sgd or --adam)."
)


class Levels(NamedTuple):
    """Each run's log(loss) offset from a common `LossModel`, up to an additive constant."""

    values: Float[np.ndarray, " runs"]
    covariance: Float[np.ndarray, "runs runs"]


class Estimate(NamedTuple):
    """A fit. `fitted` has the model's loss at each run's points, with that run's own delay."""

    coordinates: Float[np.ndarray, " parameters"]
    covariance: Float[np.ndarray, "parameters parameters"]
    misfit: float
    scatter: float
    max_effective_time: float
    fitted: list[np.ndarray]
    sgd: bool
    notes: list[str]
    levels: Levels | None


class _NoiseModel(NamedTuple):
    """Each point's standard deviation, and its weight, which is below 1 for correlated errors.

    `correlation_length` is the integrated autocorrelation of the residuals, in points.
    """

    deviation: Float[np.ndarray, " points"]
    effective_weight: Float[np.ndarray, " points"]
    misfit: float
    correlation_length: float


@jax.jit
def _evaluate_model(
    coordinates: Array, units: Units, blocks: Blocks, steps: Array, window: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Return the Jacobian of log(loss), then log(loss) and the final effective time."""

    def compute_log_loss(coordinates: Array) -> tuple[Array, tuple[Array, Array]]:
        trajectory = solve_loss_model(LossModel.from_coordinates(coordinates), units, blocks)
        loss = average_over_windows(blocks.edges, trajectory.loss, steps, window)
        value = jnp.log(jnp.maximum(loss, 1e-100))
        return value, (value, trajectory.effective_time[-1, -1])

    return jax.jacfwd(compute_log_loss, has_aux=True)(coordinates)


class _Posterior:
    """The posterior over the model's coordinates, followed by each run's shift of log(delay).

    With `free_levels`, each run's loss may also have any constant factor.
    """

    free_levels = False

    def __init__(
        self, points: list[Points], blocks: list[Blocks], units: Units, prior: Prior
    ) -> None:
        self.points, self.blocks, self.units = points, blocks, units
        loss = np.concatenate([run.loss for run in points]) / float(units.loss)
        self.observed, self.misfit_scale = np.log(loss), np.asarray(compute_misfit_scale(loss))
        self.scatter = np.concatenate([run.scatter for run in points])
        sizes = [run.steps.size for run in points]
        self.splits, self.run_sizes = np.cumsum(sizes)[:-1], np.repeat(sizes, sizes)
        delay_shift_priors = np.outer([0, RUN_LOG_DELAY_STD, -1, 1], np.ones(len(points)))
        self.prior = Prior(*np.hstack([prior, delay_shift_priors]))

    def compute_residuals(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return log(fitted / observed), its Jacobian, and the runs' largest effective time."""
        values, jacobian, max_effective_time = [], [], 0.0
        # One run at a time, padded, so that any logs share one compiled function.
        for run, (points, blocks) in enumerate(zip(self.points, self.blocks, strict=True)):
            size, run_indicator = points.steps.size, np.eye(len(self.points))[run]
            coordinates = unknowns[:_SHARED_COUNT].copy()
            coordinates[DELAY_INDEX] += unknowns[_SHARED_COUNT + run]
            steps = np.pad([points.steps, points.window], ((0, 0), (0, MAX_POINTS - size)))
            derivative, (value, final_time) = jax.device_get(
                _evaluate_model(coordinates, self.units, blocks, *steps)
            )
            max_effective_time = max(max_effective_time, float(final_time))
            values.append(value[:size])
            jacobian.append(
                np.hstack(
                    [derivative[:size], np.outer(derivative[:size, DELAY_INDEX], run_indicator)]
                )
            )
        return np.concatenate(values) - self.observed, np.concatenate(jacobian), max_effective_time

    def average_runs(self, values: np.ndarray, noise: _NoiseModel) -> np.ndarray:
        """Replace each point's value with the weighted mean of its run."""
        runs = (np.split(x, self.splits) for x in (values, noise.deviation**-2))
        means = [np.average(run, 0, weights) for run, weights in zip(*runs, strict=True)]
        return np.repeat(means, np.diff(self.splits, prepend=0, append=len(values)), axis=0)

    def remove_levels(self, values: np.ndarray, noise: _NoiseModel) -> np.ndarray:
        return values - self.average_runs(values, noise) if self.free_levels else values

    def estimate_noise(self, residuals: np.ndarray) -> _NoiseModel:
        """Estimate the misfit from the median of `residuals`, and their correlation length."""

        def compute_deviation(misfit: float) -> np.ndarray:
            return np.hypot(self.scatter, misfit * self.misfit_scale)

        def compute_excess(misfit: float) -> float:
            return np.median(np.abs(residuals) / compute_deviation(misfit)) - stats.norm.ppf(0.75)  # pyright: ignore[reportReturnType]

        misfit = _MIN_MISFIT
        if compute_excess(misfit) > 0:
            misfit = float(optimize.brentq(compute_excess, misfit, 1e3))  # pyright: ignore[reportArgumentType]
        scores = np.split(np.clip(residuals / compute_deviation(misfit), -2, 2), self.splits)
        correlation_length = _estimate_correlation_length(scores)
        misfit_correlation_length = np.maximum(
            self.run_sizes / _MISFITS_PER_LOG, correlation_length
        )
        variance = (
            correlation_length * self.scatter**2
            + misfit_correlation_length * (misfit * self.misfit_scale) ** 2
        )
        return _NoiseModel(
            compute_deviation(misfit),
            compute_deviation(misfit) ** 2 / variance,
            misfit,
            correlation_length,
        )

    def maximize(
        self, start: np.ndarray, noise: _NoiseModel, tolerance: float
    ) -> optimize.OptimizeResult:
        jacobians = {}

        def whiten_residuals(unknowns: np.ndarray) -> np.ndarray:
            residuals, jacobian, _ = self.compute_residuals(unknowns)
            residuals, jacobian = (self.remove_levels(x, noise) for x in (residuals, jacobian))
            # Half the square of this is the negative log of Student's density.
            scores = residuals / noise.deviation
            negative_log_likelihood = (_DEGREES_OF_FREEDOM + 1) * np.log1p(
                scores**2 / _DEGREES_OF_FREEDOM
            )
            robust_factor = np.sqrt(
                (negative_log_likelihood + 1e-30)
                / (scores**2 + 1e-30 * _DEGREES_OF_FREEDOM / (_DEGREES_OF_FREEDOM + 1))
            )
            derivative = (
                (_DEGREES_OF_FREEDOM + 1)
                / (_DEGREES_OF_FREEDOM + scores**2)
                / robust_factor
                / noise.deviation
            )
            weight = np.sqrt(noise.effective_weight)
            jacobians[unknowns.tobytes()] = np.vstack(
                [(weight * derivative)[:, None] * jacobian, np.diag(1 / self.prior.width)]
            )
            prior_terms = (unknowns - self.prior.centre) / self.prior.width
            return np.append(weight * robust_factor * scores, prior_terms)

        return optimize.least_squares(
            whiten_residuals,
            np.clip(start, self.prior.lower, self.prior.upper),
            lambda unknowns: jacobians.pop(unknowns.tobytes()),  # pyright: ignore[reportArgumentType]
            bounds=(self.prior.lower, self.prior.upper),
            x_scale=self.prior.width,  # pyright: ignore[reportArgumentType]
            ftol=tolerance,
            max_nfev=150,
        )


def _estimate_correlation_length(runs: list[np.ndarray]) -> float:
    """The integrated autocorrelation, summed up to its first negative lag."""
    sums = np.zeros(MAX_POINTS + 1)
    for scores in runs:
        sums[: scores.size] += np.correlate(scores, scores, "full")[scores.size - 1 :]
    return 1 + 2 * sums[1 : np.argmax(sums <= 0)].sum() / max(sums[0], 1e-30)


def _get_starts(prior: Prior, count: int) -> np.ndarray:
    """Return the prior's centre, then `count - 1` deterministic Halton points around it."""
    fractions = stats.qmc.Halton(prior.centre.size, rng=0).random(count)
    offsets = 2 * fractions - 1
    offsets[0] = offsets[:, _SHARED_COUNT:] = 0
    return prior.centre + offsets * np.minimum(prior.width, 2)


class _PosteriorMode(NamedTuple):
    """The maximum of the posterior under one prior, and the noise model used to find it."""

    posterior: _Posterior
    result: optimize.OptimizeResult
    noise: _NoiseModel

    @property
    def covariance(self) -> np.ndarray:
        return np.linalg.inv(self.result.jac.T @ self.result.jac)[:_SHARED_COUNT, :_SHARED_COUNT]


def _get_initial_noise(posterior: _Posterior) -> _NoiseModel:
    # Initially only large residuals count as outliers: from a distant start, every point would.
    misfit = 0.03 * max(np.ptp(np.percentile(posterior.observed, [5, 95])), 1e-2)
    deviation = np.hypot(posterior.scatter, misfit * posterior.misfit_scale)
    return _NoiseModel(deviation, np.ones_like(deviation), misfit, 1.0)


def _find_posterior_mode(posterior: _Posterior, starts: int) -> _PosteriorMode:
    noise = _get_initial_noise(posterior)
    candidates = [
        posterior.maximize(start, noise, 1e-2) for start in _get_starts(posterior.prior, starts)
    ]
    best = min(candidates, key=lambda result: result.cost)
    for tolerance in _TOLERANCES:
        noise = posterior.estimate_noise(
            posterior.remove_levels(posterior.compute_residuals(best.x)[0], noise)
        )
        best = posterior.maximize(best.x, noise, tolerance)
    return _PosteriorMode(posterior, best, noise)


def _compute_log_evidence(mode: _PosteriorMode, noise: _NoiseModel) -> float:
    """Laplace's approximation, up to a constant that depends only on `noise`."""
    # The conservative weights used for extrapolation would mask a significant difference in fit.
    noise = noise._replace(
        effective_weight=np.full_like(noise.effective_weight, 1 / noise.correlation_length)
    )
    result = mode.posterior.maximize(mode.result.x, noise, 1e-3)
    scaled = result.jac * mode.posterior.prior.width[None]
    return -result.cost - np.linalg.slogdet(scaled.T @ scaled)[1] / 2


def _estimate_levels(mode: _PosteriorMode) -> Levels | None:
    """Refit with a free factor on each run's loss, unless one model already fits every run."""
    posterior = copy.copy(mode.posterior)
    errors = np.split(np.abs(posterior.compute_residuals(mode.result.x)[0]), posterior.splits)
    if len(errors) == 1 or max(map(np.median, errors)) < _NEGLIGIBLE_RESIDUAL:
        return None
    posterior.free_levels = True
    # The joint fit may have biased the model to absorb the factors, so restart the search.
    _, result, noise = _find_posterior_mode(posterior, 1)
    residuals, jacobian, _ = posterior.compute_residuals(result.x)
    run_starts = np.append(0, posterior.splits)
    means, gradients = (posterior.average_runs(x, noise)[run_starts] for x in (residuals, jacobian))
    covariance = gradients @ np.linalg.solve(result.jac.T @ result.jac, gradients.T)
    precisions = np.add.reduceat(noise.effective_weight / noise.deviation**2, run_starts)
    return Levels(-means, covariance + np.diag(1 / precisions))


def estimate_model(
    points: list[Points], blocks: list[Blocks], units: Units, sgd: bool | None, starts: int
) -> Estimate:
    """Fit the model to `points`. If `sgd` is None, select the prior by its Bayesian evidence."""

    def find_mode(sgd: bool) -> _PosteriorMode:
        return _find_posterior_mode(
            _Posterior(points, blocks, units, build_prior(float(units.steps), sgd)), starts
        )

    mode, notes = find_mode(bool(sgd)), []
    # SGD's noise never saturates, so logs in which it clearly does need no second search.
    margin = 3 * np.sqrt(mode.covariance[_SATURATION_INDEX, _SATURATION_INDEX])
    if sgd is None and mode.result.x[_SATURATION_INDEX] < margin:
        alternative_fit = find_mode(True)
        lower_noise = min(mode.noise, alternative_fit.noise, key=lambda noise: noise.misfit)
        log_odds = _compute_log_evidence(alternative_fit, lower_noise) - _compute_log_evidence(
            mode, lower_noise
        )
        log_odds -= np.log(ODDS_AGAINST_SGD)
        if log_odds > 0:
            mode, sgd = alternative_fit, True
        if abs(log_odds) < np.log(10):
            notes.append(_AMBIGUOUS_OPTIMIZER_NOTE)
    posterior, best, noise = mode
    if not best.success:
        notes.append("The search did not converge. Check the residuals.")
    residuals, _, max_effective_time = posterior.compute_residuals(best.x)
    fitted = np.split(float(units.loss) * np.exp(residuals + posterior.observed), posterior.splits)
    # Scatter grows with the lr, and a new run may stay at the peak, so use the noisiest log's.
    errors = noise.misfit, max(float(np.median(run.scatter)) for run in points)
    fields = *errors, max_effective_time, fitted, bool(sgd), notes, _estimate_levels(mode)
    return Estimate(best.x[:_SHARED_COUNT], mode.covariance, *fields)

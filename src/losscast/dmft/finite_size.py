"""An estimate of the distance between mean-field theory and the mean of finite runs.

The theory follows the means of the student's moments. In a finite run they fluctuate, and to
second order each fluctuation biases the mean loss by its variance times a curvature. The variances
come from the solution's own statistics, and the curvatures from finite differences of the test
loss. docs/dmft-theory.md lists the terms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.sobol import sample_sobol_normals
from ..problems.generalization import Moments, compute_test_observables
from .forward_solve import MarchSolution
from .history import get_first_row
from .nodes import get_spectral_measures
from .setup import Setup
from .weights import Fluctuations

# The variance of each finite difference, as a fraction of the variance that it perturbs.
_PERTURBATION = 0.05
# Finite differences share their quadrature points, so few are needed.
_QUADRATURE_POINTS = 256
# Covers the bias of the gradient, which has the order of the bias of the loss. To check it against
# real runs: `python benchmarks/dmft.py finite-size`.
_SAFETY_FACTOR = 2.0


class _Differences(NamedTuple):
    """An observable, and its changes under perturbations of the moments."""

    value: Array
    parallel: Array
    """Second difference in the student's component along the teacher."""
    orthogonal: Array
    """Second difference in the variance orthogonal to the teacher."""
    orthogonal_derivative: Array
    """First difference in that variance."""
    noise: Array
    """Derivative in the logarithm of the weights' variance between runs."""
    displacement: Array
    """Change when the orthogonal variance grows by the coherent displacement."""


def estimate_finite_size_errors(
    setup: Setup, solution: MarchSolution, steps: Array
) -> dict[str, Array]:
    """The absolute errors of "test_loss" and "cosine" at `steps`."""
    integer_steps = jnp.arange(len(solution.train_loss), dtype=float)
    return {
        # A finite placeholder keeps an overflow out of the interpolation at the step before it.
        name: jnp.interp(steps, integer_steps, jnp.nan_to_num(errors, nan=1e300, posinf=1e300))
        for name, errors in _estimate_errors(setup, solution).items()
    }


def _estimate_errors(setup: Setup, solution: MarchSolution) -> dict[str, Float[Array, " steps"]]:
    problem, stats = setup.problem, solution.fluctuations
    steps = jnp.arange(len(solution.train_loss))
    mask_variance = setup.get_mask_rates()[: len(steps)] ** -1 - (setup.batch.fraction is not None)
    # Only for a linear recursion do the means of the moments obey closed equations.
    is_closed = (
        problem.is_quadratic and setup.optimizer_parts.rule.linear and problem.regularizer is None
    )

    variance = _average_diagonal(stats.covariance)
    mode_variance = _safe_divide(stats.squared_variances, variance)
    inverse_dim = jnp.minimum(_safe_divide(mode_variance, variance), 1)
    # The relative variance of a sample eigenvalue. In a dense spectrum eigenvalues repel, and
    # the edges have Tracy-Widom fluctuations, which are smaller.
    eigenvalue_variance = 2 / problem.samples * jnp.cbrt(inverse_dim)
    is_deterministic = (mask_variance == 0) & is_closed & (not setup.optimizer_parts.thermal)
    coherent = stats.mean_displacement + is_deterministic * stats.noise_displacement
    # Scaling an eigenvalue by 1 + x moves the weights by x * step * (the last displacement).
    displacement = 2 * eigenvalue_variance * steps**2 * jnp.roll(coherent, 1)

    differences, orthogonal_variance = _compute_differences(setup, stats, displacement)
    loss = differences["test_loss"]
    # Near interpolation only `samples - df` samples are left to average over. By generalized
    # cross-validation, (1 - df / samples)^2 is the ratio of the two losses.
    residual_dof = problem.samples * jnp.sqrt(
        _safe_divide(solution.train_loss, loss.value).clip(1e-12, 1)
    )
    excess_samples = jnp.abs(problem.samples - problem.spectrum.rank())
    effective_samples = jnp.clip(excess_samples, residual_dof, problem.samples)

    signal, trace_measure = get_spectral_measures(problem.spectrum)
    lr = _estimate_lr(solution.weights.response) * problem.samples
    lr /= jnp.sum(trace_measure.amplitudes**2)
    force_variance, force_fourth_moment = solution.force_moments.T
    injected = lr**2 * trace_measure.integrate_eigenvalue() * force_variance
    injected = jnp.maximum(injected * mask_variance / problem.samples, stats.noise_displacement)
    # The relative variance of a batch's mean squared force.
    kurtosis = _safe_divide(force_fourth_moment, force_variance**2)
    batch_variance = kurtosis * (1 + mask_variance) / problem.samples

    perturbation = _PERTURBATION * orthogonal_variance
    curvature = 2 * _safe_divide(loss.parallel + loss.orthogonal_derivative, perturbation)
    teacher_eigenvalue = _safe_divide(signal.integrate_eigenvalue(), jnp.sum(signal.amplitudes**2))
    log_growth = -2 * lr * (teacher_eigenvalue * curvature + problem.ridge)
    generations, magnitude_variance, parallel_variance = _propagate_fluctuations(
        renewal=_safe_divide(injected, jnp.roll(variance, -1)).clip(0, 1),
        feedback=_safe_divide(jnp.abs(loss.noise), loss.value).clip(0, 1),
        batch_variance=batch_variance,
        growth=jnp.exp(jnp.minimum(log_growth, 50)),
        teacher_variance=stats.teacher_mode_variance,
    )
    missing_variance = parallel_variance - stats.teacher_mode_variance
    mean_square = jnp.maximum(orthogonal_variance - variance, 0)
    norm_variance = 2 * stats.squared_variances + magnitude_variance * variance**2
    norm_variance += 4 * mean_square * jnp.maximum(mode_variance, stats.teacher_mode_variance)

    # Relative errors of the weights' variance: each generation of noise repeats the bias of one,
    # and the spread of the growth rate between training sets enters squared. The factor 8 fits
    # the exact mean over training sets at batch 1 on a power law, where that spread is largest.
    bias = (1 + 8 * (generations - 1) * inverse_dim) / effective_samples
    if not is_closed:
        bias += inverse_dim / 2
    # A nonlinear rule also depends on the gradient noise's fourth moment, which is taken as normal.
    rule_bias = 0.0 if setup.optimizer_parts.rule.linear else batch_variance / 8
    noise_error = bias * generations + rule_bias

    def combine_terms(terms: _Differences) -> Array:
        return _SAFETY_FACTOR * (
            jnp.abs(terms.parallel) * _safe_divide(stats.teacher_mode_variance, perturbation)
            + jnp.abs(terms.parallel + terms.orthogonal_derivative)
            * _safe_divide(missing_variance, perturbation)
            + jnp.abs(terms.orthogonal)
            * _safe_divide(norm_variance, perturbation * orthogonal_variance)
            + jnp.abs(terms.noise) * noise_error
            + jnp.abs(terms.displacement) * problem.samples / effective_samples
            + rule_bias * jnp.abs(_estimate_log_step_derivative(terms.value))
        )

    errors = {name: combine_terms(terms) for name, terms in differences.items()}
    # If fluctuations outgrow the mean overlap at a saddle point, runs leave it with either sign.
    mean_overlap = _safe_divide(stats.moments.overlap.mean(1) ** 2, stats.moments.teacher)
    sign_error = (log_growth > 0) * _safe_divide(missing_variance, parallel_variance + mean_overlap)
    cosine_error = errors["cosine"] + jax.lax.cummax(sign_error) * abs(differences["cosine"].value)
    return errors | {"cosine": jnp.minimum(cosine_error, 2)}


def _estimate_lr(response: Float[Array, "steps hidden rows"]) -> Float[Array, " steps"]:
    """Each update's effective lr, with momentum and preconditioning, times `trace / samples`.

    Of Stein's response only the first lag and the row sums are accurate. The growth of the row
    sums is the velocity under a constant force, and exceeds the first lag by momentum's factor.
    """
    steps, next_response = jnp.arange(len(response)), jnp.roll(response[:, 0], -1, axis=0)
    first_lag = jnp.abs(next_response[steps, get_first_row(steps, response.shape[1])])
    velocity = jnp.abs(jnp.sum(next_response - response[:, 0], axis=1))
    return first_lag * jnp.maximum(
        _safe_divide(jax.lax.cummax(velocity), jax.lax.cummax(first_lag)), 1
    )


def _estimate_log_step_derivative(values: Float[Array, " steps"]) -> Float[Array, " steps"]:
    """About `d values / d log step`: the change since half the steps, over log 2."""
    return (values - values[jnp.arange(len(values)) // 2]) / jnp.log(2)


def _compute_differences(
    setup: Setup, stats: Fluctuations, displacement: Float[Array, " steps"]
) -> tuple[dict[str, _Differences], Float[Array, " steps"]]:
    """Finite differences of each observable, and a unit's variance orthogonal to the teacher."""
    hidden = setup.problem.hidden
    normals = sample_sobol_normals(
        jax.random.key(0), 1 + hidden, max(_QUADRATURE_POINTS, 4 * hidden)
    )
    scale = _PERTURBATION**0.5

    def evaluate_step(inputs: tuple[Moments, Array, Array]) -> tuple[dict[str, Array], Array]:
        (student, overlap, teacher), covariance, displacement = inputs
        parallel = _safe_divide(overlap, jnp.sqrt(teacher))
        orthogonal = student - jnp.outer(parallel, parallel)
        # Moves variance from the orthogonal part into the parallel one, at the same mean moments.
        shift = scale * _safe_divide(orthogonal.sum(1), jnp.sqrt(jnp.abs(orthogonal.sum())))
        cross = jnp.outer(parallel, shift) + jnp.outer(shift, parallel)
        perturbations = [cross, -cross, scale * orthogonal, -scale * orthogonal]
        perturbations += [
            _PERTURBATION * covariance,
            jnp.full_like(student, displacement),
            0 * student,
        ]
        overlaps = jnp.outer(jnp.array([1, -1, 0, 0, 0, 0, 0]), shift * jnp.sqrt(teacher))
        values = jax.vmap(
            lambda student, overlap: compute_test_observables(
                setup.problem, Moments(student, overlap, teacher), normals
            )
        )(student[None] + jnp.stack(perturbations), overlap[None] + overlaps)
        return values, jnp.maximum(_average_diagonal(orthogonal), 0)

    inputs = stats.moments, stats.covariance, displacement
    values, orthogonal_variance = jax.lax.map(evaluate_step, inputs)

    def take_differences(values: Float[Array, "steps 7"]) -> _Differences:
        deltas = (values - values[:, -1:]).T
        return _Differences(
            value=values[:, -1],
            parallel=(deltas[0] + deltas[1]) / 2,
            orthogonal=(deltas[2] + deltas[3]) / 2,
            orthogonal_derivative=(deltas[2] - deltas[3]) * scale / 2,
            noise=deltas[4] / _PERTURBATION,
            displacement=deltas[5],
        )

    names = "test_loss", "cosine"
    return {name: take_differences(values[name]) for name in names}, orthogonal_variance


def _propagate_fluctuations(
    renewal: Array, feedback: Array, batch_variance: Array, growth: Array, teacher_variance: Array
) -> tuple[Array, Array, Array]:
    """Three recursions over the steps. An update replaces the fraction `renewal` of the variance.

    Returns:
        generations: how many times noise has caused the noise that the weights now hold, where
            it causes the fraction `feedback` of the loss.
        magnitude_variance: the relative variance of the weights' variance, from that of the
            batches' squared forces.
        parallel_variance: of the weights along the teacher. The theory gives that direction the
            others' `teacher_variance`, and misses its `growth` at a saddle point.
    """

    def advance_step(state: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
        generations, magnitude, parallel = state
        renewal, feedback, batch_variance, growth, teacher_variance = inputs
        parallel = jnp.clip(parallel, teacher_variance, 1e100)
        next_state = (
            generations + renewal * (1 - (1 - feedback) * generations),
            (1 - renewal) ** 2 * magnitude + renewal**2 * batch_variance,
            parallel * growth,
        )
        return next_state, (generations, magnitude, parallel)

    inputs = renewal, feedback, batch_variance, growth, teacher_variance
    return jax.lax.scan(advance_step, (jnp.ones(()), jnp.zeros(()), jnp.zeros(())), inputs)[1]


def _average_diagonal(matrices: Array) -> Array:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1).mean(-1)


def _safe_divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where `denominator` is 0."""
    return jnp.where(denominator == 0, 0.0, numerator / jnp.where(denominator == 0, 1, denominator))

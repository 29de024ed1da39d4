"""Local error estimates for one trial step of the integrator."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .collocation import Tableau
from .losses import Term, estimate_spectral_errors, sum_losses
from .moments import Moments, Update, sum_weighted
from .segments import SegmentSolution, solve_collocation_step, solve_exact_segment
from .system import AbstractSystem

# Losses are in units of the initial train loss. Errors in a loss below this are ignored.
NEGLIGIBLE_LOSS = 1e-30
# Added to each mode's squared residual: floating-point training perturbs every mode by rounding, so
# an unstable mode never stays at zero.
_BLOCK_PERTURBATION, _EXACT_PERTURBATION = 1e-60, 1e-280


class TrialStep(NamedTuple):
    """One segment's solution and relative error estimates, constant over a block's entries."""

    solution: SegmentSolution
    spectral_errors: Float[Array, "entries losses"]
    time_error: Float[Array, " losses"]
    # The fraction of the loss in modes that a block damped numerically and that then became
    # unstable. Their amplitude is arbitrary.
    instability_error: Float[Array, " losses"]
    # The modes whose decay the block did not resolve, and their contribution to `time_error`.
    damped: Bool[Array, " modes"]
    damping_error: Float[Array, ""]
    # The mean train loss and its mean spectral error, and the noise's largest fraction of a loss.
    means: Float[Array, " 2"]
    noise_fraction: Float[Array, ""]
    min_loss: Float[Array, ""]
    max_loss: Float[Array, ""]


def make_rejected_step(
    start: Moments, entry_count: int, loss_count: int, mode_count: int
) -> TrialStep:
    """Return a placeholder with infinite `time_error`, for a step that was not computed."""
    zeros, zero = jnp.zeros((entry_count, loss_count)), jnp.zeros(())
    no_modes = jnp.zeros(mode_count, bool)
    infinite = jnp.full(loss_count, jnp.inf)
    errors = zeros, infinite, zeros[0], no_modes, zero
    return TrialStep(SegmentSolution(start, zeros), *errors, jnp.zeros(2), zero, zero, zero)


def try_exact_segment(
    system: AbstractSystem, start: Moments, updates: Update, unstable_after_damping: Array
) -> TrialStep:
    solution, terms = solve_exact_segment(system, start, updates)
    return _estimate_errors(system, solution, terms, unstable_after_damping, _EXACT_PERTURBATION)[0]


def try_collocation_step(
    system: AbstractSystem,
    start: Moments,
    updates: Update,
    unstable_after_damping: Array,
    *,
    tableau: Tableau,
    length: Array,
    entry_count: int,
) -> TrialStep:
    solution, terms = solve_collocation_step(system, start, updates, tableau, length, entry_count)
    trial_step, scale = _estimate_errors(
        system, solution, terms, unstable_after_damping, _BLOCK_PERTURBATION
    )
    amplitude_ratios = _compute_amplitude_ratios(updates, system.modes.nodes)

    def bound_term_error(term: Term) -> Array:
        ratios = (
            amplitude_ratios
            if term.pair_nodes is None
            else _compute_amplitude_ratios(updates, term.pair_nodes)
        )
        bounds = (
            term.gain
            * jnp.abs(term.weights).max(0)
            * _estimate_truncation_error(term, tableau, ratios)
        )
        # Pair modes belong to no one node, so their error is spread evenly over the nodes.
        return bounds if term.pair_nodes is None else bounds.sum() / unstable_after_damping.size

    errors = jnp.stack(
        [sum(map(bound_term_error, loss[1:]), bound_term_error(loss[0])) for loss in terms]
    )
    errors /= scale.min(0)[:, None]
    # The test loss is quadratic in the mean, so it can be less smooth than any mode.
    degree = tableau.stages.size
    loss_truncation_error = jnp.abs(solution.record[degree]) / 2 ** (degree - 1) / scale.min(0)
    decays = terms[0][0]
    damped = _estimate_truncation_error(decays, tableau, amplitude_ratios) >= 1e-2 * jnp.ptp(
        decays.values, axis=0
    )
    max_spectral_errors = trial_step.spectral_errors.max(0, keepdims=True)
    return trial_step._replace(
        spectral_errors=jnp.broadcast_to(max_spectral_errors, solution.record.shape),
        time_error=jnp.maximum(errors.sum(1), loss_truncation_error),
        damped=damped,
        damping_error=jnp.where(damped[None], errors, 0.0).sum(1).max(),
    )


def _compute_amplitude_ratios(updates: Update, nodes: Array) -> Float[Array, "buffers modes"]:
    """The residual's amplitude per unit of each buffer's, if the two oscillate together."""
    buffer_to_residual = jnp.abs(updates.decay[:, 0, 1:]).max(0)[:, None]
    residual_to_buffer = jnp.abs(
        updates.decay[0, 1:, :1] + updates.response[0, 1:, None] * nodes[None]
    )
    return jnp.where(residual_to_buffer > 0, jnp.sqrt(buffer_to_residual / residual_to_buffer), 0.0)


def _estimate_truncation_error(
    term: Term, tableau: Tableau, amplitude_ratios: Array
) -> Float[Array, " modes"]:
    """Bound each mode's truncation error by its last two Chebyshev coefficients."""
    degree = tableau.stages.size

    def get_coefficient_magnitude(power: int) -> Array:
        functional = tableau.monomials[power] / 2 ** (power - 1)
        # Depending on its phase, an oscillation's amplitude may lie entirely in the buffers.
        buffer_amplitudes = jnp.abs(amplitude_ratios * sum_weighted(functional, term.couplings))
        return sum(buffer_amplitudes, jnp.abs(sum_weighted(functional, term.values)))

    last, penultimate = get_coefficient_magnitude(degree), get_coefficient_magnitude(degree - 1)
    # Non-decaying coefficients indicate a transient, which the last one underestimates.
    return last * (1 + 7 * jnp.minimum(1.5 * last / (penultimate + 1e-300), 1) ** 4)


def _estimate_errors(
    system: AbstractSystem,
    solution: SegmentSolution,
    terms: list[list[Term]],
    unstable_after_damping: Array,
    perturbation: float,
) -> tuple[TrialStep, Float[Array, "times losses"]]:
    values, modes = jnp.abs(sum_losses(terms)), system.modes
    scale = values + modes.rounding[None, : len(terms)] + NEGLIGIBLE_LOSS
    forcing = terms[0][0]
    unstable_loss = jnp.where(
        unstable_after_damping[None],
        jnp.abs(forcing.weights) * jnp.ptp(forcing.values, axis=0)[None],
        0.0,
    )
    first_entry = np.zeros((*solution.end.second.shape[:2], 1))
    first_entry[0, 0] = perturbation
    end = solution.end._replace(second=solution.end.second + first_entry)
    spectral = estimate_spectral_errors(terms) if modes.interpolated else 0 * scale
    noise_losses = sum_losses([loss[-1:] for loss in terms])
    trial_step = TrialStep(
        solution=solution._replace(end=end),
        spectral_errors=spectral / scale,
        time_error=jnp.zeros(len(terms)),
        instability_error=jnp.max(unstable_loss.sum(1, keepdims=True) / scale, axis=0),
        damped=jnp.zeros_like(unstable_after_damping),
        damping_error=jnp.zeros(()),
        means=jnp.array([values[:, 0].mean(), spectral[:, 0].mean()]),
        noise_fraction=jnp.max(jnp.abs(noise_losses) / scale),
        min_loss=values.min(),
        max_loss=values.max(),
    )
    return trial_step, scale

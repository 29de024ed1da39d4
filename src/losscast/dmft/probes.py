"""Response kernels that are accurate entry by entry.

Stein's lemma gives a response only along the directions in which a process happens to fluctuate.
That is all that a march needs, but single entries are mostly noise. Here each particle gets a
copy, perturbed at every step by independent white noise: the correlation of their difference with
that noise is the response. The perturbation is finite, so it also captures discontinuities.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .forward_solve import MarchSolution
from .history import History, get_current_block, mask_past_rows, set_current_block
from .normals import sample_white_normals
from .recurrence import Histories, run_recurrence
from .samples import SampleProcess
from .weights import WeightProcess

# The perturbation, as a fraction of the typical field, or of the typical noise in a gradient.
_PERTURBATION_SCALE = 0.02


def estimate_responses(
    samples: SampleProcess,
    weights: WeightProcess,
    perturbation_process: WeightProcess,
    solution: MarchSolution,
    stage_ends: list[int],
    key: PRNGKeyArray,
    last_step: Array | None,
) -> MarchSolution:
    """Return `solution` with estimated responses.

    `perturbation_process` is `weights` with independent normals. See `run_recurrence` for
    `last_step`.
    """
    problem, leading, labels = samples.problem, samples.normals.leading, samples.get_labels()
    hidden, size = problem.hidden, len(samples.normals.shifts)
    normals = sample_white_normals(key, leading, np.zeros((len(leading), size)))
    field_perturbation = _get_perturbation_size(
        samples.label_scale**2 + solution.moments.student[0].mean()
    )
    force_perturbation = _get_perturbation_size(
        get_current_block(solution.forces.covariance[0], jnp.array(0)).max() / problem.samples
    )

    def advance_step(
        _: None, states: Any, histories: Histories, step: Array, saved_results: Any
    ) -> Any:
        force_shifts, weight_shifts = (history.outputs for history in histories)
        rows = len(force_shifts)
        current_rows = set_current_block(jnp.zeros((hidden, rows)), jnp.eye(hidden), step)
        theta_shift = weights.get_theta(states[1]) - weights.get_theta(states[0])
        response = mask_past_rows(
            perturbation_process.correlate_normals(theta_shift, rows), step
        ) / (force_perturbation * problem.samples)

        # The current perturbation's direct effect is by far the largest, so is estimated alone.
        fields = solution.fields[step]
        perturbed = fields + field_perturbation * normals.combine_normals(current_rows)
        unperturbed, direct, total = (
            problem.slopes(x, labels)
            for x in (fields, perturbed, perturbed + response @ force_shifts)
        )
        scale = field_perturbation * samples.particles
        memory = normals.correlate_normals(total - direct, rows) / scale
        instantaneous = (
            get_current_block(normals.correlate_normals(direct - unperturbed, rows), step) / scale
        )
        force_response = set_current_block(memory, instantaneous, step).at[:, 0].set(0)

        drive = solution.drives[step]
        shift = (
            force_perturbation * perturbation_process.combine_normals(current_rows)
            + instantaneous @ theta_shift
        )
        shift += mask_past_rows(force_response, step) @ weight_shifts
        states = (
            weights.update(states[0], drive, step),
            weights.update(states[1], drive + shift, step),
        )
        shifts = samples.get_batch_weights(step)[None] * (total - unperturbed), theta_shift
        unused = jnp.zeros((hidden, rows))
        return states, tuple(History(x, unused, unused) for x in shifts), (response, force_response)

    histories = jax.tree.map(
        jnp.zeros_like, (samples.initialize_process()[1], weights.initialize_process()[1])
    )
    response, force_response = run_recurrence(
        advance_step, None, (weights.init(),) * 2, histories, stage_ends, hidden, last_step
    )

    # A sign label cannot be perturbed. But the drift towards the teacher must equal the march's.
    variance = samples.label_scale**2
    overlaps = jnp.append(variance, solution.weights.covariance[:, :, 0])
    drift = (solution.forces.response - force_response) @ overlaps
    force_response = force_response.at[:, :, 0].set(drift / jnp.where(variance > 0, variance, 1.0))
    return solution._replace(
        weights=solution.weights._replace(response=response),
        forces=solution.forces._replace(response=force_response),
    )


def _get_perturbation_size(variance: Array) -> Array:
    return _PERTURBATION_SCALE * jnp.sqrt(jnp.where(variance > 0, variance, 1.0))

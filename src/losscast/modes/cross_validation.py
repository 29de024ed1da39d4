"""Modes whose test loss is generalized cross-validation, from the training data alone.

The test error of the ridge solution at r is about its train error times S(r) = 1 / (1 - df / P).
That holds between two ridges too, so it holds for any mixture of them, such as an SGD iterate.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from ..problems.diagonal import Diagonalized
from ..resolvent.roots import reciprocal
from .contour import build_contour
from .discrete import build_panel_projection, compute_instance_modes, decompose_loss
from .modes import Modes
from .panels import ORDER, Panels, Resolution, build_panels
from .preconditioning import precondition_modes


def compute_gcv_residuals(
    problem: Diagonalized, ridge: Inexact[Array, " ridges"]
) -> tuple[Float[Array, " modes"], Inexact[Array, "modes ridges"], Inexact[Array, " ridges"]]:
    """The labels' weight on 0 and on each eigenvalue z, S(r) / (z + r) there, and S(r) df(r)."""
    eigenvalues, samples = problem.eigenvalues, jnp.asarray(problem.samples)
    nonzero = eigenvalues > 0
    masses = jnp.sum(problem.correlation**2, axis=1) / jnp.where(nonzero, eigenvalues, 1.0)
    remaining_samples = samples - nonzero.sum()
    # With no remaining samples the fit is exact, and S would amplify the rounding error.
    plateau = jnp.where(remaining_samples > 0, problem.label_power - masses.sum(), 0.0)
    inverses = reciprocal(jnp.append(0.0, eigenvalues)[:, None] + ridge[None])
    inflation = samples * reciprocal(remaining_samples + ridge * (1.0 * nonzero @ inverses[1:]))
    return (
        jnp.append(plateau, masses),
        inverses * inflation[None],
        inflation * (eigenvalues @ inverses[1:]),
    )


def compute_gcv_modes(problem: Diagonalized, resolution: Resolution) -> Modes:
    lowest_pole = _bound_lowest_pole(problem)
    if resolution.preconditioner is not None:
        slowest = jnp.where(
            resolution.preconditioner.damping > 0, resolution.slowest, lowest_pole / 4
        )
        resolution = resolution._replace(slowest=slowest)
    eigenvalues, _, masses, plateau = decompose_loss(problem, resolution)
    loss_distribution = jnp.append(eigenvalues, 0.0), jnp.append(masses, jnp.abs(plateau))
    # S has a pole under the smallest eigenvalue, so there is no gap.
    panels = build_panels(resolution, jnp.zeros(()), eigenvalues.max(), *loss_distribution)
    train_only = eqx.tree_at(lambda p: p.test, problem, None, is_leaf=lambda leaf: leaf is None)
    modes = compute_instance_modes(
        train_only, resolution, build_panel_projection(panels, eigenvalues)
    )
    contour = build_contour(panels)
    masses, transforms, inflated_df = compute_gcv_residuals(problem, -contour.z)
    residuals = contour.integrate(transforms)
    test_kernel = contour.integrate((contour.z * inflated_df)[None])[0]
    test_forcing = residuals.T @ (masses[:, None] * residuals)
    modes = dataclasses.replace(modes, test_forcing=test_forcing, test_kernel=test_kernel)
    if resolution.preconditioner is not None:
        modes = _drop_empty_panels(modes, panels, lowest_pole)
    return precondition_modes(modes, resolution)


def _bound_lowest_pole(problem: Diagonalized) -> Float[Array, ""]:
    """Return a lower bound on the positive z at which `compute_gcv_residuals` has a pole."""
    eigenvalues = jax.lax.stop_gradient(problem.eigenvalues)
    inverses = 1 / jnp.where(eigenvalues > 0, eigenvalues, jnp.inf)
    remaining_samples = jnp.asarray(problem.samples) - (eigenvalues > 0).sum()
    shift = inverses.sum() / jnp.where(remaining_samples > 0, remaining_samples, jnp.inf)
    return jax.lax.stop_gradient(1 / (inverses.max() + shift + 1e-100))


def _drop_empty_panels(modes: Modes, panels: Panels, lowest_pole: Array) -> Modes:
    """Move the panels under `lowest_pole` to z = 0, since a gain can make their nodes unstable.

    The last of them stays, because it shares a cut with the pole's panel.
    """
    assert modes.test_kernel is not None
    next_edges = jnp.append(panels.log_edges[1:], jnp.inf)
    is_kept = jnp.tile(next_edges > jnp.log(lowest_pole), ORDER)
    return dataclasses.replace(
        modes, nodes=modes.nodes * is_kept, test_kernel=modes.test_kernel * is_kept
    )

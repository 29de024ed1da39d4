"""The modes of a Hessian whose eigenvalues are known: a plain spectrum, a draw or a dataset."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..problems.diagonal import Diagonalized
from ..resolvent.population import Population
from .modes import Modes
from .panels import ORDER, Panels, Resolution, build_panels


class Projection(NamedTuple):
    """Moves weights from eigenvalues to nodes, the first of which is 0.

    Eigenvalue j gives the fraction `fractions[i, j]` of its weight to node `targets[i, j]`.
    """

    nodes: Float[Array, " modes"]
    targets: Int[Array, "order eigenvalues"]
    fractions: Float[Array, "order eigenvalues"]
    interpolated: bool

    def __call__(self, weights: Float[Array, "eigenvalues *rest"]) -> Float[Array, "modes *rest"]:
        projected = jnp.zeros(self.nodes.shape + weights.shape[1:])
        column_shape = (-1,) + (1,) * (weights.ndim - 1)
        for targets, fractions in zip(self.targets, self.fractions, strict=True):
            projected = projected.at[targets].add(fractions.reshape(column_shape) * weights)
        return projected


def _build_identity_projection(eigenvalues: Array) -> Projection:
    targets = jnp.arange(1, eigenvalues.size + 1)[None]
    return Projection(jnp.append(0.0, eigenvalues), targets, jnp.ones(targets.shape), False)


def build_panel_projection(panels: Panels, eigenvalues: Array) -> Projection:
    log = jnp.log(jnp.where(eigenvalues > panels.first, eigenvalues, panels.first))
    panel = jnp.searchsorted(panels.log_edges[1:-1], log, side="right", method="scan_unrolled") + 1
    panel = jnp.where(eigenvalues > panels.first, panel, 0)
    targets = jnp.arange(ORDER)[:, None] * panels.count + panel[None]
    return Projection(
        panels.compute_nodes(), targets, panels.evaluate_basis(panel, eigenvalues, log), True
    )


def _build_projection(
    eigenvalues: Array, masses: Array, plateau: Array, resolution: Resolution, *, exact: bool
) -> Projection:
    """Use the eigenvalues as nodes if they are few and `exact` is true; else interpolate."""
    if exact and eigenvalues.size <= 2 * ORDER * resolution.panels:
        return _build_identity_projection(eigenvalues)
    loss_distribution = jnp.append(eigenvalues, 0.0), jnp.append(masses, plateau)
    panels = build_panels(resolution, eigenvalues.min(), eigenvalues.max(), *loss_distribution)
    return build_panel_projection(panels, eigenvalues)


def compute_spectrum_modes(
    population: Population, resolution: Resolution, *, compressed: bool
) -> Modes:
    """One pass with no random features. Panels check that `compressed` eigenvalues are enough."""
    eigenvalues, noise = population.eigenvalues * population.scale, population.noise_variance
    project = _build_projection(
        eigenvalues, population.power, noise, resolution, exact=not compressed
    )
    forcing, kernel = project(
        jnp.stack([population.power, population.counts * eigenvalues**2], 1)
    ).T
    return Modes(
        nodes=project.nodes,
        train_forcing=forcing.at[0].add(noise),
        train_kernel=kernel,
        test_forcing=None,
        test_kernel=None,
        error=population.error,
        rounding=jnp.zeros(2),
        interpolated=project.interpolated,
    )


def _find_dropped_modes(problem: Diagonalized, resolution: Resolution) -> Array | None:
    """Return the mask of the null modes that a pseudo-inverse removes from the gradient."""
    if resolution.preconditioner is None:
        return None
    return (problem.eigenvalues <= 0) & (resolution.preconditioner.damping == 0)


def decompose_loss(
    problem: Diagonalized, resolution: Resolution
) -> tuple[Array, Array, Array, Array]:
    """Return positive eigenvalues, the minimizer, each mode's loss, and the irreducible loss.

    A mode far too slow to move learns `correlation * lr * t` whatever its eigenvalue, so raising
    that eigenvalue changes nothing, and keeps the minimizer finite.
    """
    top = problem.eigenvalues.max()
    min_eigenvalue = jax.lax.stop_gradient(
        1e-8 * jnp.minimum(resolution.slowest, jnp.where(top > 0, top, 1))
    )
    eigenvalues = jnp.where(
        problem.eigenvalues > min_eigenvalue, problem.eigenvalues, min_eigenvalue
    )
    if (is_dropped := _find_dropped_modes(problem, resolution)) is not None:
        # These have no weight, and at the top of the spectrum they leave a gap under it open.
        eigenvalues = jnp.where(is_dropped, jnp.where(top > 0, top, 1.0), eigenvalues)
    minimizer = problem.correlation / eigenvalues[:, None]
    if is_dropped is not None:
        minimizer = jnp.where(is_dropped[:, None], 0.0, minimizer)
    masses = jnp.sum(minimizer * problem.correlation, axis=1)
    return eigenvalues, minimizer, masses, problem.label_power - masses.sum()


def compute_instance_modes(
    problem: Diagonalized, resolution: Resolution, project: Projection | None = None
) -> Modes:
    eigenvalues, minimizer, masses, plateau = decompose_loss(problem, resolution)
    if project is None:
        project = _build_projection(eigenvalues, masses, jnp.abs(plateau), resolution, exact=True)
    if (is_dropped := _find_dropped_modes(problem, resolution)) is not None:
        eigenvalues = jnp.where(is_dropped, 0.0, eigenvalues)
    forcing, kernel = project(jnp.stack([masses, eigenvalues**2], axis=1)).T
    test_forcing = test_kernel = None
    rounding = jnp.full(2, 1e-15 * problem.label_power)
    if problem.test is not None:
        # The weights are minimizer * (1 - m). Node 0 has m = 1, so it carries the constant term.
        pairs = problem.test.covariance * (minimizer @ minimizer.T)
        pairs = project(project(pairs)[1:].T)[1:]
        linear = project(jnp.sum(minimizer * problem.test.correlation, axis=1))[1:]
        border = linear - pairs.sum(0)
        corner = problem.test.label_power - linear.sum() - border.sum()
        test_forcing = jnp.block([[corner, border[None]], [border[:, None], pairs]])
        test_kernel = project(eigenvalues * jnp.diagonal(problem.test.covariance))
        rounding = rounding.at[1].set(1e-15 * (jnp.abs(pairs).sum() + problem.test.label_power))
    return Modes(
        nodes=project.nodes,
        train_forcing=forcing.at[0].add(plateau),
        train_kernel=kernel,
        test_forcing=test_forcing,
        test_kernel=test_kernel,
        error=jnp.asarray(2e-8),
        rounding=rounding,
        interpolated=project.interpolated,
    )

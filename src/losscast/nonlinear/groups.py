"""A one-pass least-squares problem as groups of modes with positive counts.

The closures are not linear in a mode's target, so the signed weights of `Modes` cannot be used.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..problems.diagonal import Diagonalized
from ..problems.instance import safe_sqrt
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import Isotropic, PowerLaw, Spectrum
from ..resolvent import transforms
from ..resolvent.compression import compress
from ..resolvent.population import build_population
from ..resolvent.roots import compute_spectral_edges, solve_complex

# A group's lower boundary x passes the eigenvalue z with weight 1 / (1 + (x / z) ** _FILTER_ORDER).
_FILTER_ORDER = 24
_POPULATION_GROUPS = 24
# Smaller eigenvalues form one mode. They take about 1e10 / lr steps to converge, or more.
_MIN_EIGENVALUE = 1e-20
# The relative error of the loss, over the squared width of a group in log z.
_GROUPING_ERROR = 0.03
# The fraction of the distance from a group's mean eigenvalue to its mass's, in log z, that cancels
# the second-order error of a power law. It is 0.3 to 0.8 for the usual exponents.
_MASS_SHIFT = 0.62


class ModeGroups(NamedTuple):
    """`counts` modes share each eigenvalue and each initial residual, `-targets`.

    The loss is `floor + sum(counts * E[residual ** 2])`. `width` is the number of coordinates over
    which the eigenvectors are spread, or None if the modes are the coordinates. `error` is the
    relative error of the grouping.
    """

    eigenvalues: Float[Array, " modes"]
    counts: Float[Array, " modes"]
    targets: Float[Array, " modes"]
    floor: Float[Array, ""]
    width: Float[Array, ""] | None
    error: Float[Array, ""]


def group_equivalent(problem: LeastSquares, group_count: int) -> ModeGroups:
    """Group the spectrum of the deterministic equivalent.

    The mean of a transform over a circle of ridges of radius x is exactly the filtered sum.
    """
    population = build_population(problem, 0.0, _POPULATION_GROUPS)
    low, top, ridge_floor = compute_spectral_edges(population)
    # At width = dim the spectrum reaches 0. Modes under this bound are left in the floor.
    edges = _compute_edges(jnp.maximum(low, 1e-6 * population.eigenvalues.min()), top, group_count)
    angles = np.pi * (np.arange(_FILTER_ORDER // 2) + 0.5) / (_FILTER_ORDER // 2)
    ridges = (edges[:, None] * np.exp(1j * angles)[None]).ravel()
    k, converged = solve_complex(population, ridges, ridge_floor)
    point = transforms.evaluate_point(population, ridges, k)
    forcing = ridges * transforms.compute_train_forcing(population, point)
    sums = jnp.stack([-point.df, ridges * point.df, forcing, -ridges * forcing])
    # Up to constants: the count, trace, mass, and mass times eigenvalue, below each edge.
    cumulative = sums.real.reshape(4, edges.size, -1).mean(-1)
    groups = _make_groups(edges, jnp.diff(cumulative), cumulative[2, 0])
    return groups._replace(
        eigenvalues=groups.eigenvalues * population.scale,
        width=jnp.asarray(problem.width),
        error=jnp.where(converged.all(), groups.error + population.error, jnp.inf),
    )


def group_instance(problem: Diagonalized, group_count: int) -> ModeGroups:
    """Group the eigenvalues of one draw of the features."""
    z = problem.eigenvalues
    is_nonzero = z > 0
    masses = jnp.sum(problem.correlation**2, axis=1) / jnp.where(is_nonzero, z, jnp.inf)
    edges = _compute_edges(jnp.min(z, where=is_nonzero, initial=z.max()), z.max(), group_count)
    logs = jnp.log(jnp.where(is_nonzero, z, 1.0))[None] - jnp.log(edges)[:, None]
    weights = -jnp.diff(jax.nn.sigmoid(_FILTER_ORDER * logs), axis=0) * is_nonzero[None]
    floor = problem.label_power - masses.sum()
    sums = jnp.stack([jnp.ones_like(z), z, masses, masses * z]) @ weights.T
    groups = _make_groups(edges, sums, floor)
    return groups._replace(width=jnp.asarray(z.size, float))


def list_coordinates(problem: LeastSquares, group_count: int) -> ModeGroups:
    """Without features the modes are the coordinates, and each has its own second moment."""
    spectrum, error = problem.spectrum, jnp.zeros(())
    if isinstance(spectrum, PowerLaw):
        z, counts, squares, error = compress(spectrum, group_count // 2, _MIN_EIGENVALUE)
        # The tail's target has no count of its own, so it joins the tail's coordinates.
        squares = squares.at[-2].add(squares[-1] * z[-1] / z[-2])
        z, counts, squares = z[:-1], counts[:-1], squares[:-1]
        squares /= jnp.where(counts > 0, counts, 1.0)
    elif isinstance(spectrum, Isotropic):
        normals = jax.scipy.stats.norm.ppf(0.5 + (np.arange(group_count) + 0.5) / (2 * group_count))
        z, counts = jnp.ones(group_count), jnp.full(group_count, spectrum.dim / group_count)
        squares = normals**2 / jnp.mean(normals**2) / spectrum.dim
    else:
        assert isinstance(spectrum, Spectrum)
        z, squares = spectrum.eigenvalues, spectrum.target**2
        counts = jnp.where(z > 0, 1.0, 0.0)
    z = jnp.where(counts > 0, z, z.max())
    floor = jnp.asarray(problem.noise_variance)
    return ModeGroups(z, counts, safe_sqrt(squares * z), floor, None, error)


def _compute_edges(low: Array, top: Array, group_count: int) -> Float[Array, " edges"]:
    """Boundaries that are equally spaced in log z, with a margin for the filter at both ends."""
    low, top = jax.lax.stop_gradient((jnp.log(low), jnp.log(top)))
    inner = low + (top - low + 0.1) * np.arange(1, group_count) / group_count - 0.05
    return jnp.exp(jnp.concatenate([low[None] - 1.5, inner, top[None] + 1.5]))


def _make_groups(edges: Array, sums: Float[Array, "4 modes"], floor: Array) -> ModeGroups:
    """`sums` are each group's count, trace, mass (its initial loss), and mass times eigenvalue."""
    counts, traces, masses, weighted_masses = sums
    # A gap in the spectrum leaves only rounding errors in its groups.
    is_occupied = counts > 1e-7
    counts = jnp.where(is_occupied, counts, 1.0)
    z = jnp.where(is_occupied, jnp.clip(traces / counts, edges[:-1] / 3, edges[1:] * 3), edges[1:])
    # A group's mass lies above its mean eigenvalue, so part of it moves to the next group.
    has_mass = is_occupied & (masses > 0)
    ratio = jnp.where(has_mass, weighted_masses / jnp.where(has_mass, masses * z, 1.0), 1.0)
    fraction = _MASS_SHIFT * jnp.log(jnp.maximum(ratio[:-1], 1.0))
    fraction = jnp.minimum(fraction / jnp.maximum(jnp.diff(jnp.log(z)), 0.01), 0.5)
    masses -= jnp.diff(jnp.pad(fraction * masses[:-1] * is_occupied[1:], 1))
    targets = safe_sqrt(jnp.where(is_occupied & (masses > 0), masses / counts, 0.0))
    error = _GROUPING_ERROR * jnp.log(edges[2] / edges[1]) ** 2
    return ModeGroups(z, counts * is_occupied, targets, jnp.maximum(floor, 0.0), None, error)

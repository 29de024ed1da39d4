"""A spectrum as a few eigenvalues: Gauss quadrature, by the Lanczos method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problems.instance import safe_sqrt
from ..problems.spectrum import AbstractSpectrum, Isotropic, PowerLaw
from ..resolvent.compression import compress

# A Lanczos residual with less variance than this is rounding error: the measure has no more points.
_LANCZOS_BREAKDOWN_TOLERANCE = 1e-16


class Nodes(NamedTuple):
    """A measure with weight `amplitudes^2` on each of the `eigenvalues`."""

    eigenvalues: Float[Array, " nodes"]
    amplitudes: Float[Array, " nodes"]

    def integrate_eigenvalue(self) -> Float[Array, ""]:
        return self.eigenvalues @ self.amplitudes**2


def get_spectral_measures(spectrum: AbstractSpectrum) -> tuple[Nodes, Nodes]:
    """How the teacher's variance, and the covariance's trace, spread over the eigenvalues."""
    if isinstance(spectrum, Isotropic):
        one = jnp.ones(1)
        return Nodes(one, one), Nodes(one, one * jnp.sqrt(spectrum.dim))
    if isinstance(spectrum, PowerLaw):
        eigenvalues, counts, squares, _ = compress(spectrum, groups=36, negligible=1e-8)
        signal, trace = safe_sqrt(eigenvalues * squares), safe_sqrt(eigenvalues * counts)
    else:
        explicit_spectrum = spectrum.listed()
        eigenvalues, trace = explicit_spectrum.eigenvalues, safe_sqrt(explicit_spectrum.eigenvalues)
        signal = trace * explicit_spectrum.target
    return Nodes(eigenvalues, signal), Nodes(eigenvalues, trace)


def compute_gauss_nodes(measure: Nodes, count: int, horizon: int) -> Nodes:
    """At most `count` nodes that approximate `measure` in a run of `horizon` steps.

    The rule is exact for polynomials in log((eigenvalue + floor) / (top - eigenvalue + floor)).
    That resolves both ends: the slow modes, and the top ones, which set the stability limit. A run
    cannot distinguish eigenvalues that are closer than `floor`, about `top / horizon`. The
    weights are positive, so covariances stay positive, and the rule is differentiable.
    """
    eigenvalues, amplitudes = measure
    if len(eigenvalues) <= count:
        return measure
    max_eigenvalue, floor = eigenvalues.max(), _get_floor(eigenvalues, horizon)
    points = jnp.log1p(eigenvalues / floor) - jnp.log1p(-eigenvalues / (max_eigenvalue + floor))
    first, norm = _normalize_vector(amplitudes, 0.0)

    def extend_basis(basis: Array, k: Array) -> tuple[Array, None]:
        vector = points * basis[k - 1]
        # Orthogonalize twice: a single pass loses orthogonality as soon as a node has converged.
        for _ in range(2):
            vector -= (basis @ vector) @ basis
        return basis.at[k].set(_normalize_vector(vector, _LANCZOS_BREAKDOWN_TOLERANCE)[0]), None

    basis = jnp.zeros((count, len(points))).at[0].set(first)
    basis = jax.lax.scan(extend_basis, basis, jnp.arange(1, count))[0]
    # Unused nodes have no weight. Distinct negative values for them keep eigh differentiable.
    unused_diagonal = jnp.where((basis != 0).any(1), 0.0, -1.0 - jnp.arange(count))
    nodes, vectors = jnp.linalg.eigh((basis * points[None]) @ basis.T + jnp.diag(unused_diagonal))
    is_used = nodes > -0.5
    nodes = floor * jnp.expm1(nodes) / (1 + floor * jnp.exp(nodes) / (max_eigenvalue + floor))
    return Nodes(jnp.where(is_used, nodes, floor), norm * is_used * vectors[0])


def compute_fine_nodes(measure: Nodes, horizon: int) -> Nodes:
    """Nodes for a part of the weights that takes one slot per node, and so can have many.

    With weak damping each mode oscillates at its own frequency, which a Gauss rule would alias.
    A long spectrum is merged into the means of bins between Chebyshev points, whose density
    resolves any polynomial of the run's degree.
    """
    eigenvalues, amplitudes = measure
    count = get_max_fine_nodes(horizon)
    if len(eigenvalues) <= count:
        return measure
    angles = jnp.arcsin(jnp.sqrt(jax.lax.stop_gradient(eigenvalues / eigenvalues.max()).clip(0, 1)))
    bins = jnp.clip((2 * count / jnp.pi * angles).astype(int), 0, count - 1)
    weights = jax.ops.segment_sum(amplitudes**2, bins, count)
    totals = jax.ops.segment_sum(amplitudes**2 * eigenvalues, bins, count)
    return Nodes(totals / jnp.where(weights > 0, weights, 1.0), safe_sqrt(weights))


def get_max_fine_nodes(horizon: int) -> int:
    """Enough for a compressed power law, and a fraction of the slots that the noise takes."""
    return max(512, 4 * horizon)


def compute_projection(
    eigenvalues: Float[Array, " sources"], nodes: Nodes, horizon: int
) -> Float[Array, "nodes sources"]:
    """Weights that sum to 1 over the `nodes` nearest to each of the `eigenvalues`.

    They are inverse distance weights (Shepard's method), which are positive and smooth.
    """
    floor = _get_floor(nodes.eigenvalues, horizon)
    distances = jnp.log(nodes.eigenvalues + floor)[:, None] - jnp.log(eigenvalues + floor)[None]
    is_used = (nodes.amplitudes != 0) & (nodes.eigenvalues > 0)
    weights = is_used[:, None] / (distances**2 + 1e-6) ** 2
    return weights / weights.sum(0, keepdims=True)


def _get_floor(eigenvalues: Array, horizon: int) -> Array:
    return 4 * eigenvalues.max() / (horizon + 1)


def _normalize_vector(vector: Array, min_squared_norm: float) -> tuple[Array, Array]:
    squared_norm = vector @ vector
    norm = jnp.sqrt(jnp.where(squared_norm > min_squared_norm, squared_norm, 1.0))
    return jnp.where(squared_norm > min_squared_norm, vector / norm, 0.0), jnp.where(
        squared_norm > min_squared_norm, norm, 0.0
    )

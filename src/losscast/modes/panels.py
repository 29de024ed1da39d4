"""Piecewise polynomial interpolation over the spectrum, and its error."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from .._core.validation import Scalar
from ..optimizers.preconditioned import Preconditioner
from ..resolvent.quadrature import compute_uniform_rule

ORDER = 10
# Radau nodes start at the panel's left end, so z = 0 and the slowest mode are nodes.
_NODES = np.sort(1 - 2 * compute_uniform_rule(ORDER, 0.0, radau=True)[0])
_NODES[0] = -1.0
_LEGENDRE = np.polynomial.legendre.legvander(_NODES, ORDER - 1)
_COEFFICIENTS = np.linalg.inv(_LEGENDRE)
_OTHER_NODES = np.array([np.delete(_NODES, i) for i in range(ORDER)])
_BARYCENTRIC = 1 / (_NODES[:, None] - _OTHER_NODES).prod(1)

# The layout is planned on this grid, which is dense at both ends of the spectrum.
_GRID = np.sin(np.pi / 2 * np.sin(np.linspace(0, np.pi / 2, 161)) ** 2) ** 2
_LOG_WIDTH = 3.0
_HISTOGRAM_BIN_COUNT = 512


class Resolution(NamedTuple):
    """The spectral resolution that a run requires.

    Modes under `slowest` are nearly constant. `panel_density` maps an increasing grid of
    eigenvalues to the number of panels needed in each interval, beyond those for exponential decay.
    `ridge` is given only with a `preconditioner`, which makes it differ between modes.
    """

    panels: int
    slowest: Float[Array, ""]
    panel_density: Callable[[Float[Array, " grid"]], Float[Array, " grid-1"]]
    preconditioner: Preconditioner | None = None
    ridge: Scalar | None = None


class Panels(eqx.Module):
    """Panel 0 is [0, first], linear in z. The others are linear in log z between `log_edges`.

    With `gap`, nothing lies between 0 and the second panel, so panel 0 holds only the atom at 0.
    Modes are ordered node by node, so that the last axis runs over the panels.
    """

    first: Float[Array, ""]
    log_edges: Float[Array, " panels"]
    gap: Bool[Array, ""]

    @property
    def count(self) -> int:
        return self.log_edges.size

    def compute_nodes(self) -> Float[Array, " modes"]:
        fractions = (_NODES[:, None] + 1) / 2
        rest = jnp.exp(self.log_edges[None, :-1] + fractions * jnp.diff(self.log_edges)[None])
        return jnp.hstack([jnp.where(self.gap, 0.0, self.first) * fractions, rest]).ravel()

    def zero_atom_weight(self, kernel: Float[Array, " modes"]) -> Float[Array, " modes"]:
        """Zero `kernel` at z = 0, where quadrature leaves 1e-22: significant after 1e24 steps."""
        return jnp.where(self.gap & (np.arange(kernel.size) == 0), 0.0, kernel)

    def evaluate_basis(
        self, panel: Array, z: Inexact[Array, "*points"], log_z: Inexact[Array, "*points"]
    ) -> Inexact[Array, "order *points"]:
        """The Lagrange polynomials of each point's `panel`."""
        right = jnp.maximum(panel, 1)
        left_edge, right_edge = self.log_edges[right - 1], self.log_edges[right]
        fraction = (log_z - left_edge) * (1 / (right_edge - left_edge))
        x = 2 * jnp.where(panel == 0, z * (1 / self.first), fraction) - 1
        column_shape = (ORDER,) + (1,) * x.ndim
        values = _BARYCENTRIC.reshape(column_shape)
        for other_nodes in _OTHER_NODES.T:
            values = values * (x[None] - other_nodes.reshape(column_shape))
        atom = (np.arange(ORDER) == 0).reshape(column_shape)
        return jnp.where((self.gap & (panel == 0))[None], atom, values)


def build_panels(
    resolution: Resolution, low: Array, top: Array, eigenvalues: Array, masses: Array
) -> Panels:
    """Equidistribute the panel density over [0, top]. `masses` approximate the loss measure.

    The layout is not differentiated: the weights carry every derivative.
    """
    low, top, eigenvalues, masses = jax.lax.stop_gradient((low, top, eigenvalues, masses))
    first = jnp.clip(resolution.slowest, 1e-60 * top, top / 16)
    gap = low > first
    start = jnp.log(jnp.minimum(jnp.maximum(low, first), 0.9 * top))
    span = jnp.log(top) - start
    grid = start + span * _GRID
    # The last modes to be learned decay exponentially, and need narrow panels.
    slow_end = jnp.where(gap, jnp.log(span * _GRID + 0.2), 0.0)
    # So does a loss that falls steeply, or the errors of its large early modes dominate it.
    steepness = 0.2 * jnp.log(_compute_cumulative_mass(jnp.exp(grid), eigenvalues, masses) + 1e-11)
    extra_density = jnp.diff(slow_end + steepness) + resolution.panel_density(jnp.exp(grid))
    # Cap the extra density, so that no panel is much wider than `_LOG_WIDTH`.
    remaining_panels = jnp.maximum(
        1.15 * (resolution.panels - 1) - span / _LOG_WIDTH, resolution.panels / 4
    )
    total_density = jnp.diff(grid) / _LOG_WIDTH + extra_density * jnp.minimum(
        remaining_panels / extra_density.sum(), 1
    )
    cumulative_density = jnp.append(0.0, jnp.cumsum(total_density))
    fractions = jnp.asarray(np.linspace(0, 1, resolution.panels))
    log_edges = jax.lax.stop_gradient(
        _interpolate_linearly(fractions * cumulative_density[-1], cumulative_density, grid)
    )
    # Panel 0 shares a tall cut with its neighbour, so the panels narrow gradually away from it.
    width_deficits = jnp.maximum(
        0.8 * 0.5 ** np.arange(resolution.panels - 1) - jnp.diff(log_edges), 0
    )
    log_edges -= jnp.where(gap, 0.0, jnp.append(jnp.cumsum(width_deficits[::-1])[::-1], 0.0))
    return Panels(jnp.exp(log_edges[0]) * jnp.where(gap, 0.01, 1.0), log_edges, gap)


def _interpolate_linearly(x: Array, known_x: Array, known_y: Array) -> Array:
    """`jnp.interp`, as one small reduction."""
    interval_fractions = (x[:, None] - known_x[None, :-1]) / (jnp.diff(known_x)[None] + 1e-300)
    return known_y[0] + jnp.clip(interval_fractions, 0, 1) @ jnp.diff(known_y)


def _compute_cumulative_mass(z: Array, eigenvalues: Array, masses: Array) -> Array:
    """The fraction of `masses` under each z, smoothed."""
    if eigenvalues.size > _HISTOGRAM_BIN_COUNT:
        bin_width = 60 / _HISTOGRAM_BIN_COUNT
        bins = jnp.clip(
            jnp.log(z[-1] / eigenvalues) / bin_width, 0, _HISTOGRAM_BIN_COUNT - 1
        ).astype(int)
        masses = jax.ops.segment_sum(masses, bins, _HISTOGRAM_BIN_COUNT)
        eigenvalues = z[-1] * jnp.exp(-bin_width * jnp.arange(_HISTOGRAM_BIN_COUNT))
    below = 1 / (1 + (eigenvalues[:, None] * (1 / z[None])) ** 8)
    return masses @ below / (masses.sum() + 1e-300)


def estimate_interpolation_error(
    weights: Float[Array, "#times modes"], values: Float[Array, "times modes"]
) -> Float[Array, " times"]:
    """Estimate the error of `weights . values` as a quadrature of the spectral integral.

    The first term that a panel omits is about the product of the last Legendre coefficient
    of the values and the last Legendre moment of the measure. A smooth measure has no such
    moment, and the rule is then Gauss's: its error is of twice the degree.
    """

    def compute_magnitudes(rows: np.ndarray, array: Array) -> list[Array]:
        by_node = array.reshape(len(array), ORDER, -1)
        return [jnp.abs(sum(row[i] * by_node[:, i] for i in range(ORDER))) for row in rows]

    mass, *moments = compute_magnitudes(_LEGENDRE.T[[0, -2, -1]], weights)
    *earlier, penultimate, last = compute_magnitudes(_COEFFICIENTS[-4:], values)
    # The factor by which the coefficients fall from one degree to the next.
    decay = jnp.sqrt(jnp.minimum((penultimate + last) / (sum(earlier) + 1e-300), 1.0))
    omitted = (last + penultimate * decay) * jnp.maximum(decay, 0.3)
    return jnp.sum(omitted * (sum(moments) + 0.2 * mass * decay**ORDER), axis=-1)

"""From a measure's transform to weights on the panels' real nodes.

A node's weight is the integral of its Lagrange polynomial against the transform, around its own
panel: up one cut, along a top edge, and down the next cut. The lower half is the conjugate.
Neighbours share their cuts, so the errors near the real axis cancel between them.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ..resolvent.quadrature import compute_uniform_rule
from .panels import ORDER, Panels

_CUT_RULE = compute_uniform_rule(ORDER // 2 + 1, 0.0, radau=False)
_TOP_RULE = compute_uniform_rule(ORDER + 2, 0.0, radau=False)
# In panel widths: the height of the top edge, and the outer cuts' distance from the spectrum.
_HEIGHT = 0.5
_MARGIN = 0.4


class Contour(eqx.Module):
    """Points above the real axis, and each node's quadrature weights at its panel's points."""

    z: Complex[Array, " points"]
    weights: Complex[Array, "order panels panel_points"]

    def gather_by_panel(self, values: Array) -> Array:
        """Values at the points (last axis) as (panels, panel_points): left cut, top, right cut."""
        panel_count, batch_shape = self.weights.shape[1], values.shape[:-1]
        cuts, tops = jnp.split(values, [(panel_count + 2) * _CUT_RULE[0].size], axis=-1)
        cuts, tops = (
            cuts.reshape(*batch_shape, panel_count + 2, -1),
            tops.reshape(*batch_shape, panel_count, -1),
        )
        left, right = _split_left_right_cuts(cuts, axis=-2)
        return jnp.concatenate([left, tops, right], axis=-1)

    def integrate(self, transforms: Complex[Array, "rows points"]) -> Float[Array, "rows modes"]:
        """Each node's weight: the imaginary part of the upper half of its integral."""
        values = jnp.concatenate(
            [self.gather_by_panel(transforms.real), self.gather_by_panel(transforms.imag)], -1
        )
        weights = jnp.concatenate([self.weights.imag, self.weights.real], -1)
        return jnp.einsum("rpa,opa->rop", values, weights).reshape(len(transforms), -1)

    def estimate_rounding_error(self, transform: Complex[Array, " points"]) -> Float[Array, ""]:
        """The rounding error of the weight at 0, which no step removes."""
        return 1e-14 * jnp.abs(self.gather_by_panel(transform)[0] * self.weights[0, 0]).sum()


def _split_left_right_cuts(cuts: Array, axis: int) -> tuple[Array, Array]:
    """Each panel's left and right cut. Panel 0 has two of its own, since a gap may follow it."""
    first, second, rest = (jnp.moveaxis(cuts, axis, 0)[part] for part in np.s_[:1, 1:2, 2:])
    left, right = jnp.concatenate([first, rest[:-1]]), jnp.concatenate([second, rest[1:]])
    return jnp.moveaxis(left, 0, axis), jnp.moveaxis(right, 0, axis)


def build_contour(panels: Panels) -> Contour:
    """Every side is straight in log(z + offset); only panel 0, which holds 0, needs an offset."""
    edges, widths = panels.log_edges, jnp.diff(panels.log_edges)
    left_widths, right_widths = jnp.append(widths[:1], widths), jnp.append(widths, widths[-1:])
    heights = jnp.minimum(_HEIGHT * jnp.sqrt(left_widths * right_widths), 1.3)
    index = np.arange(panels.count)
    cut_origins = edges + _MARGIN * left_widths * (
        (index == index[-1]) - 1.0 * (panels.gap & (index == 0))
    )

    log_first, offset = jnp.log(panels.first), 4 * panels.first
    first_panel_height = jnp.where(panels.gap, 0.6, heights[0])
    cut_origins = jnp.concatenate(
        [jnp.array([log_first + np.log(4 - 0.6), log_first]), cut_origins]
    )
    heights = jnp.concatenate([jnp.array([0.2, first_panel_height]), heights])
    starts, ends = _split_left_right_cuts(cut_origins + 1j * heights, axis=0)
    ends = jnp.where(
        index == 0, jnp.log(panels.first * jnp.exp(1j * first_panel_height) + offset), ends
    )

    def discretize_side(start: Array, end: Array, rule: tuple[np.ndarray, np.ndarray]) -> Array:
        span = (end - start)[:, None]
        log = start[:, None] + span * rule[0][None]
        shifted = jnp.exp(log)
        z = shifted - jnp.where(np.arange(len(start))[:, None] == 0, offset, 0.0)
        return jnp.stack([z, log, shifted * span * rule[1][None] / np.pi]).reshape(3, -1)

    sides = jnp.hstack(
        [
            discretize_side(cut_origins, cut_origins + 1j * heights, _CUT_RULE),
            discretize_side(starts, ends, _TOP_RULE),
        ]
    )
    unweighted_contour = Contour(sides[0], jnp.zeros((ORDER, panels.count, 0), complex))
    z, log_z, dz = unweighted_contour.gather_by_panel(sides)
    direction = np.repeat(
        [1.0, 1.0, -1.0], [_CUT_RULE[0].size, _TOP_RULE[0].size, _CUT_RULE[0].size]
    )
    basis = panels.evaluate_basis(jnp.asarray(index[:, None]), z, log_z)
    return Contour(sides[0], basis * (dz * direction[None])[None])

"""Preconditioning as a change of the modes.

With the gain p(z), a mode's curvature is `p (z + ridge)`, and its gradient noise is multiplied by
p. Panels are still laid out in z, the variable in which the weights are known.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Scalar
from ..optimizers.preconditioned import Preconditioner
from ..problems.pair_modes import PairModes
from .modes import Modes
from .panels import ORDER, Resolution

# The change of a logarithm that one additional panel resolves.
_LOG_WIDTH = 3.0
# A mode whose curvature is this fraction of the slowest resolved one does not change.
_NEGLIGIBLE_CURVATURE = 1e-12
# The kernel under the lowest panel is at most this many times its density in log z there.
_TAIL_LENGTH = 30.0


def precondition_resolution(
    resolution: Resolution, preconditioner: Preconditioner | None, ridge: Scalar | None
) -> Resolution:
    """Convert a `resolution` of the preconditioned curvature into one of the eigenvalue."""
    if preconditioner is None:
        return resolution
    constant, constant_ridge = jax.lax.stop_gradient((preconditioner, ridge))
    power, damping = constant.power, constant.damping

    def compute_panel_density(z: Float[Array, " grid"]) -> Array:
        gains = constant.compute_gains(z)
        curvatures = gains * (z if constant_ridge is None else z + constant_ridge)
        # The curvature need not increase with z.
        order = jnp.argsort(curvatures)
        cumulative = jnp.append(0.0, jnp.cumsum(resolution.panel_density(curvatures[order])))
        logarithms = jnp.log(jnp.stack([gains, curvatures]))
        variation = jnp.abs(jnp.diff(logarithms)).sum(0) / _LOG_WIDTH
        return jnp.abs(jnp.diff(cumulative[jnp.argsort(order)])) + variation

    # Panel 0 is polynomial in z, so it ends well under the gain's singularity at -damping.
    damped = jnp.minimum(resolution.slowest * damping**power, damping / 4)
    negligible = (_NEGLIGIBLE_CURVATURE * resolution.slowest) ** (1 / jnp.maximum(1 - power, 1e-3))
    undamped = jnp.clip(jnp.where(power < 1, negligible, 0.0), 1e-100, resolution.slowest)
    slowest = jnp.where(damping > 0, jnp.maximum(damped, 1e-100), undamped)
    return Resolution(resolution.panels, slowest, compute_panel_density, preconditioner, ridge)


def precondition_modes(modes: Modes, resolution: Resolution) -> Modes:
    """Apply the preconditioner of `resolution`, if it has one."""
    if resolution.preconditioner is None:
        return modes
    # An atom at 0 has no gradient, so its ridge must not make it unstable.
    is_active = (modes.nodes > 0) | (modes.train_kernel != 0)
    if modes.test_kernel is not None:
        is_active |= modes.test_kernel != 0
    is_undamped = resolution.preconditioner.damping == 0
    if modes.interpolated:
        # Without damping the gain is singular in panel 0, whose modes are negligible instead.
        is_active &= ~is_undamped | (np.arange(is_active.size) % (is_active.size // ORDER) > 0)
    gains = jnp.where(is_active, resolution.preconditioner.compute_gains(modes.nodes), 0.0)
    nodes, ridges = _scale_nodes(modes.nodes, gains, resolution.ridge)
    profile = jax.lax.stop_gradient(jnp.where(gains > 0, gains / gains.max(), 1.0) ** 2)
    error = modes.error
    if modes.interpolated:
        error += jnp.where(is_undamped, _estimate_tail_error(modes, gains), 0.0)
    return dataclasses.replace(
        modes,
        error=error,
        nodes=nodes,
        ridges=ridges,
        train_kernel=modes.train_kernel * gains * gains,
        test_kernel=None if modes.test_kernel is None else modes.test_kernel * gains * gains,
        kernel_profile=profile if modes.interpolated else None,
    )


def _estimate_tail_error(modes: Modes, gains: Array) -> Float[Array, ""]:
    """Extrapolate from panel 1 the fraction of the preconditioned kernel that is in panel 0."""
    arrays = jax.lax.stop_gradient((modes.nodes, modes.train_kernel, gains))
    nodes, kernel, gains = (array.reshape(ORDER, -1) for array in arrays)
    totals = jnp.abs((kernel * gains * gains).sum(0))
    density = totals[1] / jnp.log(nodes[0, 2] / nodes[0, 1])
    return jnp.where(kernel[:, 0].any(), _TAIL_LENGTH * density / (totals.sum() + 1e-300), 0.0)


def precondition_pairs(
    pairs: PairModes, preconditioner: Preconditioner | None, ridge: Scalar | None
) -> PairModes:
    if preconditioner is None:
        return pairs
    gains = jnp.where(pairs.nodes > 0, preconditioner.compute_gains(pairs.nodes), 0.0)
    nodes, ridges = _scale_nodes(pairs.nodes, gains, ridge)
    inputs = pairs.weights.inputs * (gains[pairs.left] * gains[pairs.right])[None, None]
    weights = pairs.weights._replace(inputs=inputs)
    return dataclasses.replace(pairs, nodes=nodes, ridges=ridges, weights=weights)


def _scale_nodes(nodes: Array, gains: Array, ridge: Scalar | None) -> tuple[Array, Array | None]:
    """Return each mode's curvature, and the part of it that is due to `ridge`."""
    if ridge is None:
        return gains * nodes, None
    return gains * (nodes + ridge), gains * ridge

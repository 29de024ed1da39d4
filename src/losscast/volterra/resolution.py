"""The spectral resolution that an optimizer requires: the slowest mode and the panel density.

These estimates only position the panels. The result's error is estimated separately.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Scalar
from ..modes import Resolution
from ..modes.preconditioning import precondition_resolution
from ..optimizers.preconditioned import Preconditioner
from .moments import UpdateRule

_PROBE_COUNT = 16
# Radians of a second moment's oscillation that one panel resolves, and the e-folds of decay after
# which it is negligible.
_PHASE_PER_PANEL = 14.0
_LIFETIME = 12.0


class UpdateProbes(NamedTuple):
    """The update of the weights and their first buffer, at a few `times`.

    Its shape is the same for every optimizer, so all share the compiled code of the modes, unless
    they have a `preconditioner`. `ridge` is given only with one.
    """

    times: Float[Array, " probes"]
    decay: Float[Array, "probes 2 2"]
    response: Float[Array, "probes 2"]
    self_noise: Float[Array, " probes"]
    slowest: Float[Array, ""]
    preconditioner: Preconditioner | None = None
    ridge: Scalar | None = None

    def get_resolution(self, panel_count: int) -> Resolution:
        density = functools.partial(_compute_panel_density, self, panel_count)
        resolution = Resolution(panel_count, self.slowest, density)
        return precondition_resolution(resolution, self.preconditioner, self.ridge)


def probe_updates(update_rule: UpdateRule, horizon: Float[Array, ""]) -> UpdateProbes:
    fractions = (np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT
    log_horizon = jnp.log(horizon)
    # Uniform probes sample the bulk of a schedule, and geometric probes its early part.
    geometric = jnp.exp(log_horizon * fractions)
    times = jnp.append(horizon * fractions, geometric)
    spans = jnp.append(jnp.full(_PROBE_COUNT, horizon), geometric * log_horizon) / _PROBE_COUNT
    update = jax.lax.stop_gradient(update_rule.get_updates(jnp.floor(times)))
    # Only the weights and their first buffer can oscillate in the built-in optimizers.
    decay = jnp.pad(update.decay, ((0, 0), (0, 1), (0, 1)))[:, :2, :2]
    response = jnp.pad(update.response, ((0, 0), (0, 1)))[:, :2]
    probes = UpdateProbes(times, decay, response, update.self_noise, jnp.zeros(()))
    slowest = 1 / (jnp.sum(_compute_effective_lr(probes, jnp.abs(decay[:, 1, 1])) * spans) + 1e-300)
    if update_rule.preconditioner is not None:
        probes = probes._replace(preconditioner=update_rule.preconditioner, ridge=update_rule.ridge)
    elif update_rule.ridge is not None:
        slowest = jnp.maximum(slowest, jax.lax.stop_gradient(update_rule.ridge) / 4)
    return probes._replace(slowest=slowest)


def _compute_effective_lr(probes: UpdateProbes, damping: Array) -> Array:
    """Return the weights' displacement per step under a constant unit gradient."""
    times, decay, response, *_ = probes
    memory = times / (1 + times * damping)
    return jnp.abs(response[:, 0]) + jnp.abs(decay[:, 0, 1] * response[:, 1]) * memory


def _compute_panel_density(
    probes: UpdateProbes, panel_count: int, z: Float[Array, " grid"]
) -> Array:
    times, decay, response, self_noise, *_ = probes
    damping = jnp.abs(decay[:, 1, 1])
    diagonal = decay[:, 0, 0, None] + response[:, 0, None] * z[None]
    coupling = decay[:, 1, 0, None] + response[:, 1, None] * z[None]
    trace = diagonal + decay[:, 1, 1, None]
    determinant = diagonal * decay[:, 1, 1, None] - decay[:, 0, 1, None] * coupling
    discriminant = trace**2 / 4 - determinant
    decay_rate = jnp.maximum(-(trace + determinant), 1e-300)
    # The top mode is slow too when its multiplier nears -1, or when noise nears its decay.
    multiplier = 1 + trace[:, -1] / 2 - jnp.sqrt(jnp.maximum(discriminant[:, -1], 0))
    mean_margin = jnp.where(multiplier < 0, 1 + multiplier, 1.0)
    effective_lr = _compute_effective_lr(probes, jnp.maximum(damping, decay_rate[:, -1]))
    noise_margin = 1 - self_noise * effective_lr * z[-1] / 2
    margin = jnp.clip(jnp.min(jnp.minimum(mean_margin, noise_margin)), 1e-3, 1.0)
    edge_density = -jnp.diff(jnp.log(jnp.log(z[-1] / z) + margin * jnp.maximum(margin, 0.15) / 2))

    # Any monotone approximation of the complex multipliers' angle is enough.
    angle = jnp.sqrt(jnp.maximum(-discriminant, 0) + jnp.minimum(trace, 0) ** 2 / 4)
    lifetime = jnp.minimum(_LIFETIME / decay_rate, 2 * times[:, None])
    # A damping that falls as 1 / t, like DANA's, acts for each e-fold of the phase.
    e_folds = jnp.minimum(times * damping, 2 * _LIFETIME)[:, None]
    e_folds = jnp.where(e_folds < 2 * _LIFETIME, e_folds * jnp.log1p(angle * times[:, None]), 0.0)
    oscillates = (discriminant < 0) & (e_folds < 2 * _LIFETIME)
    phases = 2 * jnp.abs(jnp.diff(angle)) * (lifetime * oscillates)[:, 1:]
    oscillation_density = phases.max(0) / _PHASE_PER_PANEL
    # Too few panels for the oscillation still resolve the steps before and after it.
    available_panels = max(panel_count - 16, panel_count / 2)
    oscillation_density *= jnp.minimum(available_panels / (oscillation_density.sum() + 1e-300), 1)
    density = edge_density + oscillation_density
    # A rate whose square overflows diverges at once, on any panels.
    return jnp.where(jnp.isfinite(density), density, 0.0)

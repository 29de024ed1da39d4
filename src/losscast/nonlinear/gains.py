"""The mean response of a normalized update, averaged over the coordinates.

With features, coordinate i sees `sum_k w_ik g_k` for independent standard normals w_ik, so its
second moment v is a quadratic form in them. Every average follows from

    v^(-1/2) = integral t^(-1/2) exp(-t v) dt / sqrt(pi)        1 / v = integral exp(-t v) dt

docs/theory.md has the equations.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, erfcx, gammaln
from jaxtyping import Array, Float

from .groups import ModeGroups
from .system import SumOverModes

Vector = Float[Array, " modes"]

# The trapezoid rule in log t, in units of the inverse total variance. The first node has the
# weights of all the smaller ones, where the integrands are constant.
_SPACING = 1.25
_NODES = np.exp(-3.0 + _SPACING * np.arange(-1, 11))
_ROOT_WEIGHTS = _SPACING * np.sqrt(_NODES / np.pi)
_ROOT_WEIGHTS[0] /= -np.expm1(-_SPACING / 2)
_INVERSE_WEIGHTS = _SPACING * _NODES
_INVERSE_WEIGHTS[0] /= -np.expm1(-_SPACING)
_TINY = 1e-100
# A trapezoid rule for the logarithm of a chi-squared variable, in its standard deviations.
_CHI_GRID = np.linspace(-3.2, 1.9, 20)


class Gains(NamedTuple):
    """The mean update along each mode is `drift`, and its derivative in the argument is `gain`.

    `leak` is the relative variance of the gain across coordinates. `remainder` is the variance of
    the part of a sign that is not linear in its argument.
    """

    gain: Vector
    drift: Vector
    leak: Vector | None
    remainder: Vector | float = 0.0


def compute_chi_mean(batch: Array) -> Array:
    """Return the mean of the chi distribution with `batch` degrees of freedom, over sqrt(batch)."""
    small = jnp.minimum(batch, 50.0)
    exact = jnp.sqrt(2 / small) * jnp.exp(gammaln((small + 1) / 2) - gammaln(small / 2))
    return jnp.where(batch < 50, exact, jnp.exp(-1 / (4 * batch) + 1 / (24 * batch**3)))


def compute_ridge_factors(
    batch: Array, noise: Array, data_square: Array, product: Array, ridge_square: Array
) -> tuple[Array, Array]:
    """Return the factors on the ridge and on chi, for the sign of `s^2 data + ridge + s noise`.

    s^2 is chi-squared over `batch`. The ridge term does not scale with it, so it decides the sign
    when s is small. The arguments are the noise's variance, and the other terms' second moments.
    """
    logs = jnp.clip(jnp.sqrt(2 / batch) * 1.5 * np.sinh(_CHI_GRID), -60, 60)
    weights = np.cosh(_CHI_GRID) * jnp.exp(batch / 2 * (logs - jnp.expm1(logs)))
    scales = jnp.exp(logs).reshape(-1, *[1] * noise.ndim)
    without_ridge = scales * noise + scales**2 * data_square + _TINY
    total = without_ridge + jnp.maximum(
        2 * scales * product + ridge_square, -(scales**2) * data_square
    )
    data_gain = weights @ (scales / jnp.sqrt(total + _TINY))
    ratio = (weights @ (total + _TINY) ** -0.5) / data_gain
    # The gain of a sign already falls with its mean argument, which is divided out here.
    signal = jnp.maximum(data_square + 2 * ratio * product + ratio**2 * ridge_square, 0.0)
    saturation = jnp.sqrt((noise + signal + _TINY) / (noise + data_square + _TINY))
    return ratio, saturation * data_gain / (weights @ (scales / jnp.sqrt(without_ridge)))


def _compute_laplace_factors(
    groups: ModeGroups, variance: Vector, t: Array, sum_modes: SumOverModes
) -> tuple[Float[Array, "nodes modes"], Float[Array, " nodes"]]:
    """Return f = 1 / (1 + 2 t D), and the product of sqrt(f) over all modes."""
    scaled = 2 * t[:, None] * variance[None]
    return 1 / (1 + scaled), jnp.exp(-sum_modes(groups.counts[None] * jnp.log1p(scaled)) / 2)


def compute_adam_gains(
    groups: ModeGroups,
    argument: Vector,
    mean: Vector,
    variance: Vector,
    eps: Array | float,
    sum_modes: SumOverModes,
) -> Gains:
    """For the update `argument / (sqrt(v) + eps)`, where v averages a gradient's square.

    That gradient has this `mean` and `variance` over the averaging window, in each mode's units.
    """
    if groups.width is None:
        scale = jnp.sqrt(groups.eigenvalues)
        gain = 1 / (scale * jnp.sqrt(variance + mean**2 + _TINY) + eps)
        return Gains(gain, gain * argument, None)
    scale = jnp.sqrt(groups.eigenvalues / groups.width)
    x, u, variance = scale * argument, scale * mean, scale**2 * variance
    total = sum_modes(groups.counts * (variance + u**2)) + _TINY
    t = jnp.asarray(_NODES) / (total + eps**2)
    f, product = _compute_laplace_factors(groups, variance, t, sum_modes)
    fu = f * u[None]
    uu, ux = sum_modes(jnp.stack([fu * (groups.counts * y)[None] for y in (u, x)]))
    q = 1 + 2 * t * uu
    weights, y = product / jnp.sqrt(q), eps * jnp.sqrt(t)
    root_weights = _ROOT_WEIGHTS * (1 - np.sqrt(np.pi) * y * erfcx(y))
    inverse_weights = _INVERSE_WEIGHTS * ((1 + 2 * y**2) * erfcx(y) - 2 * y / np.sqrt(np.pi))
    # Normalizing by the rule's result for a constant v makes it exact if v concentrates, or if
    # eps dominates. Otherwise its error would be counted as a leak.
    exact, decay = 1 / (jnp.sqrt(total) + eps), jnp.exp(-t * total)
    root_weights *= weights * exact / (root_weights @ decay)
    inverse_weights *= weights * exact**2 / (inverse_weights @ decay)
    coefficient = (2 * t / q)[:, None]
    h = f - coefficient * fu**2
    gain = root_weights @ h
    drift = root_weights @ (f * x[None] - coefficient * ux[:, None] * fu) / scale
    return Gains(gain, drift, inverse_weights @ h / gain**2 - 1)


def compute_sign_gains(
    groups: ModeGroups,
    argument: Vector,
    variance: Vector,
    chi: Array | float,
    sum_modes: SumOverModes,
) -> Gains:
    """For the sign of a Gaussian with mean `argument`. `chi` is the mean of its random scale."""
    if groups.width is None:
        deviation = jnp.sqrt(variance + _TINY)
        ratio = chi * argument / deviation
        mean, slope = erf(ratio / np.sqrt(2)), np.sqrt(2 / np.pi) * chi * jnp.exp(-(ratio**2) / 2)
        scale = jnp.sqrt(groups.eigenvalues)
        return Gains(slope / (deviation * scale), mean / scale, None, 1 - mean**2 - slope**2)
    squares = groups.eigenvalues / groups.width
    argument_squares, variance = squares * argument**2, squares * variance
    total = sum_modes(groups.counts * (variance + argument_squares)) + _TINY
    t = jnp.asarray(_NODES) / total
    f, product = _compute_laplace_factors(groups, variance, t, sum_modes)
    signal = sum_modes(f * (groups.counts * argument_squares)[None])
    weights = _ROOT_WEIGHTS * product * jnp.exp(-t * signal) / (_ROOT_WEIGHTS @ np.exp(-_NODES))
    gain = np.sqrt(2 / np.pi) * chi * (weights @ f) / jnp.sqrt(total)

    # The leak is that of Adam's gain, for the argument's second moment.
    f, product = _compute_laplace_factors(groups, variance + argument_squares, t, sum_modes)
    root, inverse = (
        (rule * product) @ f / (rule @ np.exp(-_NODES))
        for rule in (_ROOT_WEIGHTS, _INVERSE_WEIGHTS)
    )
    leak = jnp.minimum(inverse / root**2 - 1, np.pi / 2 - 1)
    return Gains(gain, gain * argument, leak, 1 - 2 * chi**2 / np.pi)

"""The fitted loss model: SGD's Volterra equation, in an effective time for other optimizers.

With x the learning rate as a fraction of the logs' peak, and t in units of the longest log:

    loss(t) = floor + F(c(t)) + integral of K(c(t) - c(s)) T(x(s)) loss(s) dc(s)

    c = u - delay tanh(u / delay),   du = S(x, progress_saturation) dt      the effective time
    F(c) ~ (onset + c)^-exponent                      the forcing: the reducible loss
    K(c) ~ (memory + c)^-memory_exponent              the kernel: the decay of past noise
    T(x) = S(x, noise_saturation)                     the temperature
    S(x, s) = x (1 + s) / (1 + s x)

With no delay and no saturation, it is one-pass SGD with small steps on a power-law
spectrum (arXiv:2405.15074). Both powers are mixtures of exponentials, so they are `Modes`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..modes import Modes
from ..volterra.gaussian_system import solve_gaussian_block
from ..volterra.moments import Equations, Moments
from .blocks import Blocks, get_flow_tableau, get_integration_matrix

_NODE_COUNT = 48
# The minimum time scale of a model, in steps.
MIN_TIMESCALE_STEPS = 0.2
_MAX_SECOND_MOMENT = 1e100


class Units(NamedTuple):
    """The units of a `LossModel`: the logs' longest run, highest lr and lowest loss."""

    steps: Float[Array, ""]
    lr: Float[Array, ""]
    loss: Float[Array, ""]


class LossModel(NamedTuple):
    """The parameters. `excess` is F(1), and `noise` the integral of K(c) exp(-c)."""

    floor: Array
    excess: Array
    exponent: Array
    onset: Array
    delay: Array
    progress_saturation: Array
    noise: Array
    memory: Array
    memory_exponent: Array
    noise_saturation: Array

    @classmethod
    def from_coordinates(cls, coordinates: Float[Array, " parameters"]) -> Self:
        """Build the model from the fit's `coordinates`, which are logarithms."""
        model = cls(*jnp.exp(coordinates))
        return model._replace(
            noise=model.noise / (1 + model.noise),
            progress_saturation=model.progress_saturation - 1,
            noise_saturation=model.noise_saturation - 1,
        )


DELAY_INDEX = LossModel._fields.index("delay")


class Trajectory(NamedTuple):
    """The loss, its forcing and the effective time at each block's start and stages."""

    loss: Float[Array, "blocks points"]
    forcing: Float[Array, "blocks points"]
    effective_time: Float[Array, "blocks points"]
    diverged: Bool[Array, " blocks"]


def _compute_power_weights(nodes: Array, timescale: Array, exponent: Array) -> Array:
    """The weights of exp(-z c) in (1 + c / timescale)^-exponent, at z = 0 and at `nodes`.

    They are a gamma density under the trapezoid rule in log z, which converges exponentially.
    """
    spacing, scaled = jnp.log(nodes[1] / nodes[0]), nodes * timescale
    weights = spacing * jnp.exp(exponent * jnp.log(scaled) - scaled - jax.lax.lgamma(exponent))
    return jnp.concatenate([weights[:1] / jnp.expm1(exponent * spacing), weights])


def build_model_modes(model: LossModel, step: Array, span: Array) -> Modes:
    """Return modes that are accurate for times from one `step` to `span`, in the model's units."""
    nodes = jnp.geomspace(
        1e-4 / jnp.maximum(span, 1), 40 / (MIN_TIMESCALE_STEPS * step), _NODE_COUNT - 1
    )
    forcing = _compute_power_weights(nodes, model.onset, model.exponent)
    forcing *= model.excess * (1 + 1 / model.onset) ** model.exponent
    kernel = _compute_power_weights(nodes, model.memory, model.memory_exponent)
    nodes = jnp.pad(nodes, (1, 0))
    return Modes(
        nodes=nodes,
        train_forcing=forcing.at[0].add(model.floor),
        train_kernel=kernel * model.noise / jnp.sum(kernel / (nodes + 1)),
        test_forcing=None,
        test_kernel=None,
        error=jnp.zeros(()),
        rounding=jnp.zeros(2),
        interpolated=False,
    )


def _saturate(lr: Array, saturation: Array) -> tuple[Array, Array]:
    """S(lr, saturation), and whether `lr` is past its pole, as SGD's is past its stable limit."""
    denominator = 1 + saturation * lr
    return lr * (1 + saturation) / jnp.where(denominator > 0, denominator, 1.0), denominator <= 0


def solve_loss_model(model: LossModel, units: Units, blocks: Blocks) -> Trajectory:
    """Solve the model's Volterra equation on `blocks`. Losses are in units of `units.loss`."""
    lengths, lr = jnp.diff(blocks.edges) / units.steps, blocks.lr / units.lr
    modes = build_model_modes(model, 1 / units.steps, lengths.sum())

    progress_rate, progress_diverges = _saturate(lr, model.progress_saturation)
    increments = jnp.pad(
        lengths[:, None] * progress_rate @ get_integration_matrix().T, ((0, 0), (1, 0))
    )
    effective_time = (jnp.cumsum(increments[:, -1]) - increments[:, -1])[:, None] + increments
    progress_rate *= jnp.tanh(effective_time[:, 1:] / model.delay) ** 2

    temperature, noise_diverges = _saturate(lr, model.noise_saturation)
    # An implicit step would damp a loss that grows by e within it, so detect that instability
    # first.
    elapsed = increments[:, -1:]
    response = (elapsed / (1 + elapsed * modes.nodes[None])) @ modes.train_kernel
    unstable = (progress_diverges | noise_diverges | (temperature * response[:, None] >= 1)).any(
        axis=1
    )
    diverged = jnp.cumsum(unstable) > 0
    noise = jnp.where(diverged[:, None], 0.0, progress_rate * temperature)

    decay = jnp.stack([jnp.zeros_like(progress_rate), -progress_rate], axis=-1)[..., None, None]
    equations = Equations(
        decay / 2, decay, None, noise[..., None], jnp.zeros_like(noise)[..., None]
    )

    def solve_block(start: Moments, block: tuple[Equations, Array]) -> tuple[Moments, Array]:
        stage_moments, end = solve_gaussian_block(
            modes, block[0], start, get_flow_tableau(), block[1]
        )
        loss_components = (stage_moments.second[:, :, 0] * modes.train_weights[None]).sum(-1)
        return Moments(None, jnp.minimum(end.second, _MAX_SECOND_MOMENT)), loss_components

    start = np.stack([np.ones((1, _NODE_COUNT)), np.zeros((1, _NODE_COUNT))])
    loss_components = jax.lax.scan(
        solve_block, Moments(None, jnp.asarray(start)), (equations, lengths)
    )[1]
    return Trajectory(loss_components.sum(-1), loss_components[..., 0], effective_time, diverged)


def compute_misfit_scale(loss: Array | np.ndarray) -> Array:
    """Scale the misfit up where `loss` is above the lowest, 1: early training fits worse."""
    return 1 + jnp.log(jnp.maximum(loss, 1))

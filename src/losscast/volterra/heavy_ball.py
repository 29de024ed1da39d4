"""The stable lr of plain and heavy-ball SGD, in closed form: cheap enough for a search's loop."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..optimizers.batch import Batch
from ..optimizers.rules import SGD
from ..optimizers.schedules import rate_at
from ..problems.least_squares import LeastSquares
from ..resolvent.population import build_population
from ..resolvent.roots import (
    bisect,
    compute_df,
    compute_ridge_and_derivative,
    compute_spectral_edges,
)

_GROUP_COUNT = 32


def compute_heavy_ball_stable_lr(
    problem: LeastSquares, optimizer: SGD, batch: Batch, step: Array
) -> Array:
    """Return the stable lr by one real root search.

    With the batch's noise (e, c) and w = (1 + momentum) / (1 - momentum):

        pole = 2 (1 + momentum) / (lr (1 + c w))

    must lie above the spectrum, with sum z / (pole - z) < (1 + c w) / (e w). The sum is -df at the
    ridge -pole, and both are explicit in the renormalized ridge k.
    """
    population = build_population(problem, 1e-14, _GROUP_COUNT)
    loss_noise, self_noise = batch.noise(step, problem.samples)
    momentum = 0.0 if optimizer.momentum is None else rate_at(optimizer.momentum, step)
    momentum_factor = (1 + momentum) / (1 - momentum)
    strength = loss_noise * momentum_factor / (1 + self_noise * momentum_factor)

    def compute_excess_gain(k: Array) -> Array:
        return -strength * compute_df(population, k[None])[0] - 1

    def is_stable(log_distance: Array) -> Array:
        k = -1 - jnp.exp(log_distance)
        return (compute_ridge_and_derivative(population, k[None])[1][0] > 0) & (
            compute_excess_gain(k) < 0
        )

    k = -1 - jnp.exp(bisect(is_stable, jnp.asarray(-25.0), jnp.asarray(150.0), iteration_count=52))
    is_noise_limited = compute_excess_gain(k) > -1e-4

    def compute_residual(x: Array) -> Array:
        return jnp.where(is_noise_limited, compute_excess_gain(x), x - k)

    root = jax.lax.custom_root(
        compute_residual, k, lambda _, k: k, lambda g, y: y / g(jnp.ones(()))
    )
    noise_pole = -compute_ridge_and_derivative(population, root[None])[0][0]
    pole = jnp.where(is_noise_limited, noise_pole, compute_spectral_edges(population).top)
    return 2 * (1 + momentum) / ((1 + self_noise * momentum_factor) * pole * population.scale)

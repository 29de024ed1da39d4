"""The moment equations for Gaussian inputs, whose modes couple only through the train loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..modes import Modes
from .collocation import Solve, Tableau, extend_to_end, solve_mean_stages, solve_stages
from .elimination import Factorization, invert_matrices
from .growth import compute_growth_bounds
from .losses import Term
from .moments import (
    Equations,
    Moments,
    Update,
    UpdateRule,
    batched_matvec,
    build_equations,
    clamp_overflow,
    compute_mean_increment,
    compute_mean_source,
    evaluate_at_nodes,
    get_multiplicities,
    pack_outer_product,
    sum_weighted,
)
from .system import AbstractSystem

# Selects h from the two second moments, u and h.
_IS_NOISE = np.array([0.0, 1.0]).reshape(2, 1, 1)


class GaussianSystem(AbstractSystem):
    """Each mode has a mean, a second moment u, and the second moment h that the noise adds."""

    modes: Modes
    readout: Float[Array, " state"]

    def initialize_moments(self, update_rule: UpdateRule) -> Moments:
        mean = update_rule.get_initial_state()[:, None] * jnp.ones_like(self.modes.nodes)[None]
        needs_mean = update_rule.has_drift or self.modes.test_forcing is not None
        u = pack_outer_product(mean, mean, axis=0) * (not update_rule.has_drift)
        return Moments(mean if needs_mean else None, jnp.stack([u, jnp.zeros_like(u)]))

    def step_exactly(self, updates: Update, start: Moments) -> tuple[Moments, Moments]:
        modes, monomials, weights = self.modes, self.modes.monomials, self.modes.train_weights

        def take_step(moments: Moments, equations: Equations) -> tuple[Moments, Moments]:
            mean, second = moments
            train = jnp.sum(weights * second[:, 0])
            increment = batched_matvec(evaluate_at_nodes(equations.second, monomials)[None], second)
            increment += _IS_NOISE * equations.noise[None, :, None] * train
            if mean is not None:
                if equations.drift is not None:
                    increment += compute_mean_source(equations, modes.data_nodes, weights[0], mean)
                mean_increment = compute_mean_increment(equations, modes.nodes, modes.ridges, mean)
                mean = clamp_overflow(mean + mean_increment, 1)
            return Moments(mean, clamp_overflow(second + increment, 2)), moments

        end, path = jax.lax.scan(take_step, start, build_equations(updates, modes.ridges))
        return path, end

    def solve_block(
        self, updates: Update, start: Moments, tableau: Tableau, length: Array
    ) -> tuple[Moments, Moments]:
        equations = build_equations(updates, self.modes.ridges)
        return solve_gaussian_block(self.modes, equations, start, tableau, length)

    def compute_terms(self, moments: Moments, *, has_drift: bool) -> list[list[Term]]:
        modes, size = self.modes, self.readout.size
        square = pack_outer_product(self.readout, self.readout) * get_multiplicities(size)
        u, h = sum_weighted(square, jnp.moveaxis(moments.second, 2, 0)).swapaxes(0, 1)
        u_row, h_row = moments.second[:, :, 1:size].swapaxes(0, 1)
        train = [
            Term(modes.train_forcing[None], u, u_row),
            Term(modes.train_kernel[None], h, h_row, profile=modes.kernel_profile),
        ]
        if moments.mean is None:
            return [train]
        mean_train, *mean_test = self.compute_mean_terms(moments.mean)
        if has_drift:
            train.insert(0, mean_train)
        else:
            u, u_row = u - mean_train.values, u_row - mean_train.couplings
        if modes.test_forcing is None or modes.test_kernel is None:
            return [train]
        variance = Term(modes.test_forcing.sum(0)[None], u, u_row)
        return [train, [*mean_test, variance, train[-1]._replace(weights=modes.test_kernel[None])]]

    def compute_growth(self, updates: Update, rate: Array | float) -> tuple[Array, Array]:
        equations, modes = build_equations(updates, self.modes.ridges), self.modes
        return compute_growth_bounds(
            equations.second, equations.noise, modes.monomials, modes.train_kernel, rate
        )


def solve_gaussian_block(
    modes: Modes, equations: Equations, start: Moments, tableau: Tableau, length: Array
) -> tuple[Moments, Moments]:
    """The moments at a block's start and stages, whose `equations` are given, and at its end."""
    size = equations.mean.shape[-1]
    mean = source = None
    if start.mean is not None:
        mean = solve_mean_stages(equations, modes.nodes, modes.ridges, start.mean, tableau, length)
        if equations.drift is not None:
            source = compute_mean_source(equations, modes.data_nodes, modes.train_forcing, mean)
    coupling = _TrainLossCoupling(length * equations.noise.T, modes.train_weights)
    arguments = equations.second, modes.monomials, start.second, source, tableau, length
    # The node acts on the residual alone, and so on the first row of a second moment.
    second = solve_stages(*arguments, node_column_count=size, coupling=coupling)
    return extend_to_end(start, Moments(mean, second), tableau)


class _TrainLossCoupling(NamedTuple):
    """Adds `noise * train_loss` to h, where `weights` give the train loss from u and h."""

    noise: Float[Array, "size stages"]
    weights: Float[Array, "2 modes"]

    def __call__(self, moments: Array) -> Array:
        return self._compute_noise(self._compute_train_loss(moments))

    def _compute_train_loss(self, moments: Array) -> Float[Array, " stages"]:
        return sum_weighted(self.weights[:, None], moments[:, : self.noise.shape[1]]).sum(-1)

    def _compute_noise(self, losses: Array) -> Array:
        return (self.noise * losses[None]).reshape(1, -1, 1) * _IS_NOISE

    def build_solvers(self, factorization: Factorization) -> tuple[Solve, Solve]:
        (size, stages), (noise, weights) = self.noise.shape, self
        gain = (factorization.inverse[:stages] * weights[1][None, None]).sum(-1)
        gain = gain @ factorization.reduce_impulses(noise)
        feedback_inverse = invert_matrices((jnp.eye(stages) - gain)[..., None])[..., 0]

        def solve(rhs: Array) -> Array:
            losses = (
                feedback_inverse * self._compute_train_loss(factorization.solve_reduced(rhs))[None]
            ).sum(1)
            return factorization.solve(rhs + self._compute_noise(losses))

        def solve_transposed(rhs: Array) -> Array:
            adjoint = factorization.solve_transposed(rhs[1:]).sum(-1).reshape(size, stages)
            losses = (feedback_inverse * (noise * adjoint).sum(0)[:, None]).sum(0)
            padded = jnp.pad(losses, (0, (size - 1) * stages))
            return factorization.solve_transposed(rhs + weights[:, None] * padded[None, :, None])

        return solve, solve_transposed

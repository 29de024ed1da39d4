"""The moment equations for a fixed training set, with the fourth moments of its own rows.

The pair mode of the eigenvalues a and b holds the covariance S of their two states. With each
state changing by G(z), and responding to the gradient by r, one step gives

    S <- (1 + G(a)) S (1 + G(b))' + r r' (e * noise + (c - 2 e) a b U)

for the batch's strengths (e, c), and `noise` and U as in `PairWeights`. The last term subtracts the
mean gradient's square: c - 2 e is what is left of c without a Gaussian's fourth moment.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..modes import Modes
from ..problems.pair_modes import PairModes, concatenate_ridges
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
    evaluate_at_nodes,
    sum_weighted,
)
from .system import AbstractSystem


class _PairEquations(NamedTuple):
    """`polynomial` is the increment of S, in the monomials of `PairSystem.monomials`."""

    polynomial: Float[Array, "*times 5 entries entries"]
    noise: Float[Array, "*times entries"]
    centring: Float[Array, "*times entries"]


def _order_entries(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries of S: row 0, then column 0, on which alone the eigenvalues act, then the rest."""
    rows, columns = np.divmod(np.arange(size**2), size)
    order = np.argsort((rows > 0) & (columns > 0), kind="stable")
    return rows[order], columns[order]


def _build_pair_equations(updates: Update, equations: Equations) -> _PairEquations:
    decay, derivative = equations.mean[:, 0], equations.mean[:, 1]
    rows, columns = _order_entries(decay.shape[-1])
    identity = jnp.broadcast_to(np.eye(decay.shape[-1]), decay.shape)

    def kron(left: Array, right: Array) -> Array:
        return left[:, rows[:, None], rows[None]] * right[:, columns[:, None], columns[None]]

    strength = updates.self_noise - 2 * updates.loss_noise
    product = kron(derivative, derivative)
    terms = [
        kron(decay, identity) + kron(identity + decay, decay),
        kron(derivative, identity + decay),
        kron(identity + decay, derivative),
        product,
        strength[:, None, None] * product,
    ]
    response = updates.response[:, rows] * updates.response[:, columns]
    noises = updates.loss_noise[:, None] * response, strength[:, None] * response
    return _PairEquations(jnp.stack(terms, axis=1), *noises)


class PairSystem(AbstractSystem):
    """`modes` give the losses of the mean weights, and `pairs` what their covariance adds.

    The means are those of both sets of nodes, one after the other.
    """

    modes: Modes
    readout: Float[Array, " state"]
    pairs: PairModes

    @property
    def mean_nodes(self) -> Float[Array, " nodes"]:
        return jnp.append(self.modes.nodes, self.pairs.nodes)

    @property
    def mean_ridges(self) -> Float[Array, " nodes"] | None:
        return concatenate_ridges(self.modes.ridges, self.pairs.ridges)

    @property
    def monomials(self) -> Float[Array, "4 pairs"]:
        a, b = self.pairs.nodes[self.pairs.left], self.pairs.nodes[self.pairs.right]
        data_a, data_b = a, b
        if (ridges := self.pairs.ridges) is not None:
            data_a, data_b = a - ridges[self.pairs.left], b - ridges[self.pairs.right]
        return jnp.stack([a, b, a * b, data_a * data_b * self.pairs.centring])

    def initialize_moments(self, update_rule: UpdateRule) -> Moments:
        mean = update_rule.get_initial_state()[:, None] * jnp.ones_like(self.mean_nodes)[None]
        return Moments(mean, jnp.zeros((1, len(mean) ** 2, self.pairs.left.size)))

    def _multiply_means(self, mean: Float[Array, "*times state nodes"]) -> Array:
        residuals = mean[..., 0, self.modes.nodes.size :]
        products = residuals[..., self.pairs.left] * residuals[..., self.pairs.right]
        return self.pairs.weights.mean_weight * products

    def _compute_source(
        self, equations: _PairEquations, monomials: Array, products: Array, moments: Array
    ) -> Float[Array, "*times entries pairs"]:
        """The noise of the second `moments`, less the square of the means' gradient."""
        noise = (moments @ self.pairs.weights.outputs.T) @ self.pairs.weights.inputs
        centring = equations.centring[..., None] * (monomials[-1] * products)[..., None, :]
        return equations.noise[..., None] * noise[..., None, :] + centring

    def step_exactly(self, updates: Update, start: Moments) -> tuple[Moments, Moments]:
        nodes, monomials, equations = self.mean_nodes, self.monomials, build_equations(updates)
        ridges = self.mean_ridges

        def take_step(
            moments: Moments, step_equations: tuple[Equations, _PairEquations]
        ) -> tuple[Moments, Moments]:
            mean, second = moments
            assert mean is not None
            products = self._multiply_means(mean)
            increment = batched_matvec(
                evaluate_at_nodes(step_equations[1].polynomial, monomials)[None], second
            )
            increment += self._compute_source(
                step_equations[1], monomials, products, second[0, 0] + products
            )
            mean_increment = compute_mean_increment(step_equations[0], nodes, ridges, mean)
            mean = clamp_overflow(mean + mean_increment, 1)
            return Moments(mean, clamp_overflow(second + increment, 2)), moments

        steps = equations, _build_pair_equations(updates, equations)
        end, path = jax.lax.scan(take_step, start, steps)
        return path, end

    def solve_block(
        self, updates: Update, start: Moments, tableau: Tableau, length: Array
    ) -> tuple[Moments, Moments]:
        assert start.mean is not None
        equations, monomials, weights = build_equations(updates), self.monomials, self.pairs.weights
        mean = solve_mean_stages(
            equations, self.mean_nodes, self.mean_ridges, start.mean, tableau, length
        )
        pair_equations, products = (
            _build_pair_equations(updates, equations),
            self._multiply_means(mean),
        )
        source = self._compute_source(pair_equations, monomials, products, products)[:, None]
        second = solve_stages(
            *(pair_equations.polynomial, monomials, start.second, source, tableau, length),
            node_column_count=2 * self.readout.size - 1,
            coupling=_ResidualCoupling(
                length * pair_equations.noise.T, weights.inputs, weights.outputs
            ),
        )
        return extend_to_end(start, Moments(mean, second), tableau)

    def compute_terms(self, moments: Moments, *, has_drift: bool) -> list[list[Term]]:
        assert moments.mean is not None
        size, second = self.readout.size, moments.second[:, 0]
        rows, columns = _order_entries(size)
        values = sum_weighted(self.readout[rows] * self.readout[columns], second.swapaxes(0, 1))
        mean_terms = self.compute_mean_terms(moments.mean[..., : self.modes.nodes.size])
        return [
            [term, Term(weights[None], values, second[:, 1:size], pair_nodes=self.monomials[1])]
            for term, weights in zip(mean_terms, self.pairs.weights.readout, strict=True)
        ]

    def compute_growth(self, updates: Update, rate: Array | float) -> tuple[Array, Array]:
        """The full map preserves positive matrices, so its fastest growth is real and positive."""
        # Self noise that is subtracted cannot make a mode unstable by itself.
        self_noise = jnp.where(self.pairs.centring.min() < 0, updates.self_noise, 0.0)
        modes = self.modes
        equations = build_equations(updates._replace(self_noise=self_noise), modes.ridges)
        is_bounded, _ = compute_growth_bounds(
            equations.second, equations.noise, modes.monomials, 0 * modes.nodes, rate
        )
        pair_equations = _build_pair_equations(updates, equations)
        times, entries = pair_equations.noise.shape
        matrices = rate * np.eye(entries)[None, :, :, None]
        matrices -= evaluate_at_nodes(pair_equations.polynomial, self.monomials)
        inverse = invert_matrices(jnp.moveaxis(matrices, 0, 2).reshape(entries, entries, -1))
        responses = sum_weighted(
            pair_equations.noise.T[:, :, None], inverse[0].reshape(entries, times, -1)
        )
        weights = self.pairs.weights
        gain = (weights.outputs[None] * responses[:, None]) @ weights.inputs.T
        return is_bounded, jax.lax.map(jnp.linalg.eigvalsh, gain)[:, -1]


class _ResidualCoupling(NamedTuple):
    """Adds `noise * ((outputs @ S) @ inputs)` to each pair mode."""

    noise: Float[Array, "entries stages"]
    inputs: Float[Array, "rank pairs"]
    outputs: Float[Array, "rank pairs"]

    def __call__(self, moments: Array) -> Array:
        return self._compute_noise(self._compute_residuals(moments))

    def _compute_residuals(self, moments: Array) -> Float[Array, "stages rank"]:
        return moments[0, : self.noise.shape[1]] @ self.outputs.T

    def _compute_noise(self, residuals: Array) -> Array:
        noise = self.noise[:, :, None] * (residuals @ self.inputs)[None]
        return noise.reshape(1, self.noise.size, -1)

    def build_solvers(self, factorization: Factorization) -> tuple[Solve, Solve]:
        (entries, stages), rank = self.noise.shape, len(self.inputs)
        impulses = factorization.reduce_impulses(self.noise)
        responses = jnp.einsum("sop,ot->stp", factorization.inverse[:stages], impulses)
        gain = (responses[:, None] * self.outputs[None, :, None]) @ self.inputs.T
        feedback_matrix = jnp.eye(stages * rank) - gain.reshape(stages * rank, -1)
        factors = jax.scipy.linalg.lu_factor(feedback_matrix)

        def solve_feedback(residuals: Array, transpose: bool) -> Array:
            solution = jax.scipy.linalg.lu_solve(factors, residuals.ravel(), trans=int(transpose))
            return solution.reshape(stages, rank)

        def solve(rhs: Array) -> Array:
            residuals = solve_feedback(
                self._compute_residuals(factorization.solve_reduced(rhs)), False
            )
            return factorization.solve(rhs + self._compute_noise(residuals))

        def solve_transposed(rhs: Array) -> Array:
            adjoint = factorization.solve_transposed(rhs).reshape(entries, stages, -1)
            residuals = solve_feedback(
                sum_weighted(self.noise[:, :, None], adjoint) @ self.inputs.T, True
            )
            padded = jnp.pad(residuals @ self.outputs, ((0, (entries - 1) * stages), (0, 0)))
            return factorization.solve_transposed(rhs + padded[None])

        return solve, solve_transposed

"""A block of many steps, by extrapolation of the linearly implicit Euler method.

For the difference equation `x <- x + F(x, t)` with Jacobian J, a substep of h steps is

    x <- x + h (1 - (h - 1) J)^-1 F(x, t + h - 1)

At h = 1 that is the equation itself. So the results for several h are extrapolated to h = 1, and
not to 0 (Hairer and Wanner, Solving ODEs II, section IV.9). J is block diagonal plus low rank.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..volterra.elimination import invert_matrices
from ..volterra.moments import batched_matvec
from .system import AbstractClosure, State

_SUBSTEP_COUNTS = np.arange(2, 7)
# The degree of the polynomial in the step that gives the logarithm of the loss inside a block.
DEGREE = 4
# The polynomial's error, over its mismatch at the block's start without the leading term.
_INTERPOLATION_ERROR = 0.03
MIN_LOSS = 1e-290


class _Jacobian(NamedTuple):
    """For the sums s: `dF = local dx + from_sums ds` and `ds = to_sums dx + nested ds`."""

    local: Float[Array, "moments moments modes"]
    from_sums: Float[Array, "sums moments modes"]
    to_sums: Float[Array, "sums moments modes"]
    nested: Float[Array, "sums sums"]


class BlockSolution(NamedTuple):
    """`coefficients` give the logarithm of the loss in powers of x, from -1 to 1 over the block."""

    end: State
    coefficients: Float[Array, " powers"]
    error: Float[Array, ""]


def sum_modes(values: Array) -> Array:
    return values.sum(-1)


def compute_log_loss(closure: AbstractClosure, state: State) -> Array:
    return jnp.log(jnp.maximum(closure.compute_loss(state), MIN_LOSS))


def _compute_jacobian(closure: AbstractClosure, state: State, step: Array) -> _Jacobian:
    def evaluate_increment(state: State, offsets: Array | None) -> tuple[State, Array]:
        """The increment with every sum held constant, but for its offset; and the sums' terms."""
        terms = []

        def record_sum(values: Array) -> Array:
            start, total = sum(map(len, terms)), jax.lax.stop_gradient(sum_modes(values))
            terms.append(values.reshape(-1, state.shape[1]))
            if offsets is None:
                return total
            return total + offsets[start : start + total.size].reshape(total.shape)

        return closure.compute_increment(state, step, record_sum), jnp.concatenate(terms)

    def compute_local_column(direction: Array) -> tuple[State, Array]:
        # With the sums held, modes are independent, so one tangent serves them all.
        tangent = jnp.broadcast_to(direction[:, None], state.shape)
        return jax.jvp(lambda state: evaluate_increment(state, None), (state,), (tangent,))[1]

    local, to_sums = jax.vmap(compute_local_column, out_axes=1)(jnp.eye(len(state)))
    zeros = jnp.zeros(len(to_sums))
    from_sums, terms = jax.vmap(
        lambda direction: jax.jvp(lambda x: evaluate_increment(state, x), (zeros,), (direction,))[1]
    )(jnp.eye(zeros.size))
    return _Jacobian(local, from_sums, to_sums, sum_modes(terms).T)


def _factorize_jacobian(jacobian: _Jacobian, factor: Array) -> tuple[Array, Array, Array]:
    """The parts of `(1 - factor J)^-1`, by Woodbury's identity."""
    local, from_sums, to_sums, nested = jacobian
    inverse = invert_matrices(jnp.eye(len(local))[..., None] - factor * local)
    responses = factor * batched_matvec(inverse[None], from_sums).reshape(len(nested), -1)
    to_sums = to_sums.reshape(len(nested), -1)
    # The sums differ in scale by many orders of magnitude, which would corrupt the pivoting.
    scale = jnp.abs(responses).max(1) + 1e-150
    capacitance = (
        np.eye(len(nested)) - (nested + to_sums @ responses.T) * scale[:, None] / scale[None]
    )
    return inverse, responses, jnp.linalg.inv(capacitance) / scale[:, None] * scale[None]


def _compute_extrapolation_weights(length: Array, counts: np.ndarray) -> Array:
    """The weights that take the results for `length / counts` steps a substep to 1 step."""
    nodes, target = 1 / counts, 1 / length
    is_other = ~np.eye(counts.size, dtype=bool)
    gaps = np.where(is_other, nodes[:, None] - nodes[None], 1.0)
    return jnp.prod(jnp.where(is_other, (target - nodes[None]) / gaps, 1.0), axis=1)


def solve_block(
    closure: AbstractClosure, start: State, step: Array, length: Array
) -> BlockSolution:
    """Advance `start` by `length` steps, which must exceed the largest number of substeps."""
    counts = _SUBSTEP_COUNTS
    substeps = length / counts
    # The method has its order for any matrix in place of J, so J needs no derivative.
    jacobian = _compute_jacobian(*jax.lax.stop_gradient((closure, start, step)))
    to_sums = jacobian.to_sums.reshape(len(jacobian.nested), -1)
    factors = jax.lax.map(lambda substep: _factorize_jacobian(jacobian, substep - 1), substeps)

    def take_substep(state: State, factors: tuple, substep: Array, index: Array) -> State:
        inverse, responses, capacitance = factors
        time = step + jnp.maximum(index + 1, 1) * substep - 1
        change = batched_matvec(inverse, closure.compute_increment(state, time, sum_modes))
        change += ((capacitance @ (to_sums @ change.ravel())) @ responses).reshape(state.shape)
        return state + jnp.where(index >= 0, substep, 0.0) * change

    def advance_sequences(states: Array, remaining: Array) -> tuple[Array, Array]:
        # The shorter sequences start later, so that all end together.
        states = jax.vmap(take_substep)(states, factors, substeps, -remaining + counts)
        return states, jax.vmap(compute_log_loss, (None, 0))(closure, states)

    states = jnp.broadcast_to(start, (counts.size, *start.shape))
    states, logs = jax.lax.scan(advance_sequences, states, jnp.arange(counts[-1], 0, -1))

    def extrapolate_values(values: Array, first: int = 0) -> Array:
        weights = _compute_extrapolation_weights(length, counts[first:])
        # Differences keep the large weights from amplifying the rounding of the values.
        return values[-1] + jnp.tensordot(weights, values[first:] - values[-1:], 1)

    end = extrapolate_values(states)
    # Newton's form from the block's end, on its last whole steps, and then through its start.
    basis, root = np.eye(DEGREE + 1)[0], jnp.ones(())
    coefficients = compute_log_loss(closure, end) * basis
    for order in range(1, DEGREE + 1):
        basis = jnp.roll(basis, 1) - root * basis
        root -= 2 / length
        if order < DEGREE:
            logs = jnp.diff(logs, axis=0)
            differences = logs[-1] * (counts / 2) ** order / math.factorial(order)
            coefficients += extrapolate_values(differences, first=order - 1) * basis
    signs = (-1.0) ** np.arange(DEGREE + 1)
    mismatch = compute_log_loss(closure, start) - coefficients @ signs
    coefficients += mismatch / (basis @ signs) * basis
    error = closure.measure_difference(end, extrapolate_values(states, first=1))
    return BlockSolution(
        end, coefficients, jnp.maximum(error, _INTERPOLATION_ERROR * abs(mismatch))
    )

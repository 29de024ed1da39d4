"""The linear difference equations that an optimizer gives each mode's moments.

A mode's state is its residual, followed by the optimizer's buffers. Its mean m, its second moment
u and the second moment h that gradient noise adds change in one step by

    dm = G m + drift
    du = M u
    dh = M h + noise * train_loss

G is linear in the eigenvalue z, and M is quadratic. Symmetric matrices are packed, upper triangle
first, so that entry 0 is the residual's square.

With a drift, u is kept centred, as u - m m', with a source term from m. Otherwise the rounding
error of a converged mean would stay in u at its square root, and grow into a spurious spike under
an unstable lr.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Scalar
from ..optimizers.batch import Batch
from ..optimizers.preconditioned import Preconditioner
from ..optimizers.rules import Optimizer

# Moments are clamped to this value, so that no inf reaches the derivatives of earlier steps.
_MAX_SECOND_MOMENT = 1e260


class Moments(NamedTuple):
    """`second` stacks u and h. `mean` is None when no loss depends on it."""

    mean: Float[Array, "*times state modes"] | None
    second: Float[Array, "*times 2 packed modes"]


class Update(NamedTuple):
    """One update: the state changes by `(decay + z * response e0') state + drift`."""

    decay: Float[Array, "*times state state"]
    response: Float[Array, "*times state"]
    drift: Float[Array, "*times state"] | None
    loss_noise: Float[Array, "*times"]
    self_noise: Float[Array, "*times"]


class Equations(NamedTuple):
    """G and M as polynomials in z, lowest power first."""

    mean: Float[Array, "*times 2 state state"]
    second: Float[Array, "*times 3 packed packed"]
    drift: Float[Array, "*times state"] | None
    noise: Float[Array, "*times packed"]
    self_noise: Float[Array, "*times packed"]


class UpdateRule(eqx.Module):
    """The optimizer, batch, ridge and sample count, which determine each step's `Update`.

    A `preconditioner` is applied to the modes, which then hold the ridge too.
    """

    optimizer: Optimizer
    batch: Batch
    ridge: Scalar | None
    samples: Scalar | None
    preconditioner: Preconditioner | None = None

    @property
    def has_drift(self) -> bool:
        """Whether a ridge or weight decay shifts the fixed point from the target toward zero."""
        return self.ridge is not None or self.optimizer.pulls_to_origin

    def get_initial_state(self) -> Float[Array, " state"]:
        """The state at step 0, when the residual is 1."""
        return jnp.concatenate(self.optimizer.init(jnp.ones(1)))

    def get_readout(self) -> Float[Array, " state"]:
        """The combination of the state whose loss is reported."""
        return self.optimizer.report(tuple(jnp.eye(self.get_initial_state().size)))

    def get_updates(self, steps: Float[Array, " times"]) -> Update:
        return jax.vmap(self._compute_update)(steps)

    def _compute_update(self, step: Array) -> Update:
        start = jnp.concatenate(self.optimizer.init(jnp.ones(1)))
        # The rule is linear and treats weights alike, so unit vectors give its matrices.
        *state, gradient = jnp.eye(start.size + 1)
        increments = jnp.stack(self.optimizer.change(tuple(state), gradient, step))
        decay, response = increments[:, :-1], increments[:, -1]
        if self.ridge is not None and self.preconditioner is None:
            decay = decay + self.ridge * _embed_first_column(response)
        # Zero weights with zero gradient are a fixed point, so the drift cancels the decay of the
        # start.
        drift = -(decay * start[None]).sum(1) if self.has_drift else None
        noises = (jnp.asarray(value, float) for value in self.batch.noise(step, self.samples))
        return Update(decay, response, drift, *noises)


def _embed_first_column(response: Array) -> Array:
    """The matrix `response e0'`."""
    return jnp.where(np.arange(response.shape[-1]) == 0, response[..., None], 0.0)


def pack_outer_product(x: Array, y: Array, axis: int = -1) -> Array:
    """The symmetric part of x y', for vectors along `axis`."""
    size = x.shape[axis]
    xs, ys = jnp.split(x, size, axis), jnp.split(y, size, axis)
    entries = [
        xs[i] * ys[i] if i == j else (xs[i] * ys[j] + xs[j] * ys[i]) / 2
        for i, j in zip(*np.triu_indices(size), strict=True)
    ]
    return jnp.concatenate(entries, axis)


def get_multiplicities(size: int) -> np.ndarray:
    """Return the number of occurrences of each packed entry in its symmetric matrix."""
    rows, columns = np.triu_indices(size)
    return np.where(rows == columns, 1.0, 2.0)


def _pack_congruence_map(left: Array, right: Array) -> Array:
    """The packed map from U to the symmetric part of left U right'."""
    size = left.shape[-1]
    rows, columns = np.triu_indices(size)
    basis = np.zeros((rows.size, size, size))
    basis[np.arange(rows.size), rows, columns] += 0.5
    basis[np.arange(rows.size), columns, rows] += 0.5
    tensor = np.einsum("pij,qkl,q->ikjlpq", basis, basis, get_multiplicities(size))
    products = left[..., None, None] * right[..., None, None, :, :]
    packed = products.reshape(*left.shape[:-2], -1) @ tensor.reshape(size**4, -1)
    return packed.reshape(*left.shape[:-2], rows.size, rows.size)


def build_equations(update: Update, ridges: Array | None = None) -> Equations:
    """If the modes have their own `ridges`, M is a polynomial in `Modes.monomials`."""
    decay, derivative = update.decay, _embed_first_column(update.response)
    identity = np.eye(decay.shape[-1])
    if ridges is None:
        quadratic = [(1 + update.self_noise[..., None, None]) * derivative]
    else:
        quadratic = [derivative, update.self_noise[..., None, None] * derivative]
    # (1 + G) U (1 + G)' - U, without ever forming 1 + G - 1.
    second = _pack_congruence_map(
        jnp.stack([decay, derivative] + [derivative] * len(quadratic), axis=-3),
        jnp.stack([2 * identity + decay, 2 * (identity + decay), *quadratic], axis=-3),
    )
    noise_increment = pack_outer_product(update.response, update.response)
    noises = (
        update.loss_noise[..., None] * noise_increment,
        update.self_noise[..., None] * noise_increment,
    )
    return Equations(jnp.stack([decay, derivative], axis=-3), second, update.drift, *noises)


def combine_powers(coefficients: Sequence[Array], nodes: Float[Array, "*terms modes"]) -> Array:
    """A polynomial in each mode's node, lowest power first, with the modes on the last axis.

    For a pair of nodes, `nodes` is a matrix whose rows are the monomials other than 1.
    """
    if nodes.ndim == 2:
        terms = (x * monomial for x, monomial in zip(coefficients[1:], nodes, strict=True))
        return sum(terms, coefficients[0])
    value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = value * nodes + coefficient
    return value


def evaluate_at_nodes(
    polynomial: Float[Array, "*times powers rows columns"], nodes: Float[Array, "*terms modes"]
) -> Float[Array, "*times rows columns modes"]:
    powers = range(polynomial.shape[-3])
    return combine_powers([polynomial[..., power, :, :, None] for power in powers], nodes)


def batched_matvec(
    matrices: Float[Array, "... rows columns modes"], vectors: Float[Array, "... columns modes"]
) -> Float[Array, "... rows modes"]:
    """Each mode's matrix times its vector. Unrolled, it fuses into one loop over the modes."""
    columns = range(matrices.shape[-2])
    terms = [matrices[..., j, :] * vectors[..., j, None, :] for j in columns]
    return sum(terms[1:], terms[0])


def sum_weighted(weights: Array, arrays: Array) -> Array:
    """The weighted sum over the short first axis, unrolled because XLA reduces it slowly."""
    terms = [weights[i] * arrays[i] for i in range(len(arrays))]
    return sum(terms[1:], terms[0])


def clamp_overflow(value: Array, degree: int) -> Array:
    """Limit a moment of this `degree`, 1 or 2, and replace NaN by the limit."""
    limit = _MAX_SECOND_MOMENT ** (degree / 2)
    return jnp.where(jnp.abs(value) < limit, value, limit)


def compute_ridge_drift(equations: Equations, ridges: Array) -> Float[Array, "*times state modes"]:
    """The drift that cancels the modes' own `ridges` at zero weights."""
    return -equations.mean[..., 1, :, :1] * jnp.expand_dims(ridges, range(equations.mean.ndim - 2))


def compute_mean_increment(
    equations: Equations, nodes: Array, ridges: Array | None, mean: Array
) -> Array:
    increment = batched_matvec(evaluate_at_nodes(equations.mean, nodes), mean)
    if equations.drift is None:
        return increment
    if ridges is not None:
        increment += compute_ridge_drift(equations, ridges)
    return increment + equations.drift[..., None]


def compute_mean_source(equations: Equations, nodes: Array, weights: Array, mean: Array) -> Array:
    """What the mean adds to a centred u and to h in one step, by the noise that it causes."""
    square = mean[..., 0, :] ** 2
    self_noise_term = equations.self_noise[..., None] * (nodes**2 * square)[..., None, :]
    loss_noise_term = equations.noise * (square @ weights)[..., None]
    return jnp.stack(
        [self_noise_term, jnp.broadcast_to(loss_noise_term[..., None], self_noise_term.shape)],
        axis=-3,
    )

"""The gradient noise of a fixed training set, as modes of the weights' covariance.

The covariance has an entry for each pair of the Hessian's eigenvalues. The entries interact only
through the rows' squared residuals, which are projected onto `rank` vectors (row_basis.py).
docs/theory.md has the equations.
"""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.masking import with_nan_gradient
from .._core.validation import is_traced
from .diagonal import Diagonalized
from .row_basis import build_row_basis, compute_weighted_gram

MAX_RANK = 128
# Up to this many eigenvalues, every pair is a mode. Beyond it, pairs of unequal eigenvalues are
# interpolated onto a grid, whose odd size lets the coarse model take every second node.
MAX_DIRECT_MODES = 128
_GRID_SIZE = 21
# Datasets whose Gram matrix takes more multiplications than this use float32 for the row basis.
_MAX_FLOAT64_COST = 5e9
# The maximum number of entries in the weighted Gram matrices, which are rank x modes x modes.
_MAX_GRAM_ENTRIES = 2**30


class PairWeights(NamedTuple):
    """With S a mode's covariance, m and m' its two means, and `U = S + mean_weight * m * m'`:

    residuals = outputs @ U         noise = residuals @ inputs         losses = readout @ S
    """

    inputs: Float[Array, "*models rank pairs"]
    outputs: Float[Array, "*models rank pairs"]
    readout: Float[Array, "*models losses pairs"]
    mean_weight: Float[Array, "*models pairs"]


class PairModes(eqx.Module):
    """Mode i belongs to the eigenvalues `nodes[left[i]]` and `nodes[right[i]]`.

    `weights` stacks the model and, unless that is exact, a coarser one for the error estimate.
    `centring` is 1 where the mean gradient's square is subtracted from the noise, and -1 where
    it is added. `ridges` are as in `Modes`.
    """

    nodes: Float[Array, " nodes"]
    left: Int[Array, " pairs"]
    right: Int[Array, " pairs"]
    centring: Float[Array, " pairs"]
    weights: PairWeights
    max_rank: int = eqx.field(static=True)
    ridges: Float[Array, " nodes"] | None = None

    @property
    def rank(self) -> int:
        return self.weights.inputs.shape[-2]

    def replace_invalid(self, valid: Array) -> "PairModes":
        """Zero the weights unless `valid`, so that loops terminate and cotangents stay finite."""
        weights = jax.tree.map(lambda weight: jnp.where(valid, weight, 0.0), self.weights)
        return dataclasses.replace(self, nodes=jnp.where(valid, self.nodes, 1.0), weights=weights)

    def normalize(self) -> "PairModes":
        """Put each mode's covariance in the loss's units, which the integrator's limits assume."""
        inputs, outputs, readout, mean_weight = self.weights
        scale = jnp.abs(jnp.concatenate([outputs, readout], axis=1)).max(axis=1, keepdims=True)
        scale = jax.lax.stop_gradient(jnp.where(scale > 0, scale, 1.0))
        scaled = inputs * scale, outputs / scale, readout / scale, mean_weight * scale[:, 0]
        return dataclasses.replace(self, weights=PairWeights(*scaled))

    def select_model(self, index: Array | int) -> "PairModes":
        weights = jax.tree.map(lambda weight: weight[index], self.weights)
        return dataclasses.replace(self, weights=weights)

    def replace_test_kernel(self, nodes: Array, ridges: Array | None, kernel: Array) -> "PairModes":
        """Read the test loss's noise from further modes at `nodes`, driven by the train loss."""
        old_count, new_count = self.left.size, nodes.size
        inputs, outputs, readout, mean_weight = (
            jnp.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, new_count)])
            for weight in self.weights
        )
        test = jnp.broadcast_to(jnp.pad(kernel, (old_count, 0)), readout[:, 0].shape)
        # The first vector of the row basis is constant, so its coefficient is the train loss.
        inputs = inputs.at[:, 0, old_count:].set(1.0)
        indices = self.nodes.size + jnp.arange(new_count)
        return PairModes(
            jnp.append(self.nodes, nodes),
            jnp.append(self.left, indices),
            jnp.append(self.right, indices),
            jnp.pad(self.centring, (0, new_count)),
            PairWeights(inputs, outputs, jnp.stack([readout[:, 0], test], 1), mean_weight),
            self.max_rank,
            concatenate_ridges(self.ridges, ridges),
        )


def concatenate_ridges(first: Array | None, second: Array | None) -> Array | None:
    return None if first is None or second is None else jnp.append(first, second)


def get_max_rank(row_count: int, mode_count: int) -> int:
    limit = MAX_RANK if mode_count <= MAX_DIRECT_MODES else MAX_RANK // 2
    return min(limit, row_count, _MAX_GRAM_ENTRIES // mode_count**2)


def get_default_rank(row_count: int, mode_count: int) -> int:
    cost = row_count * mode_count**2
    return 32 if cost <= _MAX_FLOAT64_COST else 16 if cost <= 4 * _MAX_FLOAT64_COST else 12


def compute_pair_modes(problem: Diagonalized, x: Array, y: Array, rank: int) -> PairModes:
    """Return the modes of the training rows `x`, which are given in the eigenbasis of `problem`."""
    grams, residual_weights = _project_rows(problem, x, y, rank, is_traced(x))
    modes = _assemble_modes(problem, grams, residual_weights, rank == len(x))
    return dataclasses.replace(modes, max_rank=get_max_rank(*x.shape))


@jax.jit
def compute_gaussian_pair_modes(problem: Diagonalized) -> PairModes:
    """Return the modes of fresh Gaussian samples, whose fourth moment is `loss * H + 2 g g'`."""
    z = problem.eigenvalues
    floor = problem.label_power - jnp.vdot(_compute_minimizer(problem), problem.correlation)
    grams = jnp.diag(z / _get_scales(z) ** 2)[None]
    modes = _assemble_modes(problem, grams, jnp.append(floor, 0 * z)[None], True)
    return dataclasses.replace(modes, centring=-modes.centring)


def _get_scales(eigenvalues: Array) -> Array:
    return jax.lax.stop_gradient(jnp.sqrt(jnp.where(eigenvalues > 0, eigenvalues, 1.0)))


def _compute_minimizer(problem: Diagonalized) -> Float[Array, "modes outputs"]:
    z = problem.eigenvalues
    return problem.correlation / jnp.where(z > 0, z, jnp.inf)[:, None]


@functools.partial(jax.jit, static_argnums=(3, 4))
@jax.default_matmul_precision("highest")
def _project_rows(
    problem: Diagonalized, x: Array, y: Array, rank: int, is_differentiable: bool
) -> tuple[Float[Array, "rank modes modes"], Float[Array, "rank modes+1"]]:
    """Project the squared residuals. Return the quadratic, then the constant and linear terms."""
    (row_count, mode_count), z = x.shape, problem.eigenvalues
    test = None if problem.test is None else problem.test.covariance
    dtype = float if row_count * mode_count**2 <= _MAX_FLOAT64_COST else jnp.float32
    whitened = (x / _get_scales(z)[None]).astype(dtype)
    # The basis is a discretization choice. Derivatives are those of the projection onto it.
    constants = jax.lax.stop_gradient((whitened * (z > 0)[None], y, z, test))
    basis, grams = build_row_basis(*constants, rank)
    if is_differentiable:
        compute_gram = jax.checkpoint(functools.partial(compute_weighted_gram, whitened))
        grams = jax.lax.map(compute_gram, basis)

    # A row's residual is `final_residuals - x . (minimizer * m)`, for the means m.
    minimizer = _compute_minimizer(problem)
    final_residuals = x @ minimizer - y
    cross_terms = jax.lax.map(
        jax.checkpoint(
            lambda vector: jnp.sum(((final_residuals * vector[:, None]).T @ x).T * minimizer, 1)
        ),
        basis,
    )
    return grams, jnp.column_stack(
        [basis @ jnp.sum(final_residuals**2, 1), -2 * cross_terms]
    ) / row_count


@functools.partial(jax.jit, static_argnums=3)
@jax.default_matmul_precision("highest")
def _assemble_modes(
    problem: Diagonalized, grams: Array, outputs: Array, is_full_rank: bool
) -> PairModes:
    z, minimizer, (rank, mode_count, _) = (
        problem.eigenvalues,
        _compute_minimizer(problem),
        grams.shape,
    )
    test = None if problem.test is None else problem.test.covariance
    matrices = _EigenbasisMatrices(z, grams, _get_scales(z), test, minimizer @ minimizer.T)
    # Node 0 has z = 0 and a mean of 1, so its pairs carry the constant and linear `outputs`.
    indices = np.arange(mode_count + 1)
    readout = jnp.zeros((1 if test is None else 2, mode_count + 1))
    weights = PairWeights(jnp.zeros_like(outputs), outputs, readout, jnp.ones(mode_count + 1))
    blocks = [_ModeBlock(indices, 0 * indices, weights, weights)]

    nodes, is_direct = jnp.append(0.0, z), mode_count <= MAX_DIRECT_MODES
    if is_direct:
        blocks.append(_select_pairs(matrices, *np.triu_indices(mode_count)))
    else:
        grid = _build_grid(jax.lax.stop_gradient(z))
        nodes = jnp.append(nodes, grid)
        blocks += [
            _select_pairs(matrices, indices[:-1], indices[:-1]),
            _interpolate_pairs(matrices, grid),
        ]

    left, right, fine, coarse = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *blocks)
    is_kept = np.arange(rank)[:, None] < (rank if is_full_rank else (rank + 1) // 2)
    coarse = coarse._replace(inputs=coarse.inputs * is_kept, outputs=coarse.outputs * is_kept)
    models = (fine,) if is_direct and is_full_rank else (fine, coarse)
    weights = jax.tree.map(lambda *parts: jnp.stack(parts), *models)
    if not is_direct:
        # The grid is not invariant to a rotation among repeated eigenvalues, whose rate is huge.
        is_separated = jnp.all((jnp.diff(z) > 1e-7 * z[1:]) | (z[1:] == 0))
        weights = weights._replace(readout=with_nan_gradient(weights.readout, z, ~is_separated))
    return PairModes(nodes, left, right, jnp.ones(left.size), weights, rank)


class _EigenbasisMatrices(NamedTuple):
    """Matrices in the eigenbasis. `grams` are of the rows divided by `scales`."""

    eigenvalues: Float[Array, " modes"]
    grams: Float[Array, "rank modes modes"]
    scales: Float[Array, " modes"]
    test_covariance: Float[Array, "modes modes"] | None
    minimizer_products: Float[Array, "modes modes"]


class _ModeBlock(NamedTuple):
    """A subset of the modes. `coarse` is before the truncation to half the rank."""

    left: np.ndarray
    right: np.ndarray
    fine: PairWeights
    coarse: PairWeights


def _select_pairs(matrices: _EigenbasisMatrices, left: np.ndarray, right: np.ndarray) -> _ModeBlock:
    """Return a mode for each entry (`left`, `right`) of the upper triangle."""
    multiplicity = jnp.where(left == right, 1.0, 2.0)
    inputs = matrices.grams[:, left, right] * (matrices.scales[left] * matrices.scales[right])[None]
    readout = [matrices.eigenvalues[left] * (left == right)]
    if matrices.test_covariance is not None:
        readout.append(multiplicity * matrices.test_covariance[left, right])
    products = matrices.minimizer_products[left, right]
    weights = PairWeights(inputs, multiplicity[None] * inputs, jnp.stack(readout), products)
    return _ModeBlock(left + 1, right + 1, weights, weights)


def _build_grid(eigenvalues: Array) -> Float[Array, " grid"]:
    """Return nodes equally spaced in log z, after clamping each gap of the log spectrum to 1."""
    max_eigenvalue = jnp.where(eigenvalues[-1] > 0, eigenvalues[-1], 1.0)
    min_eigenvalue = jnp.min(eigenvalues, where=eigenvalues > 0, initial=max_eigenvalue / 2)
    logs = jnp.log(
        jnp.concatenate(
            [min_eigenvalue[None], jnp.maximum(eigenvalues, min_eigenvalue), max_eigenvalue[None]]
        )
    )
    lengths = jnp.cumsum(jnp.minimum(jnp.diff(logs, prepend=logs[0]), 1.0))
    return jnp.exp(jnp.interp(np.linspace(0, 1, _GRID_SIZE) * lengths[-1], lengths, logs))


def _compute_hat_weights(z: Array, grid: Array) -> Float[Array, "modes grid"]:
    z = jnp.where(z > 0, z, grid[0])
    index = jnp.searchsorted(grid[1:-1], z)
    fraction = ((z - grid[index]) / (grid[index + 1] - grid[index]))[:, None]
    lower, upper = (jax.nn.one_hot(index + offset, grid.size) for offset in (0, 1))
    return (1 - fraction) * lower + fraction * upper


def _interpolate_pairs(matrices: _EigenbasisMatrices, grid: Array) -> _ModeBlock:
    """Return the off-diagonal entries as `rank + 1` modes for each pair of grid nodes.

    Mode j responds to the j-th residual alone, and the last carries the means. The weights are
    linear in z, and scaled so that the response is exact both at lag 0 and summed over all lags.
    """
    z, rank = matrices.eigenvalues, len(matrices.grams)
    coarse_hats = jnp.zeros((z.size, grid.size)).at[:, ::2].set(_compute_hat_weights(z, grid[::2]))
    hats = jnp.stack([_compute_hat_weights(z, grid), coarse_hats])
    rows, columns = np.triu_indices(grid.size)
    scales, sums = matrices.scales[:, None] * matrices.scales[None], z[:, None] + z[None]
    is_off_diagonal = ~jnp.eye(z.size, dtype=bool)

    def sum_cells(matrix: Array) -> Float[Array, "models cells"]:
        cells = jnp.einsum("mka,kl,mlb->mab", hats, matrix * is_off_diagonal, hats)
        return cells[:, rows, columns] * np.where(rows == columns, 1.0, 2.0)[None]

    @jax.checkpoint
    def compute_responses(output: Array) -> Float[Array, "models channels*cells"]:
        static_gain = output * scales / jnp.where(sums > 0, sums, jnp.inf)
        cells = jax.lax.map(
            jax.checkpoint(lambda gram: sum_cells(static_gain * gram)), matrices.grams
        )
        cells *= (grid[rows] + grid[columns])[None, None]
        cells = jnp.concatenate([cells, sum_cells(output * matrices.minimizer_products)[None]])
        return cells.swapaxes(0, 1).reshape(2, -1)

    outputs = jax.lax.map(lambda gram: compute_responses(gram * scales), matrices.grams).swapaxes(
        0, 1
    )
    readout = [jnp.zeros_like(outputs[:, 0])]
    if matrices.test_covariance is not None:
        readout.append(compute_responses(matrices.test_covariance))
    channels = jnp.repeat(jnp.eye(rank + 1), rows.size, axis=1)
    fine, coarse = (
        PairWeights(channels[:-1], outputs[model], jnp.stack(readout, 1)[model], channels[-1])
        for model in range(2)
    )
    left, right = (np.tile(index, rank + 1) + z.size + 1 for index in (rows, columns))
    return _ModeBlock(left, right, fine, coarse)

"""`Dataset`: user-supplied arrays as one least-squares instance."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import (
    Check,
    Scalar,
    all_checks_pass,
    as_real_array,
    check_finite,
    is_traced,
    raise_on_failed_check,
    require_flags,
    require_scalar,
    require_x64,
)
from .decomposition import AbstractInstance, Decomposition
from .diagonal import Diagonalized, compute_empirical_loss, diagonalize
from .eigendecomposition import eigendecompose
from .instance import MAX_ENTRIES, MAX_WEIGHTS, safe_sqrt
from .least_squares import LeastSquares
from .spectrum import Spectrum

# The relative tolerance on a kernel matrix's symmetry and definiteness: float32's rounding error.
_KERNEL_RTOL = 1e-4
# The singular value given to a Gram matrix's null modes, as a fraction of the smallest nonzero one.
_NULL_SCALE = 1e-30


class Dataset(AbstractInstance):
    """Fit `y` by `x @ v`, from v = 0, on the given rows. It is diagonalized on first use.

    Arguments:
        x: the features, of shape (rows, columns). There is no intercept, and nothing is centred.
            One of the two sizes must be at most 16,384, and their product at most 5e8.
        y: the labels, of shape (rows,) or (rows, outputs). The loss is summed over outputs and
            averaged over rows.
        x_test, y_test: the same for the test loss. Without them it is the train loss.
        ridge: adds `ridge * v` to the gradient. It is not part of the losses.
        kernel: whether `x` is the kernel matrix of the rows, and `x_test` the kernel between test
            rows and training rows. See `from_kernel`.

    >>> data = lc.Dataset([[1.0, 0.0], [0.0, 1.0]], [2.0, 2.0])
    >>> lc.predict(data, lc.SGD(lr=1.0), [0, 1], batch_fraction=1).train_loss.round(6).tolist()
    [4.0, 1.0]
    """

    x: Float[Array, "rows weights"]
    y: Float[Array, "rows outputs"]
    x_test: Float[Array, "test_rows weights"] | None
    y_test: Float[Array, "test_rows outputs"] | None
    ridge: Scalar
    kernel: bool = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        y: Any,
        x_test: Any = None,
        y_test: Any = None,
        *,
        ridge: Scalar = 0,
        kernel: bool = False,
    ) -> None:
        require_x64()
        require_scalar(ridge, "ridge")
        require_flags(kernel=kernel)
        # Concrete input stays concrete under `jit`, so that it is decomposed only once.
        with jax.ensure_compile_time_eval():
            arrays = _validate_arrays(x, y, x_test, y_test, kernel)[0]
            self.x, self.y, self.x_test, self.y_test = jax.tree.map(jnp.array, arrays)
        self.ridge, self.kernel = ridge, bool(kernel)

    def __check_init__(self) -> None:
        if self.kernel:
            # Only its eigenvalues show whether a kernel is positive semidefinite.
            self.decompose()

    def _decompose(self) -> Decomposition:
        # `eqx.tree_at` replaces arrays without calling the constructor.
        arrays, checks = _validate_arrays(self.x, self.y, self.x_test, self.y_test, self.kernel)
        if self.kernel:
            decomposition = _decompose_kernel(*arrays)
            checks += _check_kernel(arrays[0], decomposition.diagonalized.eigenvalues)
            raise_on_failed_check(checks)
        else:
            row_count, column_count = arrays[0].shape
            decompose = _decompose_wide if column_count > row_count else _decompose_tall
            decomposition = decompose(*arrays)
        # Traced input that is out of range gives NaN, which solvers report as INVALID.
        power = jnp.where(all_checks_pass(checks), decomposition.diagonalized.label_power, jnp.nan)
        return eqx.tree_at(lambda result: result.diagonalized.label_power, decomposition, power)

    @classmethod
    def from_kernel(
        cls, kernel: Any, y: Any, kernel_test: Any = None, y_test: Any = None, *, ridge: Scalar = 0
    ) -> "Dataset":
        """Kernel regression: the Dataset of any features with `x @ x.T == kernel`.

        `kernel_test` is `x_test @ x.T`, of shape (test rows, rows).

        >>> lc.Dataset.from_kernel(2 * jnp.eye(2), [1, 1]).diagonalized.eigenvalues.round().tolist()
        [1.0, 1.0]
        """
        return cls(kernel, y, kernel_test, y_test, ridge=ridge, kernel=True)

    def label_spectrum(self) -> tuple[Float[Array, " modes"], Float[Array, " modes"], Array]:
        """Return the eigenvalues in descending order, their label powers, and the noise variance.

        Noise adds its variance over the number of rows to each power. It is estimated from the
        least-squares residual, or from the last tenth of the modes if the features interpolate.
        """
        diagonalized = self.diagonalized
        eigenvalues = diagonalized.eigenvalues[::-1]
        squares = jnp.sum(diagonalized.correlation[::-1] ** 2, axis=1)
        powers = squares / jnp.where(eigenvalues > 0, eigenvalues, jnp.inf)
        row_count = len(self.x)
        is_fitted = (eigenvalues > 0) & (jnp.arange(eigenvalues.size) < 9 * row_count // 10)
        unexplained = jnp.maximum(diagonalized.label_power - jnp.sum(is_fitted * powers), 0.0)
        return eigenvalues, powers, unexplained * row_count / (row_count - is_fitted.sum())

    def as_least_squares(self, *, samples: Any = ..., width: Scalar | None = None) -> LeastSquares:
        """Return the Gaussian problem with this training set's spectrum and noise variance.

        Arguments:
            samples: the size of its training set: by default this one's, and None for one pass.
            width: its number of random projections of these features. None uses them as they are.

        >>> x = jax.random.normal(jax.random.key(0), (1000, 5))
        >>> more = lc.Dataset(x, x[:, 0]).as_least_squares(samples=10_000)
        >>> more.samples, more.spectrum.dim, round(float(more.noise_variance), 6)
        (10000, 5, 0.0)
        """
        row_count = len(self.x)
        samples = row_count if samples is ... else samples
        eigenvalues, powers, noise_variance = self.label_spectrum()
        # Subtract the noise from the tail sums: clipping each power would bias the signal upwards.
        signal = powers - (eigenvalues > 0) * noise_variance / row_count
        tail_sums = jax.lax.cummax(jnp.maximum(jnp.cumsum(signal[::-1]), 0.0))
        signal = jnp.diff(tail_sums, prepend=0.0)[::-1]
        target = safe_sqrt(signal / jnp.where(eigenvalues > 0, eigenvalues, jnp.inf))
        problem = LeastSquares(
            Spectrum(eigenvalues, target),
            width=width,
            samples=samples,
            noise_variance=jnp.maximum(jnp.sum(self.y**2) / row_count - tail_sums[-1], 0.0),
            ridge=self.ridge,
        )
        extrapolates = not is_traced(problem) and (samples is None or samples > row_count)
        if extrapolates and (rank := np.count_nonzero(eigenvalues)) > row_count / 2:
            warnings.warn(
                f"{row_count} rows are too few to measure a spectrum of rank {rank}: this problem "
                f"is unreliable for `samples` above {row_count}.",
                stacklevel=2,
            )
        return problem


def _validate_arrays(
    x: Any, y: Any, x_test: Any, y_test: Any, is_kernel: bool
) -> tuple[tuple[Any, Any, Any, Any], list[Check]]:
    """Return the four arrays as float matrices, and their checks. Failed concrete checks raise."""
    name = "kernel" if is_kernel else "x"
    x, y = _convert_rows(x, y, name, "y")
    arrays = {name: x, "y": y}
    if is_kernel and x.shape[0] != x.shape[1]:
        raise ValueError(f"`kernel` must be square, but has shape {x.shape}.")
    if (x_test is None) != (y_test is None):
        raise ValueError(f"Give both `{name}_test` and `y_test`, or neither.")
    if x_test is not None:
        x_test, y_test = _convert_rows(x_test, y_test, f"{name}_test", "y_test")
        for train_name, test_array in ((name, x_test), ("y", y_test)):
            arrays[f"{train_name}_test"] = test_array
            if test_array.shape[1] != arrays[train_name].shape[1]:
                raise ValueError(
                    f"`{train_name}_test` must have the {arrays[train_name].shape[1]} columns of "
                    f"`{train_name}`, but has {test_array.shape[1]}."
                )
    checks = [check for name, array in arrays.items() for check in _check_values(array, name)]
    raise_on_failed_check(checks)
    return (x, y, x_test, y_test), checks


def _convert_rows(x: Any, y: Any, x_name: str, y_name: str) -> tuple[Any, Any]:
    """Convert `x` and `y` to float matrices with the same row count."""
    # Check the size before any copy is made, so that an oversized input raises immediately.
    _require_size(getattr(x, "shape", ()), x_name)
    x, y = as_real_array(x, x_name), as_real_array(y, y_name)
    if x.ndim != 2 or x.size == 0:
        raise ValueError(
            f"`{x_name}` must have shape (rows, columns), with at least one of each, but has shape "
            f"{x.shape}. `{x_name}.reshape(rows, -1)` makes a row of each sample."
        )
    _require_size(x.shape, x_name)
    if y.ndim not in (1, 2) or len(y) != len(x) or y.size == 0:
        raise ValueError(
            f"`{y_name}` must have shape ({len(x)},) or ({len(x)}, outputs), to match the rows of "
            f"`{x_name}`, but has shape {y.shape}."
        )
    return x, y.reshape(len(x), -1)


def _require_size(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 2 and (min(shape) > MAX_WEIGHTS or math.prod(shape) > MAX_ENTRIES):
        raise ValueError(
            f"`{name}` has shape {tuple(shape)}, but at most {MAX_WEIGHTS} rows or columns and "
            f"{MAX_ENTRIES:.0e} entries can be diagonalized. Take a subset of the rows, and "
            "extrapolate with `as_least_squares(samples=...)`; or project onto fewer columns."
        )


def _check_values(array: Any, name: str) -> Iterator[Check]:
    # Two reductions, which propagate NaN and allocate no temporary as large as the data.
    max_magnitude = jnp.maximum(array.max(), -array.min())
    yield check_finite(max_magnitude, name)
    yield (
        max_magnitude < 1e70,
        f"`{name}` has entries above 1e70, whose products overflow: rescale it.",
    )


def _check_kernel(kernel: Any, eigenvalues: Array) -> Iterator[Check]:
    scale = abs(kernel).max()
    yield abs(kernel - kernel.T) <= _KERNEL_RTOL * scale, "`kernel` must be symmetric."
    # Negative eigenvalues have been set to zero, which adds to the trace.
    excess = eigenvalues.sum() - kernel.trace() / len(kernel)
    yield excess <= _KERNEL_RTOL * scale, "`kernel` must be positive semidefinite."


def _add_test_loss(train: Diagonalized, x_test: Array | None, y_test: Any) -> Diagonalized:
    """`x_test` is in the eigenbasis. Rotating its covariance would lose small eigenvalues."""
    test = None if x_test is None else compute_empirical_loss(x_test, y_test)
    return dataclasses.replace(train, test=test)


@jax.jit
def _decompose_tall(x: Array, y: Array, x_test: Array | None, y_test: Any) -> Decomposition:
    train, basis = diagonalize(compute_empirical_loss(x, y), x / len(x) ** 0.5, len(x))
    rotated = None if x_test is None else x_test @ basis
    return Decomposition(_add_test_loss(train, rotated, y_test), basis)


@jax.jit
def _decompose_wide(x: Array, y: Array, x_test: Array | None, y_test: Any) -> Decomposition:
    """SGD from zero stays in the span of the rows, so their Gram matrix has all its modes."""
    train, coordinates, basis = _diagonalize_gram(x @ x.T, x.T, y, x.T)
    # Gram-Schmidt: rounding leaves some of each large mode in the basis vectors of small ones.
    basis -= jax.lax.stop_gradient(basis @ jnp.tril(basis.T @ basis, -1))
    rotated = None if x_test is None else x_test @ basis
    return Decomposition(_add_test_loss(train, rotated, y_test), basis, coordinates)


@jax.jit
def _decompose_kernel(
    kernel: Array, y: Array, kernel_test: Array | None, y_test: Any
) -> Decomposition:
    """The features are chosen to be in the eigenbasis, so the basis is the identity."""
    products = kernel[:0] if kernel_test is None else kernel_test
    train, coordinates, rotated = _diagonalize_gram((kernel + kernel.T) / 2, None, y, products)
    diagonalized = _add_test_loss(train, None if kernel_test is None else rotated, y_test)
    return Decomposition(diagonalized, jnp.eye(len(kernel)), coordinates)


def _diagonalize_gram(
    gram: Array, factor: Array | None, y: Array, products: Float[Array, "vectors rows"]
) -> tuple[Diagonalized, Float[Array, "rows modes"], Float[Array, "vectors modes"]]:
    """Return the train loss, the rows and further vectors in the eigenbasis, computed from `gram`.

    The further vectors are specified by their inner `products` with the rows.
    """
    row_count = len(gram)
    factor = None if factor is None else jax.lax.stop_gradient(factor) / row_count**0.5
    eigenvalues, vectors = eigendecompose(gram / row_count, factor)
    # A null mode is a singular value times the labels, times `products` over that same value.
    # Both vanish, but the derivative of their product does not, and any tiny value keeps it.
    min_eigenvalue = jnp.min(eigenvalues, where=eigenvalues > 0, initial=1.0)
    null_eigenvalue = _NULL_SCALE**2 * jax.lax.stop_gradient(min_eigenvalue)
    singular_values = jnp.sqrt(jnp.where(eigenvalues > 0, eigenvalues, null_eigenvalue) * row_count)
    rotated = products @ vectors
    rotated -= jax.lax.stop_gradient(jnp.where(eigenvalues[None] > 0, 0.0, rotated))
    coordinates = vectors * singular_values[None]
    correlation, power = coordinates.T @ y / row_count, jnp.vdot(y, y) / row_count
    train = Diagonalized(eigenvalues, correlation, power, None, jnp.asarray(row_count, float))
    return train, coordinates, rotated / singular_values[None]

"""Linear, kernel and random-feature regression on Gaussian inputs."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.closures import trace_function
from .._core.printing import ReprMixin
from .._core.validation import (
    Check,
    Scalar,
    as_real_array,
    as_static_size,
    check_at_least_one,
    check_nonnegative,
    raise_on_failed_check,
    require_numbers,
    require_scalar,
)
from .covariance import check_covariance
from .instance import Instance, draw_instance
from .spectrum import AbstractSpectrum, Spectrum, require_spectrum


class LeastSquares(ReprMixin):
    """Fit `y = w*.x + noise` by `v.F'x`, from v = 0, for x with the covariance of `spectrum`.

    Arguments:
        spectrum: the inputs' covariance and the target w*.
        width: the number of random features, F's columns, with N(0, 1/width) entries. None
            trains on x itself.
        samples: the size of the training set. None draws fresh samples at every step.
        noise_variance: the variance of the label noise. It is part of both losses.
        ridge: adds `ridge * v` to the gradient. It is not part of the losses.
        test_covariance: the test inputs' covariance in the eigenbasis, if it differs: a diagonal,
            a matrix, or a smooth function of the eigenvalues.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> f"{lc.predict(problem, lc.SGD(lr=0.15), 10_000).test_loss:.3e}"
    '4.862e-04'
    """

    spectrum: AbstractSpectrum
    width: Scalar | None
    samples: Scalar | None
    noise_variance: Scalar
    ridge: Scalar
    test_covariance: Float[Array, "*dims"] | Callable[[Array], Array] | None

    def __init__(
        self,
        spectrum: AbstractSpectrum,
        *,
        width: Scalar | None = None,
        samples: Scalar | None = None,
        noise_variance: Scalar = 0,
        ridge: Scalar = 0,
        test_covariance: Any = None,
    ) -> None:
        require_spectrum(spectrum)
        require_numbers(width=width, samples=samples)
        require_scalar(noise_variance, "noise_variance")
        require_scalar(ridge, "ridge")
        if callable(test_covariance):
            test_covariance = _trace_test_covariance(test_covariance, spectrum)
        elif test_covariance is not None:
            test_covariance = as_real_array(test_covariance, "test_covariance")
            dim = as_static_size(spectrum.dim, "dim")
            if test_covariance.shape not in ((dim,), (dim, dim)):
                raise ValueError(
                    f"`test_covariance` must have shape ({dim},) or ({dim}, {dim}), "
                    f"but has shape {test_covariance.shape}."
                )
        self.spectrum = spectrum
        self.width = width
        self.samples = samples
        self.noise_variance = noise_variance
        self.ridge = ridge
        self.test_covariance = test_covariance

    def checks(self) -> Iterator[Check]:
        yield from self.spectrum.checks()
        for name, size in {"width": self.width, "samples": self.samples}.items():
            if size is not None:
                yield check_at_least_one(size, name)
                # The renormalized ridge is near this ratio, and the search for it ends at 1e34.
                is_in_range = self.spectrum.effective_dim() <= 1e30 * size
                yield (
                    is_in_range,
                    f"`dim` must be at most 1e30 times `{name}`, unless alpha is over 1/2.",
                )
        yield check_nonnegative(self.noise_variance, "noise_variance")
        if self.ridge is not None:
            yield check_nonnegative(self.ridge, "ridge")
        covariance = self.test_covariance
        if covariance is None:
            return
        if callable(covariance):
            covariance = compute_test_eigenvalues(covariance, self.spectrum.sample_eigenvalues())
        yield from check_covariance(covariance)
        # A solver cannot meet a relative tolerance on a loss that is identically 0.
        has_test_loss = (covariance.max() > 0) | (self.noise_variance > 0)
        yield (
            has_test_loss,
            "`test_covariance` is 0, and so is the test loss. Give a positive variance.",
        )

    def get_test_covariance(self, spectrum: Spectrum) -> Array | None:
        """Return the test covariance as a diagonal or a matrix, for the materialized `spectrum`."""
        if not callable(self.test_covariance):
            return self.test_covariance
        return compute_test_eigenvalues(self.test_covariance, spectrum.eigenvalues)

    def draw(self, key: PRNGKeyArray) -> Instance:
        """Draw one instance with fixed features and data, for `predict` or `simulate`.

        >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=40), width=10)
        >>> problem.draw(jax.random.key(0)).features.shape
        (40, 10)
        """
        return draw_instance(self, key)


class _ElementwiseFunction(eqx.Module):
    function: Callable[[Array], Array]

    def __call__(self, eigenvalues: Array) -> Array:
        return jnp.vectorize(self.function)(eigenvalues)


def _trace_test_covariance(function: Any, spectrum: AbstractSpectrum) -> Callable[[Array], Array]:
    if isinstance(spectrum, Spectrum):
        return trace_function(function, (spectrum.dim,), "test_covariance")
    # Theory never materializes these spectra, so `function` must be elementwise.
    elementwise = _ElementwiseFunction(trace_function(function, (), "test_covariance"))
    sample_eigenvalues = jnp.array([1.0, 0.3, 0.01])
    is_elementwise = jnp.allclose(
        elementwise(sample_eigenvalues),
        compute_test_eigenvalues(function, sample_eigenvalues),
        equal_nan=True,
    )
    raise_on_failed_check(
        [(is_elementwise, "`test_covariance` must be an elementwise function, or a diagonal.")]
    )
    return elementwise


def compute_test_eigenvalues(function: Callable[[Array], Array], eigenvalues: Array) -> Array:
    values = jnp.asarray(function(eigenvalues), float)
    if values.shape not in ((), eigenvalues.shape):
        raise ValueError(
            "`test_covariance` must return one number for each eigenvalue, "
            f"but mapped shape {eigenvalues.shape} to {values.shape}."
        )
    return jnp.broadcast_to(values, eigenvalues.shape)

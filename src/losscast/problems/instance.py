"""One draw of a `LeastSquares` problem's features and data."""

import dataclasses
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.validation import (
    Scalar,
    all_checks_pass,
    as_arrays,
    as_static_size,
    check_nonnegative,
    raise_on_failed_check,
    require_key,
    require_x64,
)
from .covariance import check_covariance
from .decomposition import AbstractInstance, Decomposition
from .diagonal import Quadratic, compute_empirical_loss, diagonalize
from .spectrum import Spectrum

if TYPE_CHECKING:
    from .least_squares import LeastSquares

MAX_WEIGHTS = 16_384
MAX_ENTRIES = 5 * 10**8


class Instance(AbstractInstance):
    """The result of `LeastSquares.draw`.

    `features` is None without a width. `x` and `y` are None for one pass; `x` contains the training
    inputs multiplied by `features`. Once they are drawn, `spectrum` and `noise_variance` describe
    only the test data.
    """

    spectrum: Spectrum
    noise_variance: Scalar
    ridge: Scalar
    test_covariance: Float[Array, "*dims"] | None
    features: Float[Array, "dim weights"] | None
    x: Float[Array, "samples weights"] | None
    y: Float[Array, "samples 1"] | None

    def _decompose(self) -> Decomposition:
        return _decompose_instance(as_arrays(self))


def draw_instance(problem: "LeastSquares", key: PRNGKeyArray) -> Instance:
    require_x64()
    require_key(key)
    raise_on_failed_check(problem.checks())
    dim = as_static_size(problem.spectrum.dim, "dim")
    width = None if problem.width is None else as_static_size(problem.width, "width")
    samples = None if problem.samples is None else as_static_size(problem.samples, "samples")
    if (width or dim) > MAX_WEIGHTS or dim * max(width or 1, samples or 1) > MAX_ENTRIES:
        raise ValueError(
            f"An instance has at most {MAX_WEIGHTS} weights, and at most {MAX_ENTRIES:.0e} entries "
            "in its features or its data. Lower `width`, `dim` or `samples`, or use `predict` on "
            "the problem itself, which has no such limit."
        )
    target_key, key = jax.random.split(key)
    spectrum = problem.spectrum.listed(target_key)
    test_covariance = problem.get_test_covariance(spectrum)
    checks = [
        *problem.checks(),
        *(() if test_covariance is None else check_covariance(test_covariance)),
    ]
    raise_on_failed_check(checks)
    # A traced input that is out of range gives NaN, which solvers report as INVALID.
    noise_variance = jnp.where(all_checks_pass(checks), as_arrays(problem.noise_variance), jnp.nan)
    arrays = _draw_arrays(spectrum, noise_variance, key, width, samples)
    # JAX arrays are immutable, which lets the decomposition be cached.
    spectrum, test_covariance = jax.tree.map(jnp.asarray, (spectrum, test_covariance))
    return Instance(spectrum, noise_variance, problem.ridge, test_covariance, *arrays)


@eqx.filter_jit
def _draw_arrays(
    spectrum: Spectrum,
    noise_variance: Array,
    key: PRNGKeyArray,
    width: int | None,
    samples: int | None,
) -> tuple[Array | None, Array | None, Array | None]:
    feature_key, input_key, noise_key = jax.random.split(key, 3)
    features = None
    if width is not None:
        features = jax.random.normal(feature_key, (spectrum.dim, width)) / width**0.5
    if samples is None:
        return features, None, None
    inputs = jax.random.normal(input_key, (samples, spectrum.dim)) * safe_sqrt(spectrum.eigenvalues)
    noise = safe_sqrt(noise_variance) * jax.random.normal(noise_key, (samples,))
    x = inputs if features is None else inputs @ features
    return features, x, (inputs @ spectrum.target + noise)[:, None]


@jax.jit
def _decompose_instance(instance: Instance) -> Decomposition:
    spectrum, features, test_covariance = (
        instance.spectrum,
        instance.features,
        instance.test_covariance,
    )
    checks = [*spectrum.checks(), check_nonnegative(instance.noise_variance, "noise_variance")]
    checks += () if test_covariance is None else check_covariance(test_covariance)
    noise_variance = jnp.where(all_checks_pass(checks), instance.noise_variance, jnp.nan)

    def compute_population_loss(covariance: Array) -> Quadratic:
        def apply_covariance(columns: Array) -> Array:
            return covariance @ columns if covariance.ndim == 2 else covariance[:, None] * columns

        target = spectrum.target[:, None]
        power = jnp.vdot(target, apply_covariance(target)) + noise_variance
        if features is None:
            return Quadratic(
                apply_covariance(jnp.eye(spectrum.dim)), apply_covariance(target), power
            )
        return Quadratic(
            features.T @ apply_covariance(features), features.T @ apply_covariance(target), power
        )

    if instance.x is None or instance.y is None:
        scales = safe_sqrt(spectrum.eigenvalues)
        factor = jnp.diag(scales) if features is None else scales[:, None] * features
        train, basis = diagonalize(compute_population_loss(spectrum.eigenvalues), factor, None)
    else:
        x, y = instance.x, instance.y.reshape(len(instance.x), -1)
        train, basis = diagonalize(compute_empirical_loss(x, y), x / len(x) ** 0.5, len(x))
        test_covariance = spectrum.eigenvalues if test_covariance is None else test_covariance
    test = (
        None
        if test_covariance is None
        else compute_population_loss(test_covariance).change_basis(basis)
    )
    return Decomposition(dataclasses.replace(train, test=test), basis)


def safe_sqrt(variance: Array) -> Array:
    """Return `sqrt(variance)`, with derivative 0 at 0 so that other derivatives stay finite."""
    return jnp.where(variance == 0, 0.0, jnp.sqrt(jnp.where(variance == 0, 1.0, variance)))

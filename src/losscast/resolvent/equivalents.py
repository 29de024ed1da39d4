"""The fixed point of a `LeastSquares` problem and what follows from it, in the user's units."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .._core.masking import call_with_validation, mask_failed_values
from .._core.validation import (
    Check,
    Scalar,
    as_arrays,
    as_nonempty_array,
    as_real_array,
    check_magnitude,
    check_positive,
    check_range,
    is_traced,
    raise_on_failed_check,
    require_broadcast,
    require_scalar,
    require_x64,
)
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import PowerLaw
from . import transforms
from .population import Population, build_population
from .roots import compute_spectral_edges, solve_complex, solve_real

DEFAULT_GROUP_COUNT = 64
COMPRESSION_ERROR_MESSAGE = (
    "The sums over this power law do not converge by quadrature. Give a `test_covariance` that is "
    "not smooth as a diagonal, or lower `dim`."
)
# Near the spectrum, the resolvent of a compressed power law differs from the exact one.
_MAX_GROUPS = 2**14


class FixedPoint(NamedTuple):
    """The solution of `ridge = kappa (1 - df / width) (1 - df / samples)`.

    `kappa` is the ridge renormalized by both width and samples, and `kappa_samples` by the samples
    alone. `df` is the sum of s / (s + kappa) over the spectrum, and `df2` that of its square.
    `s_width` and `s_samples` are the two factors' S-transforms, whose product is kappa / ridge.
    """

    kappa: Inexact[Array, "*ridges"]
    kappa_samples: Inexact[Array, "*ridges"]
    df: Inexact[Array, "*ridges"]
    df2: Inexact[Array, "*ridges"]
    s_width: Inexact[Array, "*ridges"]
    s_samples: Inexact[Array, "*ridges"]


def fixed_point(problem: LeastSquares, ridge: Any = None) -> FixedPoint:
    """The fixed point at each `ridge`, by default the problem's own. 0 is the ridgeless limit.

    A ridge is real and 0 or more, or complex. The branch is the one that is real for ridge > 0.

    >>> problem = lc.LeastSquares(lc.isotropic(100), samples=50)
    >>> lc.resolvent.fixed_point(problem, 0.0).kappa.round(6).item()  # dim / samples - 1
    1.0
    """
    return _validate_and_evaluate(
        _compute_fixed_point, problem, ridge=get_problem_ridge(problem) if ridge is None else ridge
    )


def degrees_of_freedom(problem: LeastSquares, ridge: Any = None) -> Inexact[Array, "*ridges"]:
    """The trace of H / (H + ridge), for the training Hessian H."""
    return fixed_point(problem, ridge).df


def s_transform(problem: LeastSquares, ridge: Any = None) -> Inexact[Array, "*ridges"]:
    """kappa / ridge: the S-transform of the width's and the samples' noise together."""
    point = fixed_point(problem, ridge)
    return point.s_width * point.s_samples


def response(problem: LeastSquares, frequency: Any) -> Inexact[Array, "*frequencies"]:
    """Mean-field theory's response function: the inverse S-transform at ridge `1j * frequency`."""
    frequency = as_nonempty_array(frequency, "frequency", "a number")
    raise_on_failed_check([check_magnitude(frequency, "frequency")])
    return 1 / s_transform(problem, 1j * frequency)


def risk_form(problem: LeastSquares, ridge: Any, other_ridge: Any) -> Inexact[Array, "*ridges"]:
    """The mean product of the test errors of the ridge solutions at two ridges.

    At equal real ridges it is ridge regression's test loss. Over `ridge * other_ridge`, it is the
    double transform of gradient descent's test loss.
    """
    risk = _validate_and_evaluate(_compute_risk_form, problem, ridge=ridge, other_ridge=other_ridge)
    raise_on_failed_check([(~jnp.isnan(risk), COMPRESSION_ERROR_MESSAGE)])
    return risk


def spectral_density(problem: LeastSquares, z: Any, broadening: Scalar = 0) -> Float[Array, "*z"]:
    """The density of the training Hessian's nonzero eigenvalues. It integrates to 1.

    `broadening` smooths it over that fraction of z, which a very large power law needs.

    >>> problem = lc.LeastSquares(lc.isotropic(100), samples=400)  # Marchenko-Pastur
    >>> lc.resolvent.spectral_density(problem, [0.2, 1.25]).round(4).tolist()
    [0.0, 0.5093]
    """
    get_problem_ridge(problem)
    require_scalar(broadening, "broadening")
    z, broadening = (
        as_nonempty_array(z, "z", "an eigenvalue"),
        as_real_array(broadening, "broadening"),
    )
    raise_on_failed_check([check_positive(z, "z"), check_range(broadening, "broadening", 0, 1e6)])
    if problem.width is None and problem.samples is None and not is_traced(broadening):
        raise_on_failed_check(
            [(broadening > 0, "With no `width` or `samples`, give a `broadening`.")]
        )
    sizes = [problem.spectrum.rank(), problem.width, problem.samples]
    rank = jnp.min(jnp.array([size for size in sizes if size is not None], float))
    ridge = jnp.where(z > 0, z, jnp.nan) * (1j * (broadening + 1e-10) - 1)
    return -degrees_of_freedom(problem, ridge).imag / (jnp.pi * z * rank)


def edges(problem: LeastSquares) -> Float[Array, " 2"]:
    """The smallest nonzero and the largest eigenvalue of the training Hessian.

    >>> lc.resolvent.edges(lc.LeastSquares(lc.isotropic(100), samples=400)).round(6).tolist()
    [0.25, 2.25]
    """
    return _validate_and_evaluate(_compute_edges, problem, ridge=0.0)


def get_problem_ridge(problem: LeastSquares) -> Scalar:
    require_x64()
    if not isinstance(problem, LeastSquares):
        raise ValueError(f"`problem` must be a LeastSquares, not {problem!r:.60}.")
    return problem.ridge


def solve_point(population: Population, ridge: Inexact[Array, " ridges"]) -> transforms.Point:
    """The point at `ridge`, in the population's units. NaN if the solver did not converge."""
    ridge = ridge / population.scale
    constant_population = jax.lax.stop_gradient(population)
    # Ridgeless is a limit. Test inputs outside the training inputs' span make it 0 / 0.
    has_test_only_directions = jnp.any(
        (constant_population.eigenvalues == 0) & (constant_population.test_trace > 0)
    )
    smallest = jnp.min(
        jnp.where(constant_population.eigenvalues > 0, constant_population.eigenvalues, 1.0)
    )
    ridge_offset = jnp.maximum(jnp.where(has_test_only_directions, 1e-9, 1e-20) * smallest, 1e-60)
    ridge = ridge + jnp.where(jnp.abs(ridge) < 1e-60, ridge_offset, 0.0)
    if not jnp.iscomplexobj(ridge):
        return transforms.evaluate_point(population, ridge, solve_real(population, ridge))
    k, converged = solve_complex(
        population, ridge, compute_spectral_edges(constant_population).floor
    )
    return transforms.evaluate_point(population, ridge, k * jnp.where(converged, 1.0, jnp.nan))


def _compute_fixed_point(population: Population, ridge: Array) -> FixedPoint:
    point = solve_point(population, ridge)
    df2 = population.compute_sums(
        (population.trace * population.eigenvalues)[None], point.k, order=2
    )[0]
    kappas = point.k * population.scale, point.k1 * population.scale
    a, b = transforms.compute_point_inverse_s_transforms(population, point)
    return FixedPoint(*kappas, point.df, df2, 1 / a, 1 / b)


def _compute_risk_form(population: Population, ridge: Array, other_ridge: Array) -> Array:
    first, second = solve_point(population, ridge), solve_point(population, other_ridge)
    risk = sum(transforms.compute_risk(population, first, second)) + population.noise_variance
    return mask_failed_values(risk, population.trusted, jnp.nan, population)


def _compute_edges(population: Population, ridge: Array) -> Array:
    zero = population.eigenvalues == 0
    nonzero = jnp.where(zero, 1.0, population.eigenvalues), jnp.where(zero, 0.0, population.counts)
    population = eqx.tree_at(lambda p: (p.eigenvalues, p.counts), population, nonzero)
    return jnp.array(compute_spectral_edges(population)[:2]) * population.scale


def _validate_and_evaluate(
    function: Callable[..., Any], problem: LeastSquares, **ridge_arguments: Any
) -> Any:
    get_problem_ridge(problem)
    ridges = {name: as_ridge(ridge, name) for name, ridge in ridge_arguments.items()}
    require_broadcast(**ridges)
    power_law, groups, exact = problem.spectrum, DEFAULT_GROUP_COUNT, True
    is_near_spectrum = function is _compute_edges or any(
        jnp.iscomplexobj(ridge) for ridge in ridges.values()
    )
    if isinstance(power_law, PowerLaw) and is_near_spectrum:
        exact = not is_traced(power_law.dim) and 1 <= power_law.dim < 8 * _MAX_GROUPS
        groups = (
            max(2 ** math.ceil(math.log2((power_law.dim + 1) / 8)), DEFAULT_GROUP_COUNT)
            if exact
            else 2**11
        )
    inputs = as_arrays(problem), ridges
    raise_on_failed_check(_iterate_checks(inputs))
    values, is_converged = _evaluate_with_error_check(function, inputs, groups, exact)
    message = (
        "A `ridge` this close to the spectrum resolves single eigenvalues, and `dim` gives too "
        "many to enumerate. Move it further from the negative axis, or raise `broadening`."
    )
    raise_on_failed_check([(is_converged | is_traced(inputs), message)])
    return values


def as_ridge(ridge: Any, name: str) -> Any:
    """`ridge` as a float or a complex array."""
    if any(np.iscomplexobj(leaf) for leaf in jax.tree.leaves(ridge)):
        return (jnp if is_traced(ridge) else np).asarray(ridge, complex)
    return as_nonempty_array(ridge, name, "a number")


def iterate_ridge_checks(ridge: Array, name: str) -> Iterator[Check]:
    yield check_magnitude(ridge, name)
    if not jnp.iscomplexobj(ridge):
        yield ridge >= 0, f"A real `{name}` must be 0 or more. Pass a negative one as complex."


def _iterate_checks(inputs: tuple[LeastSquares, dict[str, Array]]) -> Iterator[Check]:
    problem, ridges = inputs
    yield from problem.checks()
    for name, ridge in ridges.items():
        yield from iterate_ridge_checks(ridge, name)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _evaluate_with_error_check(
    function: Callable[..., Any], inputs: Any, groups: int, exact: bool
) -> tuple[Any, Array]:
    def evaluate_with_groups(inputs: Any, groups: int) -> Any:
        problem, ridges = inputs[0], jnp.broadcast_arrays(*inputs[1].values())
        population = build_population(problem, jnp.abs(jnp.array(ridges)).min(), groups)
        values = function(population, **dict(zip(inputs[1], map(jnp.ravel, ridges), strict=True)))
        if function is _compute_edges:
            return values
        return jax.tree.map(lambda value: value.reshape(ridges[0].shape), values)

    with jax.default_matmul_precision("highest"):
        values = call_with_validation(
            functools.partial(evaluate_with_groups, groups=groups), inputs, _iterate_checks(inputs)
        )
        if exact:
            return values, jnp.asarray(True)
        refined_values = call_with_validation(
            functools.partial(evaluate_with_groups, groups=groups + 7),
            inputs,
            _iterate_checks(inputs),
        )
    pairs = zip(jax.tree.leaves(values), jax.tree.leaves(refined_values), strict=True)
    is_converged = jnp.all(
        jnp.array([jnp.abs(a - b) <= 1e-5 * jnp.abs(a) for a, b in pairs]), axis=0
    )
    return jax.tree.map(
        lambda value: mask_failed_values(value, is_converged, jnp.nan, inputs), values
    ), is_converged

"""The losses of the ridge minimizer, to which training converges."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.masking import call_with_validation, clip_negative_rounding, mask_failed_values
from .._core.printing import ReprMixin
from .._core.validation import as_arrays, check_nonnegative, is_traced, raise_on_failed_check
from .._core.vanishing_gradient import flag_vanishing_gradient
from .._core.xarray_export import Variables, XarrayMixin, assign_dimensions
from ..problems.dataset import Dataset
from ..problems.decomposition import Decomposed, decompose
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..resolvent import transforms
from ..resolvent.equivalents import COMPRESSION_ERROR_MESSAGE, DEFAULT_GROUP_COUNT, solve_point
from ..resolvent.population import build_population
from ..volterra.request import get_theory_inputs


class RidgeRisk(XarrayMixin, ReprMixin):
    """The minimizer's losses, with `test_loss = bias + variance + noise_variance`.

    `bias` is the excess loss of the predictor averaged over features, inputs and label noise.
    `variance` is the sum of `feature_variance`, `sample_variance` and `label_variance`, which
    those add in turn. One instance has no such parts, and they are None.
    """

    train_loss: Float[Array, ""]
    test_loss: Float[Array, ""]
    bias: Float[Array, ""] | None = None
    variance: Float[Array, ""] | None = None
    feature_variance: Float[Array, ""] | None = None
    sample_variance: Float[Array, ""] | None = None
    label_variance: Float[Array, ""] | None = None

    def _get_variables(self) -> Variables:
        return assign_dimensions("", vars(self))


def ridge_risk(problem: Any) -> RidgeRisk:
    """The losses of the minimizer, where gradient descent ends. `ridge=0` is the ridgeless limit.

    That limit's test loss is inf when the samples exactly match the weights.

    >>> problem = lc.LeastSquares(lc.isotropic(100), samples=200, noise_variance=0.5)
    >>> risk = lc.ridge_risk(problem)
    >>> risk.train_loss.round(6).item(), risk.test_loss.round(6).item()
    (0.25, 1.0)
    """
    problem = decompose(problem)
    data = problem.source if isinstance(problem, Decomposed) else None
    if isinstance(data, Dataset) and not data.kernel:
        return _compute_dataset_risk(
            data, problem.basis, evaluate_at_minimizer(_compute_minimizer, problem)
        )
    return evaluate_at_minimizer(_compute_risk, problem)


@jax.jit
def _compute_dataset_risk(data: Dataset, basis: Array, modes: Array) -> RidgeRisk:
    """Compute the losses from the rows' residuals.

    A quadratic form would lose a loss below 1e-16 of the labels' power to cancellation.
    """

    def compute_loss(x: Array, y: Any) -> Array:
        return jnp.sum((x @ (basis @ modes) - y.reshape(len(x), -1)) ** 2) / len(x)

    train = compute_loss(data.x, data.y)
    return RidgeRisk(
        train, train if data.x_test is None else compute_loss(data.x_test, data.y_test)
    )


def evaluate_at_minimizer(function: Any, problem: Any) -> Any:
    """Validate `problem`, and return `function(view, ridge)` for its theory inputs."""
    inputs = as_arrays((get_theory_inputs(problem)[0], problem.ridge))
    is_eager = not is_traced(inputs)
    if is_eager:
        raise_on_failed_check(_list_checks(*inputs))
    values, valid = _evaluate_validated(function, inputs)
    if is_eager:
        raise_on_failed_check([(valid, COMPRESSION_ERROR_MESSAGE)])
    return flag_vanishing_gradient(values)


def _list_checks(view: LeastSquares | Diagonalized, ridge: Array) -> list:
    return [*view.checks(), check_nonnegative(ridge, "ridge")]


@eqx.filter_jit
def _evaluate_validated(function: Any, inputs: tuple) -> tuple[Any, Array]:
    with jax.default_matmul_precision("highest"):
        values = call_with_validation(
            lambda inputs: function(*inputs), inputs, _list_checks(*inputs)
        )
    return values, ~jnp.isnan(jax.tree.leaves(values)[0]).any()


def _compute_risk(view: LeastSquares | Diagonalized, ridge: Array) -> RidgeRisk:
    return (
        _compute_instance_risk(view, ridge)
        if isinstance(view, Diagonalized)
        else compute_equivalent_risk(view, ridge)
    )


def _compute_minimizer(problem: Diagonalized, ridge: Array) -> Float[Array, "modes outputs"]:
    shifted = (problem.eigenvalues + ridge)[:, None]
    return problem.correlation / jnp.where(shifted > 0, shifted, jnp.inf)


def _compute_instance_risk(problem: Diagonalized, ridge: Array) -> RidgeRisk:
    weights = _compute_minimizer(problem, ridge)
    explained_power = jnp.vdot(
        weights, 2 * problem.correlation - problem.eigenvalues[:, None] * weights
    )
    train = clip_negative_rounding(problem.label_power - explained_power)
    return RidgeRisk(train, train if problem.test is None else problem.test(weights))


def compute_equivalent_risk(problem: LeastSquares, ridge: Array) -> RidgeRisk:
    population = build_population(problem, ridge, DEFAULT_GROUP_COUNT)
    noise = population.noise_variance
    unshifted = eqx.tree_at(
        lambda p: (p.test_trace, p.test_power, p.test_matrix),
        population,
        (population.trace, population.power, None),
        is_leaf=lambda leaf: leaf is None,
    )
    point = solve_point(population, ridge[None])
    unshifted_point = point._replace(test_trace=point.df, test_power=point.power)
    # The train loss follows from inverting the generalized cross-validation formula.
    train = sum(transforms.compute_risk(unshifted, unshifted_point, unshifted_point)) + noise
    train *= transforms.compute_point_inverse_s_transforms(population, point)[1] ** 2
    bias, feature_variance, sample_variance, label_variance = (
        part[0] for part in transforms.compute_risk(population, point, point)
    )

    rank = problem.spectrum.rank()
    weight_count = rank if problem.width is None else jnp.minimum(rank, problem.width)
    at_interpolation_threshold = (ridge == 0) & (
        weight_count == (-1.0 if problem.samples is None else problem.samples)
    )
    sample_variance = mask_failed_values(
        sample_variance, ~(at_interpolation_threshold & (rank > weight_count)), jnp.inf, problem
    )
    label_variance = mask_failed_values(
        label_variance, ~(at_interpolation_threshold & (noise > 0)), jnp.inf, problem
    )
    variance = feature_variance + sample_variance + label_variance
    risk = RidgeRisk(
        train[0],
        bias + variance + noise,
        bias,
        variance,
        feature_variance,
        sample_variance,
        label_variance,
    )
    return jax.tree.map(
        lambda value: mask_failed_values(value, population.trusted, jnp.nan, problem), risk
    )

"""Convert any least-squares problem to the instance that one run trains on."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.masking import replace_invalid_floats
from .._core.validation import (
    Check,
    Scalar,
    all_checks_pass,
    as_arrays,
    as_static_size,
    check_nonnegative,
)
from ..problems.decomposition import AbstractInstance, Decomposed, decompose
from ..problems.diagonal import Diagonalized
from ..problems.instance import Instance
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import Spectrum

Problem = LeastSquares | AbstractInstance
Weights = Float[Array, "weights outputs"]
Loss = Callable[[Weights], Float[Array, ""]]


class Population(NamedTuple):
    """Gaussian inputs with noisy labels, projected by `features` (None for the identity)."""

    spectrum: Spectrum
    noise_variance: Scalar
    features: Float[Array, "dim weights"] | None

    def compute_error(self, weights: Weights) -> Float[Array, "dim 1"]:
        """Return the learned function minus the target, as a vector in input space."""
        learned = weights if self.features is None else self.features @ weights
        return learned - self.spectrum.target[:, None]

    def compute_loss(self, weights: Weights, covariance: Array | None = None) -> Float[Array, ""]:
        """Return the loss for an input `covariance` (diagonal or matrix; default: the spectrum)."""
        covariance = self.spectrum.eigenvalues if covariance is None else covariance
        error = self.compute_error(weights)[:, 0]
        image = covariance @ error if covariance.ndim == 2 else covariance * error
        return error @ image + self.noise_variance


class TrainingSet(NamedTuple):
    """A training set."""

    x: Float[Array, "samples weights"]
    y: Float[Array, "samples outputs"]

    def compute_loss(self, weights: Weights) -> Float[Array, ""]:
        return jnp.sum((self.x @ weights - self.y) ** 2) / len(self.x)


class Draw(NamedTuple):
    """One instance. `test_loss` is None if it is the train loss.

    `basis` holds the Hessian's eigenvectors as columns; None is the identity. XLA drops the
    eigendecomposition from a simulation that reads neither it nor `diagonalized`.
    """

    data: Population | TrainingSet
    test_loss: Loss | None
    diagonalized: Diagonalized
    basis: Float[Array, "weights modes"] | None

    @property
    def initial_weights(self) -> Weights:
        """The initial weights, which are zero."""
        modes, outputs = self.diagonalized.correlation.shape
        return jnp.zeros((modes if self.basis is None else len(self.basis), outputs))

    def to_modes(self, weights: Weights) -> Float[Array, "modes outputs"]:
        return weights if self.basis is None else (weights.T @ self.basis).T

    def from_modes(self, modes: Float[Array, "modes outputs"]) -> Weights:
        return modes if self.basis is None else self.basis @ modes

    def scale_modes(self, weights: Weights, gains: Array, null_gain: Array | None) -> Weights:
        """Multiply the modes of `weights` by `gains`, and their complement by `null_gain`.

        `null_gain` is None if `weights` have no component there, apart from rounding error.
        """
        modes = self.to_modes(weights)
        scaled = self.from_modes(gains * modes)
        if null_gain is None or len(modes) == len(weights):
            return scaled
        return scaled + null_gain * (weights - self.from_modes(modes))

    def compute_losses(self, weights: Weights, train: Array | None = None) -> dict[str, Array]:
        """Return the train and test losses of `weights`. Pass `train` if it is already known."""
        train = self.data.compute_loss(weights) if train is None else train
        test = train if self.test_loss is None else self.test_loss(weights)
        return {"train_loss": train, "test_loss": test}


def draw_instance(problem: Problem, key: PRNGKeyArray) -> Draw:
    """Draw a new instance of a `LeastSquares`; any other `problem` already is an instance."""
    if not isinstance(problem, LeastSquares):
        return _make_instance_draw(problem.decompose())
    if problem.width is None and problem.samples is None:
        spectrum = problem.spectrum.listed(key)
        population = Population(spectrum, problem.noise_variance, None)
        draw = _make_population_draw(population)
    else:
        instance = problem.draw(key)
        population = Population(instance.spectrum, problem.noise_variance, instance.features)
        draw = _make_instance_draw(instance.decompose())
    test_covariance = problem.get_test_covariance(population.spectrum)
    if test_covariance is None and problem.samples is None:
        return draw
    return draw._replace(
        test_loss=lambda weights: population.compute_loss(weights, test_covariance)
    )


def _make_population_draw(population: Population) -> Draw:
    """Without features the Hessian is already diagonal, so no size needs a decomposition."""
    eigenvalues, target = population.spectrum.eigenvalues, population.spectrum.target[:, None]
    label_power = population.compute_loss(jnp.zeros_like(target))
    diagonalized = Diagonalized(eigenvalues, eigenvalues[:, None] * target, label_power, None, None)
    return Draw(population, None, diagonalized, None)


def _make_instance_draw(instance: Decomposed) -> Draw:
    test, basis = instance.diagonalized.test, instance.basis
    test_loss = None if test is None else lambda weights: test((weights.T @ basis).T)
    if instance.x is not None and instance.y is not None:
        return Draw(TrainingSet(instance.x, instance.y), test_loss, instance.diagonalized, basis)
    source = instance.source
    assert isinstance(source, Instance)
    population = Population(source.spectrum, source.noise_variance, source.features)
    if source.features is None:
        return _make_population_draw(population)._replace(test_loss=test_loss)
    return Draw(population, test_loss, instance.diagonalized, basis)


def has_finite_data(problem: Problem) -> bool:
    return (problem.samples if isinstance(problem, LeastSquares) else problem.x) is not None


def with_static_sizes(problem: Problem) -> Problem:
    """Return `problem` with its sizes as Python ints, and every other number as an array."""
    arrays = as_arrays(decompose(problem))
    if not isinstance(problem, LeastSquares):
        return arrays
    if not isinstance(problem.spectrum, Spectrum):
        dim = as_static_size(problem.spectrum.dim, "dim")
        arrays = eqx.tree_at(lambda p: p.spectrum.dim, arrays, dim)
    for name in ("width", "samples"):
        if (size := getattr(problem, name)) is not None:
            arrays = eqx.tree_at(
                lambda p, n=name: getattr(p, n), arrays, as_static_size(size, name)
            )
    return arrays


def count_weights(problem: Problem) -> int:
    if isinstance(problem, LeastSquares):
        return problem.width or problem.spectrum.dim
    return len(problem.basis)


def count_entries_per_run(problem: Problem) -> int:
    if not isinstance(problem, LeastSquares):
        return problem.diagonalized.correlation.size + (0 if problem.y is None else problem.y.size)
    dim = problem.spectrum.dim
    if problem.width is None and problem.samples is None:
        return dim
    return (dim + (problem.width or 0)) * (count_weights(problem) + (problem.samples or 0))


def check_problem(problem: Problem) -> Iterator[Check]:
    if not isinstance(problem, LeastSquares):
        yield check_nonnegative(problem.ridge, "ridge")
        yield from problem.diagonalized.checks()
        return
    yield from problem.checks()


def replace_invalid_problem(problem: Problem, valid: Array) -> Problem:
    """Mask all but `ridge` by `problem`'s own checks, so a `vmap` over rates shares the data."""
    ridge = replace_invalid_floats(problem.ridge, valid)
    problem = eqx.tree_at(lambda p: p.ridge, problem, 0.0)
    problem = replace_invalid_floats(problem, all_checks_pass(check_problem(problem)))
    return eqx.tree_at(lambda p: p.ridge, problem, ridge)

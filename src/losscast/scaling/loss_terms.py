"""The four terms of a power law's loss (arXiv:2405.15074), and which one dominates when."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.masking import call_with_validation
from .._core.printing import format_table, sort_rows
from .._core.result import MAX_PRINTED_ROWS, AbstractResult
from .._core.steps import as_steps
from .._core.validation import (
    Check,
    Scalar,
    as_arrays,
    check_nonnegative,
    check_positive,
    is_static_zero,
    raise_on_failed_check,
    require_scalar,
    require_x64,
)
from .._core.xarray_export import Variables, assign_dimensions
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import PowerLaw
from ..resolvent.equivalents import DEFAULT_GROUP_COUNT
from ..resolvent.population import build_population
from ..tuning.ridge import ridge_risk

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SYMBOLS = {"capacity": "F_0", "bias": "F_{pp}", "distortion": "F_{ac}", "noise": "K_{pp}"}


class LossTerms(AbstractResult):
    """The paper's F_0, F_pp, F_ac and K_pp, each scaled to its part of the loss.

    `capacity` is what the width cannot represent, `bias` the modes not yet learned, `distortion`
    the error of seeing them through random features, and `noise` the remainder of early SGD noise.
    """

    steps: Float[Array, "*steps"]
    capacity: Float[Array, "*steps"]
    bias: Float[Array, "*steps"]
    distortion: Float[Array, "*steps"]
    noise: Float[Array, "*steps"]

    @property
    def total(self) -> Float[Array, "*steps"]:
        return self.capacity + self.bias + self.distortion + self.noise

    @property
    def dominant(self) -> Any:
        """The name of the largest term at each step."""
        names = np.array(list(SYMBOLS))[np.argmax([getattr(self, x) for x in SYMBOLS], axis=0)]
        return str(names) if names.ndim == 0 else names

    def _is_single(self) -> bool:
        return self.bias.ndim <= 1

    def columns(self) -> dict[str, Any]:
        """The terms, their total and the dominant one, by name."""
        return {name: getattr(self, name) for name in ("steps", *SYMBOLS, "total", "dominant")}

    def _describe(self) -> str:
        return format_table(sort_rows(self.columns()), MAX_PRINTED_ROWS)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each term along the run, under their sum."""
        from ..plotting.studies import plot_loss_terms

        self._require_single()
        return plot_loss_terms(self, ax)

    def _get_variables(self) -> Variables:
        return assign_dimensions("steps", self.columns())


def loss_terms(problem: LeastSquares, lr: Scalar, steps: Any, *, batch: Scalar = 1) -> LossTerms:
    """The terms of the loss of one-pass SGD at a constant `lr`, on power-law random features.

    They are asymptotic: their sum has the loss's power laws, and its size to a modest factor.
    `distortion` exists only where alpha and beta are both over 1/2, and is 0 elsewhere.

    >>> problem = lc.LeastSquares(lc.power_law(1.3, 0.8, dim=4000), width=1000)
    >>> lc.loss_terms(problem, 0.1, [1e2, 1e7, 1e12]).dominant.tolist()
    ['bias', 'distortion', 'capacity']
    """
    require_x64()
    is_power_law = isinstance(problem, LeastSquares) and isinstance(problem.spectrum, PowerLaw)
    if not (
        is_power_law
        and problem.width is not None
        and is_static_zero(problem.ridge)
        and problem.samples is None
        and problem.test_covariance is None
    ):
        raise ValueError(
            "The four terms describe a LeastSquares `problem` on an lc.power_law, with a `width` "
            "and no `samples`, `ridge` or `test_covariance`. Use lc.predict for the others."
        )
    require_scalar(lr, "lr")
    require_scalar(batch, "batch")
    inputs = as_arrays((problem, lr, batch)), as_steps(steps)
    raise_on_failed_check(_list_checks(*inputs[0], inputs[1]))
    terms, stable = _compute_loss_terms(*inputs[0], inputs[1], ridge_risk(problem).test_loss)
    raise_on_failed_check([(stable, "`lr` is unstable: keep it under lc.max_stable_lr(problem).")])
    return terms


def _list_checks(problem: LeastSquares, lr: Array, batch: Array, steps: Array) -> list[Check]:
    argument_checks = (
        check_positive(lr, "lr"),
        check_positive(batch, "batch"),
        check_nonnegative(steps, "steps"),
    )
    return [*problem.checks(), *argument_checks]


@jax.jit
def _compute_loss_terms(
    problem: LeastSquares, lr: Array, batch: Array, steps: Array, floor: Array
) -> tuple[LossTerms, Array]:
    spectrum: Any = problem.spectrum
    population = build_population(
        problem, 1 / (lr * jnp.maximum(steps.max(), 1e6)), DEFAULT_GROUP_COUNT
    )
    eigenvalues = population.eigenvalues * population.scale
    rates = lr * eigenvalues
    # 1 - q, where q is the fraction of a mode's second moment that remains after an update.
    decays = rates * (2 - (1 + 1 / batch) * rates)
    kernel = population.counts * rates**2 / batch
    kernel_norm = jnp.sum(kernel / decays)
    stable = jnp.all(decays > 0) & (kernel_norm < 1)

    def compute_terms(inputs: tuple) -> list[Array]:
        *_, decays, kernel_norm, steps = inputs
        exponents = jnp.multiply.outer(steps, jnp.log1p(-jnp.minimum(decays, 1 - 1e-16)))
        remaining, learned = jnp.exp(exponents), -jnp.expm1(exponents)
        # The random features couple the learned modes into every mode that has not yet decayed.
        leakage = learned @ (population.power / eigenvalues) * population.inverse_width
        has_distortion = (spectrum.alpha > 0.5) & (spectrum.beta > 0.5)
        distortion = has_distortion * leakage * (remaining @ (population.counts * eigenvalues))
        noise = (remaining @ kernel) * (learned @ (population.power / decays)) / (1 - kernel_norm)
        parts = floor + 0 * steps, remaining @ population.power, distortion, noise
        return [part / (1 - kernel_norm) for part in parts]

    checks = [*_list_checks(problem, lr, batch, steps), (stable, "")]
    return LossTerms(
        steps,
        *call_with_validation(
            compute_terms, (problem, lr, batch, decays, kernel_norm, steps), checks
        ),
    ), stable

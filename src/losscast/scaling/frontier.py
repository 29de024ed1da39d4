"""The compute-optimal width for a budget in flops, from solved curves."""

import math
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.curve import Curve, Status, finalize_status
from .._core.masking import mask_failed_values, stop_array_gradients, with_nan_gradient
from .._core.parallel import map_on_cores
from .._core.printing import format_table, sort_rows
from .._core.result import MAX_PRINTED_ROWS, AbstractResult
from .._core.solver import AbstractSolver
from .._core.steps import as_steps
from .._core.validation import (
    Check,
    Scalar,
    all_checks_pass,
    as_nonempty_array,
    as_real_array,
    check_at_least_one,
    check_range,
    is_traced,
    raise_on_failed_check,
    require_flags,
    require_scalar,
    require_x64,
)
from .._core.xarray_export import Variables, assign_dimensions
from ..tuning.golden_section import minimize_scalar
from ..tuning.parabolic import minimize_from_start
from ..tuning.search import convert_numbers_to_arrays, retry_study
from ..volterra.request import MAX_STEPS
from .family import DEFAULT_LR_SHARE, Family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The maximum change in the logarithm of a loss term between adjacent stencil points: large against
# the solver's error, and small enough for polynomial interpolation.
_STENCIL_SPACING = 0.3
_STENCIL_OFFSETS = np.arange(-2.0, 3.0)
_INVERSE_VANDERMONDE = np.linalg.inv(np.vander(_STENCIL_OFFSETS))
# `predict` reports a tiny loss as OK at any relative error, but an exponent needs a small one.
_MAX_RELATIVE_ERROR = 0.1
# The error in the log loss of the coarse search for a width and its tuned lr.
_COARSE_TOLERANCE = 2e-3


class Frontier(AbstractResult):
    """What `compute_optimal` returns. Every field but `family` has the shape of `flops`.

    Near each budget the `loss` falls as flops^-`loss_exponent`, and the `width` grows as
    flops^`width_exponent`. That is NaN where the loss is too flat to determine a width.
    `uncertainty` is the error of `loss`, as in `predict`. `lr` is the best lr, or its peak, for an
    optimizer whose lr is tuned, and otherwise None.
    """

    flops: Float[Array, "*budgets"]
    width: Float[Array, "*budgets"]
    steps: Float[Array, "*budgets"]
    loss: Float[Array, "*budgets"]
    loss_exponent: Float[Array, "*budgets"]
    width_exponent: Float[Array, "*budgets"]
    uncertainty: Float[Array, "*budgets"]
    status: Int[Array, "*budgets"]
    family: Family
    lr: Float[Array, "*budgets"] | None = None

    def columns(self) -> dict[str, np.ndarray]:
        """The numbers for each budget, in rising order."""
        names = ("flops", "width", "steps", "lr", "loss", "loss_exponent", "width_exponent")
        return sort_rows({name: x for name in names if (x := getattr(self, name)) is not None})

    def final_losses(self, width: Scalar, steps: Any) -> Array:
        """The test losses of runs of this `width`, trained as on the frontier for `steps`."""
        require_scalar(width, "width")
        width, steps = as_real_array(width, "width"), as_steps(steps)
        raise_on_failed_check(
            [check_at_least_one(width, "width"), check_range(steps, "steps", 0, MAX_STEPS)]
        )
        return compute_final_losses(self.family, width, steps.ravel(), None).reshape(steps.shape)

    def _is_single(self) -> bool:
        return self.loss.ndim <= 1 and jnp.ndim(self.family.alpha) == 0

    def _describe(self) -> str:
        return format_table(self.columns(), MAX_PRINTED_ROWS)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The frontier, under the final losses of some of its widths for every budget.

        A tuned lr is that of the budget for which the width is optimal.
        """
        from ..plotting.studies import plot_frontier

        self._require_single()
        return plot_frontier(self, ax)

    def _get_variables(self) -> Variables:
        return assign_dimensions(
            "flops", {name: x for name, x in vars(self).items() if name != "family"}
        )


class UnsupportedFrontierError(ValueError):
    """Every budget of `frontier` is OK or UNSUPPORTED, and at least one is UNSUPPORTED."""

    frontier: Frontier


def compute_optimal(
    alpha: Scalar,
    beta: Scalar,
    flops: Any,
    *,
    batch: Scalar = 1,
    lr_share: Scalar = DEFAULT_LR_SHARE,
    momentum: Scalar = 0,
    schedule: str = "constant",
    optimizer: Any = "sgd",
    dim_ratio: Scalar = 4,
    samples: Scalar | None = None,
    noise_variance: Scalar = 0,
    ridge: Scalar = 0,
    solver: AbstractSolver | None = None,
    throw: bool = True,
) -> Frontier:
    """The width with the lowest test loss for each budget, `flops = steps * batch * width`.

    The problem is `power_law(alpha, beta, dim_ratio * width)`, seen through `width` random
    features. Widths and steps are real numbers. All results but `lr` can be differentiated.

    Arguments:
        lr_share: the lr, or its peak, as a fraction of each width's `max_stable_lr`.
        momentum: heavy-ball momentum.
        schedule: "constant", or a "cosine" or "linear" decay to 0 over each run.
        optimizer: "sgd"; "dana-constant" or "dana-decaying" (arXiv:2505.16098); a linear optimizer,
            which every width uses as it is; `Adam`, `SignSGD` or `Lion`, whose lr is tuned with the
            width; or a function from the problem and the steps to any of those, with its own lr.
        samples, noise_variance, ridge: as in `LeastSquares`.
        solver, throw: as in `predict`.

    >>> best = lc.compute_optimal(1.3, 0.8, flops=1e20)
    >>> f"{best.loss_exponent:.3f}", f"{lc.phase(1.3, 0.8).loss_exponent:.3f}"
    ('0.762', '0.762')
    """
    require_x64()
    parameters = {"alpha": alpha, "beta": beta, "batch": batch, "lr_share": lr_share}
    parameters |= {"momentum": momentum, "dim_ratio": dim_ratio, "samples": samples}
    parameters |= {"noise_variance": noise_variance, "ridge": ridge}
    for name in (name for name in parameters if name != "samples" or samples is not None):
        require_scalar(parameters[name], name)
    require_flags(throw=throw)
    family = Family(**parameters, optimizer=optimizer, schedule=schedule, solver=solver)
    flops = as_nonempty_array(flops, "flops", "a budget, such as 1e12")
    if throw:
        raise_on_failed_check(family.checks())
        raise_on_failed_check([_check_flops(flops, batch)])
    example_spec = family.make_example_spec()
    solver = example_spec.solver
    if family.tunes_lr:
        example_spec.validate(1.0, throw=throw)

    def run_search(solver: Any) -> Frontier:
        return _compute_frontier(convert_numbers_to_arrays(family.with_solver(solver)), flops)

    def needs_refinement(frontier: Frontier) -> Array:
        is_first_attempt = jax.tree.structure(frontier.family.solver) == jax.tree.structure(solver)
        # The error that remains after one refinement is rounding, which more panels do not reduce.
        exceeds_rtol = frontier.uncertainty > solver.search_tolerance * frontier.loss
        exceeds_rtol &= is_first_attempt and not solver.is_closure
        return exceeds_rtol | (frontier.status == Status.UNRESOLVED)

    result = retry_study(run_search, solver, needs_refinement)
    if throw and not is_traced(result):
        _raise_on_failure(result, solver)
    return result


def _raise_on_failure(frontier: Frontier, solver: AbstractSolver) -> None:
    flops, status = np.asarray(frontier.flops), np.asarray(frontier.status)
    is_unsupported = status == Status.UNSUPPORTED
    if (has_failed := (status != Status.OK) & ~is_unsupported).any():
        raise ValueError(
            f"At {flops[has_failed].min():.3g} `flops`, the best width's loss diverges or is not "
            "resolved. Lower the rates or the budget, or pass a larger `solver`, such as "
            f"{solver.larger_example}."
        )
    if is_unsupported.any():
        error = UnsupportedFrontierError(
            f"At {flops[is_unsupported].min():.3g} `flops`, the best run is UNSUPPORTED."
            f"{solver.search_suggestion} Pass throw=False to keep the other budgets."
        )
        error.frontier = frontier
        raise error


def _check_flops(flops: Array, batch: Scalar) -> Check:
    in_range = (flops >= 10 * batch) & (flops <= 1e36)
    return in_range, "`flops` must be between 10 times `batch` and 1e36."


@eqx.filter_jit
def compute_final_losses(family: Family, width: Scalar, steps: Any, lr: Scalar | None) -> Array:
    return family.solve_final_losses(width, steps, lr).test_loss


def _compute_frontier(family: Family, flops: Array) -> Frontier:
    fields = map_on_cores(_optimize_width, family, flops.ravel())
    *fields, lr = jax.tree.map(lambda field: field.reshape(flops.shape), fields)
    return Frontier(jnp.asarray(flops), *fields, family=family, lr=lr)


@eqx.filter_jit
def _optimize_width(family: Family, flops: Array) -> tuple[Any, ...]:
    valid = all_checks_pass(family.checks()) & _check_flops(flops, family.batch)[0]
    log_budget = jnp.log(jnp.where(valid, flops / family.batch, 10.0))

    spacing = _STENCIL_SPACING / family.compute_max_width_exponent()
    coarse_log_width, is_bracketed = _search_coarse_width(
        *stop_array_gradients((family, log_budget, spacing))
    )
    curves, log_lr, (log_width, log_loss, loss_exponent, width_exponent, is_determined) = (
        _refine_optimum(family, log_budget, coarse_log_width, spacing)
    )
    error = jnp.max(curves.uncertainty / curves.test_loss)
    is_accurate = family.solver.is_closure | (error < _MAX_RELATIVE_ERROR)
    is_unsupported = (curves.status == Status.UNSUPPORTED).any()
    resolved = (is_bracketed & jnp.isfinite(log_loss) & is_accurate) | is_unsupported
    status = jnp.where(is_unsupported, Status.UNSUPPORTED, Status.OK)
    status = finalize_status(status, valid, is_resolved=resolved)
    inputs = eqx.filter((family, flops), eqx.is_inexact_array)
    width = with_nan_gradient(jnp.exp(log_width), inputs, ~is_determined)
    fields = width, flops / (family.batch * width), jnp.exp(log_loss), loss_exponent
    fields += mask_failed_values(width_exponent, is_determined, jnp.nan, inputs), error * fields[2]
    lr = None if log_lr is None else with_nan_gradient(jnp.exp(log_lr), inputs)
    fields, lr = jax.tree.map(
        lambda x: mask_failed_values(x, status == Status.OK, jnp.nan, inputs), (fields, lr)
    )
    return *fields, status, lr


def _search_coarse_width(family: Family, log_budget: Array, spacing: Array) -> tuple[Array, Array]:
    """Return the best log(width) at steps * width = exp(`log_budget`), and if it is resolved."""

    def compute_log_loss(x: Array) -> Array:
        run = jnp.exp(x), jnp.exp(log_budget - x)[None]
        if family.tunes_lr:
            return jnp.log(family.tune_final_losses(*run, _COARSE_TOLERANCE)[0].test_loss[0])
        return jnp.log(family.solve_final_losses(*run).test_loss[0])

    min_log_width = jnp.maximum(0, log_budget - math.log(MAX_STEPS) + 1)
    if family.tunes_lr:
        # Each evaluation is itself a search, so this one starts near the usual optimum.
        best = minimize_from_start(
            lambda x: (compute_log_loss(jnp.maximum(x, min_log_width)), None),
            start=log_budget / 2,
            initial_step=log_budget / 20,
            upper=log_budget,
            tolerance=_COARSE_TOLERANCE,
        )
        return jnp.maximum(best.point, min_log_width), best.resolved
    # With finite data the loss can have a local minimum on each side of its double-descent peak.
    points = 2 if family.samples is None else 24
    best = minimize_scalar(
        compute_log_loss, min_log_width, log_budget, points=points, precision=1.5 * spacing
    )
    return best.point, best.resolved


def _refine_optimum(
    family: Family, log_budget: Array, coarse_log_width: Array, spacing: Array
) -> tuple[Curve, Array | None, tuple[Array, ...]]:
    """Minimize interpolating polynomials around `coarse_log_width`, at three adjacent budgets.

    That gives both exponents, and every derivative, from the solver's first derivatives alone.
    Return the interpolated losses, the logarithm of any tuned lr, and the optimum.
    """
    family = family.with_solver(family.solver.refine_for_differences())
    centre, shifts = (
        jnp.maximum(coarse_log_width, 2 * spacing),
        spacing * np.array([-1.0, 0.0, 1.0]),
    )
    stencil = centre + spacing * _STENCIL_OFFSETS
    widths, steps = jnp.exp(stencil), jnp.exp(log_budget + shifts[None] - stencil[:, None])
    if family.tunes_lr:
        final_curves, rates = family.tune_final_losses(widths[:, None], steps)
    else:
        final_curves = jax.lax.map(lambda run: family.solve_final_losses(*run), (widths, steps))
        rates = None

    def minimize_polynomial(values: Array, shift: Array) -> tuple[Array, Array, Array]:
        # The width is at least 1, and the budget must cover at least one step.
        min_offset, max_offset = -centre / spacing, (log_budget + shift - centre) / spacing
        polynomial = _INVERSE_VANDERMONDE @ values
        x = jnp.asarray(_STENCIL_OFFSETS)[jnp.argmin(values)]
        is_convex = jnp.asarray(False)
        for _ in range(6):
            derivative, curvature = (jnp.polyval(jnp.polyder(polynomial, n), x) for n in (1, 2))
            # A curvature below the solver's error is not significant.
            is_convex = curvature > 1e-7
            x = jnp.clip(x - derivative / jnp.where(is_convex, curvature, 1e-7), -2.5, 2.5)
            x = jnp.clip(x, min_offset, max_offset)
        is_determined = (is_convex & (jnp.abs(x) < 2.5)) | (x <= min_offset) | (x >= max_offset)
        return centre + spacing * x, jnp.polyval(polynomial, x), is_determined

    log_widths, log_losses, is_determined = jax.vmap(minimize_polynomial)(
        jnp.log(final_curves.test_loss).T, shifts
    )
    exponents = ((x[2] - x[0]) / (2 * spacing) for x in (-log_losses, log_widths))
    log_lr = None
    if rates is not None:
        offset = (log_widths[1] - centre) / spacing
        log_lr = jax.lax.stop_gradient(
            jnp.polyval(_INVERSE_VANDERMONDE @ jnp.log(rates[:, 1]), offset)
        )
    return final_curves, log_lr, (log_widths[1], log_losses[1], *exponents, is_determined.all())

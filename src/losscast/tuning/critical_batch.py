"""The trade-off between steps and samples for a target loss, and the critical batch size."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.masking import mask_failed_values
from .._core.parallel import map_on_cores
from .._core.printing import format_table
from .._core.result import AbstractResult
from .._core.solver import AbstractSolver, RunSpec
from .._core.status import Status
from .._core.validation import (
    Scalar,
    all_checks_pass,
    as_nonempty_array,
    check_at_least_one,
    check_positive,
    is_traced,
    require_scalar,
)
from .._core.vanishing_gradient import flag_vanishing_gradient
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rules import Optimizer
from ..volterra.request import get_theory_inputs
from .golden_section import minimize_scalar
from .parameterization import make_searched_optimizer, replace_lr
from .search import check_budget, convert_numbers_to_arrays, retry_study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A batch size at which the gradient noise is negligible.
_NOISELESS_BATCH = 1e30
_GRID_SIZE = 4096
# Bounds on logit(lr / stable limit).
_MIN_LR_LOGIT, _MAX_LR_LOGIT = -24.0, 12.0


class CriticalBatch(AbstractResult):
    """What `critical_batch` returns: for each of `batches`, the fewest `steps` and their `lr`.

    `batch` is `min_samples / min_steps` (arXiv:1812.06162): the samples that batch 1 needs, over
    the steps that an infinite batch needs. Far below it, doubling the batch halves the steps.

    For Adam, sign SGD and Lion, a batch whose best run is UNSUPPORTED has NaN steps. If that
    includes the infinite batch, `min_steps` are the fewest of any other, and `batch` is a lower
    bound. `limit_batch` is the batch that gave `min_steps`. It is None for linear optimizers.
    """

    batch: Float[Array, ""]
    min_steps: Float[Array, ""]
    min_samples: Float[Array, ""]
    batches: Float[Array, " batches"]
    steps: Float[Array, " batches"]
    lr: Float[Array, " batches"]
    limit_batch: Float[Array, ""] | None = None

    @property
    def samples(self) -> Float[Array, " batches"]:
        return self.batches * self.steps

    def _is_single(self) -> bool:
        return self.batch.ndim == 0

    def _describe(self) -> str:
        columns = {"batch": self.batches, "lr": self.lr, "steps": self.steps}
        lines = [
            f"Critical batch {self.batch:.4g}: at least {self.min_steps:.4g} steps, "
            f"and at least {self.min_samples:.4g} samples",
            format_table(columns | {"samples": self.samples}),
        ]
        if self.limit_batch is not None and jnp.isfinite(self.limit_batch):
            lines.append(
                "An infinite batch is UNSUPPORTED, so the critical batch is a lower bound, from "
                f"the steps at batch {self.limit_batch:.6g}."
            )
        if self.limit_batch is not None and jnp.isnan(self.steps).any():
            lines.append("The closure does not support the batches without steps: use lc.simulate.")
        if self.limit_batch is not None and (self.samples < 0.99 * self.min_samples).any():
            batch = self.batches[np.nanargmin(self.samples)]
            lines.append(
                f"Batch {batch:.6g} needs fewer samples than batch 1, which defines the limit."
            )
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot steps and samples against the batch size, with the lower bound of each."""
        from ..plotting.studies import plot_critical_batch

        self._require_single()
        return plot_critical_batch(self, ax)

    def _get_variables(self) -> Variables:
        rows = {"batch": self.batches, "lr": self.lr, "steps": self.steps, "samples": self.samples}
        limits = {"min_steps": self.min_steps, "min_samples": self.min_samples}
        limits |= {"limit_batch": self.limit_batch}
        return assign_dimensions("batch", rows) | assign_dimensions(
            "", {"critical_batch": self.batch} | limits
        )


def critical_batch(
    problem: Any,
    target_loss: Scalar,
    *,
    batches: Any = None,
    momentum: Scalar = 0,
    nesterov: bool = False,
    optimizer: Optimizer | None = None,
    max_steps: Scalar = 1e12,
    solver: AbstractSolver | None = None,
    throw: bool = True,
) -> CriticalBatch:
    """The steps needed to reach a test loss at each batch, with a constant lr tuned for each.

    Arguments:
        problem: a `LeastSquares`, one draw of it, or a `Dataset`.
        batches: by default the powers of 2 up to 65,536.
        momentum, nesterov: those of `SGD`.
        optimizer: in place of SGD, any with an `lr`, which is ignored. Its other rates are fixed.
        max_steps: a batch that needs more gets inf steps.
        solver, throw: as in `predict`. A target under the floor raises, and gives the floor.

    All results but `lr` can be differentiated once.

    >>> problem = lc.LeastSquares(lc.power_law(0.3, 0.7, dim=4000), width=1000)
    >>> f"{lc.critical_batch(problem, target_loss=0.2).batch:.0f}"
    '311'
    """
    get_theory_inputs(problem)
    require_scalar(target_loss, "target_loss")
    optimizer = make_searched_optimizer(optimizer, momentum, nesterov)
    batches = 2.0 ** np.arange(17) if batches is None else batches
    batches = as_nonempty_array(batches, "batches", "one or more, such as [1, 64]").ravel()
    spec = make_run_spec(problem, optimizer, 1, None, solver, None)
    checks = [check_positive(target_loss, "target_loss"), check_budget(max_steps, "max_steps")]
    checks.append(check_at_least_one(batches, "batches"))
    spec.validate(max_steps, checks, throw=throw)
    spec = spec.precompute()
    target = jnp.where(all_checks_pass(checks), jnp.asarray(target_loss, float), jnp.nan)

    def run_search(solver: Any) -> tuple[CriticalBatch, Array, Array]:
        search_inputs = convert_numbers_to_arrays((spec.replace(solver=solver), target, max_steps))
        all_batches = jnp.append(np.array([1, _NOISELESS_BATCH]), batches)
        return _build_result(
            search_inputs, batches, map_on_cores(_minimize_steps, search_inputs, all_batches)
        )

    result, min_loss, resolved = retry_study(run_search, spec.solver, lambda outputs: ~outputs[2])
    if throw and not is_traced(result):
        if not resolved:
            raise ValueError(
                "A run is not resolved before it reaches `target_loss`. Lower `momentum` or "
                f"`max_steps`, or pass a larger `solver`, such as {spec.solver.larger_example}."
            )
        if jnp.isnan(result.min_samples):
            raise ValueError(
                "At batch 1, the best run to `target_loss` is UNSUPPORTED."
                + spec.solver.search_suggestion
            )
        if jnp.isinf(result.min_steps):
            raise ValueError(
                f"`target_loss` is under the floor: no lr or batch gets below {min_loss:.4g} in "
                f"{max_steps:.3g} steps. Raise it, or give the problem more width or samples."
            )
        if result.min_samples == 0:
            raise ValueError("`target_loss` must be under the initial loss.")
    return flag_vanishing_gradient(result)


def _compute_log_steps_to_target(spec: RunSpec, target: Array, max_steps: Array) -> Array:
    """Return log(1 + steps) at which the test loss first reaches `target`.

    If it never does, return log(1 + `max_steps`) plus the minimum of log(loss / `target`). If it
    may do so at an UNSUPPORTED step, return inf.
    """
    max_log_steps = jnp.log1p(max_steps)
    log_steps = max_log_steps * np.linspace(0, 1, _GRID_SIZE)
    curve = spec.solve(jnp.expm1(log_steps))
    is_unsupported = curve.status == Status.UNSUPPORTED
    # The loss at an UNSUPPORTED step is taken to be above `target` if that at a later step is.
    loss = jnp.where(is_unsupported, 1e300, curve.test_loss)
    excess = jnp.log(loss + 1e-300) - jnp.log(target)
    # Any other NaN before the crossing counts as the end, and propagates to the result.
    has_ended = ~(excess > 0)
    after = jnp.argmax(has_ended)
    before = jnp.maximum(after - 1, 0)
    crosses = has_ended.any() & (after > 0)
    fraction = excess[before] / jnp.where(crosses, excess[before] - excess[after], 1.0)
    crossing = log_steps[before] + fraction * (log_steps[after] - log_steps[before])
    result = jnp.where(has_ended.any(), crossing, max_log_steps + excess[jnp.argmin(excess)])
    return jnp.where(is_unsupported[jnp.where(has_ended.any(), before, -1)], jnp.inf, result)


@eqx.filter_jit
def _minimize_steps(
    search_inputs: tuple[RunSpec, Array, Array], batch: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the optimal lr at `batch`, its log(1 + steps), and if it is resolved and supported."""
    spec, target, max_steps = search_inputs
    spec = spec.replace(batch=batch)
    limit = spec.compute_stable_lr()

    def objective(x: Array) -> Array:
        optimizer = replace_lr(spec.optimizer, limit * jax.nn.sigmoid(x))
        return _compute_log_steps_to_target(spec.replace(optimizer=optimizer), target, max_steps)

    best = minimize_scalar(objective, _MIN_LR_LOGIT, _MAX_LR_LOGIT, points=6, precision=0.01)
    return limit * jax.nn.sigmoid(best.point), best.value, best.resolved, ~best.borders_infinity


@eqx.filter_jit
def _build_result(
    search_inputs: tuple[RunSpec, Array, Array], batches: Array, optima: tuple[Array, ...]
) -> tuple[CriticalBatch, Array, Bool[Array, ""]]:
    """Build the result from `optima`, ordered as batch 1, `_NOISELESS_BATCH`, then `batches`."""
    (spec, target, max_steps), (lr, log_steps, resolved, supported) = search_inputs, optima
    if spec.solver.is_closure:
        # Without gradient noise a normalized update oscillates, which no static size resolves.
        supported = supported.at[1].set(supported[1] & resolved[1])
    log_overshoot = log_steps - jnp.log1p(max_steps)
    inputs = eqx.filter((spec, target, batches), eqx.is_inexact_array)
    is_known = resolved & supported
    steps = mask_failed_values(
        jnp.expm1(jnp.where(supported, log_steps, 0.0)),
        is_known & (log_overshoot <= 0),
        jnp.where(is_known, jnp.inf, jnp.nan),
        inputs,
    )
    lr = jnp.where(jnp.isfinite(steps), lr, jnp.nan)
    limit_index = jnp.where(supported[1], 1, jnp.argmin(jnp.where(is_known, log_steps, jnp.inf)))
    limit_batch = jnp.append(np.array([1, np.inf]), batches)[limit_index]
    result = CriticalBatch(
        *(steps[0] / steps[limit_index], steps[limit_index], steps[0], batches, steps[2:], lr[2:]),
        limit_batch if spec.solver.is_closure else None,
    )
    is_resolved = (resolved | ~supported).all() | jnp.isnan(target)
    return result, target * jnp.exp(log_overshoot[limit_index]), is_resolved

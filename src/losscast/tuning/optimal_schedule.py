"""The best learning rate of any shape, and the batch ramp with it."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._core.masking import stop_array_gradients
from .._core.printing import format_table
from .._core.result import AbstractResult
from .._core.solver import RunSpec
from .._core.steps import log_steps
from .._core.validation import (
    Scalar,
    all_checks_pass,
    as_real_array,
    as_static_size,
    check_positive,
    is_traced,
    require_flags,
    require_numbers,
)
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rates import Rate
from ..optimizers.rules import Optimizer
from ..optimizers.schedules import Schedule, rate_at, warmup_cosine, warmup_stable_decay
from .parameterization import get_lr, make_searched_optimizer, replace_lr
from .schedule_parameterization import FreeSchedule, IndexedSchedule, build_ramp_with_mean
from .search import (
    check_budget,
    compute_log_loss,
    convert_numbers_to_arrays,
    invert_log_loss,
    retry_study,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINES = ("constant", "cosine", "linear")
_START_COUNT = 5
# Bounds on log(lr / limit). At the stable limit itself the loss does not decrease.
_MIN_LOG_LR_FRACTION, _MAX_LOG_LR_FRACTION = -70.0, math.log(1 - 1e-3)
# The ramp's weights stay within a factor e^12 of their initial values, and the stable limit is
# tabulated at this many batch sizes.
_MAX_LOG_RAMP_WEIGHT, _TABULATED_BATCH_COUNT = 12.0, 40


class Baseline(NamedTuple):
    """A standard schedule with a tuned peak, and its final loss."""

    schedule: Schedule
    loss: Float[Array, ""]


class OptimalSchedule(AbstractResult):
    """What `optimal_schedule` returns. Optax runs `schedule`, which is `optimizer.lr`.

    `gains` are the relative reductions of the loss against the tuned `baselines`, by name.
    """

    optimizer: Optimizer
    batch: Rate | None
    loss: Float[Array, ""]
    baselines: dict[str, Baseline]
    converged: Bool[Array, ""]
    steps: Float[Array, ""]

    @property
    def schedule(self) -> FreeSchedule:
        return get_lr(self.optimizer)  # pyright: ignore[reportReturnType]

    @property
    def gains(self) -> dict[str, Array]:
        return {name: 1 - self.loss / each.loss for name, each in self.baselines.items()}

    def _is_single(self) -> bool:
        return np.ndim(self.loss) == 0

    def _describe(self) -> str:
        schedules = [*self.baselines.values(), Baseline(self.schedule, self.loss)]
        columns = {
            "schedule": [*self.baselines, "optimal"],
            "peak lr": [jax.vmap(each.schedule)(self.listed_steps()).max() for each in schedules],
            "test loss": [each.loss for each in schedules],
            "optimal saves": [*(f"{gain:.1%}" for gain in self.gains.values()), ""],
        }
        return format_table(columns) + ("" if self.converged else "\nThe search did not converge.")

    def listed_steps(self) -> np.ndarray:
        """Return integer steps that resolve the schedule: uniform, and denser at both ends."""
        last_step = max(float(self.steps) - 1, 0)
        uniform_steps = np.rint(np.linspace(0, last_step, 400))
        end_steps = [log_steps(last_step), np.floor(last_step) - log_steps(np.floor(last_step))]
        return np.unique(
            np.concatenate([uniform_steps, *end_steps, [np.ceil(self.schedule.warmup_steps)]])
        )

    def plot(self, ax: Any = None) -> "Figure":
        """Plot the schedule and the tuned baselines, and on second axes the batch, if it ramps."""
        from ..plotting.studies import plot_optimal_schedule

        self._require_single()
        return plot_optimal_schedule(self, ax)

    def columns(self) -> dict[str, Any]:
        """The lr, and the batch if there is one, at the `listed_steps`."""
        steps = self.listed_steps()
        columns = {"steps": steps, "lr": self.schedule(steps)}
        if self.batch is None:
            return columns
        return columns | {"batch": np.broadcast_to(rate_at(self.batch, steps), steps.shape)}

    def _get_variables(self) -> Variables:
        self._require_single()
        columns, losses = self.columns(), {"loss": self.loss, "converged": self.converged}
        for name, each in self.baselines.items():
            columns[f"{name}_lr"], losses[f"{name}_loss"] = (
                each.schedule(columns["steps"]),
                each.loss,
            )
        return assign_dimensions("steps", columns) | assign_dimensions("", losses)


def optimal_schedule(
    problem: Any,
    steps: Scalar,
    *,
    batch: Scalar | None = None,
    batch_fraction: Scalar | None = None,
    momentum: Scalar = 0,
    nesterov: bool = False,
    optimizer: Optimizer | None = None,
    ramp_batch: bool = False,
    warmup_steps: Scalar | None = None,
    max_lr: Scalar | None = None,
    knots: int = 24,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    max_evaluations: int = 400,
    throw: bool = True,
) -> OptimalSchedule:
    """The lr schedule with the lowest test loss after `steps`, under `tune`'s limit on the lr.

    Arguments:
        problem: any of `predict`'s, or a model with a differentiable `predict(optimizer, steps)`,
            such as a fit. A model's attributes `max_lr` and `warmup_steps` are the defaults here.
        batch, batch_fraction, solver, key, throw: as in `predict`. By default, batch 1.
        momentum, nesterov: those of `SGD`. They are not optimized.
        optimizer: in place of SGD, any with an `lr`, which is ignored. Its other rates are fixed.
        ramp_batch: whether to optimize the batch too. Its mean stays `batch`, and it is 1 or more.
        warmup_steps: a linear ramp from 0 that every schedule must start with.
        max_lr: a limit on the lr. Least squares has its own, and other problems need this.
        knots: the number of free values in the schedule.
        max_evaluations: of the loss, for each of the four searches.

    The losses can be differentiated once. The schedule's derivative is NaN.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> best = lc.optimal_schedule(problem, 20_000)
    >>> f"{best.loss:.2e}", f"{best.gains['cosine']:.0%}"
    ('2.89e-04', '9%')
    """
    optimizer = make_searched_optimizer(optimizer, momentum, nesterov)
    require_flags(ramp_batch=ramp_batch)
    if callable(batch):
        raise ValueError("`batch` must be one number here. Pass ramp_batch=True to shape it.")
    require_numbers(batch=batch, batch_fraction=batch_fraction)
    require_numbers(warmup_steps=warmup_steps, max_lr=max_lr)
    spec = make_run_spec(problem, optimizer, batch, batch_fraction, solver, key)
    if not spec.solver.has_batch:
        max_lr = getattr(problem, "max_lr", None) if max_lr is None else max_lr
        if warmup_steps is None:
            warmup_steps = getattr(problem, "warmup_steps", None)
    if max_lr is None and not spec.solver.has_stable_lr:
        raise ValueError("Only least squares has a known stable limit, so give `max_lr`.")
    if ramp_batch and (batch is None or (not is_traced(batch) and batch <= 1)):
        raise ValueError("`ramp_batch` keeps the mean of `batch`, so give one that is over 1.")
    knots = as_static_size(knots, "knots", minimum=4, maximum=256)
    warmup = as_real_array(0.0 if warmup_steps is None else warmup_steps, "warmup_steps")
    checks = [check_budget(steps, "steps"), check_budget(max_evaluations, "max_evaluations")]
    checks.append(((warmup >= 0) & (warmup < steps), "`warmup_steps` must be 0 to under `steps`."))
    checks += [] if max_lr is None else [check_positive(max_lr, "max_lr")]
    spec = spec.fill_default_batch().disable_diagnostics(steps)
    spec.validate(steps, checks, throw=throw)
    spec = spec.precompute()
    total_steps, warmup, evaluation_limit = (
        jnp.asarray(x, float) for x in (steps, warmup, max_evaluations)
    )
    lr_limit = jnp.where(all_checks_pass(checks), jnp.inf if max_lr is None else max_lr, jnp.nan)

    def run_search(solver: Any) -> tuple[OptimalSchedule, Array]:
        array_spec = convert_numbers_to_arrays(spec.replace(solver=solver))
        return _optimize_schedules(
            array_spec,
            total_steps,
            warmup,
            evaluation_limit,
            jnp.asarray(lr_limit, float),
            knots,
            ramp_batch,
        )

    result, _ = retry_study(run_search, spec.solver, lambda outputs: outputs[1])
    if throw and not is_traced(result.loss) and jnp.isnan(result.loss):
        raise ValueError(
            "No schedule has a loss that the solver resolves. Lower `momentum` or `steps`, or "
            "pass a larger `solver`." + spec.solver.search_suggestion
        )
    return result


def _make_lr_limit(spec: RunSpec, max_lr: Array, ramp: bool) -> Any:
    """Return a function that maps a batch size to the maximum lr."""
    if not spec.solver.has_stable_lr:
        return lambda _: max_lr

    def compute_limit(batch: Scalar | None) -> Array:
        return jnp.minimum(spec.replace(batch=batch).compute_stable_lr(), max_lr)

    if not ramp:
        constant_limit = compute_limit(spec.batch)
        return lambda _: constant_limit
    # 1 / limit is convex in 1 / batch, so linear interpolation underestimates the limit.
    mean_batch: Any = spec.batch
    exponents = np.linspace(0, 1, _TABULATED_BATCH_COUNT // 2, endpoint=False)
    batches = jnp.concatenate([mean_batch**exponents, mean_batch * 1e4**exponents])[::-1]
    inverses = 1 / jax.lax.map(compute_limit, batches)
    return lambda batch: 1 / jnp.interp(1 / batch, 1 / batches, inverses)


def _build_initial_hessian(knots: int) -> np.ndarray:
    """Return a Hessian that couples adjacent knots, so insensitive knots follow the others."""
    differences = np.diff(np.eye(knots), axis=0)
    return 2e-3 * np.eye(knots) + 4e-3 * differences.T @ differences


@eqx.filter_jit
def _optimize_schedules(
    spec: RunSpec,
    steps: Array,
    warmup: Array,
    max_evaluations: Array,
    max_lr: Array,
    knots: int,
    ramp: bool,
) -> tuple[OptimalSchedule, Array]:
    """Tune each baseline's peak (coordinate 0), then all the knots, in one compiled scan."""
    from .bfgs import minimize

    get_lr_limit, free_index = _make_lr_limit(spec, max_lr, ramp), len(BASELINES)
    times = FreeSchedule(jnp.ones(knots), warmup, steps).knots

    def build_baselines(peak: Array) -> tuple[Schedule, ...]:
        return (
            warmup_stable_decay(peak, warmup, 0.0, steps + 1),
            warmup_cosine(peak, warmup, steps),
            warmup_stable_decay(peak, warmup, steps - warmup, steps),
        )

    def decode_rates(point: Array, index: Any) -> tuple[IndexedSchedule, Rate | None]:
        batch = spec.batch
        if ramp:
            edges = jnp.where(index == free_index, times, 0.0)
            batch = build_ramp_with_mean(edges, jnp.exp(point[knots:]), batch, steps)
        values = jnp.exp(point[:knots]) * get_lr_limit(rate_at(batch, times))
        return IndexedSchedule(
            (*build_baselines(values[0]), FreeSchedule(values, warmup, steps)), index
        ), batch

    def optimize_schedule(baseline_optima: Array, index: Array) -> tuple[Array, Any]:
        def objective(point: Array) -> Array:
            lr, batch = decode_rates(point, index)
            optimizer = replace_lr(spec.optimizer, lr)
            return compute_log_loss(spec.replace(optimizer=optimizer, batch=batch), steps)

        # The optimal constant lr of a noisy problem can be as low as 1 / steps.
        constant_starts = -0.3 - jnp.log(steps + 10) * np.linspace(0, 0.95, _START_COUNT) ** 1.5
        post_warmup_times = jnp.maximum(times, warmup)
        shapes = jnp.stack(
            [jax.vmap(schedule)(post_warmup_times) for schedule in build_baselines(jnp.ones(()))]
        )
        baseline_starts = baseline_optima[:, None] + jnp.log(jnp.maximum(shapes, 1e-6))
        # When noise dominates, the optimal lr decays from the limit as a power of the step.
        power_decay_starts = (
            jnp.stack(
                [-jnp.log1p(times * jnp.exp(baseline_optima[2])), baseline_optima[2] + 0 * times]
            )
            - 0.3
        )
        power_decay_starts += jnp.log1p(-times / steps)[None] / 2
        starts = jnp.where(
            index == free_index,
            jnp.vstack([baseline_starts, power_decay_starts]),
            constant_starts[:, None],
        )
        is_optimized = (index == free_index) | (np.arange(knots * (1 + ramp)) == 0)
        is_lr = np.arange(is_optimized.size) < knots
        best = minimize(
            objective,
            jnp.pad(starts, ((0, 0), (0, knots * ramp))),
            jnp.where(
                is_optimized, np.where(is_lr, _MIN_LOG_LR_FRACTION, -_MAX_LOG_RAMP_WEIGHT), 0.0
            ),
            jnp.where(
                is_optimized, np.where(is_lr, _MAX_LOG_LR_FRACTION, _MAX_LOG_RAMP_WEIGHT), 0.0
            ),
            tolerance=spec.solver.search_tolerance,
            max_evaluations=max_evaluations,
            curvature=jnp.where(index == free_index, 1, 50)
            * np.kron(np.eye(1 + ramp), _build_initial_hessian(knots)),
        )
        return baseline_optima.at[index].set(stop_array_gradients(best.point[0]), mode="drop"), best

    _, best = jax.lax.scan(optimize_schedule, jnp.zeros(free_index), jnp.arange(free_index + 1))
    losses = invert_log_loss(best.value)
    lr, batch = decode_rates(best.point[free_index], free_index)
    baselines = {
        name: Baseline(decode_rates(best.point[i], i)[0].schedules[i], losses[i])
        for i, name in enumerate(BASELINES)
    }
    optimizer = replace_lr(spec.optimizer, lr.schedules[free_index])
    result = OptimalSchedule(
        optimizer, batch, losses[free_index], baselines, best.converged.all(), steps
    )
    return result, jnp.any(best.encountered_nan & ~best.converged)

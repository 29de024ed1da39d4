"""The best values of chosen hyperparameters, by gradient."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._core.curve import Curve, Status
from .._core.masking import stop_array_gradients
from .._core.printing import format_cell
from .._core.result import AbstractResult
from .._core.solver import RunSpec
from .._core.steps import log_steps
from .._core.validation import (
    Scalar,
    all_checks_pass,
    check_at_least_one,
    check_positive,
    is_traced,
    raise_on_failed_check,
    require_flags,
    require_numbers,
)
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rates import Rate, has_untabulated_callable
from ..optimizers.selection import OPTAX_SUGGESTION
from ..problems.decomposition import AbstractInstance
from .parameter_names import get_parameters, parse_names, replace_parameters, select_names
from .parameterization import (
    ParameterTransform,
    compute_step_cost,
    get_lr,
    get_top_eigenvalue,
    make_parameter_transform,
    replace_lr,
)
from .schedule_parameterization import compute_peak, replace_peak, stretch_schedules, tabulate_rates
from .search import (
    check_budget,
    compute_log_loss,
    convert_numbers_to_arrays,
    invert_log_loss,
    retry_study,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Bounds on logit(lr / limit). In this coordinate the lr can approach its limit but not exceed it.
_MIN_LR_LOGIT, _MAX_LR_LOGIT = -70.0, 16.0
_INITIAL_LR_GRID = np.linspace(0, 1, 5) ** 1.5
_ADAPTIVE_START_COUNT = 9
# Without a known stable limit, the lr is bounded by this factor over the top eigenvalue.
_MAX_LR_FACTOR = 1e4
# The distance between the starts of a coordinate, if the lr is not tuned.
_START_SPACINGS = {"momentum": -1.0, "b1": -1.0, "b2": -1.0, "batch": 2.0, "eps": 4.0}
# A weight decay of 0 starts where it shrinks the weights by this fraction over the run.
_INITIAL_SHRINKAGE = 0.1


class Tuned(AbstractResult):
    """What `tune` returns: `predict`'s arguments at their best, and the test `loss` there.

    `values` has the tuned parameters by name. `evaluations` counts evaluations of the loss.
    """

    problem: Any
    optimizer: Any
    steps: Float[Array, ""]
    batch: Rate | None
    batch_fraction: Rate | None
    loss: Float[Array, ""]
    values: dict[str, Array]
    converged: Bool[Array, ""]
    evaluations: Int[Array, ""]

    def curve(self, steps: Any = None, *, solver: Any = None, throw: bool = True) -> Curve:
        """The tuned run's curve, by default up to its last step. `throw` is as in `predict`."""
        require_flags(throw=throw)
        if steps is None:
            uniform_steps = np.rint(np.linspace(0, float(self.steps), 50))
            steps = np.sort(np.concatenate([log_steps(float(self.steps)), uniform_steps]))
        rates = self.optimizer, self.batch, self.batch_fraction
        return make_run_spec(self.problem, *rates, solver, None).solve(steps, throw=throw)

    def plot(self, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """The tuned run's curve. `style` goes to Matplotlib."""
        self._require_single()
        return self.curve(throw=False).plot(ax, **{"label": self._format_values()} | style)

    def _is_single(self) -> bool:
        return np.ndim(self.loss) == 0

    def _format_values(self) -> str:
        return ", ".join(
            f"{name} {format_cell(value, name)}" for name, value in self.values.items()
        )

    def _describe(self) -> str:
        outcome = "converged" if self.converged else "did not converge"
        return (
            f"{self._format_values()}: test loss {self.loss:.4e} after {self.steps:.6g} steps "
            f"({outcome} in {self.evaluations} evaluations)"
        )

    def columns(self) -> dict[str, Array]:
        """The tuned parameters, with the steps, the loss and whether the search converged."""
        return {"steps": self.steps, **self.values, "loss": self.loss, "converged": self.converged}

    def _get_variables(self) -> Variables:
        return assign_dimensions("", self.columns())


def tune(
    problem: Any,
    optimizer: Any,
    steps: Scalar | None = None,
    *,
    samples: Scalar | None = None,
    flops: Scalar | None = None,
    over: str | Iterable[str] = "lr",
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    max_lr: Scalar | None = None,
    max_batch: Scalar | None = None,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    max_evaluations: int = 200,
    throw: bool = True,
) -> Tuned:
    """The values of the parameters in `over` that minimize the final test loss for a budget.

    The search starts at the given values, which may be unstable. Least squares keeps the lr under
    `max_stable_lr`, or for Adam, sign SGD and Lion, under an lr that overshoots in one update.

    Arguments:
        steps, samples, flops: the budget, in one of these units. Samples are steps times batch,
            and flops are samples times weights. Write a schedule for the steps that the starting
            batch and width afford: it is stretched as they change.
        over: names as in `sensitivities`, such as "momentum", "b2", "batch", "ridge", "width" or
            "warmup_steps". "lr" scales a whole schedule, and reports its peak.
        max_lr, max_batch: further limits on the search.
        max_evaluations: of the loss and its gradient.
        batch, batch_fraction, solver, key, throw: as in `predict`.

    `loss` can be differentiated once. The derivatives of the tuned values are NaN.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> best = lc.tune(problem, lc.SGD(lr=5.0), 20_000)
    >>> f"{best.optimizer.lr:.4f}", f"{best.loss:.3e}", bool(best.converged)
    ('0.1261', '3.929e-04', True)
    """
    budgets = {"steps": steps, "samples": samples, "flops": flops}
    budgets = {unit: budget for unit, budget in budgets.items() if budget is not None}
    if len(budgets) != 1:
        raise ValueError("Give one budget: `steps`, `samples` or `flops`.")
    ((unit, budget),) = budgets.items()
    require_parameter_tree(optimizer)
    spec = make_run_spec(
        problem, optimizer, batch, batch_fraction, solver, key
    ).fill_default_batch()
    if not spec.solver.has_batch and unit != "steps":
        raise ValueError("A fitted model has no batch size, so give the budget in `steps`.")
    require_numbers(max_lr=max_lr, max_batch=max_batch)
    checks = [check_budget(budget, unit), check_budget(max_evaluations, "max_evaluations")]
    checks += [] if max_lr is None else [check_positive(max_lr, "max_lr")]
    checks += [] if max_batch is None else [check_at_least_one(max_batch, "max_batch")]
    spec.validate(1.0, checks, throw=throw)
    initial_steps = budget / compute_step_cost(spec, unit)
    if throw:
        raise_on_failed_check(
            [(initial_steps >= 1, f"`{unit}` must cover at least one step at this `batch`.")]
        )

    rates = tabulate_rates((optimizer, spec.batch, spec.batch_fraction), initial_steps)
    spec = spec.replace(optimizer=rates[0], batch=rates[1], batch_fraction=rates[2])
    names = select_tuned_names(spec, over)
    varies_steps = unit != "steps" and bool(
        {"batch", "batch_fraction", "width", "dim"} & set(names)
    )
    if has_untabulated_callable(rates) and varies_steps:
        raise ValueError(f"An arbitrary callable cannot be rescaled to `{unit}`. Use lc.schedules.")
    if not spec.solver.has_batch:
        max_lr = getattr(problem, "max_lr", None) if max_lr is None else max_lr
        if max_lr is None and "lr" in names:
            raise ValueError("This model states no limit on the lr, so give `max_lr`.")
    spec = spec.disable_diagnostics(initial_steps * (4 if varies_steps else 1))
    spec.validate(initial_steps, throw=throw)
    # A tabulated callable has one entry per step, so the step count must be static.
    fixed_steps = float(initial_steps) if has_untabulated_callable(rates) else None
    budget = jnp.where(all_checks_pass(checks), jnp.asarray(budget, float), jnp.nan)
    spec = spec.precompute(varies_noise=bool({"batch_fraction", "temperature"} & set(names)))

    def run_search(solver: Any) -> tuple[Tuned, Array]:
        # The search backs off from an unresolved curve, and `retry_study` refines it as a whole.
        inputs = (
            spec.replace(solver=solver, retry_enabled=False),
            max_lr,
            max_batch,
            max_evaluations,
        )
        arrays: tuple[Any, Any, Any, Any] = convert_numbers_to_arrays(inputs)
        search = _Search(*arrays, budget, unit, names, varies_steps, fixed_steps)
        if solver.compiles_in_stages and not is_traced(search):
            return search.run(on_host=True)
        return eqx.filter_jit(_Search.run)(search, on_host=False)

    result, _ = retry_study(run_search, spec.solver, lambda outputs: outputs[1])
    if throw and not is_traced(result.loss) and not jnp.isfinite(result.loss):
        raise ValueError(
            "No start has a finite loss that the solver resolves. Add lr to `over`, lower the "
            "other rates of `optimizer`, or pass a larger `solver`." + spec.solver.search_suggestion
        )
    if isinstance(problem, AbstractInstance):
        ridge = result.problem.ridge if "ridge" in names else problem.ridge
        return dataclasses.replace(result, problem=problem.replace_ridge(ridge))
    # Return an untuned problem as given: it may hold data, and sizes that must stay Python numbers.
    tuned_in_problem = set(names) & get_parameters(spec.replace(optimizer=None)).keys()
    if not tuned_in_problem - {"batch", "batch_fraction"} and not is_traced(result.loss):
        return dataclasses.replace(result, problem=problem)
    return result


def require_parameter_tree(optimizer: Any) -> None:
    if not isinstance(optimizer, eqx.Module):
        raise ValueError(
            f"`optimizer` must be a pytree of parameters, like lc.SGD(0.1); got {optimizer!r:.60}. "
            f"{OPTAX_SUGGESTION} For its derivatives, take finite differences with one `key`."
        )


def select_tuned_names(spec: RunSpec, over: str | Iterable[str]) -> tuple[str, ...]:
    names = [name for name, value in get_parameters(spec).items() if np.ndim(value) == 0]
    names = [name for name in names if name not in ("lr", "lr.peak")]
    # Around an Optax optimizer, Langevin's own `lr` is not the lr of the updates.
    if get_lr(spec.optimizer) is not None:
        names.insert(0, "lr")
    return tuple(
        select_names(["lr" if x in ("peak", "lr.peak") else x for x in parse_names(over)], names)
    )


def _compute_lr_limit(spec: RunSpec, steps: Scalar, max_lr: Array | None) -> Array:
    """Return the upper limit on the lr, which is parameterized as a fraction of it."""
    if not spec.solver.has_batch:
        return max_lr  # pyright: ignore[reportReturnType]
    if spec.solver.has_stable_lr:
        limit = spec.compute_stable_lr(jnp.maximum(steps - 1, 0))
    else:
        limit = _MAX_LR_FACTOR / get_top_eigenvalue(spec.problem)
    return limit if max_lr is None else jnp.minimum(limit, max_lr)


def _get_lr_starts(spec: RunSpec, steps: Array, max_lr: Array | None) -> Array:
    """Return initial lr coordinates, from near the limit down to a negligible lr."""
    if not spec.solver.can_diverge:
        # An interval of rates may be UNSUPPORTED, and the descent cannot cross it.
        return -(jnp.log(steps) + 1) * np.linspace(0, 1, _ADAPTIVE_START_COUNT)
    if spec.solver.has_stable_lr or not spec.solver.has_batch:
        return 0.5 - (jnp.log(steps) + 2) * _INITIAL_LR_GRID
    initial_lr = compute_peak(get_lr(spec.optimizer), steps)
    rates = jnp.append(np.array([3.0, 0.3, 0.03]) / get_top_eigenvalue(spec.problem), initial_lr)
    return jax.scipy.special.logit(
        jnp.clip(rates / _compute_lr_limit(spec, steps, max_lr), 1e-12, 0.9)
    )


def _get_starts(transforms: dict[str, ParameterTransform], lr_starts: Array | None) -> Array:
    """Return the given values, and alternatives in case those diverge or lie on a plateau."""
    count = len(_INITIAL_LR_GRID) if lr_starts is None else lr_starts.size
    columns = []
    for name, transform in transforms.items():
        if name == "lr":
            columns.append(lr_starts)
        elif name.startswith("momentum_lr") and name.rpartition(".")[2] in ("momentum_lr", "peak"):
            columns.append(transform.start - 3.0 * np.arange(count))
        elif lr_starts is None and name in _START_SPACINGS:
            columns.append(transform.start + _START_SPACINGS[name] * np.arange(count))
        else:
            columns.append(jnp.full(count, transform.start))
    return jnp.stack(columns, axis=1)


class _Search(eqx.Module):
    """The objective of `tune`, as a function of the transformed parameters in `names`."""

    spec: RunSpec
    max_lr: Array | None
    max_batch: Array | None
    max_evaluations: Array
    budget: Array
    unit: str = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    varies_steps: bool = eqx.field(static=True)
    fixed_steps: float | None = eqx.field(static=True)

    @property
    def initial_steps(self) -> Array:
        return self.budget / compute_step_cost(self.spec, self.unit)

    def build_transforms(self) -> dict[str, ParameterTransform]:
        parameters, transforms = get_parameters(self.spec), {}
        if "lr" in self.names:
            bounds = _MIN_LR_LOGIT, _MAX_LR_LOGIT
            transforms["lr"] = ParameterTransform(jax.nn.sigmoid, jnp.zeros(()), *bounds)
        for name in (name for name in self.names if name != "lr"):
            minimum, maximum = None, self.max_batch if name == "batch" else None
            if self.varies_steps and name in ("batch", "batch_fraction"):
                # This batch spends the whole budget in one step.
                largest = parameters[name] * self.initial_steps
                maximum = largest if maximum is None else jnp.minimum(maximum, largest)
                if self.spec.solver.max_steps is not None:
                    minimum = largest / self.spec.solver.max_steps * (1 + 1e-9)
            value = parameters[name]
            if name == "weight_decay" and not self.spec.solver.can_diverge:
                lr = self.spec.compute_reference_lr(self.initial_steps)
                value = jnp.where(value > 0, value, _INITIAL_SHRINKAGE / (lr * self.initial_steps))
            transforms[name] = make_parameter_transform(
                name, value, self.initial_steps, minimum, maximum
            )
        return transforms

    @eqx.filter_jit
    def get_starts_and_bounds(self) -> tuple[Array, Array, Array]:
        transforms, lr_starts = self.build_transforms(), None
        if "lr" in self.names:
            lr_starts = _get_lr_starts(self.spec, self.initial_steps, self.max_lr)
        lower, upper = (jnp.array([x[i] for x in transforms.values()], float) for i in (2, 3))
        return _get_starts(transforms, lr_starts), lower, upper

    @eqx.filter_jit
    def decode_point(self, point: Array) -> tuple[RunSpec, Any, dict[str, Array]]:
        transforms = self.build_transforms()
        values = {
            name: transforms[name].value(x) for name, x in zip(transforms, point, strict=True)
        }
        other_names = values.keys() - {"lr"}
        spec = replace_parameters(self.spec, {name: values[name] for name in other_names})
        steps = self.fixed_steps or self.budget / compute_step_cost(spec, self.unit)
        if self.varies_steps:
            factor = steps / self.initial_steps
            spec = spec.replace(optimizer=stretch_schedules(spec.optimizer, factor))
            values |= {name: x for name, x in get_parameters(spec).items() if name in other_names}
        if "lr" in values:
            peak = values["lr"] = values["lr"] * _compute_lr_limit(spec, steps, self.max_lr)
            lr = replace_peak(get_lr(spec.optimizer), peak, steps)
            spec = spec.replace(optimizer=replace_lr(spec.optimizer, lr))
        return spec, steps, values

    def compute_objective(self, point: Array) -> Array:
        return compute_log_loss(*self.decode_point(point)[:2])

    def run(self, *, on_host: bool) -> tuple[Tuned, Array]:
        """Return the result, and whether an unresolved curve kept the search from converging."""
        from .bfgs import minimize, minimize_on_host

        best = (minimize_on_host if on_host else minimize)(
            self.compute_objective,
            *self.get_starts_and_bounds(),
            tolerance=self.spec.solver.search_tolerance,
            max_evaluations=self.max_evaluations,
            curvature=jnp.asarray(0.2 * np.eye(len(self.names))),
        )
        spec, steps, values = self.decode_point(best.point)
        result = Tuned(
            problem=spec.problem,
            optimizer=spec.optimizer,
            steps=jnp.asarray(steps, float),
            batch=spec.batch,
            batch_fraction=spec.batch_fraction,
            loss=invert_log_loss(best.value),
            values=values,
            converged=best.converged,
            evaluations=best.evaluations,
        )
        is_valid = ~jnp.isnan(stop_array_gradients(self.budget))
        needs_refinement = best.encountered_nan & ~best.converged & is_valid
        if on_host and self.spec.solver.is_closure and needs_refinement:
            # A larger solver does not change an UNSUPPORTED status.
            needs_refinement &= not self.borders_unsupported_run(best.point)
        return result, needs_refinement

    def borders_unsupported_run(self, point: Array) -> bool:
        runs = (self.decode_point(point + offset)[:2] for offset in (-0.1, 0.1))
        return any(spec.solve(steps).status == Status.UNSUPPORTED for spec, steps in runs)

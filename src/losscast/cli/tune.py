"""`losscast tune`: the best hyperparameters, or the best schedule of any shape."""

import enum
from typing import Annotated, Any

import typer

from .._core.validation import check_positive, raise_on_failed_check
from .._predict import make_run_spec
from ..tuning.optimal_schedule import optimal_schedule
from ..tuning.parameterization import count_weights
from ..tuning.tune import tune as search
from . import options, schedule as shapes
from .files import OutputFiles
from .optimizer import OptimizerOptions
from .options import TRAINING, make_option
from .output import format_title
from .problem import ProblemOptions

_BUDGET, _SEARCH = "Budget (one of these)", "Search"
Shape = enum.StrEnum("Shape", [*(shape.value for shape in shapes.Shape), "optimal"])
# The search starts from its own lr grid, so this value only defines a schedule's shape.
_PLACEHOLDER_LR = 0.1


def tune(
    *,
    problem_options: ProblemOptions,
    steps: Annotated[float | None, make_option(_BUDGET, "Updates.", show_default="1e6")] = None,
    sample_budget: Annotated[float | None, make_option(_BUDGET, "Steps times batch.")] = None,
    flops: Annotated[float | None, make_option(_BUDGET, "Steps times batch times weights.")] = None,
    over: Annotated[
        str,
        make_option(_SEARCH, "What to tune, such as lr,momentum,batch or lr,b2 or warmup_steps."),
    ] = "lr",
    schedule: Annotated[
        Shape, make_option(_SEARCH, "The lr's shape. optimal searches all shapes.")  # pyright: ignore[reportInvalidTypeForm]
    ] = "constant",
    warmup_steps: shapes.WarmupSteps = None,
    lr: Annotated[
        float | None, make_option(TRAINING, "The learning rate, if it is not tuned.")
    ] = None,
    batch: options.Batch = 1.0,
    rule: OptimizerOptions,
    files: OutputFiles,
) -> None:
    """Find the lr, and more, that gives the lowest final test loss for a budget.

    Example: losscast tune --alpha 0.7 --beta 0.7 --width 1600 --steps 2e4 --schedule optimal
    """
    names = [name.strip().replace("-", "_") for name in over.split(",") if name.strip()]
    problem, settings = problem_options.build_problem()
    raise_on_failed_check([] if lr is None else [check_positive(lr, "lr")])
    # Reject invalid values before the search compiles.
    peak = _PLACEHOLDER_LR if lr is None else lr
    make_run_spec(problem, rule.build_optimizer(peak), batch).validate(1, throw=True)
    costs = {"steps": 1, "sample_budget": batch, "flops": batch * count_weights(problem)}
    budgets = {"steps": steps, "sample_budget": sample_budget, "flops": flops}
    budgets = {name: size for name, size in budgets.items() if size is not None} or {"steps": 1e6}
    if len(budgets) > 1:
        raise ValueError("Give one budget: `steps`, `sample_budget` or `flops`.")
    ((unit, budget),) = budgets.items()
    step_count = budget / costs[unit]
    if not 1 <= step_count <= 1e30:
        raise ValueError(f"`{unit}` must allow between 1 and 1e30 steps.")
    if unit == "steps":
        options.require_steps(step_count)
    options.require_momentum(rule.momentum or "momentum" in names, rule.nesterov)
    if lr is None and "lr" not in names:
        raise ValueError("Give `lr`, or add lr to `over`.")
    settings |= {**budgets, **rule.get_settings(), "batch": batch}
    settings |= {"momentum": rule.momentum or None, "schedule": schedule}
    title = format_title({name: value for name, value in settings.items() if name not in names})

    if schedule == "optimal":
        if not {"lr"} <= set(names) <= {"lr", "batch"}:
            raise ValueError("With --schedule optimal, `over` must be lr or lr,batch.")
        if "batch" in names and batch <= 1:
            raise ValueError("A batch ramp keeps the mean of `batch`, so give one that is over 1.")
        optimum = optimal_schedule(
            problem,
            step_count,
            batch=batch,
            optimizer=rule.build_optimizer(peak),
            warmup_steps=warmup_steps,
            ramp_batch="batch" in names,
        )
        typer.echo(f"{title}\n{optimum}")
        files.save(title, optimum.columns(), optimum.plot)
        return
    rate = shapes.build_schedule(
        shapes.Shape(schedule), peak, step_count, warmup_steps=warmup_steps
    )
    optimizer = rule.build_optimizer(rate)
    budget_argument: dict[str, Any] = {"samples" if unit == "sample_budget" else unit: budget}
    best = search(problem, optimizer, **budget_argument, over=names, batch=batch)
    typer.echo(f"{title}\n{best}")
    files.save(title, best.columns(), best.plot)

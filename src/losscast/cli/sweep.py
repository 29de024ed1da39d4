"""`losscast sweep`: `predict` over a grid of its options."""

import math
import os
import random
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import equinox as eqx
import jax
import numpy as np
import typer

from .._core.curve import Status
from .._core.printing import format_table
from .._core.validation import check_nonnegative, raise_on_failed_check
from .._predict import make_run_spec, predict
from ..simulation.simulate import simulate
from ..sweeps.sweep import sweep as run_sweep
from .files import require_writable
from .groups import call_with_options
from .optimizer import RULE_OPTIONS
from .problem import ProblemOptions
from .runtime import print_message
from .schedule import SHAPE_OPTIONS, Shape
from .sweep_config import DEFAULTS, SweepConfig, read_config
from .training import TrainingOptions, make_step_grid

_SUMMARY_ROW_COUNT, _VALIDATION_ATTEMPTS = 10, 200


def sweep(
    file: Annotated[Path, typer.Argument(help="A TOML file: see the manual's page on sweeps.")],
    *,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Share the work among the tasks of srun.")
    ] = False,
) -> None:
    """Predict a grid of curves, on all devices, into a store that a rerun completes.

    The keys of the file's tables `fixed` and `grid` are the options of predict.
    """
    config = read_config(file)
    require_writable(config.out, "`out`", (".csv",))
    if slurm:
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise ValueError("`slurm` needs srun to start this command.")
        jax.distributed.initialize(cluster_detection_method="slurm")
    compute_curves = _make_sweep_function(config)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        runs = run_sweep(compute_curves, config.grid, store=config.store, chunk=config.chunk)
    is_primary_host = jax.process_index() == 0
    if slurm:
        jax.distributed.shutdown()
    reasons = "".join(
        f" {warning.message}" for warning in caught_warnings if warning.category is UserWarning
    )
    if not is_primary_host:
        return
    _print_summary(runs, config)
    print_message(f"Saved {config.store}.{reasons}")
    if config.out is not None:
        _save_rows(runs, config.out)


def _make_sweep_function(config: SweepConfig) -> Callable[..., dict[str, Any]]:
    """Return the function to sweep. Its arguments may be traced."""
    given = DEFAULTS | config.fixed
    data = None
    if given["data"] is not None:
        # Read and diagonalized once. A point can change only its ridge.
        first = {name: values[0] for name, values in config.grid.items()}
        data = call_with_options(ProblemOptions, given | first | {"ridge": 0}).build_problem()[0]
    shapes = config.grid.get("schedule", ())
    shape_options = {name for shape in shapes for name in SHAPE_OPTIONS[shape]}
    rule_options = {name for rule in config.get_values("optimizer") for name in RULE_OPTIONS[rule]}
    # One choice for all points, so that they share their steps.
    decays = any(shape != Shape.constant for shape in config.get_values("schedule"))

    def build_point(point: dict[str, Any]) -> tuple[Any, TrainingOptions, dict[str, Any]]:
        values = given | point
        # In a grid of schedules, unset the options that this point's shape does not accept.
        values |= dict.fromkeys(shape_options - {*SHAPE_OPTIONS[values["schedule"]]})
        # Likewise in a grid of optimizers.
        values |= {x: DEFAULTS[x] for x in rule_options - {*RULE_OPTIONS[values["optimizer"]]}}
        if data is None:
            problem = call_with_options(ProblemOptions, values).build_power_law()
        else:
            problem = eqx.tree_at(lambda data: data.ridge, data, values["ridge"])
        return problem, call_with_options(TrainingOptions, values), values

    def require_any_valid() -> None:
        """Raise if no sampled point is valid: the sweep would compile, and store only NaN."""
        errors, rng = [], random.Random(0)
        for _ in range(_VALIDATION_ATTEMPTS):
            try:
                point = {name: rng.choice(axis) for name, axis in config.grid.items()}
                problem, training, values = build_point(point)
                raise_on_failed_check([check_nonnegative(values["lr_share"], "lr_share")])
                optimizer = training.build_scheduled_optimizer(
                    1.0 if training.lr is None else training.lr
                )
                spec = make_run_spec(problem, optimizer, **training.batch_arguments)
                return spec.validate(training.steps, throw=True)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def compute_curves(**point: Any) -> dict[str, Any]:
        problem, training, values = build_point(point)
        outputs, lr = {}, training.lr
        if lr is None:
            constant = training.rule.build_optimizer(1.0)
            spec = make_run_spec(problem, constant, **training.batch_arguments)
            lr_share = (values if spec.solver.can_diverge else DEFAULTS)["lr_share"]
            lr = outputs["lr"] = lr_share * spec.compute_reference_lr(training.steps)
        arguments = (
            problem,
            training.build_scheduled_optimizer(lr),
            make_step_grid(training.steps, config.points, decays=decays)[0],
        )
        theory = outputs[""] = predict(*arguments, **training.batch_arguments)
        outputs["final"] = {"test_loss": theory.test_loss[-1], "status": theory.status[-1]}
        if config.simulate:
            key = jax.random.key(values["seed"])
            outputs["simulated"] = simulate(
                *arguments,
                **training.batch_arguments,
                key=key,
                runs=config.runs,
                dtype=config.dtype,
            )
        return outputs

    require_any_valid()
    return compute_curves


def _print_summary(runs: Any, config: SweepConfig) -> None:
    shape, status = runs.final_status.shape, runs.final_status.values
    counts = [f"{count:,} {kind.name}" for kind in Status if (count := (status == kind).sum())]
    typer.echo(f"{math.prod(shape):,} points: {', '.join(counts)}. The lowest final losses:")
    best_indices = np.argsort(runs.final_test_loss.values, axis=None)[:_SUMMARY_ROW_COUNT]
    indices = np.unravel_index(best_indices, shape)
    columns = {name: runs[name].values[i] for name, i in zip(config.grid, indices, strict=True)}
    if "lr" in runs.data_vars:
        columns["lr"] = runs.lr.values[indices]
    final_columns = {"test_loss": runs.final_test_loss.values[indices], "status": status[indices]}
    typer.echo(format_table(columns | final_columns))


def _save_rows(runs: Any, path: Path) -> None:
    import pandas as pd

    # With `steps` as an axis, each curve has steps of its own, and the short ones are padded.
    steps = runs.get("value_steps", runs.steps)
    fields = [name for name in runs.data_vars if not name.startswith("final_")]
    rows = {name: runs[name].broadcast_like(runs.test_loss) for name in runs.final_status.dims}
    step = "step" if "steps" in rows else "steps"
    rows[step] = steps.broadcast_like(runs.test_loss)
    shape = runs.test_loss.shape
    for name in fields:
        rows[name] = np.broadcast_to(runs[name].values.reshape(*shape[:-1], -1), shape)
    frame = pd.DataFrame({name: np.ravel(values) for name, values in rows.items()})
    frame.dropna(subset=step).to_csv(path, index=False, lineterminator="\n")
    print_message(f"Saved {path}")

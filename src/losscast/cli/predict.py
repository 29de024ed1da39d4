"""`losscast predict`: the loss curve of least squares."""

import math
from typing import Annotated, Any

import jax
import numpy as np
import typer

from .._core.curve import Curve, Status
from .._core.printing import format_number
from ..problems.dataset import Dataset
from ..problems.least_squares import LeastSquares
from ..simulation.simulate import simulate as run_sgd
from . import options
from .compilation import disable_xla_optimization
from .figure import draw_losses
from .files import OutputFiles
from .options import OUTPUT, SIMULATION, Number, make_option
from .output import (
    format_title,
    merge_columns,
    print_divergence,
    print_table,
    print_unsupported_steps,
    suggest_simulation,
)
from .problem import ProblemOptions
from .runtime import print_message
from .training import TrainingOptions

# Weight updates that a simulation makes by default, over all its runs: some ten seconds' worth.
_MAX_WEIGHT_UPDATES = 2e9


def predict(
    *,
    problem_options: ProblemOptions,
    training: TrainingOptions,
    simulate: options.Simulate = False,
    runs: options.Runs = 8,
    simulate_steps: Annotated[
        Number,
        make_option(SIMULATION, "Stop real SGD here.", show_default="some ten seconds' worth"),
    ] = None,
    seed: options.Seed = 0,
    points: Annotated[
        int, make_option(OUTPUT, "Steps in the saved curve.", min=2, max=10**5)
    ] = 100,
    files: OutputFiles,
) -> None:
    """Predict the loss curve of SGD or Adam on power-law random features, or on your own arrays.

    Example: losscast predict --alpha 0.7 --beta 0.7 --width 1600 --steps 1e9
    """
    if simulate_steps is not None and not simulate_steps >= 0:
        raise ValueError("`simulate_steps` must be 0 or more.")
    simulate = simulate or simulate_steps is not None
    if problem_options.data is None and not simulate:
        disable_xla_optimization()
    problem, settings = problem_options.build_problem()
    optimizer, training_settings = training.build_optimizer(problem)
    batch_arguments, (grid, printed_steps) = training.batch_arguments, training.make_grid(points)
    theory = training.solve_curve(problem, optimizer, grid)
    simulated = None
    if simulate:
        last_step = (
            _limit_simulation_steps(problem, batch_arguments, runs)
            if simulate_steps is None
            else simulate_steps
        )
        key = jax.random.key(seed)
        try:
            simulated = run_sgd(
                problem,
                optimizer,
                grid[grid <= last_step],
                **batch_arguments,
                key=key,
                runs=runs,
                progress=True,
            )
        except ValueError as error:
            raise ValueError(f"The theory works here, but `simulate` cannot. {error}") from None

    columns, title = merge_columns(theory, simulated), format_title(settings | training_settings)
    names = ["steps", "train_loss", "test_loss", "uncertainty", "status", "simulated_train_loss"]
    names += ["simulated_test_loss", "simulated_uncertainty"]
    if problem_options.data is None and problem_options.samples is None:
        names = [name for name in names if "train" not in name]
    typer.echo(title)
    print_table(columns, names, np.isin(grid, printed_steps))
    _print_warnings(theory, simulated)
    print_unsupported_steps(theory, "The closure", suggest_simulation(is_simulated=simulate))
    is_random_instance = problem_options.width is not None or problem_options.samples is not None
    label_suffix = (
        f", mean of {runs} runs{' on separate draws' if is_random_instance else ''}"
        if runs > 1
        else ""
    )
    label = f"real {type(optimizer).__name__}{label_suffix}"
    files.save(title, columns, lambda: draw_losses(theory, simulated, label))


def _limit_simulation_steps(
    problem: LeastSquares | Dataset, batch_arguments: dict[str, Any], runs: int
) -> float:
    """Return the largest power of ten of steps whose cost is within `_MAX_WEIGHT_UPDATES`."""
    if isinstance(problem, Dataset):
        samples, step_cost = len(problem.x), problem.diagonalized.correlation.size
    else:
        samples, step_cost = problem.samples, problem.width or problem.spectrum.dim
    if samples is not None:
        # A stored row costs far less than a drawn one.
        step_cost *= max((batch_arguments["batch"] or samples) / 8, 1)
    return 10.0 ** math.floor(
        math.log10(max(_MAX_WEIGHT_UPDATES / (runs * max(step_cost, 100)), 10))
    )


def _print_warnings(theory: Curve, simulated: Curve | None) -> None:
    """Print notes on divergence, an early minimum of the test loss, and a truncated simulation."""
    print_divergence(theory, simulated)
    steps, losses = np.asarray(theory.steps), np.asarray(theory.test_loss)
    best_index = losses.argmin()
    if (np.asarray(theory.status) == Status.OK).all() and losses[best_index] < 0.99 * losses[-1]:
        print_message(
            f"The test loss is lowest, {losses[best_index]:.4e}, "
            f"near step {format_number(steps[best_index])}."
        )
    if simulated is not None and simulated.steps.size < steps.size:
        step = format_number(steps[simulated.steps.size - 1])
        print_message(
            f"Real SGD makes every update, so it stopped at step {step}: see --simulate-steps."
        )

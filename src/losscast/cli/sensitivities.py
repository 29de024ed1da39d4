"""`losscast sensitivities`: the loss's logarithmic derivatives along a run."""

import numpy as np
import typer

from ..tuning.sensitivities import sensitivities as differentiate
from .compilation import disable_xla_optimization
from .files import OutputFiles
from .output import format_title, print_unsupported_steps
from .problem import ProblemOptions
from .runtime import print_message
from .training import TrainingOptions


def sensitivities(
    problem_options: ProblemOptions, training: TrainingOptions, files: OutputFiles
) -> None:
    """Show d log loss / d log x along a run, for every number x that describes it.

    Example: losscast sensitivities --alpha 0.7 --beta 0.7 --width 1600 --steps 1e6
    """
    if problem_options.data is None:
        disable_xla_optimization()
    problem, settings = problem_options.build_problem()
    optimizer, training_settings = training.build_optimizer(problem)
    grid, printed_steps = training.make_grid()
    curve = training.solve_curve(problem, optimizer, grid) if training.rule.is_adaptive else None
    result = differentiate(
        problem, optimizer, grid, **training.batch_arguments, throw=curve is None
    )

    title = format_title(settings | training_settings)
    typer.echo(f"{title}\n{result.at(np.isin(grid, printed_steps))}")
    if curve is not None:
        print_unsupported_steps(curve, "The closure", "Use losscast predict --simulate.")
    if result.loss[-1] > result.loss[0]:
        print_message("The loss ends higher than it starts. Lower --lr.")
    files.save(title, result.columns(), result.plot)

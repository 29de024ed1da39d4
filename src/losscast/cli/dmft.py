"""`losscast dmft`: many passes over a teacher's labels, with any loss."""

import enum
from pathlib import Path
from typing import Annotated, Any, cast

import jax
import numpy as np
import typer

from .._predict import make_run_spec, predict
from ..dmft import March
from ..optimizers.langevin import Langevin
from ..optimizers.rules import SGD
from ..problems.spectrum import isotropic, power_law
from ..problems.teacher_student import TeacherStudent
from ..problems.teacher_student_curve import TeacherStudentCurve
from ..simulation.simulate import simulate as run_sgd
from . import options
from .figure import draw_cosine_and_losses
from .files import OutputFiles, require_distinct, require_figure, save_figure
from .options import OUTPUT, PROBLEM, TRAINING, make_option
from .output import (
    format_title,
    merge_columns,
    print_divergence,
    print_table,
    print_unsupported_steps,
    suggest_simulation,
)
from .schedule import ScheduleOptions

_SOLVER = "Solver"
_ACTIVATIONS = {"linear": None, "tanh": jax.nn.tanh, "relu": jax.nn.relu}
Loss = enum.StrEnum("Loss", ["logistic", "hinge", "square"])
Activation = enum.StrEnum("Activation", ["linear", "tanh", "relu"])


def dmft(
    *,
    loss: Annotated[Loss, make_option(PROBLEM, "Logistic and hinge see signs.")] = Loss.logistic,
    dim: Annotated[float, make_option(PROBLEM, "The inputs' dimension.")] = 1000,
    samples: Annotated[
        float | None, make_option(PROBLEM, "The training set's size.", show_default="3 x dim")
    ] = None,
    alpha: Annotated[
        float | None,
        make_option(PROBLEM, "Eigenvalues fall as j^(-2 alpha).", show_default="isotropic"),
    ] = None,
    beta: options.Beta = None,
    noise_variance: options.NoiseVariance = 0.0,
    ridge: options.Ridge = 0.0,
    init_scale: Annotated[float, make_option(PROBLEM, "The norm of a unit's random start.")] = 1.0,
    hidden: Annotated[int, make_option(PROBLEM, "The student's units.", min=1)] = 1,
    activation: Annotated[Activation, make_option(PROBLEM, "Of each unit.")] = Activation.linear,
    steps: Annotated[float, make_option(TRAINING, "The number of updates.")] = 100,
    lr: Annotated[float, make_option(TRAINING, "The learning rate.")] = 0.1,
    batch_fraction: Annotated[
        float, make_option(TRAINING, "The fraction of the training set in an update.")
    ] = 1.0,
    momentum: options.Momentum = 0.0,
    nesterov: options.Nesterov = False,
    adam: Annotated[
        bool, make_option(TRAINING, "Use Adam, with Optax's defaults.", "--adam")
    ] = False,
    temperature: Annotated[float, make_option(TRAINING, "Of Langevin noise.")] = 0.0,
    schedule: ScheduleOptions,
    particles: Annotated[
        int | None,
        make_option(_SOLVER, "More are more accurate.", min=1, show_default="by --steps"),
    ] = None,
    simulate: options.Simulate = False,
    runs: options.Runs = 8,
    seed: options.Seed = 0,
    files: OutputFiles,
    plot_kernels: Annotated[
        Path | None, make_option(OUTPUT, "Save a figure of the correlations and responses.")
    ] = None,
) -> None:
    """Predict many passes of SGD on any loss, by dynamical mean-field theory.

    Example: losscast dmft --loss logistic --samples 3000 --lr 0.5 --batch-fraction 0.2
    """
    require_figure(plot_kernels, "--plot-kernels")
    require_distinct([files.plot], [plot_kernels])
    options.require_steps(steps)
    options.require_momentum(momentum, nesterov)
    if (alpha is None) != (beta is None):
        raise ValueError("Give both `alpha` and `beta` for a power law, or neither.")
    settings = {"loss": loss.value, "samples": 3 * dim if samples is None else samples}
    settings |= {"ridge": ridge, "noise_variance": noise_variance, "init_scale": init_scale}
    problem = TeacherStudent(
        isotropic(dim) if alpha is None else power_law(alpha, beta, dim),
        **settings,
        hidden=hidden,
        activation=_ACTIVATIONS[activation],
    )
    rate = schedule.build_rate(lr, steps)
    optimizer = (
        _make_adam(rate, lr, momentum)
        if adam
        else SGD(rate, options.as_static_zero(momentum), nesterov)
    )
    if temperature:
        optimizer = Langevin(optimizer, temperature, lr=rate)

    solver = March(particles, responses=plot_kernels is not None, progress=True)
    run_options = {"batch_fraction": batch_fraction, "key": jax.random.key(seed)}
    # `predict` rejects a horizon that exceeds the memory, so the grid must not be that large.
    grid = np.unique(np.rint(np.linspace(0, steps, int(min(steps, 20_000)) + 1)))
    # Invalid arguments raise, while unsupported steps leave the rest of the curve to be printed.
    make_run_spec(problem, optimizer, solver=solver, **run_options).validate(grid, throw=True)
    theory = predict(problem, optimizer, grid, solver=solver, throw=False, **run_options)
    theory = cast(TeacherStudentCurve, theory)
    simulated = None
    if simulate:
        simulated = run_sgd(problem, optimizer, grid, runs=runs, progress=True, **run_options)
        simulated = cast(TeacherStudentCurve, simulated)

    settings |= {"dim": dim, "alpha": alpha, "beta": beta, "hidden": hidden if hidden > 1 else 0}
    settings |= {"activation": _ACTIVATIONS[activation] and activation.value}
    settings |= {"Adam lr" if adam else "lr": lr, "batch_fraction": batch_fraction}
    settings |= {"Nesterov momentum" if nesterov else "momentum": momentum}
    settings |= {"temperature": temperature, **schedule.get_settings()}
    title = format_title({name: value or None for name, value in settings.items()})
    columns = merge_columns(theory, simulated)
    names = ["steps", "train_loss", "test_loss", "cosine", "cosine_uncertainty", "test_error"]
    names += ["status", "simulated_cosine", "simulated_cosine_uncertainty"]
    typer.echo(title)
    printed_steps = [0, steps, *(factor * 10**power for factor in (1, 3) for power in range(6))]
    print_table(columns, names, np.isin(grid, printed_steps))
    print_divergence(theory, simulated)
    print_unsupported_steps(theory, "Mean-field theory", suggest_simulation(is_simulated=simulate))
    files.save(title, columns, lambda: draw_cosine_and_losses(theory, simulated))
    if theory.kernels is not None:
        save_figure(theory.kernels.plot, title, plot_kernels)


def _make_adam(rate: Any, peak: float, momentum: float) -> Any:
    import optax

    if momentum:
        raise ValueError("`adam` has a momentum of its own: leave `momentum` out.")
    # Optax does not validate its arguments.
    if not 0 <= peak < float("inf"):
        raise ValueError("`lr` must be finite, and 0 or more.")
    return optax.adam(rate)

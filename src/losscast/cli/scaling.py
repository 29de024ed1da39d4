"""`losscast scaling`: the phase, and the compute-optimal width for each budget."""

import enum
import math
from typing import Annotated, Any

import numpy as np
import typer

from .._core.status import Status
from ..plotting.curves import make_axes
from ..scaling.family import DEFAULT_LR_SHARE, OPTIMIZERS, SCHEDULES
from ..scaling.frontier import Frontier, UnsupportedFrontierError, compute_optimal
from ..scaling.phases import phase
from . import options
from .files import OutputFiles
from .optimizer import ADAPTIVE_CLASSES, AdaptiveOptions, OptimizerOptions
from .options import OUTPUT, PROBLEM, TRAINING, make_option
from .output import format_title
from .runtime import print_message

_BUDGET = "Budget"
Rule = enum.StrEnum("Rule", [*OPTIMIZERS, *ADAPTIVE_CLASSES])
Shape = enum.StrEnum("Shape", SCHEDULES)


def scaling(
    *,
    alpha: options.Alpha = None,
    beta: options.Beta = None,
    dim_ratio: Annotated[
        float, make_option(PROBLEM, "The inputs' dimension over the width.")
    ] = 4.0,
    samples: options.Samples = None,
    noise_variance: options.NoiseVariance = 0.0,
    ridge: options.Ridge = 0.0,
    flops: Annotated[
        float,
        make_option(_BUDGET, "The largest: steps times batch times width.", show_default="1e16"),
    ] = 1e16,
    min_flops: Annotated[
        float | None, make_option(_BUDGET, "The smallest.", show_default="a millionth of --flops")
    ] = None,
    points: Annotated[int, make_option(OUTPUT, "How many budgets.", min=1, max=1000)] = 7,
    lr_share: Annotated[
        float,
        make_option(
            TRAINING, "The lr over each width's stable limit. adam, sign-sgd and lion tune it."
        ),
    ] = DEFAULT_LR_SHARE,
    batch: options.Batch = 1.0,
    momentum: options.Momentum = 0.0,
    optimizer: Annotated[Rule, make_option(TRAINING, "The update rule.")] = Rule["sgd"],  # pyright: ignore[reportInvalidTypeForm, reportArgumentType]
    schedule: Annotated[Shape, make_option(TRAINING, "How the lr falls.")] = Shape["constant"],
    adaptive: AdaptiveOptions,
    files: OutputFiles,
) -> None:
    """Find the best width for each budget in flops, and the exponents of the scaling law.

    Example: losscast scaling --alpha 0.7 --beta 0.7 --flops 1e18 --plot scaling.png
    """
    if alpha is None or beta is None:
        raise ValueError("Give `alpha` and `beta`, such as 0.7 and 0.7.")
    scaling_phase = phase(alpha, beta)
    if not 0 < flops < math.inf:
        raise ValueError("`flops` must be positive and finite, such as 1e18.")
    if min_flops is None:
        min_flops = min(max(flops / 1e6, 100 * batch, 1), flops)
    elif not 0 < min_flops <= flops:
        raise ValueError("`min_flops` must be positive, and at most `flops`.")
    settings: dict[str, Any] = {
        "batch": batch,
        "lr_share": lr_share,
        "momentum": options.as_static_zero(momentum),
    }
    settings |= {
        "samples": samples,
        "noise_variance": options.as_static_zero(noise_variance),
        "ridge": options.as_static_zero(ridge),
    }
    settings |= {"dim_ratio": dim_ratio, "optimizer": str(optimizer), "schedule": str(schedule)}
    title_settings = {name: value or None for name, value in settings.items()}
    budgets = np.geomspace(flops, min_flops, points)[::-1]
    adaptive.get_given_values(optimizer)
    if optimizer in ADAPTIVE_CLASSES:
        rule = OptimizerOptions(optimizer=optimizer, momentum=momentum, adaptive=adaptive)
        title_settings |= {"lr_share": None, **rule.get_settings()}
        settings["optimizer"] = rule.build_optimizer(1.0)
        frontier = _compute_supported_frontier(alpha, beta, budgets, settings)
    else:
        frontier = compute_optimal(alpha, beta, budgets, **settings)

    title = format_title({"alpha": alpha, "beta": beta} | title_settings)
    typer.echo(f"{title}\n{scaling_phase}\n{frontier}")
    unsupported = budgets[np.asarray(frontier.status) == Status.UNSUPPORTED]
    if unsupported.size:
        print_message(
            f"The closure does not support the best run of {unsupported.size} budgets, from "
            f"{unsupported[0]:.3g} flops. Use losscast predict --simulate."
        )
    if samples or noise_variance or ridge or optimizer != "sgd" or schedule != "constant":
        print_message(
            "The phase's exponents are those of one pass of constant-lr SGD on clean labels."
        )

    def draw_figure() -> Any:
        left, right = make_axes(None, 1, 2, figsize=(11, 4.8))
        scaling_phase.plot(left)
        return frontier.plot(right)

    files.save(title, frontier.columns(), draw_figure)


def _compute_supported_frontier(
    alpha: float, beta: float, budgets: np.ndarray, settings: dict[str, Any]
) -> Frontier:
    """Return the frontier, in which UNSUPPORTED budgets are NaN and other failures raise."""
    try:
        return compute_optimal(alpha, beta, budgets, **settings)
    except UnsupportedFrontierError as error:
        return error.frontier

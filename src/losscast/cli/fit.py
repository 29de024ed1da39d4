"""`losscast fit`: fit real training logs, and forecast schedules that were never run."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from .._core.curve import Curve
from .._core.printing import format_cell
from .._core.validation import check_nonnegative, check_positive, raise_on_failed_check
from ..fitting.fit import CurveFit, compute_bounds
from ..fitting.fit_curves import fit_curves
from ..fitting.reading import read_log
from ..optimizers.rates import Rate
from ..optimizers.rules import SGD, Optimizer
from ..optimizers.schedules import StepDecay, piecewise_linear
from ..tuning.optimal_schedule import optimal_schedule
from . import options, schedule as shapes
from .files import OutputFiles, require_distinct, require_writable, save_columns, save_figure
from .options import OUTPUT, make_option, reject_options
from .output import format_title, print_divergence, print_table
from .runtime import print_message

_LOGS, _FORECAST = "Logs", "Forecast"
_FORECAST_POINTS, _MAX_ROWS = 200, 10**6


def fit(
    *,
    logs: Annotated[
        list[Path] | None,
        typer.Argument(help="Runs of one model: tables, JSON, console output or event files."),
    ] = None,
    loss: Annotated[
        str | None, make_option(_LOGS, "The loss's column, if there are several.")
    ] = None,
    logged_lr: Annotated[
        list[str] | None,
        make_option(
            _LOGS, "The lr's column, a file that holds it, or a number. Once, or once a log."
        ),
    ] = None,
    step_column: Annotated[
        str | None, make_option(_LOGS, "The column that counts updates.")
    ] = None,
    run: Annotated[
        list[str] | None, make_option(_LOGS, "A run to take from a file of several. Repeat it.")
    ] = None,
    steps_per_epoch: Annotated[
        float | None, make_option(_LOGS, "The updates in an epoch, if the step resets in each.")
    ] = None,
    averaged: Annotated[
        bool | None,
        make_option(
            _LOGS,
            "Whether each loss is a mean since the previous row.",
            "--averaged/--instantaneous",
            show_default="by the trainer",
        ),
    ] = None,
    sgd: Annotated[
        bool | None,
        make_option(_LOGS, "The runs' optimizer.", "--sgd/--adam", show_default="the logs decide"),
    ] = None,
    load: Annotated[Path | None, make_option(_LOGS, "Instead of logs: a fit from --save.")] = None,
    schedule: Annotated[shapes.Shape | None, make_option(_FORECAST, "Forecast this shape.")] = None,
    steps: Annotated[
        float | None,
        make_option(_FORECAST, "The new run's updates.", show_default="the longest log's"),
    ] = None,
    lr: Annotated[
        float | None, make_option(_FORECAST, "Its peak lr.", show_default="the logs' highest")
    ] = None,
    warmup_steps: Annotated[
        float | None, make_option(_FORECAST, "A linear ramp from 0.", show_default="the logs'")
    ] = None,
    decay: shapes.DecayOptions,
    best: Annotated[
        Path | None, make_option(OUTPUT, "Find the best schedule; save it as .csv.")
    ] = None,
    save: Annotated[Path | None, make_option(OUTPUT, "Save the fit, as .json.")] = None,
    files: OutputFiles,
) -> None:
    """Fit real training logs, and forecast schedules that were never run.

    Example: losscast fit constant.csv cosine.csv drop.csv --schedule wsd --best best.csv
    """
    require_writable(best, "--best", (".csv",))
    require_writable(save, "--save", (".json",))
    inputs = [*(logs or []), load, *map(Path, logged_lr or [])]
    require_distinct(inputs, [best, files.out, save, files.plot])
    decay_options = vars(decay)
    if schedule is None:
        reject_options(decay_options | {"out": files.out}, "needs `schedule`.")
    if schedule is None and best is None:
        reject_options(
            {"steps": steps, "lr": lr, "warmup_steps": warmup_steps}, "needs `schedule` or `best`."
        )
    if steps is not None:
        options.require_steps(steps)
    # A fit takes seconds, so invalid options are rejected before it.
    length_options = decay_options | {"warmup_steps": warmup_steps}
    raise_on_failed_check(
        check_nonnegative(value, name)
        for name, value in length_options.items()
        if value is not None
    )
    raise_on_failed_check([] if lr is None else [check_positive(lr, "lr")])

    read_options = {"loss": loss, "step_column": step_column}
    read_options |= {"steps_per_epoch": steps_per_epoch, "averaged": averaged}
    if load is not None:
        log_options = {"logged_lr": logged_lr, "run": run, "sgd": sgd}
        reject_options(read_options | log_options, "is for logs, and cannot be used with `load`.")
        if logs:
            raise ValueError("Give logs or `load`, not both.")
        curve_fit = _load_fit(load)
    else:
        curve_fit = _fit_logs(logs, logged_lr, run, sgd, read_options)
    if save is not None:
        curve_fit.save(save)
        print_message(f"Saved {save}")

    steps = float(curve_fit.belief.units.steps) if steps is None else steps
    lr = float(f"{curve_fit.max_lr:.6g}") if lr is None else lr
    warmup_steps = float(curve_fit.warmup_steps) if warmup_steps is None else warmup_steps
    settings = {"steps": steps, "lr": lr, "warmup_steps": warmup_steps}
    grid, forecasts = np.unique(np.ceil(np.linspace(0, steps, _FORECAST_POINTS + 1)[1:])), {}
    if schedule is not None:
        rate = _build_forecast_schedule(schedule, lr, steps, warmup_steps, decay_options)
        forecasts[str(schedule)] = _compute_forecast(curve_fit, SGD(rate), grid)
    typer.echo(curve_fit.summary())
    for name, curve in forecasts.items():
        typer.echo("\n" + format_title({"schedule": name, **settings, **decay_options}))
        _report_forecast(curve, files.out)
    if best is not None:
        optimum = optimal_schedule(curve_fit, steps, max_lr=lr, warmup_steps=warmup_steps)
        forecasts["best"] = _compute_forecast(curve_fit, optimum.optimizer, grid)
        typer.echo(f"\n{format_title({'schedule': 'best', **settings})}\n{optimum}")
        updates = np.unique(np.rint(np.linspace(0, steps - 1, int(min(steps, _MAX_ROWS)))))
        save_columns({"steps": updates, "lr": optimum.schedule(updates)}, best)
    if forecasts and lr > 1.001 * curve_fit.max_lr:
        print_message(
            f"No log went above lr {curve_fit.max_lr:.3g}, so the real run may not be stable."
        )
    save_figure(lambda: curve_fit.plot(forecasts), "", files.plot)


def _compute_forecast(fit: CurveFit, optimizer: Optimizer, steps: np.ndarray) -> Curve:
    """Unsupported steps before the logs' first rows are NaN. An unsupported last step raises."""
    curve = fit.predict(optimizer, steps, throw=False)
    if np.isnan(float(curve.test_loss[-1])):
        try:
            fit.predict(optimizer, steps[-1])
        except ValueError as error:
            raise ValueError(str(error).partition(" With throw=False")[0]) from None
    return curve


def _load_fit(path: Path) -> CurveFit:
    try:
        return CurveFit.load(path)
    except (ValueError, OSError) as error:
        message = str(error).removesuffix(" Check `path`.").replace("CurveFit.save", "`save`")
        raise ValueError(f"`load`: {message}") from None


def _fit_logs(
    paths: list[Path] | None,
    rates: list[str] | None,
    runs: list[str] | None,
    sgd: bool | None,
    read_options: dict[str, Any],
) -> CurveFit:
    if not paths:
        raise ValueError("Give two or three logs, such as: losscast fit constant.csv cosine.csv")
    sources = [(path, run) for path in paths for run in runs or [None]]
    if rates and len(rates) not in (1, len(sources)):
        raise ValueError(f"Give `logged_lr` once, or once for each of the {len(sources)} logs.")
    lr_sources = [_parse_lr(rate) for rate in rates] if rates else [None]
    try:
        logs = [
            read_log(path, lr=lr_sources[i % len(lr_sources)], run=run, **read_options)
            for i, (path, run) in enumerate(sources)
        ]
        return fit_curves(logs, sgd=sgd)
    except ValueError as error:
        message = str(error).replace("a number or a schedule", "or a number")
        message = message.replace(": lc.read_log([first, second]) joins them", "")
        raise ValueError(message.replace("`lr`", "`logged_lr`")) from None


def _parse_lr(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _build_forecast_schedule(
    shape: shapes.Shape,
    peak: float,
    steps: float,
    warmup: float,
    decay_options: dict[str, float | None],
) -> Rate:
    if shape != shapes.Shape.step:
        return shapes.build_schedule(shape, peak, steps, warmup_steps=warmup, **decay_options)
    drop = shapes.build_schedule(shape, peak, steps, **decay_options)
    assert isinstance(drop, StepDecay)
    if not 0 <= warmup <= drop.at:
        raise ValueError("`warmup_steps` must be between 0 and `drop_at`.")
    return piecewise_linear([0, warmup, drop.at, drop.at], [0, peak, peak, peak * drop.factor])


def _report_forecast(curve: Curve, out: Path | None) -> None:
    low, high = compute_bounds(curve)
    losses = {"loss": curve.test_loss, "low_90": low, "high_90": high}
    printed = {
        name: [format_cell(x, "loss") for x in np.asarray(values)]
        for name, values in losses.items()
    }
    decile_indices = np.unique(np.ceil(np.linspace(0, curve.steps.size, 11)[1:]).astype(int) - 1)
    print_table({"steps": curve.steps, **printed}, ["steps", *losses], decile_indices)
    print_divergence(curve, None)
    errors = {"uncertainty": curve.uncertainty, "status": curve.status}
    save_columns({"steps": curve.steps, **losses, **errors}, out)

"""The figure of a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.curve import Curve
from ..fitting.fit import Run, compute_bounds
from .curves import DASHES, MARKERS, get_figure, make_axes, plot_band, use_plot_style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_fit(runs: Sequence[Run], forecasts: Mapping[str, Curve], user_axes: Any) -> "Figure":
    ax, *residual_axes = make_axes(
        user_axes, 2, figsize=(7.5, 6), sharex=True, height_ratios=(3, 1)
    )
    use_plot_style(ax, xlabel="" if user_axes is None else "step", ylabel="loss")
    for residual_ax in residual_axes:
        use_plot_style(residual_ax, xlabel="step", ylabel="logged / fitted - 1, %")
        residual_ax.axhline(0, color="black", linewidth=0.8)
    handles, labels, plotted_series = [], [], []
    for index, run in enumerate(runs):
        point_style = {"marker": MARKERS[index % len(MARKERS)], "markersize": 3.5, "alpha": 0.55}
        point_style |= {"color": f"C{index}", "linestyle": "", "markeredgewidth": 0}
        for residual_ax in residual_axes:
            residual_ax.plot(run.steps, 100 * run.residuals, **point_style)
        ax.plot(run.steps, run.loss, **point_style)
        # A long log's points overlap, so a few large markers distinguish the runs.
        marker_style = {
            "marker": point_style["marker"],
            "markevery": (0.03 * (index + 1), 0.12),
            "mfc": "white",
        }
        handles += ax.plot(run.steps, run.fitted, color=f"C{index}", lw=1, zorder=3, **marker_style)
        labels.append(run.name)
        plotted_series.append((run.steps, run.fitted))
    for index, (name, curve) in enumerate(forecasts.items()):
        order = np.argsort(np.ravel(curve.steps))
        fields = curve.steps, curve.test_loss, *compute_bounds(curve)
        steps, loss, low, high = (np.ravel(field)[order] for field in fields)
        dashes = DASHES[(index + 1) % len(DASHES)]
        band = plot_band(ax, steps, low, high, "0.4")
        handles.append((band, *ax.plot(steps, loss, dashes, color="black", linewidth=1.2)))
        labels.append(f"{name}: forecast, 90%")
        plotted_series.append((steps, loss))

    # Set the y range from the late steps: schedules differ by far less than the initial decrease.
    start = max(0.03 * min(run.steps[-1] for run in runs), min(run.steps[0] for run in runs))
    late_losses = np.concatenate(
        [loss[(steps >= start) & np.isfinite(loss)] for steps, loss in plotted_series]
    )
    margin = 1.001 * (late_losses.max() / late_losses.min()) ** 0.08
    ax.set_yscale("log" if late_losses.max() > 10 * late_losses.min() else "linear")
    ax.set_ylim(late_losses.min() / margin, late_losses.max() * margin)
    for text in ax.legend(handles, labels, frameon=False).get_texts():
        # A file name may contain "$", which must not be parsed as mathtext.
        text.set_parse_math(False)
    return get_figure([ax])

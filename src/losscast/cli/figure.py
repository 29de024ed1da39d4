"""Figures of the prediction, drawn over the simulation if there is one."""

from typing import Any

import equinox as eqx
import numpy as np

from .._core.curve import Curve, Status
from ..plotting.curves import make_axes, plot_band, use_plot_style
from ..problems.teacher_student_curve import TeacherStudentCurve

_THEORY_STYLE: dict[str, Any] = {
    "label": "theory",
    "color": "black",
    "marker": "",
    "linewidth": 1.5,
    "zorder": 3,
}
_SIMULATION_STYLE: dict[str, Any] = {
    "color": "#d95f02",
    "marker": "o",
    "markersize": 3.5,
    "linestyle": "",
}


def draw_losses(theory: Curve, simulated: Curve | None, label: str) -> Any:
    """Plot both test losses. `simulated` covers the first steps of `theory`, and has `label`."""
    if simulated is None:
        (ax,) = make_axes(None, figsize=(7, 4.5))
    else:
        ax, ratio_ax = make_axes(None, 2, figsize=(7, 5.6), sharex=True, height_ratios=(3.2, 1))
        # The error is shaded once, in the lower panel.
        unshaded = eqx.tree_at(lambda curve: curve.uncertainty, simulated, 0 * simulated.steps)
        unshaded.plot(ax, label=label, markevery=1, **_SIMULATION_STYLE)
        # Log axes over several decades would hide an error of 20%.
        shared = slice(simulated.steps.size)
        steps, predicted = np.asarray(simulated.steps), np.asarray(theory.test_loss)[shared]
        is_valid = (np.asarray(simulated.status) == Status.OK) & (steps > 0) & (predicted > 0)
        is_valid &= np.asarray(theory.status)[shared] == Status.OK
        ratio, error = (
            np.asarray(field)[is_valid] / predicted[is_valid]
            for field in (simulated.test_loss, simulated.uncertainty)
        )
        if np.isfinite(error).all():
            plot_band(
                ratio_ax,
                steps[is_valid],
                ratio - 2 * error,
                ratio + 2 * error,
                _SIMULATION_STYLE["color"],
            )
            ratio_ax.set_title("shaded: two standard errors", loc="right", fontsize=8, pad=3)
        ratio_ax.plot(steps[is_valid], ratio, **_SIMULATION_STYLE)
        ratio_ax.axhline(1, color="black", linewidth=1.2)
        use_plot_style(ratio_ax, xlabel="step", ylabel="test loss,\nreal / theory")
    theory.plot(ax, **_THEORY_STYLE).label_outer()
    return ax


def draw_cosine_and_losses(
    theory: TeacherStudentCurve, simulated: TeacherStudentCurve | None
) -> Any:
    left, right = make_axes(None, 1, 2, figsize=(10, 4.2))
    if simulated is not None:
        simulated.plot_cosine(left, label="real SGD", markevery=0.03, **_SIMULATION_STYLE)
        simulated.plot(right, label="real SGD", **_SIMULATION_STYLE)
    theory.plot_cosine(left, **_THEORY_STYLE)
    return theory.plot(right, **_THEORY_STYLE)

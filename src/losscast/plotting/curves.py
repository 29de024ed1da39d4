"""The style that all plots share, and the plots of curves.

Matplotlib is optional, and imported only when something is drawn.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.curve import DIVERGENCE_RATIO, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from ..problems.teacher_student_curve import TeacherStudentCurve

# Lines on the same axes cycle through these, so that they differ in greyscale too.
DASHES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
_MISSING_MATPLOTLIB_MESSAGE = "Plots need Matplotlib. Install it with: pip install 'losscast[plot]'"


def import_pyplot() -> Any:
    """Return `matplotlib.pyplot`, or raise ImportError with the installation command."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(_MISSING_MATPLOTLIB_MESSAGE) from error
    return plt


def make_axes(ax: Any, rows: int = 1, columns: int = 1, **settings: Any) -> "list[Axes]":
    """Return the axes in `ax`, possibly fewer than `rows * columns`, or a new figure's if None."""
    if ax is None:
        ax = import_pyplot().subplots(rows, columns, layout="constrained", **settings)[1]
    axes = list(np.ravel(ax))
    if not axes or not all(isinstance(each, import_pyplot().Axes) for each in axes):
        raise ValueError(f"`ax` must be Matplotlib axes, as from plt.subplots(), not {ax!r:.60}.")
    return axes[: rows * columns]


def get_figure(axes: "list[Axes]") -> "Figure":
    return axes[0].figure.figure


def use_plot_style(ax: "Axes | None", **labels: Any) -> "Axes":
    """Return `ax`, or new axes, with `labels` and a light grid applied."""
    (axes,) = make_axes(ax)
    axes.set(**labels)
    axes.grid(True, color="0.9", linewidth=0.6)
    axes.set_axisbelow(True)
    return axes


def add_legend(ax: "Axes", **settings: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, **settings)


def get_line_style(index: int) -> dict[str, Any]:
    """Return a distinct style for line `index`: dashes first, then dashes with markers."""
    marker_index, dash_index = divmod(index, len(DASHES))
    return _get_marker_style(marker_index, np.inf) | {"linestyle": DASHES[dash_index]}


def _get_marker_style(index: int, point_count: float) -> dict[str, Any]:
    marker = MARKERS[(index - 1) % len(MARKERS)] if index else "o" * int(point_count == 1)
    return {"marker": marker, "markersize": 4, "markevery": 1 if point_count < 20 else 0.06}


def _get_next_style(ax: "Axes", values: np.ndarray, style: dict[str, Any]) -> dict[str, Any]:
    """Return `style`, with a default marker that no other curve on `ax` uses."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    curve_count = sum(line.get_gid() == "curve" for line in ax.lines)
    return _get_marker_style(curve_count, int(np.isfinite(values).sum())) | normalize_kwargs(
        style, Line2D
    )


def _iterate_members(label: str | None, *fields: Any) -> Iterator[tuple[str | None, np.ndarray]]:
    """Yield each `vmap` member's label and its `fields` as rows, sorted by the first field."""
    members = np.stack([np.atleast_2d(field) for field in np.broadcast_arrays(*fields)], axis=-2)
    members = members.reshape(-1, *members.shape[-2:])
    for index, member in enumerate(members):
        member_label = label if len(members) == 1 else f"{label or 'curve'} [{index}]"
        yield member_label, member[:, np.argsort(member[0])]


def plot_cosine(
    curve: "TeacherStudentCurve", ax: "Axes | None", label: str | None, style: dict[str, Any]
) -> "Axes":
    axes = use_plot_style(ax, xlabel="step", ylabel="cosine with the teacher")
    fields = curve.steps, curve.cosine, curve.cosine_uncertainty
    for member_label, (steps, cosine, error) in _iterate_members(label, *fields):
        settings = _get_next_style(axes, cosine, style)
        (line,) = axes.plot(steps, cosine, label=member_label, gid="curve", **settings)
        error = np.where(np.isfinite(error), error, np.nan)
        plot_band(axes, steps, cosine - error, cosine + error, line.get_color())
    add_legend(axes)
    return axes


def plot_band(ax: "Axes", steps: Any, low: Any, high: Any, colour: Any) -> Any:
    return ax.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)


def plot_curve(
    curve: Curve, ax: "Axes | None" = None, *, label: str | None = None, **style: Any
) -> "Axes":
    """Draw the test loss, a band of one `uncertainty`, and the train loss, dashed, if it differs.

    A log axis cannot show step 0, so it is drawn only if it is the only step. A curve from `vmap`
    gives one line for each member, along its last axis.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> lc.predict(problem, lc.SGD(0.1), lc.log_steps(100)).plot().get_xscale()
    'log'
    """
    axes = use_plot_style(ax)
    fields = curve.steps, curve.train_loss, curve.test_loss, curve.uncertainty
    for member_label, member in _iterate_members(label, *fields):
        _plot_member(axes, member, member_label, style)

    xy_data = np.concatenate([line.get_xydata() for line in axes.lines])
    steps, losses = xy_data[np.isfinite(xy_data).all(axis=1)].T
    axes.set_xscale("log" if (steps > 0).any() else "linear")
    axes.set_yscale("log" if (losses > 0).any() else "linear")
    test_losses = np.concatenate(
        [line.get_ydata() for line in axes.lines if line.get_gid() == "curve"]
    )
    # A train loss that falls to rounding would flatten the test loss, and hide its overfitting.
    min_loss = 1e-3 * np.min(test_losses[test_losses > 0], initial=np.inf)
    if min_loss < np.inf and (losses[losses > 0] < min_loss).any():
        axes.set_ylim(min_loss, 2 * losses.max(), auto=None)
    axes.set(xlabel=axes.get_xlabel() or "step", ylabel=axes.get_ylabel() or "loss")
    add_legend(axes)
    return axes


def _plot_member(ax: "Axes", member: np.ndarray, label: str | None, style: dict[str, Any]) -> None:
    # Beyond divergence a loss would flatten every other line, or overflow the axis.
    initial_loss = member[1:3, 0].max()
    max_loss = 10 * DIVERGENCE_RATIO * initial_loss if 0 < initial_loss < 1e100 else 1e100
    steps, train, test, error = member[:, member[0] > 0] if (member[0] > 0).any() else member
    has_diverged = (test > max_loss).any()
    train, test = (np.where(loss <= max_loss, loss, np.nan) for loss in (train, test))
    differs = not np.allclose(train, test, rtol=1e-3, atol=0, equal_nan=True)
    style = _get_next_style(ax, test, style)

    def format_label(loss: str) -> str | None:
        parts = (label, loss if differs else None, "diverged" if has_diverged else None)
        return ", ".join(part for part in parts if part) or None

    (line,) = ax.plot(steps, test, label=format_label("test"), gid="curve", **style)
    colour = line.get_color()
    if differs:
        dashed = {"color": colour, "markerfacecolor": "white"}
        if line.get_linestyle() != "None":
            dashed["linestyle"] = "--"
        ax.plot(steps, train, label=format_label("train"), **style | dashed)
    has_band = np.isfinite(test) & np.isfinite(error)
    if (error[has_band] > 1e-3 * test[has_band]).any():
        error = np.where(has_band, error, np.nan)
        lower = np.maximum(test - error, test / 10)
        plot_band(ax, steps, lower, test + error, colour)

"""The plots of the studies' results."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.printing import select_rows, sort_rows
from ..scaling.exponents import Exponents
from ..scaling.frontier import Frontier, compute_final_losses
from ..scaling.loss_terms import SYMBOLS, LossTerms
from ..scaling.phases import NAMES, Phase, phase
from ..tuning.comparison import Comparison
from ..tuning.critical_batch import CriticalBatch
from ..tuning.optimal_schedule import OptimalSchedule
from ..tuning.parameterization import get_top_eigenvalue
from ..tuning.regularization import BestRidge, BestStop
from ..tuning.sensitivities import Sensitivities
from ..volterra.request import MAX_STEPS
from .curves import (
    DASHES,
    add_legend,
    get_figure,
    get_line_style,
    import_pyplot,
    make_axes,
    use_plot_style,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PLOTTED_WIDTHS = 10
_LABEL_POSITIONS = (
    (1, 0.22),
    (0.36, 0.36),
    (0.125, 1),
    (1.1, 0.75),
    (0.8, 1.2),
    (0.4, 1),
    (0.273, 1),
)


def plot_comparison(result: Comparison, ax: "Axes | None") -> "Axes":
    axes = use_plot_style(ax, xlabel="step", ylabel="test loss", xscale="log", yscale="log")
    for index, (name, tuned) in enumerate(result.items()):
        curve = tuned.curve(throw=False)
        steps, loss = (np.asarray(x)[curve.steps > 0] for x in (curve.steps, curve.test_loss))
        axes.plot(steps, loss, label=f"{name}, {tuned.loss:.2e}", **get_line_style(index))
    add_legend(axes, title="final test loss")
    return axes


def plot_critical_batch(result: CriticalBatch, ax: "Axes | None") -> "Axes":
    axes = use_plot_style(ax, xlabel="batch", ylabel="to reach the target loss")
    order = np.argsort(result.batches)
    for name, minimum, style in (
        ("steps", result.min_steps, "C0o-"),
        ("samples", result.min_samples, "C1s--"),
    ):
        axes.loglog(result.batches[order], getattr(result, name)[order], style, ms=4, label=name)
        axes.axhline(float(minimum), color=style[:2], linewidth=0.6)
    axes.axvline(float(result.batch), color="k", ls=":", label=f"critical, {result.batch:.3g}")
    add_legend(axes)
    return axes


def plot_exponents(result: Exponents, ax: Any) -> "Figure":
    axes = make_axes(ax, 1, 2, figsize=(9, 3.8))
    decays = (
        (result.eigenvalues, "eigenvalue", "alpha"),
        (result.label_powers, "label power, less noise", "beta"),
    )
    for panel, (decay, quantity, name) in zip(axes, decays, strict=False):
        low, high = getattr(result, f"{name}_interval")
        title = f"$\\{name}$ = {getattr(result, name):.2f}, from {low:.2f} to {high:.2f}"
        use_plot_style(panel, xlabel="rank", ylabel=quantity, title=title)
        ranks, rank_range = np.arange(1, decay.values.size + 1), np.array(decay.ranks, float)
        centres, means = decay.average_bins()
        positive_values = np.where(decay.values > 0, decay.values, np.nan)
        panel.loglog(ranks, positive_values, ".", color="0.75", markersize=3, label="each mode")
        panel.plot(centres[means > 0], means[means > 0], "ko", mfc="white", label="mean of a bin")
        panel.plot(rank_range, decay.scale * rank_range**-decay.exponent, color="C3", label="fit")
        if name == "beta" and result.noise_level > 0:
            panel.axhline(result.noise_level, color="k", linestyle=":", label="noise")
    add_legend(axes[-1])
    return get_figure(axes)


def plot_frontier(result: Frontier, ax: "Axes | None") -> "Axes":
    columns, batch = result.columns(), float(result.family.batch)
    columns = {name: x[np.isfinite(columns["loss"])] for name, x in columns.items()}
    flops, widths, losses = (columns[name] for name in ("flops", "width", "loss"))
    axes = use_plot_style(ax, xlabel="flops", ylabel="test loss", xscale="log", yscale="log")
    if not flops.size:
        return axes
    budgets = np.geomspace(flops[0] / 100, flops[-1] * 100, 60)
    rows = select_rows(widths.size, _MAX_PLOTTED_WIDTHS)
    colours = import_pyplot().colormaps["viridis"](np.linspace(0, 0.85, rows.size))
    for index, (colour, row) in enumerate(zip(colours, rows, strict=True)):
        width, lr = (
            np.asarray(widths[row]),
            np.asarray(columns["lr"][row]) if "lr" in columns else None,
        )
        steps = np.clip(budgets / (batch * width), 1, MAX_STEPS)
        style = {"color": colour, "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.2}
        curve = compute_final_losses(result.family, width, steps, lr)
        axes.plot(steps * batch * width, curve, label=f"{width:.3g}", **style)
    marker = "o" if flops.size < 20 else ""
    axes.plot(flops, losses, "k", marker=marker, markersize=5, linewidth=1.8, label="the best")
    margin = max((losses.max() / losses.min()) ** 0.15, 1.5)
    axes.set(xlim=budgets[[0, -1]], ylim=(losses.min() / margin, losses.max() * margin))
    add_legend(axes, title="width", fontsize=8, loc="lower left")
    return axes


def plot_loss_terms(terms: LossTerms, ax: "Axes | None") -> "Axes":
    columns = sort_rows(terms.columns())
    columns = {name: x[columns["steps"] > 0] for name, x in columns.items()}
    axes = use_plot_style(ax, xlabel="step", ylabel="loss", xscale="log", yscale="log")
    axes.plot(columns["steps"], columns["total"], color="0.8", linewidth=5, label="sum")
    for index, (name, symbol) in enumerate(SYMBOLS.items()):
        if columns[name].any():
            label = f"{name}, ${symbol}$"
            axes.plot(columns["steps"], columns[name], label=label, **get_line_style(index))
    axes.set_ylim(np.min(terms.total) / 30, 3 * np.max(terms.total))
    add_legend(axes)
    return axes


def plot_optimal_schedule(best: OptimalSchedule, ax: Any) -> "Figure":
    lr_ax, *batch_axes = make_axes(ax, 1 + callable(best.batch), sharex=True)
    rates = best.columns()
    steps = rates["steps"]
    use_plot_style(
        lr_ax, xlabel="" if batch_axes and ax is None else "step", ylabel="learning rate"
    )
    lr_ax.plot(steps, rates["lr"], "k", linewidth=2, label=f"optimal, {best.loss:.3e}")
    for index, (name, baseline) in enumerate(best.baselines.items(), 1):
        lr_ax.plot(
            steps,
            baseline.schedule(steps),
            label=f"{name}, {baseline.loss:.3e}",
            **get_line_style(index),
        )
    lr_ax.set_ylim(bottom=0)
    add_legend(lr_ax, title="final test loss")
    for batch_ax in batch_axes:
        use_plot_style(batch_ax, xlabel="step", ylabel="batch", yscale="log").plot(
            steps, rates["batch"], "k"
        )
    return get_figure([lr_ax])


def plot_phase(result: Phase, ax: "Axes | None") -> "Axes":
    alpha, beta = np.ravel(result.alpha), np.ravel(result.beta)
    right, top = (max(1.5, 1.1 * np.nanmax(values)) for values in (alpha, beta))
    bottom = min(0.0, np.nanmin(beta) - 0.1)
    axes = use_plot_style(ax, xlabel=r"$\alpha$: spectrum", ylabel=r"$\beta$: target")
    grid = np.linspace(1e-6, right, 900), np.linspace(bottom, top, 900)
    index = np.asarray(phase(grid[0][None], grid[1][:, None], throw=False).index)
    phase_colours = import_pyplot().colormaps["Pastel1"](np.arange(len(NAMES)))[:, :3]
    image = np.vstack([phase_colours, np.full(3, 0.93)])[index]
    image[1:, 1:][(np.diff(index, axis=0)[:, 1:] != 0) | (np.diff(index)[1:] != 0)] = 0
    axes.imshow(image, origin="lower", extent=(0, right, bottom, top), aspect="auto")
    text_alignment: dict[str, Any] = {"ha": "center", "va": "center"}
    for name, (x, y) in zip(NAMES, _LABEL_POSITIONS, strict=True):
        is_narrow = name == "IVb"
        axes.text(
            x, y, name, rotation=90 * is_narrow, fontsize=8 if is_narrow else 12, **text_alignment
        )
    axes.text(0.15, 0.12, "no power\nlaw", fontsize=8, **text_alignment)
    axes.plot(alpha, beta, "k*", markersize=11, markerfacecolor="white")
    axes.grid(False)
    return axes


def plot_best_stop(best: BestStop, ax: "Axes | None") -> "Axes":
    axes = best.curve.plot(ax)
    axes.plot(best.steps, best.loss, "k*", markersize=11, label=f"stop at {best.steps:.6g}")
    add_legend(axes)
    return axes


def plot_best_ridge(best: BestRidge, ax: "Axes | None") -> "Axes":
    centre = float(best.ridge) or 1e-4 * float(get_top_eigenvalue(best.problem))
    ridges = centre * np.logspace(-4, 3, 71)
    risk = best.risks(ridges)
    axes = use_plot_style(ax, xlabel="ridge", ylabel="loss of the minimizer")
    axes.loglog(ridges, risk.test_loss, "C0", label="test")
    axes.plot(ridges, risk.train_loss, "C0--", label="train")
    axes.plot(max(best.ridge, ridges[0]), best.loss, "k*", ms=11, label=f"best, {best.ridge:.3g}")
    axes.set_ylim(bottom=max(axes.get_ylim()[0], float(best.loss) / 30))
    add_legend(axes)
    return axes


def plot_sensitivities(result: Sensitivities, ax: "Axes | None") -> "Axes":
    columns = result.felt()
    steps, _ = columns.pop("steps"), columns.pop("loss")
    is_plotted = steps > 0 if (steps > 0).any() else steps == 0
    axes = use_plot_style(ax, xlabel="step", ylabel="d log loss / d log x")
    axes.axhline(0, color="0.5", linewidth=0.8)
    single_point_style = {"marker": "o", "markevery": 1} if is_plotted.sum() == 1 else {}
    for index, (name, sensitivity) in enumerate(columns.items()):
        axes.plot(
            steps[is_plotted],
            sensitivity[is_plotted],
            label=name,
            **get_line_style(index) | single_point_style,
        )
    axes.set_xscale("log" if (steps > 0).any() else "linear")
    # Sensitivities to exponents are many times larger than those to rates.
    axes.set_yscale("symlog", linthresh=1, linscale=2, subs=range(2, 10))
    ticks = np.outer([-1, 1], [0.5, 1, 2, 5, 10, 20, 50, 100])
    axes.yaxis.set_major_locator(
        import_pyplot().FixedLocator(np.sort(np.append(ticks, 0)).tolist())
    )
    axes.yaxis.set_major_formatter("{x:g}")
    add_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=3)
    return axes

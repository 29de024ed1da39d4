"""The experiment of arXiv:2210.06591: the cosine against time, theory over real SGD."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import losscast as lc

jax.config.update("jax_enable_x64", True)

problem = lc.TeacherStudent(lc.isotropic(1000), samples=3000, loss="logistic", ridge=1 / 3)
panels = {
    "batch fraction 0.2": {f"lr {lr}": (lr, 0.2) for lr in (0.06, 0.12, 0.24, 0.48)},
    "lr 0.24": {f"batch fraction {b}": (0.24, b) for b in (1.0, 0.2, 0.1, 0.05)},
}
solver, steps = lc.dmft.March(responses=False), np.arange(101)

figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
for ax, (title, runs) in zip(axes, panels.items(), strict=True):
    for index, (label, (lr, fraction)) in enumerate(runs.items()):
        run, color = (problem, lc.SGD(lr)), f"C{index}"
        theory = lc.predict(*run, steps, batch_fraction=fraction, solver=solver)
        simulated = lc.simulate(
            *run, steps[::4], batch_fraction=fraction, key=jax.random.key(index)
        )
        theory.plot_cosine(ax, color=color, label=label)
        marker_style = {"fmt": "os^D"[index], "color": color, "markersize": 3.5, "linewidth": 0.8}
        ax.errorbar(simulated.steps, simulated.cosine, simulated.cosine_uncertainty, **marker_style)
    ax.set_title(title)
    ax.label_outer()
figure.suptitle(
    "Logistic loss, dim 1,000, 3,000 samples, ridge 1/3. Lines: theory. Points: 8 real runs.",
    fontsize=10,
)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)

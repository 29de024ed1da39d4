"""Least-squares theory against real SGD on Gaussian inputs: a table, and its figure."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import losscast as lc

jax.config.update("jax_enable_x64", True)

spectrum, steps = lc.power_law(0.7, 0.7, dim=1600), lc.log_steps(1e4, 25)
one_pass = lc.LeastSquares(spectrum, width=400)
draw = one_pass.draw(jax.random.key(0))
finite = lc.LeastSquares(spectrum, width=400, samples=200, noise_variance=0.05)
cosine = lc.schedules.warmup_cosine(0.04, 100, 1e4)
cases = {
    "one draw, lr 0.12, batch 1": (draw, lc.SGD(0.12), 1, 1024),
    "one draw, momentum 0.9, cosine from 0.04, batch 8": (draw, lc.SGD(cosine, 0.9), 8, 1024),
    "a draw for each run, lr 0.12, batch 1": (one_pass, lc.SGD(0.12), 1, 256),
    "the same, 200 samples, noise 0.05, lr 0.5, batch 8": (finite, lc.SGD(0.5), 8, 256),
}

figure, axes = plt.subplots(2, 2, figsize=(10, 7), sharex=True, layout="constrained")
for ax, (title, (problem, sgd, batch, runs)) in zip(axes.flat, cases.items(), strict=True):
    theory = lc.predict(problem, sgd, steps, batch=batch)
    simulated = lc.simulate(problem, sgd, steps, batch=batch, key=jax.random.key(1), runs=runs)
    theory.plot(ax, label="theory", color="black")
    simulated.plot(ax, label="real SGD", color="C1", linestyle="none", marker="o", markevery=1)
    ax.set_title(title, fontsize=10)
    errors, relative_uncertainty = (
        theory.test_loss / simulated.test_loss - 1,
        simulated.uncertainty / simulated.test_loss,
    )
    worst_index = np.argmax(abs(errors))
    median = np.median(abs(errors))
    print(
        f"| {title} | {runs} | {median:.1%} | "
        f"{errors[worst_index]:+.1%} ± {relative_uncertainty[worst_index]:.1%} |"
    )
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)

equivalent = lc.predict(one_pass, lc.SGD(0.12), steps).test_loss
draws = (one_pass.draw(jax.random.key(seed)) for seed in range(32))
ratios = np.array(
    [lc.predict(instance, lc.SGD(0.12), steps).test_loss / equivalent for instance in draws]
)
print("a draw's worst distance, quartiles:", np.quantile(abs(ratios - 1).max(1), [0.25, 0.5, 0.75]))

"""Forecasts of language models' loss curves, by the protocol of Luo et al. (arXiv:2503.12811).

Three schedules of one model size are fitted, and six are held out. The data are theirs, from
github.com/thu-yao-01-luo/MultiPowerLaw: a directory of CSV files (step, lr, loss) for each size.

    python benchmarks/llm_curves.py DIRECTORY [--plot figure.png]
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import losscast as lc

FITTED = ("cosine_24000", "constant_24000", "wsdcon_9")
HELD_OUT = (
    *("constant_72000", "cosine_72000", "wsd_20000_24000"),
    *("wsdld_20000_24000", "wsdcon_3", "wsdcon_18"),
)


def evaluate_forecasts(directory: Path, axes: Any) -> None:
    start = time.perf_counter()
    fit = lc.fit_curves([directory / f"{name}.csv" for name in FITTED])
    print(f"\n{directory.name}: fitted in {time.perf_counter() - start:.1f} s\n\n{fit}\n")
    print(f"{'held out':>18}    mean   worst  covered  half-width")
    rows = []
    for index, name in enumerate(HELD_OUT):
        log = lc.read_log(directory / f"{name}.csv")
        loss = np.asarray(fit.predict(lc.SGD(log.schedule), log.steps).test_loss)
        low, high = np.asarray(fit.interval(lc.SGD(log.schedule), log.steps))
        error, covered = loss / log.loss - 1, (low <= log.loss) & (log.loss <= high)
        width = (high - low) / (2 * loss)
        rows.append([abs(error).mean(), abs(error).max(), covered.mean(), width.mean()])
        if axes is not None:
            axes[0].plot(log.steps, log.loss, color=f"C{index}", alpha=0.45, lw=2.5, label=name)
            axes[0].plot(log.steps, loss, color="black", lw=0.6)
            axes[1].plot(log.steps, 100 * error, color=f"C{index}", lw=0.7)
    for name, row in zip((*HELD_OUT, "average"), (*rows, np.mean(rows, axis=0)), strict=True):
        print("{:>18}  {:.3%}  {:.3%}  {:7.0%}  {:10.3%}".format(name, *row))
    if axes is not None:
        axes[0].set(title=f"{directory.name}: held-out runs, and forecasts in black")
        axes[0].set_ylabel("loss")
        axes[0].legend(frameon=False, fontsize=8)
        axes[1].axhline(0, color="black", lw=0.6)
        axes[1].set(xlabel="step", ylabel="forecast's error, %")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds a directory for each model size")
    parser.add_argument("--plot", type=Path, help="save a figure")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    sizes = [file.parent for file in arguments.directory.glob(f"*/{FITTED[0]}.csv")]
    if not sizes:
        parser.error(f"no directory in '{arguments.directory}' holds {FITTED[0]}.csv")
    sizes.sort(key=lambda size: (len(size.name), size.name))
    if arguments.plot is None:
        for size in sizes:
            evaluate_forecasts(size, None)
        return
    import matplotlib.pyplot as plt

    layout = {"sharex": True, "squeeze": False, "height_ratios": (2, 1), "layout": "constrained"}
    figure, axes = plt.subplots(2, len(sizes), figsize=(5 * len(sizes), 5.5), **layout)
    for size, column in zip(sizes, axes.T, strict=True):
        evaluate_forecasts(size, column)
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()

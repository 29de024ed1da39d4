"""Predicted against real SGD on digits and Fashion-MNIST: a table and a figure.

Needs scikit-learn, Matplotlib, and the four Fashion-MNIST files (Debian: dataset-fashion-mnist).
"""

import argparse
import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import losscast as lc

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
STEPS = lc.log_steps(30_000, num=25)
RUNS = 32
# The batch, and lr as a fraction of the largest stable one. The figure shows the first.
SETTINGS = [(16, 0.25), (1, 0.25), (1, 0.5), (1, 0.75)]


def load_digits_split() -> Split:
    x, labels = load_digits(return_X_y=True)
    return x[:1200], labels[:1200], x[1200:], labels[1200:]


def load_fashion_split(directory: Path) -> Split:
    def read_array(name: str, header_bytes: int) -> np.ndarray:
        raw = gzip.decompress((directory / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header_bytes)

    x, x_test = (
        read_array(f"{part}-images-idx3", 16).reshape(-1, 784) for part in ("train", "t10k")
    )
    return x, read_array("train-labels-idx1", 8), x_test, read_array("t10k-labels-idx1", 8)


def normalize_arrays(x: np.ndarray, x_test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the training set's mean removed, and a mean squared norm of 1."""
    mean, scale = x.mean(0), np.sqrt(x.var(0).sum())
    return (x - mean) / scale, (x_test - mean) / scale


def make_datasets(name: str, split: Split, width: int = 512) -> Iterator[tuple[str, lc.Dataset]]:
    pixels = normalize_arrays(split[0], split[2])
    y, y_test = normalize_arrays(np.eye(10)[split[1]], np.eye(10)[split[3]])
    yield f"{name}, pixels", lc.Dataset(pixels[0], y, pixels[1], y_test)
    weights = np.random.default_rng(0).normal(size=(pixels[0].shape[1], width))
    x, x_test = normalize_arrays(*(np.maximum(rows @ weights, 0) for rows in pixels))
    yield f"{name}, {width} ReLU features", lc.Dataset(x, y, x_test, y_test)


def make_heavy_tailed_datasets(split: Split) -> Iterator[tuple[str, lc.Dataset]]:
    x, x_test = split[0], split[2]
    y, y_test = normalize_arrays(np.eye(10)[split[1]], np.eye(10)[split[3]])
    yield "digits, pixels not centred", lc.Dataset(x, y, x_test, y_test)
    mean, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    x, x_test = (x - mean) / scale, (x_test - mean) / scale
    yield "digits, each pixel standardized", lc.Dataset(x, y, x_test, y_test)


def format_worst_error(theory: lc.Curve, real: lc.Curve) -> str:
    """Theory's largest relative error, in either loss, and the runs' standard error there."""
    if (real.status != lc.Status.OK).any():
        return "real SGD diverges"
    errors = np.array([theory.train_loss / real.train_loss, theory.test_loss / real.test_loss]) - 1
    loss, step = np.unravel_index(abs(errors).argmax(), errors.shape)
    return f"{errors[loss, step]:+.1%} ± {(real.uncertainty / real.test_loss)[step]:.1%}"


def plot_curves(ax: plt.Axes, theory: lc.Curve, real: lc.Curve, title: str) -> None:
    real.plot(ax, label="real SGD", color="#d95f02", marker="o", linestyle="", markevery=1)
    theory.plot(ax, label="theory", color="black", marker="")
    ax.set(title=title, yscale="linear")


def compare_with_simulation(name: str, data: lc.Dataset, ax: plt.Axes | None) -> None:
    """Print one row of the table, and draw its first cell."""
    cells = []
    for batch, fraction in SETTINGS:
        sgd = lc.SGD(fraction * lc.max_stable_lr(data, batch=batch))
        theory = lc.predict(data, sgd, STEPS, batch=batch)
        real = lc.simulate(data, sgd, STEPS, batch=batch, key=jax.random.key(0), runs=RUNS)
        if ax is not None and not cells:
            plot_curves(ax, theory, real, name)
        cells.append(format_worst_error(theory, real))
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default="/usr/fraction/datasets/fashion-mnist")
    parser.add_argument("--figure", type=Path, default="real-data.png")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    print(
        "| data |", " | ".join(f"batch {batch}, lr {fraction}" for batch, fraction in SETTINGS), "|"
    )
    cases = itertools.chain(
        make_datasets("digits", load_digits_split()),
        make_datasets("Fashion-MNIST", load_fashion_split(arguments.fashion)),
        make_heavy_tailed_datasets(load_digits_split()),
    )
    for (name, data), ax in itertools.zip_longest(cases, axes.ravel()):
        compare_with_simulation(name, data, ax)
    figure.savefig(arguments.figure, dpi=110)


if __name__ == "__main__":
    main()

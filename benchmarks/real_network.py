"""Fit, forecast and improve the schedule of a real network, trained here with Adam on the CPU.

A small language model, an MLP over the last 12 bytes, learns to predict the source
of Python's standard library. Three schedules are fitted. A fourth and the proposed one are forecast
first, and then trained.

    python benchmarks/real_network.py [--plot figure.png]
"""

import argparse
import sysconfig
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import losscast as lc

CONTEXT, EMBEDDING, HIDDEN, VOCABULARY = 12, 16, 256, 128
STEPS, WARMUP, LOG_INTERVAL, BATCH, PEAK_LR = 12_000, 400, 100, 128, 4e-3
Weights = dict[str, jax.Array]


def load_corpus() -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the text, and the start indices of its training and validation windows."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b" ".join(b"".join(map(Path.read_bytes, files)).split()), np.uint8)
    starts = np.arange(text.size - CONTEXT)
    # Every tenth block of 1,000 bytes is held out.
    held_out, inside = starts // 1000 % 10 == 0, starts % 1000 < 1000 - CONTEXT
    rng = np.random.default_rng(0)
    train_starts = rng.permutation(starts[~held_out & inside])[: STEPS * BATCH]
    validation = rng.permutation(starts[held_out & inside])[:8192]
    return jnp.asarray(text % VOCABULARY), jnp.asarray(train_starts), jnp.asarray(validation)


def init_weights() -> Weights:
    shapes = {
        "embedding": (VOCABULARY, EMBEDDING),
        "first": (CONTEXT * EMBEDDING, HIDDEN),
        "second": (HIDDEN, HIDDEN),
        "readout": (HIDDEN, VOCABULARY),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {
        name: jax.random.normal(key, shape, jnp.float32) / shape[0] ** 0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def compute_cross_entropy(weights: Weights, text: jax.Array, starts: jax.Array) -> jax.Array:
    windows = text[starts[:, None] + jnp.arange(CONTEXT + 1)[None]].astype(int)
    inputs = jax.nn.standardize(weights["embedding"][windows[:, :-1]].reshape(len(starts), -1))
    hidden = jax.nn.relu(inputs @ weights["first"])
    hidden += jax.nn.relu(jax.nn.standardize(hidden) @ weights["second"])
    logits = jax.nn.standardize(hidden) @ weights["readout"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()


@jax.jit
def compute_validation_losses(rates: jax.Array, data: tuple[jax.Array, ...]) -> jax.Array:
    """Train one pass of Adam, and return the validation loss every `LOG_INTERVAL` updates."""
    text, train_starts, validation = data
    adam = optax.scale_by_adam(b2=0.99)

    def apply_update(state: Any, step: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        (weights, moments), (lr, batch) = state, step
        direction, moments = adam.update(
            jax.grad(compute_cross_entropy)(weights, text, batch), moments
        )
        return (jax.tree.map(lambda w, d: w - lr * d, weights, direction), moments), None

    def run_interval(state: Any, steps: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        state, _ = jax.lax.scan(apply_update, state, steps)
        return state, compute_cross_entropy(state[0], text, validation)

    weights = init_weights()
    steps = (
        rates.astype(jnp.float32).reshape(-1, LOG_INTERVAL),
        train_starts.reshape(-1, LOG_INTERVAL, BATCH),
    )
    return jax.lax.scan(run_interval, (weights, adam.init(weights)), steps)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="save a figure")
    figure_path = parser.parse_args().plot
    jax.config.update("jax_enable_x64", True)
    data, steps, start = (
        load_corpus(),
        np.arange(LOG_INTERVAL, STEPS + 1, LOG_INTERVAL),
        time.perf_counter(),
    )

    def train_model(name: str, schedule: Any) -> lc.Log:
        losses = compute_validation_losses(schedule(jnp.arange(STEPS)), data)
        log = lc.Log(steps, schedule, losses, name=name)
        print(f"{name}: ends at {log.loss[-1]:.4f} ({time.perf_counter() - start:.0f} s)")
        return log

    shapes, half = lc.schedules, STEPS // 2
    fitted = {
        "constant": shapes.piecewise_linear([0, WARMUP], [0, PEAK_LR]),
        "cosine": shapes.warmup_cosine(PEAK_LR, WARMUP, STEPS, PEAK_LR / 10),
        "drop": shapes.piecewise_linear(
            [0, WARMUP, half, half], [0, PEAK_LR, PEAK_LR, 0.3 * PEAK_LR]
        ),
    }
    fit = lc.fit_curves([train_model(name, schedule) for name, schedule in fitted.items()])
    print(f"\n{fit}\n")
    best = lc.optimal_schedule(fit, STEPS)
    print(f"{best}\n")

    new_schedules = {"wsd": shapes.warmup_stable_decay(PEAK_LR, WARMUP, STEPS // 5, STEPS)}
    new_schedules["proposed"] = best.schedule
    forecasts = {
        name: fit.predict(lc.SGD(schedule), steps) for name, schedule in new_schedules.items()
    }
    logs = {name: train_model(name, schedule) for name, schedule in new_schedules.items()}
    for name, log in logs.items():
        loss, is_after_warmup = np.asarray(forecasts[name].test_loss), steps > WARMUP
        low, high = np.asarray(fit.interval(lc.SGD(new_schedules[name]), steps))
        error = np.abs(loss / log.loss - 1)[is_after_warmup]
        covered = ((low <= log.loss) & (log.loss <= high))[is_after_warmup].mean()
        print(
            f"{name}: forecast {loss[-1]:.4f} ({low[-1]:.4f} to {high[-1]:.4f}), "
            f"trained {log.loss[-1]:.4f}. After warm-up, mean error {error.mean():.2%}, "
            f"worst {error.max():.2%}, covered {covered:.0%}."
        )
    if figure_path is not None:
        figure = fit.plot(forecasts)
        for log in logs.values():
            figure.axes[0].plot(log.steps, log.loss, "kx", markersize=3, markeredgewidth=0.6)
        figure.axes[0].set_title("Crosses: the two runs trained after their forecasts", fontsize=10)
        figure.savefig(figure_path, dpi=110)


if __name__ == "__main__":
    main()

"""Steps per CPU-second of the simulators, against a plain JAX loop that draws every input."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from timing import measure_best_times

import losscast as lc

LR = 0.1


def measure_step_rate(run: Callable[[], Any], steps: int) -> float:
    """Return warm steps per CPU-second, as the best of three calls."""
    return steps / measure_best_times(run, repeats=3, clock=time.process_time)[0]


@partial(jax.jit, static_argnums=(3, 4))
def run_baseline_sgd(features: Any, target: Any, key: Any, batch: int, steps: int) -> jax.Array:
    """Run SGD on standard normal inputs; `features` and `target` include the spectrum."""

    def apply_update(weights: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        inputs = jax.random.normal(key, (batch, len(features)))
        x = inputs @ features
        return weights - LR * (x @ weights - inputs @ target) @ x / batch, None

    return jax.lax.scan(apply_update, jnp.zeros(features.shape[1]), jax.random.split(key, steps))[0]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(0)
    print("width  batch    plain  literal     fast  fast / plain")
    for width, batch in [(400, 1), (1600, 1), (1600, 32)]:
        spectrum = lc.power_law(0.7, 0.7, 4 * width)
        instance = lc.LeastSquares(spectrum, width=width).draw(key)
        scales = jnp.sqrt(spectrum.eigenvalues)
        arrays = scales[:, None] * instance.features, scales * spectrum.target
        baseline = measure_step_rate(partial(run_baseline_sgd, *arrays, key, batch, 100), 100)
        run = partial(lc.simulate, instance, lc.SGD(LR), batch=batch, key=key, runs=1)
        literal = measure_step_rate(partial(run, 100, method="literal"), 100)
        fast = measure_step_rate(partial(run, lc.log_steps(100_000)), 100_000)
        rates = "".join(f"{value:9.0f}" for value in (baseline, literal, fast))
        print(f"{width:5}  {batch:5}{rates}  {fast / baseline:11.0f}x")


if __name__ == "__main__":
    main()

"""Warm timings of the studies, against their baselines: grid search and gradient descent."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import get_peak_gigabytes, measure_best_times, measure_warm_cpu_time

import losscast as lc


def make_problem(width: Any) -> lc.LeastSquares:
    return lc.LeastSquares(lc.power_law(0.7, 0.7, 4 * width), width=width)


def time_tuning() -> None:
    problem, samples, points_per_axis = make_problem(1600), 1e6, 6

    def compute_loss(lr_fraction: float, momentum: float, batch: float) -> jax.Array:
        optimizer = lc.SGD(lr_fraction * limits[momentum, batch], momentum)
        return lc.predict(problem, optimizer, samples / batch, batch=batch).test_loss

    axes = (
        np.geomspace(0.01, 0.9, points_per_axis),
        1 - np.geomspace(1, 0.02, points_per_axis),
        np.geomspace(1, 64, points_per_axis),
    )
    limits = {
        (momentum, batch): lc.max_stable_lr(problem, momentum=momentum, batch=batch)
        for momentum, batch in itertools.product(*axes[1:])
    }
    grid, total = measure_warm_cpu_time(
        lambda: [compute_loss(*point) for point in itertools.product(*axes)], 1
    )
    curve_seconds, start, over = (
        total / points_per_axis**3,
        lc.SGD(5.0, 0.9),
        ["lr", "momentum", "batch"],
    )
    best, seconds = measure_warm_cpu_time(
        lambda: lc.tune(problem, start, samples=samples, over=over, batch=32)
    )
    print(
        f"tune of lr, momentum and batch: {seconds:.2f} s, or "
        f"{seconds / curve_seconds:.0f} curves of {1e3 * curve_seconds:.1f} ms "
        f"({20**3 * curve_seconds / seconds:.0f}x a grid of 20 a side). "
        f"Loss {best.loss:.5e}, against {min(grid):.5e} on a grid of {points_per_axis} a side."
    )


def time_schedules() -> None:
    for width, steps in [(1600, 1e9), (1e6, 1e9), (1600, 2e4)]:
        problem = make_problem(width)
        best, seconds = measure_warm_cpu_time(
            lambda p=problem, s=steps: lc.optimal_schedule(p, s), 1
        )
        peak = get_peak_gigabytes()
        print(
            f"optimal_schedule, width {width:g}, {steps:g} steps: {seconds:.2f} s, loss "
            f"{best.loss:.5e}. Peak memory so far, compiler included, {peak:.2f} GB."
        )


def time_baseline_schedule() -> None:
    """Time Adam on 24 evenly spaced knots, with the same solver."""
    problem, steps, updates = make_problem(1600), 2e4, 300
    knots, adam = np.linspace(0, steps, 24), optax.adam(0.05)

    @jax.jit
    def apply_update(log_rates: jax.Array, state: Any) -> tuple[jax.Array, Any, jax.Array]:
        def compute_log_loss(log_rates: jax.Array) -> jax.Array:
            schedule = lc.schedules.piecewise_linear(knots, jnp.exp(log_rates))
            return jnp.log(lc.predict(problem, lc.SGD(schedule), steps).test_loss)

        value, gradient = jax.value_and_grad(compute_log_loss)(log_rates)
        increment, state = adam.update(gradient, state)
        return log_rates + increment, state, jnp.exp(value)

    def run_adam() -> jax.Array:
        log_rates = jnp.log(np.full(24, 0.1))
        state, loss = adam.init(log_rates), jnp.inf
        for _ in range(updates):
            log_rates, state, loss = apply_update(log_rates, state)
        return jnp.asarray(loss)

    loss, seconds = measure_warm_cpu_time(run_adam, 1)
    print(
        f"{updates} steps of Adam on even knots, {steps:g} steps: {seconds:.2f} s, loss {loss:.5e}."
    )


def time_frontier() -> None:
    flops, widths = np.logspace(6, 28, 50), np.logspace(1, 16, 600)
    best, seconds = measure_warm_cpu_time(lambda: lc.compute_optimal(0.7, 0.7, flops), 1)
    (elapsed,) = measure_best_times(lambda: lc.compute_optimal(0.7, 0.7, flops), repeats=1)

    def predict_losses(width: float) -> jax.Array:
        problem = make_problem(width)
        return lc.predict(problem, lc.SGD(lc.max_stable_lr(problem) / 2), flops / width).test_loss

    losses, baseline_seconds = measure_warm_cpu_time(
        lambda: jnp.stack([predict_losses(width) for width in widths]), 1
    )
    width_error = np.abs(widths[np.argmin(losses, axis=0)] / best.width - 1).max()
    print(
        f"a frontier of 50 budgets: {elapsed:.2f} s, or {seconds:.2f} s of CPU. "
        f"The envelope of {widths.size} widths takes "
        f"{baseline_seconds:.2f} s ({baseline_seconds / seconds:.1f}x), "
        f"and its widths differ by up to {width_error:.1%}."
    )


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    # The schedules go first, so that the peak memory is theirs.
    for benchmark in (time_schedules, time_baseline_schedule, time_tuning, time_frontier):
        benchmark()


if __name__ == "__main__":
    main()

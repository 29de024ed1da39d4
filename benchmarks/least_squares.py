"""Time and memory of least-squares theory: python benchmarks/least_squares.py [section ...]"""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import get_peak_gigabytes, measure_best_times

import losscast as lc

jax.config.update("jax_enable_x64", True)

# alpha, beta, width, noise, lr, batch, samples, ridge
VALUES = np.array([0.7, 0.7, 1600, 1e-6, 0.15, 1, 4000, 1e-9])
STEPS = lc.log_steps(1e12)


def make_problem(x: Any, *, finite: bool = False) -> lc.LeastSquares:
    spectrum = lc.power_law(x[0], x[1], 4 * x[2])
    data = {"samples": x[6], "ridge": x[7]} if finite else {}
    return lc.LeastSquares(spectrum, width=x[2], noise_variance=x[3], **data)


def compute_loss(
    x: Any, steps: Any = STEPS, optimizer: Any = None, *, finite: bool = False
) -> jax.Array:
    problem = make_problem(x, finite=finite)
    return lc.predict(problem, optimizer or lc.SGD(x[4]), steps, batch=x[5]).test_loss


def make_gradient(**options: Any) -> Callable[[Any], Any]:
    return jax.jit(jax.value_and_grad(lambda x: jnp.log(compute_loss(x, **options)).sum()))


def print_timings(cases: dict[str, Callable[[], Any]]) -> None:
    times = measure_best_times(*cases.values())
    for name, seconds in zip(cases, times, strict=True):
        print(f"  {name:<52}{seconds * 1e3:9.2f} ms{seconds / times[0]:9.2f}x")


def with_width(width: float) -> np.ndarray:
    return np.where(np.arange(VALUES.size) == 2, width, VALUES)


def time_sizes() -> None:
    short = lc.log_steps(1e6)
    print_timings(
        {
            "width 1e3, 1e6 steps": lambda: compute_loss(with_width(1e3), short),
            "width 1,600, 1e12 steps": lambda: compute_loss(VALUES),
            "width 1e9, 1e12 steps": lambda: compute_loss(with_width(1e9)),
        }
    )


def time_interfaces() -> None:
    jitted, mapped, value_and_grad = (
        jax.jit(compute_loss),
        jax.jit(jax.vmap(compute_loss)),
        make_gradient(),
    )
    batched_values = VALUES * np.random.default_rng(0).uniform(0.8, 1.2, (64, VALUES.size))
    print_timings(
        {
            "plain call": lambda: compute_loss(VALUES),
            "jit": lambda: jitted(VALUES),
            "jit(value_and_grad), in all six numbers": lambda: value_and_grad(VALUES),
            "grad without jit": lambda: jax.grad(lambda lr: compute_loss(VALUES, 1e9, lc.SGD(lr)))(
                0.15
            ),
            "jit(vmap) of 64": lambda: mapped(batched_values),
        }
    )


def time_optimizers() -> None:
    decay = lc.schedules.power_decay
    choices = {
        "constant lr": lc.SGD(0.15),
        "warm-up and cosine": lc.SGD(lc.schedules.warmup_cosine(0.15, 1e10, 1e12)),
        "momentum 0.9": lc.SGD(0.015, 0.9),
        "DANA-decaying": lc.Dana(0.15, decay(0.03, 1 / 1.4), decay(1, 1, 5)),
    }
    print_timings(
        {name: lambda o=choice: compute_loss(VALUES, STEPS, o) for name, choice in choices.items()}
    )


def time_finite_data() -> None:
    ridgeless = lc.LeastSquares(lc.power_law(0.7, 0.7, 6400), width=1600, samples=4000)
    value_and_grad = make_gradient(finite=True)
    print_timings(
        {
            "one pass": lambda: compute_loss(VALUES),
            "4,000 samples": lambda: lc.predict(ridgeless, lc.SGD(0.15), STEPS),
            "4,000 samples and ridge": lambda: compute_loss(VALUES, finite=True),
            "the same, with gradients in all eight numbers": lambda: value_and_grad(VALUES),
        }
    )


def time_against_simulation() -> None:
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 4000), width=1000, samples=4000)
    instance, arguments = problem.draw(jax.random.key(0)), (lc.SGD(0.5), lc.log_steps(1e6))
    theory = measure_best_times(lambda: lc.predict(problem, *arguments, batch=8))[0]
    run = measure_best_times(
        lambda: lc.simulate(instance, *arguments, batch=8, key=jax.random.key(1), runs=1), repeats=1
    )[0]
    print(f"  theory {theory * 1e3:.1f} ms, one run {run:.1f} s: {run / theory:.0f}x")


def time_convolution() -> None:
    lags = np.arange(1.0, 1e6 + 1)
    forcing, kernel = lags**-1.2, 0.2 * lags**-1.5
    print_timings(
        {
            f"solve, {size:,} points": lambda n=size: lc.volterra.solve(forcing[:n], kernel[:n])
            for size in (10**4, 10**5, 10**6)
        }
    )


def differentiate_callable_schedule() -> None:
    def compute_final_loss(rates: jax.Array) -> jax.Array:
        return compute_loss(VALUES, 1e6, lc.SGD(lambda step: rates[step]))

    jax.block_until_ready(jax.jit(jax.grad(compute_final_loss))(jnp.full(10**6, 0.1)))


COLD_CASES = {
    "first call": lambda: compute_loss(VALUES),
    "first gradient": lambda: make_gradient()(VALUES),
    "first finite-data gradient": lambda: make_gradient(finite=True)(VALUES),
    "gradient in each of 1e6 steps of a bare schedule": differentiate_callable_schedule,
}


def time_cold_calls() -> None:
    for name in COLD_CASES:
        subprocess.run([sys.executable, __file__, name], check=True)


def run_cold(name: str) -> None:
    start = time.perf_counter()
    jax.block_until_ready(COLD_CASES[name]())
    peak = get_peak_gigabytes()
    print(f"  {name:<52}{time.perf_counter() - start:9.1f} s {peak:9.2f} GB", flush=True)


# "cold" comes first: a child process inherits the peak memory of its parent.
SECTIONS = {
    "cold": time_cold_calls,
    "sizes": time_sizes,
    "interfaces": time_interfaces,
    "optimizers": time_optimizers,
    "finite_data": time_finite_data,
    "against_simulation": time_against_simulation,
    "convolution": time_convolution,
}

if __name__ == "__main__":
    selection = sys.argv[1:]
    if selection and selection[0] in COLD_CASES:
        run_cold(selection[0])
    for name, section in SECTIONS.items():
        if not selection or name in selection:
            print(name, flush=True)
            section()

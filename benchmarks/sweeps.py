"""A sweep against a warm call and a bare jit(vmap): python benchmarks/sweeps.py [points ...]"""

import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
from timing import get_peak_gigabytes, measure_best_times

import losscast as lc

jax.config.update("jax_enable_x64", True)
STEPS = lc.log_steps(1e9)
# One vmap cannot hold every point in memory, so the baseline takes this many at a time.
BASELINE_BATCH = 100 if jax.default_backend() == "cpu" else 5000


def predict_curve(alpha: Any, beta: Any, lr: Any) -> lc.Curve:
    problem = lc.LeastSquares(lc.power_law(alpha, beta, dim=6400), width=1600)
    return lc.predict(problem, lc.SGD(lr), STEPS)


def make_grid(points: int) -> dict[str, np.ndarray]:
    alpha, beta = np.linspace(0.6, 1.4, points // 100), np.linspace(0.2, 1.2, 10)
    return {"alpha": alpha, "beta": beta, "lr": np.geomspace(0.01, 0.2, 10)}


def sweep_with_store(points: int) -> Any:
    with tempfile.TemporaryDirectory() as store:
        return lc.sweep(predict_curve, make_grid(points), store=store)


def main(sizes: list[int]) -> None:
    for points in sizes:
        start = time.perf_counter()
        runs = sweep_with_store(points)
        seconds_per_point = (time.perf_counter() - start) / points
        peak = get_peak_gigabytes()
        assert (runs.status == lc.Status.OK).all()
        print(
            f"{points:,} curves into a store: {seconds_per_point * 1e3:.2f} ms each, "
            "compilation included; "
            f"peak {peak:.2f} GB, of which the result is {runs.nbytes / 2**30:.2f}",
            flush=True,
        )
        del runs

    count = 10 * BASELINE_BATCH
    columns = np.reshape(np.meshgrid(*make_grid(count).values(), indexing="ij"), (3, 10, -1))
    baseline = jax.jit(jax.vmap(predict_curve))
    cases = {
        "warm plain calls": lambda: [predict_curve(*point) for point in columns.reshape(3, -1).T],
        "bare jit(vmap)": lambda: [
            jax.device_get(baseline(*batch)) for batch in columns.swapaxes(0, 1)
        ],
        "sweep": lambda: lc.sweep(predict_curve, make_grid(count)),
        "sweep with a store": lambda: sweep_with_store(count),
    }
    print(f"The same {count:,} curves, warm, in turn:")
    for name, seconds in zip(cases, measure_best_times(*cases.values(), repeats=3), strict=True):
        print(f"  {name:<22}{seconds / count * 1e3:7.2f} ms each")


if __name__ == "__main__":
    main([int(float(size)) for size in sys.argv[1:]] or [10**4, 10**5])

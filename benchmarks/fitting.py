"""The time to read and fit three logs, each case in a new process, so with all compilation."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import losscast as lc

TOTAL_STEPS = 10**6


def write_logs(directory: Path, row_count: int) -> list[Path]:
    """SGD's curves by theory, with the scatter of a logged loss."""
    problem = lc.LeastSquares(lc.power_law(0.7, 0.3, 10**6), width=10**4, noise_variance=0.1)
    steps, rng = np.linspace(0, TOTAL_STEPS, row_count + 1)[1:], np.random.default_rng(0)
    grid = np.unique(
        np.concatenate([lc.log_steps(TOTAL_STEPS, 200), np.linspace(0, TOTAL_STEPS, 2001)])
    )
    shapes = {"constant": (1, 1, 1), "linear": (0.55, 0.55, 0.1), "drop": (1, 0.3, 0.3)}
    for name, lr_factors in shapes.items():
        knots = TOTAL_STEPS * np.array([0, 0.02, 0.5, 0.5, 1]), 0.1 * np.array([0, 1, *lr_factors])
        curve = lc.predict(problem, lc.SGD(lc.schedules.piecewise_linear(*knots)), grid)
        loss = np.interp(steps, grid, curve.test_loss) * rng.lognormal(0, 0.01, row_count)
        table = np.column_stack([steps, np.interp(steps, *knots), loss])
        np.savetxt(
            directory / f"{name}.csv", table, "%.8g", ",", header="step,lr,loss", comments=""
        )
    return sorted(directory.glob("*.csv"))


def time_fit(paths: list[str]) -> None:
    start, cpu = time.perf_counter(), time.process_time()
    logs = [lc.read_log(path) for path in paths]
    read_seconds = time.perf_counter() - start
    lc.fit_curves(logs)
    total, cpu = time.perf_counter() - start, time.process_time() - cpu
    print(
        f"3 logs of {logs[0].steps.size:,} rows: {total:.1f} s, {read_seconds:.1f} s of it reading"
    )
    print(f"  ({cpu:.1f} s of CPU)")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:]:
        time_fit(sys.argv[1:])
        return
    for row_count in (200, 10**6):
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(
                [sys.executable, __file__, *write_logs(Path(directory), row_count)], check=True
            )


if __name__ == "__main__":
    main()

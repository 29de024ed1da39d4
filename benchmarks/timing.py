"""Warm timings that can be compared on a noisy machine."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax


def measure_best_times(
    *runs: Callable[[], Any], repeats: int = 25, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return each run's minimum seconds. Runs are interleaved, so that all see the same load."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats + 1):
        for run, durations in zip(runs, times, strict=True):
            start = clock()
            jax.block_until_ready(run())
            durations.append(clock() - start)
    return [min(durations[1:]) for durations in times]


def time_call(
    run: Callable[[], Any], clock: Callable[[], float] = time.perf_counter
) -> tuple[Any, float]:
    """Return the result of one call, and its seconds, including any compilation."""
    start = clock()
    return jax.block_until_ready(run()), clock() - start


def measure_warm_cpu_time(run: Callable[[], Any], repeats: int = 2) -> tuple[Any, float]:
    """Return the result of a first call, and the minimum CPU seconds of `repeats` more."""
    result = jax.block_until_ready(run())
    return result, min(time_call(run, time.process_time)[1] for _ in range(repeats))


def get_peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    """Return the peak resident memory of this process, or of one of its children."""
    return resource.getrusage(who).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)

"""Every public function and command: python benchmarks/everything.py [name[/interface] ...]

Each row is a new process with no compiled code, on whichever backend JAX finds. It makes a first
call and warm ones at the usual size, and then at ten times that. A vmap is timed per member.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from cases import COMMANDS, FUNCTIONS, CaseFunction
from timing import get_peak_gigabytes, measure_best_times

SCALES, VMAP_SIZE = (1, 10), 4


def apply_interface(interface: str, function: CaseFunction) -> Callable[[], Any]:
    if interface == "vmap":
        mapped = jax.jit(jax.vmap(function))
        return lambda: mapped(np.linspace(0.95, 1.05, VMAP_SIZE))
    gradient = jax.grad(lambda x: function(x).sum())
    wrapped = {"plain": function, "jit": jax.jit(function), "grad": jax.jit(gradient)}[interface]
    return lambda: wrapped(1.0)


def measure_function(name: str, interface: str) -> Iterator[float]:
    for scale in SCALES:
        run = apply_interface(interface, FUNCTIONS[name].build(scale))
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        yield (cold := time.perf_counter() - start)
        if isinstance(result, jax.Array) and not np.isfinite(result).all():
            raise SystemExit("its result is not finite")
        start = time.perf_counter()
        jax.block_until_ready(run())
        warm = min(time.perf_counter() - start, cold)
        if warm < 0.3:
            warm = measure_best_times(run, repeats=int(min(0.3 / warm, 20)))[0]
        yield warm / (VMAP_SIZE if interface == "vmap" else 1)
        device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
        yield max(get_peak_gigabytes(), device_bytes / 2**30)


def measure_command(name: str) -> Iterator[float]:
    """Cold is the first command with an empty cache, and warm the same command again."""
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as cache:
            for _ in ("cold", "warm"):
                command = [sys.executable, "-m", "losscast", name, *COMMANDS[name](scale).split()]
                start = time.perf_counter()
                environment = os.environ | {"XDG_CACHE_HOME": cache}
                subprocess.run(command, env=environment, check=True, capture_output=True)
                yield time.perf_counter() - start
        yield get_peak_gigabytes(resource.RUSAGE_CHILDREN)


def print_row(name: str, interface: str) -> bool:
    # This process stays off the accelerator, and leaves all its memory to the row's.
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, __file__, "--row", name, interface]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        cells = f"  FAILED: {(child.stderr.strip().splitlines() or ['killed'])[-1]}"
    else:
        sizes = np.reshape(json.loads(child.stdout), (len(SCALES), 3))
        cells = "".join(f"{cold:9.2f}{warm * 1e3:10.2f}{peak:7.2f}" for cold, warm, peak in sizes)
    print(f"{name:<30}{interface:<8}{cells}", flush=True)
    return not child.returncode


def main(selection: list[str]) -> None:
    if selection[:1] == ["--row"]:
        jax.config.update("jax_enable_x64", True)
        name, interface = selection[1:]
        is_command = interface == "command"
        print([*(measure_command(name) if is_command else measure_function(name, interface))])
        return
    rows = [(name, each) for name, case in FUNCTIONS.items() for each in case.interfaces]
    rows += [(name, "command") for name in COMMANDS]
    print(f"{'':38}{'the usual size':>26}{'ten times that':>26}")
    print(" " * 38 + f"{'cold s':>9}{'warm ms':>10}{'GB':>7}" * 2)
    selected_rows = [row for row in rows if not selection or {*row, "/".join(row)} & {*selection}]
    sys.exit(not all([print_row(*row) for row in selected_rows]))


if __name__ == "__main__":
    main(sys.argv[1:])

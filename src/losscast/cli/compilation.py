"""JAX's settings for a command, most of whose time goes to compiling."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Generator
from pathlib import Path

import jax

from .._core.compilation_cache import enable_compilation_cache

_OPTIMIZATION_OPTION = "jax_disable_most_optimizations"


@contextlib.contextmanager
def configure_jax() -> Generator[None]:
    """Set JAX's options for one command, and undo its `disable_xla_optimization` afterwards."""
    jax.config.update("jax_enable_x64", True)
    # OpenBLAS's threads spin while they wait. A few gain little, and one busy core stalls them all.
    if (os.cpu_count() or 1) <= 4:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Without a writable cache directory, commands are only slower.
    with contextlib.suppress(ValueError):
        enable_compilation_cache()
    was_disabled = jax.config.read(_OPTIMIZATION_OPTION)
    try:
        yield
    finally:
        jax.config.update(_OPTIMIZATION_OPTION, was_disabled)


def disable_xla_optimization() -> None:
    """For code that runs once: it compiles in half the time, and runs five times slower.

    It has no effect if the user has set `XLA_FLAGS`.
    """
    if "XLA_FLAGS" not in os.environ:
        jax.config.update(_OPTIMIZATION_OPTION, True)


def cache_on_disk(key: str, compute: Callable[[], float]) -> float:
    """Return `compute()`, cached with the compiled code. `key` must contain all of its inputs."""
    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    if not cache_directory:
        return compute()
    # Another release may compute another value.
    key += importlib.metadata.version("losscast")
    path = Path(cache_directory) / f"losscast-{hashlib.sha256(key.encode()).hexdigest()}"
    with contextlib.suppress(OSError, ValueError):
        # A truncated file lacks the closing bracket, and fails to parse.
        return json.loads(path.read_text())[0]
    value = compute()
    with contextlib.suppress(OSError):
        path.write_text(json.dumps([value]))
    return value

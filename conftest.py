import os
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import pytest
from hypothesis import settings

import losscast as lc

# OpenBLAS's idle threads spin, and starve the other test processes. LAPACK loads on first use.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a GPU, the first test process would otherwise reserve most of the memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)
# Most of the suite's time is compilation, and files share many programs.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
matplotlib.use("Agg")

MAX_MEMORY_MAPS = 35_000
# These modules run each program only a few times. Without XLA's optimizations it compiles 40%
# faster, and runs about seven times slower.
UNOPTIMIZED_MODULES = {
    "test_adaptive_rules",
    "test_compilation",
    "test_corners",
    "test_custom_optimizers",
    "test_plotting",
    "test_preconditioned",
    "test_predict",
    "test_printing",
    "test_sensitivities",
    "test_transformations",
    "test_vanishing_gradient",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, lc=lc)


@pytest.fixture(autouse=True, scope="module")
def _set_optimization_level(request):
    jax.config.update("jax_disable_most_optimizations", request.path.stem in UNOPTIMIZED_MODULES)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    # Every compiled kernel holds memory maps, and Linux allows a process only 65,530.
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _start_module_without_compiled_code():
    # Some tests check what is compiled, and must not depend on the modules that ran before.
    jax.clear_caches()

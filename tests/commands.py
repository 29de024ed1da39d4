import os
from unittest import mock

import jax
from typer.testing import CliRunner

from losscast.cli import app


def run(line):
    """Run a command, and leave JAX's settings and its cache of compiled code as they were."""
    name = "jax_persistent_cache_min_compile_time_secs"
    threshold = getattr(jax.config, name)
    # Once XLA has started, a command cannot change its flags for the other tests.
    jax.devices()
    arguments = line.split() if isinstance(line, str) else line
    try:
        with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=""):
            return CliRunner().invoke(app, arguments, catch_exceptions=False)
    finally:
        jax.config.update(name, threshold)

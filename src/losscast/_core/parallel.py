"""A thread-parallel map over CPU cores, since XLA parallelizes a small program poorly."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from .validation import is_traced


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_on_cores(function: Callable[[Any, Any], Any], shared: Any, items: Any) -> Any:
    """Map the jitted `function(shared, item)` over `items`, and stack the results like `lax.map`.

    An eager call compiles `function` for one item, so the code is reused for any item count.
    """
    host_items = None if is_traced((shared, items)) else np.asarray(items)
    first_result = None if host_items is None else function(shared, host_items[0])
    if host_items is None or is_traced(first_result):
        return jax.lax.map(lambda item: function(shared, item), items)

    def solve_item(item: Any) -> Any:
        # The caller's `with jax.enable_x64()` context is thread-local.
        with jax.enable_x64(True):
            return jax.device_get(function(shared, item))

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        other_results = list(pool.map(solve_item, host_items[1:]))
    return jax.device_put(jax.tree.map(lambda *xs: np.stack(xs), first_result, *other_results))

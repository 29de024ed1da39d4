"""Distribute a sweep over the processes of `jax.distributed`.

Each host computes its own chunks on its own devices. They communicate before and after that.
"""

from typing import Any

import jax
import numpy as np

from .._core.digest import compute_digest
from .axis import Indices
from .outputs import Arrays

_MAX_TRANSFER_BYTES = 2**26


def assign_chunks_to_hosts(chunk_count: int, host_count: int) -> Indices:
    """Return each chunk's host. Round-robin could give one host all of an axis's slowest value.

    Multiples of the golden ratio spread every regular run of chunks evenly, whatever its stride.
    """
    ranks = np.argsort(np.argsort(np.arange(chunk_count) * (5**0.5 - 1) / 2 % 1))
    return ranks * host_count // chunk_count


def require_same_on_all_hosts(identity: Any) -> None:
    """Check that all hosts have one `identity`. This connects them, before any can time out."""
    if jax.process_count() == 1:
        return
    digests = _gather_from_hosts(np.frombuffer(bytes.fromhex(compute_digest(identity)), np.uint8))
    if (digests != digests[0]).any():
        raise ValueError(
            "Every host must sweep the same `function` over the same `grid`, with the same `store` "
            "and `chunk`, but they differ. Do not draw the grid from an unseeded generator."
        )


def is_true_on_any_host(flag: bool) -> bool:
    return flag if jax.process_count() == 1 else bool(_gather_from_hosts(np.array([flag])).any())


def gather_results(results: Arrays, owners: Indices) -> None:
    """All-gather `results` in place: each host receives the points that the others own."""
    if jax.process_count() == 1:
        return
    host_points = [np.flatnonzero(owners == host) for host in range(jax.process_count())]
    max_point_count = max(points.size for points in host_points)
    for values in results.values():
        # Bytes are transferred exactly, whether or not JAX has 64 bits enabled.
        rows = values.reshape(len(values), -1).view(np.uint8)
        row_count = min(
            max(_MAX_TRANSFER_BYTES // max(rows[0].size * len(host_points), 1), 1), max_point_count
        )
        for start in range(0, max_point_count, row_count):
            parts = [points[start : start + row_count] for points in host_points]
            received = _gather_from_hosts(rows[np.resize(parts[jax.process_index()], row_count)])
            for part, sent in zip(parts, received, strict=True):
                rows[part] = sent[: part.size]


def _gather_from_hosts(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(array)

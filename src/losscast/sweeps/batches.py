"""Batch scheduling: batches run in chunk order, a few concurrently."""

import collections
import heapq
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .axis import Indices
from .devices import BatchRunner, get_concurrent_batch_count
from .grid import Grid
from .groups import TracedGroup
from .outputs import Arrays
from .tracker import ChunkTracker

# Running or queued batches per worker, so that no worker idles while a chunk is saved.
_BATCHES_PER_WORKER = 2


def run_batches(
    grid: Grid,
    groups: Sequence[TracedGroup],
    tracker: ChunkTracker,
    max_points: int | None,
) -> Generator[tuple[Indices, Arrays]]:
    """Yield each batch of the points that `tracker` marks as missing, with its outputs."""
    worker_count = get_concurrent_batch_count()
    running: collections.deque[tuple[Indices, Future[Arrays]]] = collections.deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for batch in _schedule_batches(
            grid, groups, tracker.missing, tracker.chunk_ids, max_points
        ):
            if batch is not None:
                running.append((batch[1], batch[0].submit(pool, batch[1])))
            while len(running) > (0 if batch is None else _BATCHES_PER_WORKER * worker_count):
                points, future = running.popleft()
                yield points, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _schedule_batches(
    grid: Grid,
    groups: Sequence[TracedGroup],
    missing: np.ndarray,
    chunk_ids: Indices,
    max_points: int | None,
) -> Iterator[tuple[BatchRunner, Indices] | None]:
    """Yield batches. None, before each compilation and at the end, flushes the running ones."""
    queues = [group.points[missing[group.points]] for group in groups]
    queues = [points[np.argsort(chunk_ids[points], kind="stable")] for points in queues]
    heap = sorted(
        (chunk_ids[points[0]], group_index)
        for group_index, points in enumerate(queues)
        if points.size
    )
    runners: dict[int, BatchRunner] = {}
    while heap:
        group_index = heapq.heappop(heap)[1]
        if group_index not in runners:
            yield None
            runners[group_index] = BatchRunner(
                grid, groups[group_index], queues[group_index].size, max_points
            )
        points, queues[group_index] = np.split(queues[group_index], [runners[group_index].size])
        yield runners[group_index], points
        if queues[group_index].size:
            heapq.heappush(heap, (chunk_ids[queues[group_index][0]], group_index))
        else:
            del runners[group_index]
    yield None

"""`sweep`: group the points, compute those that the store lacks, and label the result."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._core.progress import is_interactive, make_progress_bar
from .._core.validation import as_static_size, require_flags
from . import hosts
from .batches import run_batches
from .chunks import plan_chunks
from .grid import Grid
from .groups import SweepTask, TracedAxes, TracedGroup, UntracedGroup, group_points, is_pure
from .outputs import build_dataset
from .results import EagerEvaluator, EagerResult, ResultBuffer
from .tracker import ChunkTracker
from .verification import Verifier

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_PROBE_COUNT = 100


def sweep(
    function: Callable[..., Any],
    grid: "Mapping[str, Any] | Iterable[Mapping[str, Any]] | pd.DataFrame",
    *,
    store: str | os.PathLike[str] | None = None,
    chunk: int | None = None,
    static: Collection[str] = (),
    progress: bool | None = None,
) -> "xr.Dataset":
    """Evaluate `function(**point)` at every point of `grid`, on all devices and hosts.

    Axes that JAX can trace are vmapped, and the others compile separately. A point that diverges
    or is invalid or unsupported keeps its status, and affects no other. One that is UNRESOLVED is
    called again eagerly, so that the solver can refine its sizes.

    Arguments:
        function: returns an array, which is named "value"; a `Curve`, which keeps its fields; or
            a dict, tuple or other pytree of these.
        grid: a dict of axes, for their product; or a list of dicts, or a DataFrame, for those
            points alone, along the dimension "point". Values may be numbers, names, or objects
            such as optimizers, and a dict of them gives them its keys as labels.
        store: a directory in which each finished chunk is saved, as Zarr. A rerun computes the
            missing chunks. It first recomputes a sample of the stored points, and raises
            ValueError if they differ, or if the grid does.
        chunk: the maximum points to run or save at once. By default it fits the device's memory.
        static: axes to keep concrete, even if they could be traced.
        progress: whether to show a progress bar. By default, in a terminal or a notebook.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> def curve(lr, batch):
    ...     return lc.predict(problem, lc.SGD(lr), [0, 1], batch=batch)
    >>> runs = lc.sweep(curve, {"lr": [0.1, 0.2, 0.3], "batch": [1, 4]})
    >>> runs.test_loss.dims
    ('lr', 'batch', 'steps')
    >>> round(runs.test_loss.sel(lr=0.1, batch=1, steps=1).item(), 6)  # 1 - 2 lr + 3 lr^2
    0.83
    """
    task = SweepTask(function, Grid(grid))
    parsed_grid, evaluator = task.grid, EagerEvaluator(task)
    require_flags(progress=False if progress is None else progress)
    max_points = None if chunk is None else as_static_size(chunk, "chunk")
    show_bar = (is_interactive() if progress is None else progress) and jax.process_index() == 0
    with make_progress_bar(
        total=parsed_grid.size, desc="Sweeping", unit="point", disable=not show_bar
    ) as progress_bar:
        groups = list(
            group_points(task, np.arange(parsed_grid.size), _select_axes(parsed_grid, static))
        )
        traced = [group for group in groups if isinstance(group, TracedGroup)]
        if traced and not is_pure(task, traced[0]):
            groups, traced = [UntracedGroup(np.arange(parsed_grid.size))], []
        untraced = [
            int(p) for group in groups if isinstance(group, UntracedGroup) for p in group.points
        ]
        eager_results = _evaluate_eagerly(
            evaluator,
            untraced,
            progress_bar,
            is_all_untraced=not traced,
            has_store=store is not None,
        )
        buffer = ResultBuffer(parsed_grid.size, traced, eager_results)
        dataset = build_dataset(parsed_grid, buffer.variables, buffer.results, buffer.steps)

        static_axes, opened_store = _find_static_axes(parsed_grid, traced), None
        chunks = plan_chunks(parsed_grid, static_axes, jax.process_count(), max_points)
        if store is not None:
            from .store import Store

            opened_store = Store(store, dataset, parsed_grid, chunks)
            chunks = opened_store.chunks
        constants = [group.constants for group in traced]
        hosts.require_same_on_all_hosts(
            (parsed_grid.compute_digest(), chunks, [*buffer.variables], constants)
        )

        verifier = Verifier(parsed_grid, groups, buffer, evaluator, max_points)
        tracker = ChunkTracker(chunks, opened_store, verifier)
        mismatch = tracker.find_mismatch()
        if opened_store is not None and hosts.is_true_on_any_host(mismatch is not None):
            raise opened_store.make_mismatch_error(
                mismatch or "another host found a different value"
            )
        tracker.mark_finished(np.array(untraced, int))
        progress_bar.total = tracker.owned_count
        # Stored points do not count toward the rate.
        progress_bar.n = progress_bar.initial = progress_bar.last_print_n = (
            tracker.owned_count - int(tracker.missing.sum())
        )
        with contextlib.closing(run_batches(parsed_grid, traced, tracker, max_points)) as batches:
            for batch, arrays in batches:
                buffer.store_batch(batch, arrays, evaluator)
                tracker.mark_finished(batch)
                progress_bar.update(batch.size)
    hosts.gather_results(buffer.results, tracker.owners[tracker.chunk_ids])
    evaluator.warn_about_failures(*buffer.find_failures())
    return dataset


def _select_axes(grid: Grid, static: Any) -> TracedAxes:
    names = [static] if isinstance(static, str) or not isinstance(static, Iterable) else [*static]
    if unknown := [name for name in names if not isinstance(name, str) or name not in grid.axes]:
        raise ValueError(f"`static` names {unknown[0]!r:.60}, but the axes are {list(grid.axes)}.")
    return {name: axis.prefers_floats for name, axis in grid.axes.items() if name not in names}


def _find_static_axes(grid: Grid, groups: Sequence[TracedGroup]) -> list[str]:
    """Return the axes whose values do not all share one program."""
    return [
        name
        for name, axis in grid.axes.items()
        if axis.structure_ids.any() or any(name not in group.axes for group in groups)
    ]


def _evaluate_eagerly(
    evaluator: EagerEvaluator,
    points: list[int],
    progress_bar: Any,
    *,
    is_all_untraced: bool,
    has_store: bool,
) -> dict[int, EagerResult | None]:
    """Evaluate untraced `points` eagerly, before all others: only a call gives their shapes."""
    eager_results, stride = {}, max(len(points) // _PROBE_COUNT, 1)
    # A bug in the function fails everywhere, so a strided sample of the grid is evaluated first.
    probes = points[::stride]
    for point in dict.fromkeys(probes + points):
        eager_results[point] = evaluator(point)
        if has_store and eager_results[point] is not None:
            raise ValueError(
                "A `store` needs a pure `function` that JAX can trace, and JAX cannot trace this "
                "one. Write it so that jax.jit takes it (no float(), NumPy or `if` on a result, "
                "and no unseeded random numbers), or leave out `store` and save the dataset "
                "yourself."
            )
        if (
            is_all_untraced
            and len(eager_results) == len(probes)
            and evaluator.first_error
            and not any(eager_results.values())
        ):
            raise evaluator.first_error[1]
        progress_bar.update()
    return eager_results

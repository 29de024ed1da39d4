"""Sorting rows by step, and discarding the rows that a restart replaced."""

import itertools

import numpy as np


def select_surviving_rows(steps: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that no restart replaced, in increasing order of step.

    >>> select_surviving_rows(np.array([1, 2, 3, 4, 5, 3, 4])).tolist()
    [0, 1, 5, 6]
    >>> select_surviving_rows(np.array([1, 10, 11, 2, 3, 4])).tolist()
    [0, 3, 4, 5, 1, 2]
    """
    rows = np.arange(steps.size)
    if is_newest_first(steps):
        rows, steps = rows[::-1], steps[::-1]
    # A row survives if every later restart resumes beyond its step.
    resumed_at = np.full(steps.size, np.inf)
    restarts = find_restarts(steps)
    resumed_at[restarts - 1] = steps[restarts]
    latest_first = np.flatnonzero(steps < np.minimum.accumulate(resumed_at[::-1])[::-1])[::-1]
    return rows[latest_first[np.unique(steps[latest_first], return_index=True)[1]]]


def is_newest_first(steps: np.ndarray) -> bool:
    increments = np.diff(steps)
    return bool(np.count_nonzero(increments < 0) > 3 * np.count_nonzero(increments > 0))


def find_restarts(steps: np.ndarray) -> np.ndarray:
    """Return the rows from which the run repeats updates that it has already logged.

    A decreasing step is not enough: rows that were sorted as text, or files that were joined in
    the wrong order, fill gaps between earlier rows and repeat nothing.
    """
    increments = np.diff(steps)
    decreases = np.flatnonzero(increments < 0) + 1
    # Shuffled rows decrease at every second row.
    if not 0 < decreases.size <= max(1, steps.size // 4) or _is_sorted_as_text(steps):
        return decreases[:0]
    _, first_rows, inverse = np.unique(steps, return_index=True, return_inverse=True)
    restarts = []
    for start, row in zip(np.append(0, decreases), decreases, strict=False):
        if row + 1 == steps.size or increments[row] < 0:
            continue
        # A resumed run may log at other steps, between those of the abandoned rows.
        abandoned = steps[start:row]
        low, high = np.searchsorted(abandoned, steps[row : row + 2])
        is_interleaved = 0 < low < high <= min(low + 2, abandoned.size - 1)
        if first_rows[inverse[row]] < row or is_interleaved:
            restarts.append(row)
    return np.array(restarts, int)


def _is_sorted_as_text(steps: np.ndarray) -> bool:
    labels = (f"{step:.0f}" for step in steps)
    return all(first <= second for first, second in itertools.pairwise(labels))

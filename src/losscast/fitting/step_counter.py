"""The number of updates at each row of a table."""

# pandas annotates every subscript as a union of a frame, a series and an array.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportReturnType=false

import numpy as np
import pandas as pd

from .columns import (
    find_epoch_columns,
    find_step_columns,
    format_names,
    is_call_counter,
    match_name,
)
from .numbers import coerce_numbers, parse_numbers

# Training loops call their logger a few times for each logged step. A regular spacing of at least
# this many counts therefore shows that the loop passed its own step.
_MIN_EXPLICIT_SPACING = 5


def read_curve(
    table: pd.DataFrame, name: str, step_column: str | None, steps_per_epoch: float | None
) -> tuple[pd.Series, pd.Series]:
    """Return the steps and the values of column `name`, in the rows that have both."""
    table = table.loc[table[name].notna()]
    if table.empty:
        raise ValueError(f"The column {name!r} is empty in every row with a step.")
    epoch = next((x for x in find_epoch_columns(table.columns) if bool(table[x].count())), None)
    counter = _choose_counter(table, step_column, epoch)
    if counter is None and (epoch is None or steps_per_epoch is None):
        alternative = f", or `steps_per_epoch` to convert {epoch!r}" if epoch else ""
        raise ValueError(
            f"It has no step column among {format_names(table.columns)}. Give its name as "
            f"`step_column`{alternative}."
        )
    counts, values = parse_numbers(table[counter or epoch]), parse_numbers(table[name])
    counts = counts.reindex(values.index).dropna()
    if counts.empty:
        raise ValueError(f"The column {name!r} is empty in every row with a step.")
    if counter is None or (counter == epoch and steps_per_epoch is not None):
        # Integer epochs from 0 are indices of epochs that have ended.
        is_index = counts.min() == 0 and (counts % 1 == 0).all()
        counts = ((counts + is_index) * steps_per_epoch).round()
    elif epoch is not None and _resets_each_epoch(table, counter, epoch):
        counts = _accumulate_epochs(table, counts, epoch, steps_per_epoch)
    elif step_column is None and is_call_counter(counter, table.columns):
        _check_explicit_steps(counts)
    return counts, values[counts.index]


def _choose_counter(table: pd.DataFrame, step_column: str | None, epoch: str | None) -> str | None:
    names = list(table.columns)
    if step_column is not None:
        if not (found := match_name(names, step_column)):
            raise ValueError(
                f"It has no column {step_column!r} among {format_names(names)}. Give its name as "
                "`step_column`."
            )
        return max(found, key=lambda name: table[name].count())
    candidates = [name for name in find_step_columns(names) if bool(table[name].count())]

    def list_defects(name: str) -> tuple[bool, ...]:
        return (
            2 * table[name].count() < len(table),
            not _is_counter(table[name]),
            is_call_counter(name, names),
            epoch is not None and _resets_each_epoch(table, name, epoch),
        )

    best = (
        min(candidates, key=list_defects) if len(candidates) > 1 else next(iter(candidates), None)
    )
    # A constant column, such as a batch size, counts nothing.
    cells = np.asarray(table[best].dropna() if best is not None else [])
    return None if cells.size > 2 and (cells == cells[0]).all() else best


def _is_counter(cells: pd.Series) -> bool:
    numbers = coerce_numbers(cells.dropna().iloc[:1000]).dropna()
    return numbers.empty or (numbers.nunique() > 1 and bool((numbers % 1 == 0).mean() > 0.9))


def _resets_each_epoch(table: pd.DataFrame, counter: str, epoch: str) -> bool:
    """Whether the counts of most epochs begin before those of the previous epoch end."""
    epochs = np.floor(coerce_numbers(table[epoch]))
    ranges = coerce_numbers(table[counter]).groupby(epochs).agg(["min", "max"]).dropna()
    first, last = ranges.to_numpy().T
    # The second condition excludes a restart from a checkpoint at the end of an epoch.
    resets = (first[1:] < last[:-1]) & (first[1:] < (first[:-1] + last[:-1]) / 2)
    return 2 * np.count_nonzero(resets) > resets.size


def _accumulate_epochs(
    table: pd.DataFrame, counts: pd.Series, epoch: str, steps_per_epoch: float | None
) -> pd.Series:
    epochs = np.floor(coerce_numbers(table[epoch])).ffill().bfill()[counts.index]
    if steps_per_epoch is None:
        # Console lines such as "step 100/430" state the length.
        totals = coerce_numbers(table.get(f"{counts.name} total", pd.Series())).dropna().unique()
        if len(totals) == 1:
            steps_per_epoch = totals[0]
        elif (np.diff(np.unique(counts)) == 1).all() and counts.min() <= 1:
            steps_per_epoch = counts.nunique()
        else:
            raise ValueError(
                f"The column {counts.name!r} resets in each {epoch!r}, and the rows do not show "
                f"an epoch's length: the highest count is {counts.max():.0f}. Give the number of "
                "updates in an epoch as `steps_per_epoch`."
            )
    if counts.max() > steps_per_epoch:
        raise ValueError(
            f"`steps_per_epoch` is {steps_per_epoch:g}, but {counts.name!r} reaches "
            f"{counts.max():.0f} in one {epoch!r}."
        )
    return counts + (epochs - min(epochs.min(), 1)) * steps_per_epoch


def _check_explicit_steps(counts: pd.Series) -> None:
    spacings = np.diff(np.unique(counts)).astype(int)
    if spacings.size < 2:
        return
    median = np.median(spacings)
    spacing = median if np.mean(spacings == median) > 0.75 else np.gcd.reduce(spacings)
    if spacing < _MIN_EXPLICIT_SPACING:
        raise ValueError(
            f"The column {counts.name!r} of Weights & Biases may count calls of the logger, not "
            "updates. Export the chart with the trainer's own step, such as global_step, on its "
            f"x axis. If each count is one update, give `step_column` as {counts.name!r}."
        )

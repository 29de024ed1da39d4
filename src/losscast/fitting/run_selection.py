"""Selecting one run's training rows from a table that also holds other runs, or validation."""

# pandas annotates every subscript as a union of a frame, a series and an array.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportReturnType=false
# pyright: reportAssignmentType=false, reportCallIssue=false

import numpy as np
import pandas as pd

from .columns import (
    find_epoch_columns,
    find_loss_columns,
    find_run_columns,
    find_step_columns,
    format_names,
    is_validation_name,
    normalize_name,
    split_run_prefix,
)
from .row_order import find_restarts, is_newest_first

_TRAINING_LABELS = ("", "train", "training")
_MAX_SPLIT_LABELS, _MAX_TESTED_GROUPS = 16, 16


def select_run_columns(table: pd.DataFrame, run: str | None) -> tuple[pd.DataFrame, str | None]:
    """Drop other runs' columns from a Weights & Biases export, and return the run that is left.

    Any other table is returned whole, with the run None.
    """
    prefixes = {name: split_run_prefix(name)[0] for name in table.columns}
    runs = list(dict.fromkeys(filter(None, prefixes.values())))
    if not runs or (len(runs) == 1 and run is not None and find_run_columns(table.columns)):
        return table, None
    if run is None and len(runs) > 1:
        raise ValueError(f"It holds several runs: {format_names(runs)}. Choose one with `run`.")
    if run is not None and run not in runs:
        raise ValueError(f"`run` is {run!r}, but the runs are {format_names(runs)}.")
    run = run or runs[0]
    return table.loc[:, [prefix in ("", run) for prefix in prefixes.values()]], run


def match_run(table: pd.DataFrame, run: str, run_columns: list[str]) -> dict[str, str]:
    """Parse `run`, a label or "column=label,column=label", into a label for each column.

    `run_columns` are searched first. The result is empty if no column has the label.
    """
    for name in dict.fromkeys([*run_columns, *find_run_columns(table.columns), *table.columns]):
        is_searched = name in run_columns or not run[:1].isdigit() or find_run_columns([name])
        if is_searched and (get_labels(table[name]) == run).any():
            return {name: run}
    pairs = [part.partition("=") for part in run.split(",")]
    labels = {name.strip(): label.strip() for name, _, label in pairs}
    return labels if "=" in run and set(labels) <= set(table.columns) else {}


def get_labels(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.strip().fillna("")


def find_training_rows(table: pd.DataFrame) -> pd.Series:
    """Mask out the rows that a column labels as validation, if it labels others as training."""
    mask = pd.Series(True, table.index)
    for name in table.columns:
        if _has_few_labels(table[name]):
            labels = get_labels(table[name])
            distinct = list(labels.unique())
            if any(normalize_name(label) in _TRAINING_LABELS for label in distinct):
                mask &= ~labels.isin(list(filter(is_validation_name, distinct)))
    return mask


def _has_few_labels(cells: pd.Series) -> bool:
    # The first rows exclude most numeric columns at no cost.
    return all(part.nunique() <= _MAX_SPLIT_LABELS for part in (cells.iloc[:100], cells))


def find_separating_columns(table: pd.DataFrame, steps: pd.Series, values: pd.Series) -> list[str]:
    """Return the columns whose labels split the rows into curves over the same steps."""
    # Every process of a distributed run may print the same row.
    steps = steps[~pd.DataFrame({"step": steps, "value": values}).duplicated()]
    named = find_run_columns(table.columns)
    names = named if (np.diff(steps) > 0).all() else [*named, *table.columns]
    excluded = {values.name, *find_loss_columns(names), *find_epoch_columns(names)}
    excluded |= set(find_step_columns(names)) - {"batch"}
    cells = table.loc[steps.index, [name for name in dict.fromkeys(names) if name not in excluded]]
    label_counts = cells.nunique(dropna=False)
    candidates = [name for name, count in label_counts.items() if 1 < count <= len(steps) / 2]
    found, groups = [], np.zeros(len(steps), int)
    for name in sorted(candidates, key=lambda name: (name not in named, label_counts[name])):
        codes = pd.factorize(get_labels(cells[name]))[0]
        # A further column must split a curve that the earlier ones left together.
        masks = (groups == group for group in np.argsort(-np.bincount(groups))[:_MAX_TESTED_GROUPS])
        if any(_separates_curves(codes[x], steps.to_numpy()[x], name in named) for x in masks):
            found.append(name)
            groups = pd.factorize(groups * len(steps) + codes)[0]
    return found


def _separates_curves(codes: np.ndarray, steps: np.ndarray, names_runs: bool) -> bool:
    rows = pd.DataFrame({"code": codes, "step": steps}).drop_duplicates()
    groups = rows.groupby("code")["step"].agg(["min", "max", "size"]).sort_values("min")
    first, last, sizes = groups.to_numpy().T
    # The jobs of one resumed run overlap only since the last checkpoint.
    reached = np.maximum.accumulate(last)[:-1]
    overlap = np.minimum(last[1:], reached) - first[1:]
    if not (2 * overlap >= np.minimum(last[1:] - first[1:], reached - first[0])).any():
        return False
    is_contiguous = (np.diff(steps)[np.diff(codes) != 0] < 0).all()
    if names_runs or is_contiguous:
        return True
    # Unlike a measurement that takes a few values, each label recurs at the others' steps.
    shared_count = len(rows) - rows["step"].nunique()
    has_few_labels = len(groups) <= 2 * rows["step"].value_counts().max()
    return bool(has_few_labels and shared_count >= 0.8 * (len(rows) - sizes.max()))


def format_runs_error(table: pd.DataFrame, names: list[str], selected: dict[str, str]) -> str:
    labels = pd.DataFrame({name: get_labels(table[name]) for name in [*selected, *names]})
    runs = [
        row[0]
        if len(row) == 1 and row[0]
        else ",".join(f"{x}={y}" for x, y in zip(labels, row, strict=True))
        for row in labels.drop_duplicates().itertuples(index=False)
    ]
    return (
        f"It holds several runs: {format_names(runs)}, which differ in the column "
        f"{format_names(names)}. Choose one with `run`."
    )


def check_single_curve(steps: np.ndarray, loss: np.ndarray) -> None:
    """Raise if steps repeat in a way that a restart from a checkpoint does not explain."""
    if is_newest_first(steps):
        steps, loss = steps[::-1], loss[::-1]
    conflicts = (np.diff(steps) == 0) & (np.abs(np.diff(loss)) > 0)
    if np.count_nonzero(conflicts) > 2 and (np.count_nonzero(conflicts) > steps.size // 100):
        row = np.argmax(conflicts)
        raise ValueError(
            f"Step {steps[row]:.0f} has the losses {loss[row]:g} and {loss[row + 1]:g}, other "
            "steps repeat too, and no column labels their rows. Add a column that names each "
            "row's run or split, or average the rows of each step."
        )
    restarts = find_restarts(steps)
    if not (starts := restarts[steps[restarts] <= steps[:2].max()]).size:
        return
    row, previous = starts[-1], np.append(0, starts)[-2]
    description = f"The step returns from {steps[row - 1]:.0f} to {steps[row]:.0f}"
    if loss[row - 1] < loss[0] and loss[row] < (loss[0] + 2 * loss[row - 1]) / 3:
        raise ValueError(
            f"{description} while the loss keeps falling, so the counter resets, as in a new "
            "epoch. Add an epoch column, or a column that counts all updates."
        )
    # An attempt that was abandoned is shorter than the run that replaced it.
    if steps[row - 1] >= steps[-1] and not np.array_equal(loss[previous:row], loss[row:]):
        raise ValueError(
            f"{description}, so the file holds several runs, but no column labels them. Add a "
            "column that names each row's run, or save each run in its own file."
        )

"""The loss and the learning rate of one run, from the table of its files."""

# pandas annotates every subscript as a union of a frame, a series and an array.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportReturnType=false

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .columns import (
    find_loss_columns,
    find_lr_columns,
    format_names,
    match_name,
    split_run_prefix,
)
from .numbers import coerce_numbers
from .row_order import select_surviving_rows
from .run_selection import (
    check_single_curve,
    find_separating_columns,
    find_training_rows,
    format_runs_error,
    get_labels,
    match_run,
    select_run_columns,
)
from .step_counter import read_curve
from .tables import read_table

NO_LR_HINT = "Give `lr`: its column's name, a second file that holds it, a number or a schedule."
# A loss that its trainer averages since the previous row, and the metrics that identify the
# trainer: Hugging Face's in three outputs, LLaMA-Factory and Megatron.
_AVERAGING_TRAINERS = (
    ("loss", "learning_rate", "epoch", "grad_norm"),
    ("train/loss", "train/global_step"),
    ("train/loss", "train/epoch", "train/learning_rate"),
    ("loss", "current_steps", "percentage"),
    ("lm loss", "consumed samples"),
)


class Series(NamedTuple):
    """The values of one column, in increasing order of step."""

    steps: np.ndarray
    values: np.ndarray


class LogTable:
    """The rows of `paths`, in order. The other arguments are those of `read_log`."""

    def __init__(
        self,
        paths: Sequence[Path],
        requested: Sequence[str],
        step_column: str | None,
        steps_per_epoch: float | None,
        run: str | None,
        run_prefix: str | None,
    ) -> None:
        tables = [read_table(path, requested) for path in paths]
        table = pd.concat(tables, ignore_index=True)
        if table.empty:
            raise ValueError("The log is empty: it has no rows.")
        self.table, self.run_prefix = select_run_columns(table, run or run_prefix)
        self.run = run if self.run_prefix is None else None
        self.step_column, self.steps_per_epoch = step_column, steps_per_epoch
        self.names: list[str] = list(self.table.columns)
        self.labels: dict[str, str] = {}
        self.averaged_loss = tables[0].attrs.get("trainer_loss") or self._find_averaged_loss()
        self.default_loss = self.averaged_loss or tables[0].attrs.get("default_loss")

    def choose_loss_column(self, name: str | None) -> str:
        if name is None and self.default_loss in self.names:
            return self.default_loss
        return self._choose_column(name, "loss", find_loss_columns, "Give its name as `loss`.")

    def read_loss(self, name: str, lr_name: str | None) -> Series:
        self._select_run(name, is_required=True)
        steps, values = self._read_rows(name, self.labels)
        rows = self.table.loc[steps.index]
        is_missing = values.isna() & _has_other_loss(self.table, name)[steps.index]
        if lr_name is not None:
            # Without labels, a validation row shows in its lack of an lr.
            has_lr = rows[lr_name].notna()
            is_missing |= ~has_lr & steps.isin(steps[has_lr & values.notna()]) & values.notna()
        steps, values = steps[~is_missing].to_numpy(), values[~is_missing].to_numpy()
        if not steps.size:
            raise ValueError(f"The column {name!r} is empty in every row with a step.")
        check_single_curve(steps, values)
        return _sort_series(steps, values)

    def choose_lr_column(self, name: str | None, loss_name: str | None) -> str:
        def find_others(names: Sequence[str]) -> list[str]:
            return [other for other in find_lr_columns(names) if other != loss_name]

        return self._choose_column(name, "lr", find_others, NO_LR_HINT, exclude=loss_name)

    def read_lr(self, name: str) -> Series:
        if not self.labels:
            # A second file may hold one schedule for all runs.
            self._select_run(name, is_required=False)
        # Validation rows need not repeat the lr.
        is_training = find_training_rows(self.table[list(self.labels)])
        labels = {
            column: label
            for column, label in self.labels.items()
            if is_training[get_labels(self.table[column]) == label].any()
        }
        steps, values = _sort_series(*(x.to_numpy() for x in self._read_rows(name, labels)))
        if (is_nan := np.isnan(values)).all():
            raise ValueError(f"Its learning rate is NaN in every row. {NO_LR_HINT}")
        return Series(steps[~is_nan], values[~is_nan])

    def _find_averaged_loss(self) -> str | None:
        metrics = {split_run_prefix(name)[1]: name for name in self.names}
        signatures = (names for names in _AVERAGING_TRAINERS if set(names) <= metrics.keys())
        return next((metrics[names[0]] for names in signatures), None)

    def _choose_column(
        self,
        name: str | None,
        argument: str,
        find: Callable[[Sequence[str]], list[str]],
        hint: str,
        exclude: str | None = None,
    ) -> str:
        """Return the one column that the user named, or that `find` returns."""
        names = [other for other in self.names if other != exclude]
        # TensorBoard exports one curve in each file, and does not name it.
        found = (
            (find(names) or match_name(names, "value")) if name is None else match_name(names, name)
        )
        if not found:
            missing = f"no {argument} column" if name is None else f"no column {name!r}"
            raise ValueError(f"It has {missing} among {format_names(self.names)}. {hint}")
        # Parameter groups often share one lr.
        cells = self.table[found[0]].dropna().to_numpy()
        if not all(np.array_equal(cells, self.table[x].dropna().to_numpy()) for x in found[1:]):
            raise ValueError(
                f"It has {len(found)} {argument} columns: {format_names(found)}. Choose one with "
                f"`{argument}`."
            )
        return found[0]

    def _select_run(self, name: str, *, is_required: bool) -> None:
        """Set `labels` to those that select the rows of `run`."""
        if self.run is None:
            return
        curve = read_curve(self.table, name, self.step_column, self.steps_per_epoch)
        columns = find_separating_columns(self.table, *curve)
        self.labels = match_run(self.table, self.run, columns)
        if not self.labels and columns:
            runs = format_runs_error(self.table, columns, {})
            raise ValueError(f"`run` is {self.run!r}, which the file lacks. {runs}")
        if not self.labels and is_required:
            names = format_names(self.names)
            raise ValueError(f"`run` is {self.run!r}, but no column has that label: {names}.")

    def _read_rows(self, name: str, labels: dict[str, str]) -> tuple[pd.Series, pd.Series]:
        """Return the steps and values of one curve, in the order of the file."""
        table = self.table
        for column, label in labels.items():
            if not (is_selected := get_labels(table[column]) == label).any():
                found = format_names(get_labels(table[column]).unique())
                raise ValueError(f"`run` has {column}={label}, but that column holds {found}.")
            table = table.loc[is_selected]
        table = table.loc[table[name].notna()]
        table = table.loc[find_training_rows(table)]
        steps, values = read_curve(table, name, self.step_column, self.steps_per_epoch)
        # Some loggers write NaN for the loss in the row that has the same step's lr.
        is_placeholder = values.isna() & steps.isin(steps[values.notna()])
        steps, values = steps[~is_placeholder], values[~is_placeholder]
        if columns := find_separating_columns(table, steps, values):
            raise ValueError(format_runs_error(table, columns, labels))
        return steps, values


def _has_other_loss(table: pd.DataFrame, name: str) -> pd.Series:
    """Mask the rows in which another loss shows that the run had not diverged."""
    mask = pd.Series(False, table.index)
    for other in set(find_loss_columns(table.columns)) - {name}:
        loss = coerce_numbers(table[other]).dropna()
        if not loss.empty:
            # A value that is carried forward from an earlier row shows nothing.
            is_normal = (loss > 0) & (loss <= 2 * loss.iloc[0]) & (loss != loss.shift())
            mask |= is_normal.reindex(table.index, fill_value=False)
    return mask


def _sort_series(steps: np.ndarray, values: np.ndarray) -> Series:
    rows = select_surviving_rows(steps)
    return Series(steps[rows], values[rows])

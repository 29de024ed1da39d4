"""`read_log`: a run, from the files that training tools write."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._core.validation import (
    as_path,
    check_positive,
    raise_on_failed_check,
    require_flags,
    require_scalar,
)
from .columns import match_name, split_run_prefix
from .log import Log, LoggedRates

FilePath = str | os.PathLike[str]

_GENERIC_STEMS = ("trainer_state", "metrics", "log")


def read_log(
    path: FilePath | Sequence[FilePath],
    *,
    loss: str | None = None,
    lr: Any = None,
    step_column: str | None = None,
    run: str | None = None,
    steps_per_epoch: float | None = None,
    averaged: bool | None = None,
) -> Log:
    """Read a table, JSON, console output or TensorBoard events, compressed or not.

    Columns are found by name. The keywords resolve what a file leaves ambiguous.

    Arguments:
        path: a file; the files of a resumed run, in order; or a directory of event files.
        loss: the loss's column, if there are several. For trainer_state.json it is "loss" unless
            you pass "eval_loss".
        lr: the learning rate's column; or a second file that holds it, as TensorBoard exports
            it; or a number or a schedule.
        step_column: the column that counts updates, if its name is unusual.
        run: the run to read from a file of several: its label, or "column=label,column=label".
        steps_per_epoch: the updates in an epoch, if the step resets in each, or is absent.
        averaged: whether each loss is a mean since the previous row. By default, true for the
            training loss of the Hugging Face Trainer and of Megatron.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "run.csv")
    ...     _ = path.write_text("Step;Loss;LR\\n10;2,5;0,01\\n20;2,25;0,01\\n")
    ...     lc.read_log(path).loss.tolist()
    [2.5, 2.25]
    """
    # pandas would slow `import losscast`.
    from .extraction import LogTable

    is_list = isinstance(path, list | tuple) and len(path) > 0
    paths = [as_path(each) for each in (path if is_list else [path])]  # pyright: ignore[reportGeneralTypeIssues]
    for argument, name in {"loss": loss, "step_column": step_column, "run": run}.items():
        if not isinstance(name, str | None):
            raise ValueError(f"`{argument}` must be a name, as a string, not {name!r:.60}.")
    if steps_per_epoch is not None:
        require_scalar(steps_per_epoch, "steps_per_epoch")
        raise_on_failed_check([check_positive(steps_per_epoch, "steps_per_epoch")])
    if averaged is not None:
        require_flags(averaged=averaged)
    requested = [name for name in (step_column, loss, lr) if isinstance(name, str)]
    options = requested, step_column, steps_per_epoch, run

    with _add_paths_to_error(paths):
        table = LogTable(_list_files(paths), *options, split_run_prefix(loss or "")[0] or None)
        loss_name, lr_name = table.choose_loss_column(loss), None
        if lr is None or (
            isinstance(lr, str) and (match_name(table.names, lr) or not os.path.exists(lr))
        ):
            lr_name = table.choose_lr_column(lr, loss_name)
        steps, losses = table.read_loss(loss_name, lr_name)
        if lr_name is not None:
            lr = LoggedRates(*table.read_lr(lr_name))
    if isinstance(lr, str | os.PathLike):
        with _add_paths_to_error([Path(lr)]):
            lr_table = LogTable(_list_files([Path(lr)]), *options, table.run_prefix)
            lr = LoggedRates(*lr_table.read_lr(lr_table.choose_lr_column(None, None)))
    with _add_paths_to_error(paths):
        is_mean = bool(loss_name == table.averaged_loss if averaged is None else averaged)
        return Log(steps, lr, losses, name=run or _get_log_name(paths[-1]), averaged=is_mean)


@contextlib.contextmanager
def _add_paths_to_error(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        names = ", ".join(f"'{path}'" for path in paths)
        raise ValueError(f"{names}: {error}") from None


def _list_files(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory with its event files, whose names start with their creation time."""
    files = []
    for path in paths:
        if os.path.isdir(path):
            if not (events := sorted(path.glob("*tfevents*"))):
                raise ValueError("`path` is a directory with no event files. Name a file in it.")
            files += events
        elif os.path.exists(path):
            files.append(path)
        else:
            raise ValueError("There is no such file. Check `path`.")
    return files


def _get_log_name(path: Path) -> str:
    stem = Path(path.stem).stem if path.suffix in (".gz", ".bz2", ".xz", ".zst") else path.stem
    is_generic = (stem in _GENERIC_STEMS or "tfevents" in stem) and path.parent.name
    return f"{path.parent.name}/{stem}" if is_generic else stem

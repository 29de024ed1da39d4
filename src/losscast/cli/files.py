"""The files that a command writes: tables and figures."""

import csv
import dataclasses
import json
import math
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from ..plotting.curves import import_pyplot
from .options import OUTPUT, make_option
from .runtime import print_message


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputFiles:
    """The output paths. They are validated on construction, before any computation."""

    out: Annotated[Path | None, make_option(OUTPUT, "Save the numbers, as .csv or .json.")] = None
    plot: Annotated[Path | None, make_option(OUTPUT, "Save a figure, as .png, .pdf or .svg.")] = (
        None
    )

    def __post_init__(self) -> None:
        require_writable(self.out, "--out", (".csv", ".json"))
        require_figure(self.plot, "--plot")

    def save(self, title: str, columns: Mapping[str, Any], draw_figure: Callable[[], Any]) -> None:
        """Write the requested files. `draw_figure` returns a figure, or one of its axes."""
        save_columns(columns, self.out)
        save_figure(draw_figure, title, self.plot)


def require_figure(path: Path | None, option: str) -> None:
    require_writable(path, option, (".png", ".pdf", ".svg"))
    if path is not None:
        import_pyplot().switch_backend("agg")


def require_writable(path: Path | None, option: str, suffixes: tuple[str, ...]) -> None:
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{option} must end in {' or '.join(suffixes)}, but is '{path}'.")
    if not os.path.isdir(path.parent):
        raise ValueError(f"{option}: there is no directory '{path.parent}'. Create it first.")
    if not _can_write(path):
        raise ValueError(f"{option}: '{path}' cannot be written. Choose another file.")


def _can_write(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError) and os.access(path.parent, os.W_OK)
    return not path.is_dir() and os.access(path, os.W_OK)


def require_distinct(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    used_paths = {os.path.realpath(path) for path in inputs if path is not None}
    for path in filter(None, outputs):
        if os.path.realpath(path) in used_paths:
            raise ValueError(f"'{path}' is named twice, and would be overwritten. Choose another.")
        used_paths.add(os.path.realpath(path))


def save_figure(draw_figure: Callable[[], Any], title: str, path: Path | None) -> None:
    if path is None:
        return
    figure = draw_figure().figure
    if title:
        # The title may contain a file name, which must not be parsed as math.
        lines = textwrap.fill(title, int(12 * figure.get_figwidth()))
        figure.suptitle(lines, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=150)
    import_pyplot().close(figure)
    print_message(f"Saved {path}")


def save_columns(columns: Mapping[str, Any], path: Path | None) -> None:
    """Write CSV or JSON. JSON has no inf or NaN: they become null, and the status says which."""
    if path is None:
        return
    values = {name: np.ravel(column).tolist() for name, column in columns.items()}
    values["steps"] = [int(step) if step % 1 == 0 else step for step in values["steps"]]
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix.lower() == ".csv":
            rows = [values, *zip(*values.values(), strict=True)]
            csv.writer(file, lineterminator="\n").writerows(rows)
        else:
            finite_values = {
                name: [None if x is None or not math.isfinite(x) else x for x in column]
                for name, column in values.items()
            }
            file.write(json.dumps(finite_values) + "\n")
    print_message(f"Saved {path}")

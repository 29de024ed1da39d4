"""Reading a log file of any format as a table of cells, with a column for each metric."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import zstandard
from pandas.io.common import get_handle

from .columns import (
    find_loss_columns,
    find_lr_columns,
    find_relevant_columns,
    normalize_name,
)
from .formats.console import parse_console
from .formats.delimited import find_header, parse_delimited
from .formats.events import is_event_file, parse_events
from .formats.json_text import is_json, parse_json
from .formats.records import MAX_COLUMNS
from .numbers import normalize_numbers

MAX_FILE_BYTES = 512 * 2**20
_READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")
_TAG_NAMES = ("tag", "metric", "key", "metric name", "variable", "name")


def read_table(path: Path, requested: Sequence[str]) -> pd.DataFrame:
    """Return the cells of `path`. An absent cell is missing, but a logged NaN is the text "NaN".

    `requested` are the column names that the user gave, which are recognized like standard ones.
    """
    content = _read_bytes(path)
    if is_event_file(content):
        table = parse_events(content)
    else:
        # Only titles and names can hold other bytes than ASCII.
        table = _parse_text(content.decode("utf-8-sig", errors="replace"), requested)
    table = _split_lr_lists(_pivot_tags(table, requested))
    numeric = find_relevant_columns(list(table.columns), [*requested, "value"])
    return normalize_numbers(table, numeric)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_FILE_BYTES:
            with get_handle(path, "rb", compression="infer", is_text=False) as file:
                if len(content := file.handle.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                    return content
    except _READ_ERRORS as error:
        raise ValueError(f"The file cannot be read or decompressed: {error}") from None
    raise ValueError(
        f"The file holds over {MAX_FILE_BYTES / 2**20:g} MiB, which is the limit. Keep only the "
        "step, lr and loss, or every tenth row."
    )


def _parse_text(text: str, requested: Sequence[str]) -> pd.DataFrame:
    text = _ANSI_ESCAPE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError("The file is empty.")
    if is_json(text):
        try:
            return parse_json(text, requested)
        except RecursionError:
            raise ValueError("The JSON is nested too deeply to be a log.") from None
    lines = text.split("\n")
    if (header := find_header(lines, requested)) is not None:
        return parse_delimited(lines, header, requested)
    table = parse_console(lines, requested)
    if table.empty:
        opening = next(line.strip() for line in lines if line.strip())
        raise ValueError(
            f"No header or key names the steps: the file starts with {opening[:2000]!r}. It must "
            'be UTF-8 text, with columns such as step, lr and loss, or lines such as "step 10 '
            'loss 2.5". If the steps have another name, give it as `step_column`.'
        )
    return table


def _pivot_tags(table: pd.DataFrame, requested: Sequence[str]) -> pd.DataFrame:
    """Turn rows of (step, tag, value) into a column for each tag. Rows keep their order."""
    by_name = {normalize_name(name): name for name in table.columns}
    value = by_name.get("value") or by_name.get("metric value")
    tag = next((by_name[name] for name in _TAG_NAMES if name in by_name), None)
    if tag is None or value is None:
        return table
    tags = table[tag].astype(str).str.strip()
    # A tag that differs only in case is the same metric.
    tags = tags.groupby(tags.str.lower()).transform("first")
    names = list(tags.dropna().unique())
    relevant = find_relevant_columns(names, requested)
    if normalize_name(tag) == "name" and not relevant:
        return table
    # Without a loss, the error message lists the other tags.
    kept = relevant if find_loss_columns(relevant) else list(dict.fromkeys(relevant + names))
    kept = [name for name in kept[:MAX_COLUMNS] if name not in table or name in (tag, value)]
    table = table.loc[tags.isin(kept)]
    metrics = {name: table[value].where(tags == name) for name in kept}
    return pd.concat([table.drop(columns=[tag, value]), pd.DataFrame(metrics)], axis=1)


def _split_lr_lists(table: pd.DataFrame) -> pd.DataFrame:
    """Give each parameter group a column, where cells are lists as `get_last_lr()` returns."""
    for name in find_lr_columns(table.columns):
        cells = table[name].dropna()
        if not cells.empty and str(cells.iloc[0]).startswith("["):
            groups = cells.astype(str).str.strip("[]").str.split(",", n=MAX_COLUMNS, expand=True)
            for index, group in groups.items():
                table[f"{name}/{index}" if index else name] = group.str.strip()
    return table

"""CSV, TSV and other delimited text."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ..columns import find_epoch_columns, find_relevant_columns, find_step_columns, match_name
from ..numbers import drop_truncated_row

# A title and export details may precede the header, up to this line.
_MAX_HEADER_LINE = 100
_DIGIT = re.compile(r"\d")
_NUMERIC_CELL = re.compile(r"[-+]?\d[\d\s.,'eE+-]*")


class Header(NamedTuple):
    line_index: int
    separator: str
    names: list[str]
    step_name: str


def find_header(lines: Sequence[str], requested: Sequence[str]) -> Header | None:
    """Return the first line that names the steps, with numbers under that name."""
    for index in range(min(len(lines), _MAX_HEADER_LINE)):
        if (header := _parse_header(lines[index], index, requested)) is None:
            continue
        # A title may mention steps too.
        following = itertools.islice(lines, index + 1, None)
        row = next((line for line in following if _is_row(line, header)), None)
        if row is None:
            if not any(map(_DIGIT.search, lines[index:])):
                return header
            continue
        cells = dict(zip(header.names, _split_cells(row, header.separator), strict=False))
        if (step := cells.get(header.step_name)) is not None and (
            not step or _NUMERIC_CELL.fullmatch(step)
        ):
            return header
    return None


def parse_delimited(lines: Sequence[str], header: Header, requested: Sequence[str]) -> pd.DataFrame:
    """Parse the rows under `header`, and under each header that a restarted run appended."""
    sections: list[tuple[Header, list[str]]] = [(header, [])]
    header_line, step_name = lines[header.line_index].strip(), header.step_name
    for index in range(header.line_index + 1, len(lines)):
        line = lines[index]
        if step_name in line:
            # The header may be appended to a row that the killed run truncated.
            candidate = header_line if line.rstrip().endswith(header_line) else line
            found = _parse_header(candidate, index, requested)
            if found is not None and len(set(found.names) & set(header.names)) > 1:
                if found.names != sections[-1][0].names:
                    sections.append((found, []))
                line = ""
        # Blank lines keep the line numbers in pandas' errors.
        sections[-1][1].append(line if _is_row(line, sections[-1][0]) else "")
    table = pd.concat([_parse_section(*section) for section in sections], ignore_index=True)
    table = table.dropna(how="all")
    last_header, last_rows = sections[-1]
    if len(table) < 2 or not last_rows or not last_rows[-1]:
        return table
    # The file does not end with a newline.
    cells = _split_cells(last_rows[-1], last_header.separator)
    filled = [name for name, cell in zip(last_header.names, cells, strict=False) if cell]
    return drop_truncated_row(table, filled[-1] if filled and cells[-1] else None)


def _split_cells(line: str, separator: str) -> list[str]:
    line = line.strip(" ")[: csv.field_size_limit()]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _parse_header(line: str, index: int, requested: Sequence[str]) -> Header | None:
    line = line.removeprefix("#")
    separator = max("\t;,|", key=line.count)
    separator = separator if separator in line else " "
    names = _split_cells(line, separator)
    if sum(map(bool, names)) < 2 or (separator == " " and any(map(_NUMERIC_CELL.fullmatch, names))):
        return None
    steps = find_step_columns(names) + find_epoch_columns(names)
    steps += [name for expected in requested for name in match_name(names, expected)]
    # Any sentence splits at spaces, so it takes two known names.
    if not steps or (separator == " " and len(find_relevant_columns(names, requested)) < 2):
        return None
    counts, unique = collections.Counter(), []
    for position, name in enumerate(names, 1):
        counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name} {position}")
    return Header(index, separator, unique, steps[0])


def _is_row(line: str, header: Header) -> bool:
    """Whether `line` holds data, and not a comment, a message, units or a rule."""
    line = line.lstrip(" ")
    if line[:1].isdigit():
        return True
    if line.startswith(("#", "//")):
        # The first cell may also be a run's name, or a spreadsheet's #N/A.
        is_full = line.count(header.separator) == len(header.names) - 1
        return is_full and line[1:2] != " " and header.names[0] != header.step_name
    # An odd count of quotes belongs to a cell that spans lines.
    return line.count('"') % 2 == 1 or (header.separator in line and bool(_DIGIT.search(line)))


def _parse_section(header: Header, rows: list[str]) -> pd.DataFrame:
    column_count = len(header.names)
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(rows)),
            sep=r"\s+" if header.separator == " " else header.separator,
            # An extra column detects excess cells, such as unquoted decimal commas produce.
            names=range(column_count + 1),
            dtype=object,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        offset = header.line_index + 1
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + offset), str(error))
        raise ValueError(f"A row does not match the header: {cause.strip()}") from None
    if not isinstance(table.index, pd.RangeIndex) or table[column_count].notna().to_numpy().any():
        raise ValueError(
            "Some rows have more cells than the header. If numbers have decimal commas, save the "
            "file with semicolons between the cells."
        )
    return table.iloc[:, :-1].set_axis(header.names, axis=1)

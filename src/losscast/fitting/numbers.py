"""Conversion of a table's cells to floats."""

import re
from typing import Any

import numpy as np
import pandas as pd

from .columns import format_names

_MISSING = ("", "null", "none", "na", "n/a", "#n/a", "-")
# Digits in groups of three, split by the mark that is not the decimal one.
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{decimal}\d+)?"
# How many earlier cells a possibly truncated cell is compared with.
_REFERENCE_ROWS = 12


def drop_truncated_row(table: pd.DataFrame, name: str | None) -> pd.DataFrame:
    """Drop the last row of a file that lacks its last newline, if that row is incomplete.

    It is so if it lacks cells of the row above. Or the cell that ends the file, in column `name`,
    is shorter than the one above, and also breaks the column's fixed number format or its trend.
    """
    above, last_row = table.iloc[-2:].notna().to_numpy()
    if (last_row <= above).all() and (last_row < above).any():
        return table.iloc[:-1]
    if name is None or pd.isna(table[name].iloc[-1]):
        return table
    cells = table[name].dropna().iloc[-_REFERENCE_ROWS:].str.strip().str.replace(",", ".").tolist()
    if len(cells) < 2 or cells[-1].lower().lstrip("+-") in ("nan", "inf", *_MISSING):
        return table
    # The digits before the point may vary in a fixed format.
    *earlier, last = [re.sub(r"\d", "0", re.sub(r"^[-+]?\d+(?=\.)", "0", x)) for x in cells]
    lost_exponent = "e" in earlier[-1].lower() and not re.search(r"[eE][-+]?\d\d", last)
    if len(last) >= len(earlier[-1]) and not lost_exponent:
        return table
    values = coerce_numbers(cells).to_numpy()
    if not np.isfinite(values[:-1]).all():
        return table
    # Shortest representations never end in 0, so these cells were padded to a fixed width.
    is_fixed = len(set(earlier)) == 1 and any(re.search(r"\.\d+0(e|E|$)", x) for x in cells[:-1])
    curvature = np.abs(np.diff(values, 2))
    tolerance = 3 * curvature[:-1].max(initial=0) + 1e-3 * abs(values[-2])
    follows_trend = (curvature[-1:] <= tolerance).all() and np.isfinite(values[-1])
    return table if follows_trend and not is_fixed else table.iloc[:-1]


def normalize_numbers(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Rewrite the numbers of the columns `names`, which share a decimal mark, as `float` reads."""
    columns: dict[str, Any] = {name: table[name].dropna() for name in names}
    if all(map(_is_float_column, columns.values())):
        return table
    for name, cells in columns.items():
        # Spaces and apostrophes only ever group digits.
        text = cells.astype(str).str.replace(r"[\s'\u2019]", "", regex=True)
        text = text.str.replace("\u2212", "-").str.replace(
            r"^tensor\(([^,)]*).*", r"\1", regex=True
        )
        columns[name] = text[~text.str.lower().isin(_MISSING)]
    cells = pd.concat(columns.values())
    decimal = _find_decimal_mark(cells[cells.str.fullmatch(r"[-+\d.,eE]+")])
    group = "." if decimal == "," else ","
    table = table.copy()
    for name, text in columns.items():
        digits = text.where(~_is_grouped(text, group), text.str.replace(group, ""))
        table[name] = digits.str.replace(decimal, ".").astype(object)
    return table


def parse_numbers(cells: Any) -> pd.Series:
    """Return the non-empty `cells` as floats."""
    cells = cells.dropna()
    try:
        return cells.astype(float)
    except (ValueError, TypeError):  # fmt: skip
        invalid = cells[coerce_numbers(cells).isna() & (cells.astype(str).str.lower() != "nan")]
        raise ValueError(
            f"The column {cells.name!r} holds {invalid.iloc[0]!r:.60}, which is not a number. "
            "Correct or remove that row."
        ) from None


def coerce_numbers(cells: Any) -> pd.Series:
    """Return `cells` as floats, with NaN for those that are not numbers."""
    return pd.Series(pd.to_numeric(cells, errors="coerce"), dtype=float)


def _is_float_column(cells: pd.Series) -> bool:
    try:
        cells.astype(float)
    except (ValueError, TypeError):  # fmt: skip
        return False
    return True


def _is_grouped(cells: Any, group: str) -> Any:
    decimal = "." if group == "," else ","
    return cells.str.fullmatch(_GROUPED.format(group=re.escape(group), decimal=re.escape(decimal)))


def _find_decimal_mark(cells: Any) -> str:
    commas = cells[cells.str.contains(",", regex=False)]
    if commas.empty:
        return "."
    # A mark is decimal for certain in a number where it cannot group thousands, such as 0,001.
    certain = {}
    for mark in ",.":
        last = cells[cells.str.fullmatch(rf"[-+\d.,]*{re.escape(mark)}\d+(?:[eE][-+]?\d+)?")]
        if not (examples := last[~_is_grouped(last, mark)]).empty:
            certain[mark] = examples.iloc[0]
    if len(certain) == 2:
        marks = format_names(certain.values())
        raise ValueError(f"Numbers have two decimal marks: {marks}. Use one.")
    if not certain:
        raise ValueError(
            f"The comma in {commas.iloc[0]!r:.60} may be a decimal mark or may group thousands. "
            "Save the file with decimal points, and no commas in numbers."
        )
    return next(iter(certain))

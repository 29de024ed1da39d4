"""Parse and validate a sweep's TOML file."""

import dataclasses
import difflib
import enum
import math
import tomllib
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..simulation.precision import as_dtype
from .groups import iterate_options
from .optimizer import ADAPTIVE_CLASSES
from .problem import ProblemOptions
from .training import TrainingOptions

_OPTIONS = [*iterate_options(ProblemOptions), *iterate_options(TrainingOptions)]
DEFAULTS = {option.name: option.default for option in _OPTIONS} | {"lr_share": 0.25, "seed": 0}
_OPTION_TYPES = {option.name: typing.get_args(option.annotation)[0] for option in _OPTIONS}
_OPTION_TYPES |= {"lr_share": float, "seed": int}
_RANGE_TYPES = {"from": float, "to": float, "count": int, "log": bool}
_INTEGER_OPTIONS = ("width", "dim", "samples", "steps", "seed")
_MAX_AXIS_LENGTH = 10**6


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig:
    fixed: dict[str, Any]
    grid: dict[str, Any]
    store: Path
    out: Path | None = None
    points: int = 100
    chunk: int | None = None
    simulate: bool = False
    runs: int = 8
    dtype: str = "float64"

    def get_values(self, name: str) -> list[Any]:
        """Return every value that the option `name` takes in this sweep."""
        return self.grid.get(name, [(DEFAULTS | self.fixed)[name]])


_TOP_LEVEL_TYPES = {field.name: field.type for field in dataclasses.fields(SweepConfig)}


def read_config(path: Path) -> SweepConfig:
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"'{path}' cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"'{path}' is not TOML in UTF-8: {error}") from None
    try:
        return _parse_config(tables, path)
    except ValueError as error:
        raise ValueError(f"In '{path}': {error}") from None


def _parse_config(tables: dict[str, Any], path: Path) -> SweepConfig:
    top_level = _normalize_keys(tables, _TOP_LEVEL_TYPES, "at the top")
    fixed = _normalize_keys(top_level.pop("fixed", {}), _OPTION_TYPES, "in [fixed]")
    grid = _normalize_keys(top_level.pop("grid", {}), _OPTION_TYPES, "in [grid]")
    if not grid:
        raise ValueError(
            "there is nothing to sweep. Add a table [grid], with lr = [0.1, 0.2], say."
        )
    for name in fixed.keys() & grid.keys():
        raise ValueError(f"`{name}` is in both [fixed] and [grid]. Keep one.")
    if {"lr", "lr_share"} <= {*fixed, *grid}:
        raise ValueError("give `lr` or `lr_share`, not both.")
    if "data" in grid:
        raise ValueError("`data` belongs in [fixed]: a sweep reads one file.")
    for name in (
        () if top_level.get("simulate") else {"runs", "dtype", "seed"} & {*top_level, *fixed, *grid}
    ):
        raise ValueError(f"`{name}` needs simulate = true, at the top.")

    def convert_table(table: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
        values = {name: _convert_value(name, value, types[name]) for name, value in table.items()}
        paths = {name: x.expanduser() for name, x in values.items() if isinstance(x, Path)}
        return values | {name: path.parent / x for name, x in paths.items()}

    settings: dict[str, Any] = {"store": path.with_suffix(".zarr")} | convert_table(
        top_level, _TOP_LEVEL_TYPES
    )
    config = SweepConfig(
        fixed=convert_table(fixed, _OPTION_TYPES),
        grid={name: _parse_axis(name, values) for name, values in grid.items()},
        **settings,
    )
    if not 2 <= config.points <= 10**5:
        raise ValueError("`points` must be from 2 to 100,000.")
    as_dtype(config.dtype)
    if "lr_share" in {*fixed, *grid} and set(config.get_values("optimizer")) <= {*ADAPTIVE_CLASSES}:
        raise ValueError(
            "`lr_share` needs the `optimizer` sgd, which has a stable limit. Give `lr`."
        )
    return config


def _normalize_keys(table: Any, names: Collection[str], location: str) -> dict[str, Any]:
    """Check the keys of `table` against `names`, and replace their hyphens with underscores."""
    if not isinstance(table, dict):
        raise ValueError(f"there must be a table of keys {location}, not {table!r:.60}.")
    normalized = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in normalized:
            raise ValueError(f"`{name}` is given twice {location}.")
        if name not in names:
            raise ValueError(f"there is no key `{key}` {location}. {_suggest_key(name, names)}")
        normalized[name] = value
    return normalized


def _suggest_key(name: str, names: Collection[str]) -> str:
    if names is _TOP_LEVEL_TYPES and name in _OPTION_TYPES:
        return "Move it under [fixed] or [grid]."
    if names is _OPTION_TYPES and name in _TOP_LEVEL_TYPES:
        return "Move it to the top of the file, above every table."
    close_matches = difflib.get_close_matches(name.lower(), names, 1)
    return (
        f"Did you mean `{close_matches[0]}`?"
        if close_matches
        else f"The keys are {', '.join(names)}."
    )


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    kind = (typing.get_args(annotation) or (annotation,))[0]
    is_number = type(value) in (int, float) and (abs(value) < 1e300 or value == math.inf)
    if kind is float and is_number:
        return float(value)
    if kind is int and is_number and value % 1 == 0 and 0 <= value < 2**63:
        return int(value)
    if kind is bool and isinstance(value, bool):
        return value
    if kind in (str, Path) and isinstance(value, str) and value:
        return kind(value)
    choices = list(kind) if isinstance(kind, enum.EnumType) else []
    if value in choices:
        return value
    expected = {float: "a number", int: "an integer, 0 or more", bool: "true or false"}
    if choices:
        expected[kind] = "one of " + ", ".join(f'"{choice}"' for choice in choices)
    hint = " Several values go in one list, in [grid]." * (isinstance(value, list | dict))
    raise ValueError(
        f"`{name}` must be {expected.get(kind, 'text in quotes')}, not {value!r:.60}.{hint}"
    )


def _parse_axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, dict):
        values = _expand_range(
            name, _normalize_keys(values, _RANGE_TYPES, f"in the range of `{name}`")
        )
    if not isinstance(values, list) or not values:
        raise ValueError(
            f"`{name}` in [grid] must be a list of values, or a range such as "
            "{ from = 0.1, to = 1, count = 5 }. One value goes in [fixed]."
        )
    return [_convert_value(name, value, _OPTION_TYPES[name]) for value in values]


def _expand_range(name: str, given: dict[str, Any]) -> list[float]:
    for key in [key for key in ("from", "to", "count") if key not in given]:
        raise ValueError(f"the range of `{name}` needs `{key}`.")
    range_options = {
        key: _convert_value(f"{name}.{key}", value, _RANGE_TYPES[key])
        for key, value in given.items()
    }
    start, stop, count, log = (
        range_options["from"],
        range_options["to"],
        range_options["count"],
        range_options.get("log"),
    )
    if not 1 <= count <= _MAX_AXIS_LENGTH:
        raise ValueError(f"`{name}.count` must be from 1 to {_MAX_AXIS_LENGTH:,}.")
    if math.inf in (start, stop) or (log and min(start, stop) <= 0):
        raise ValueError(f"the range of `{name}` must have finite ends, above 0 if `log` is true.")
    values = (np.geomspace if log else np.linspace)(start, stop, count)
    # Round, so that values such as 0.6 and 64 are exact and `sel` finds them.
    return [
        *dict.fromkeys(
            float(f"{x:.0f}" if name in _INTEGER_OPTIONS else f"{x:.12g}") for x in values
        )
    ]

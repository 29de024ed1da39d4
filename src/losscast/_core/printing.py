"""Compact text formatting of numbers, arrays, constructor calls and tables."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .status import Status

_MAX_LINE_LENGTH, _MAX_LIST_LENGTH = 100, 6
_POSITIONAL_ARGUMENTS = ("spectrum", "optimizer")
# These columns contain counts, which are formatted as integer literals.
_COUNT_COLUMNS = ("steps", "batch", "points")


class ReprMixin(eqx.Module):
    """A pytree whose `repr` is its constructor call, omitting arguments at their default value."""

    # The name of the factory function, if users do not call the class directly.
    _factory_name: ClassVar[str | None] = None

    def _get_repr_arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self).__init__).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        non_default = {
            name: value
            for name, value in self._get_repr_arguments().items()
            if not _is_default(value, defaults.get(name))
        }
        return _format_call(self._factory_name or type(self).__name__, non_default)


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (isinstance(value, int | float) and value == default)


def _format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Return `name(key=value, ...)`, on one line if it fits."""
    first = next(iter(arguments), None)
    parts = [
        format_value(value, key)
        if key == first and key in _POSITIONAL_ARGUMENTS
        else f"{key}={format_value(value, key)}"
        for key, value in arguments.items()
    ]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= _MAX_LINE_LENGTH and "\n" not in line:
        return line
    return f"{name}(\n" + "".join(textwrap.indent(f"{part},\n", "    ") for part in parts) + ")"


def format_value(value: Any, name: str = "") -> str:
    """Format any field compactly. If `name` is "status", integers are shown as status names."""
    if isinstance(value, jax.core.Tracer):
        return f"<traced {_format_shape(value.shape)}>" if value.shape else "<traced>"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _format_array(value, name)
    if isinstance(value, float | int) and not isinstance(value, bool):
        return format_number(value)
    if type(value) is dict:
        return (
            "{" + ", ".join(f"{key!r}: {format_value(item)}" for key, item in value.items()) + "}"
        )
    if hasattr(type(value), "_asdict"):
        return _format_call(type(value).__name__, cast(Any, value)._asdict())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if callable(value) and not isinstance(value, ReprMixin):
        return _format_function(value)
    return "..." if value is ... else repr(value)


def _format_function(function: Any) -> str:
    # Unwrap the pytrees around a user's function.
    while callable(inner := getattr(function, "function", getattr(function, "func", None))):
        function = inner
    return getattr(function, "__name__", "<function>")


def _format_array(array: Any, name: str) -> str:
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (np.number, np.bool_)):
        return f"<{_format_shape(array.shape) or 1} of {array.dtype}>"
    array = np.asarray(array)
    is_status = name == "status" and array.dtype.kind == "i"
    if array.ndim == 0:
        return str(get_status_names(array)) if is_status else format_value(array.item())
    if array.ndim == 1 and array.size <= _MAX_LIST_LENGTH:
        return f"[{', '.join(_format_array(entry, name) for entry in array)}]"
    if is_status:
        codes, counts = np.unique(array, return_counts=True)
        pairs = zip(counts, get_status_names(codes), strict=True)
        return f"<{', '.join(f'{count} {name}' for count, name in pairs)}>"
    if array.ndim == 1:
        first, second, last = (format_value(array[i].item()) for i in (0, 1, -1))
        return f"[{first}, {second}, ..., {last}] ({array.size} values)"
    non_nan = array[array == array]
    range_text = (
        f" from {format_value(non_nan.min())} to {format_value(non_nan.max())}"
        if non_nan.size
        else ""
    )
    nan_text = f", {array.size - non_nan.size} NaN" if non_nan.size < array.size else ""
    return f"<{_format_shape(array.shape)} values{range_text}{nan_text}>"


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def format_number(value: Any) -> str:
    """Format an integer exactly, and any other number to six significant digits.

    An integer of at least 1e5 uses scientific notation if that is shorter.

    >>> [format_number(x) for x in (1600.0, 1e9, 1234567, 1 / 3, 2.5e-7)]
    ['1600', '1e9', '1234567', '0.333333', '2.5e-7']
    """
    if abs(value) >= 1e308:
        return str(value)
    value = float(value)
    if not (value.is_integer() and abs(value) < 1e15):
        return f"{value:.6g}".replace("e+", "e").replace("e0", "e").replace("e-0", "e-")
    scientific = np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    positional = f"{value:.0f}"
    return scientific if abs(value) >= 1e5 and len(scientific) < len(positional) else positional


def get_status_names(codes: Any) -> np.ndarray:
    names = {int(status): status.name for status in Status}
    return np.vectorize(lambda code: names.get(code, str(code)), otypes=[object])(np.asarray(codes))


def format_cell(value: Any, name: str = "") -> str:
    """Format one entry of the column `name`. None denotes a missing entry."""
    if value is None or isinstance(value, str):
        return "-" if value is None else value
    if name.endswith("status"):
        return str(get_status_names(value))
    if name in _COUNT_COLUMNS and (name == "steps" or float(value).is_integer()):
        return format_number(value)
    if name == "b2" and 0.9999 < value < 1:
        # Four digits would round it to 1, which is invalid.
        return f"1-{1 - float(value):.2g}"
    if name.endswith("uncertainty"):
        return f"{float(value):.1e}"
    return f"{float(value):.4e}" if name.endswith("loss") else f"{float(value):.4g}"


def format_table(columns: Mapping[str, Any], max_rows: int | None = None) -> str:
    """Align `columns` in at most `max_rows` rows. An "*_uncertainty" column has the header +/-."""
    row_count = len(next(iter(columns.values())))
    rows = select_rows(row_count, max_rows or row_count)
    cells = [
        [
            "+/-" if name.endswith("_uncertainty") else name,
            *(format_cell(values[i], name) for i in rows),
        ]
        for name, values in columns.items()
    ]
    widths = [max(map(len, column)) for column in cells]
    lines = [
        "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        for row in zip(*cells, strict=True)
    ]
    return "\n".join(lines + [f"({rows.size} of {row_count} rows)"] * (rows.size < row_count))


def select_rows(row_count: int, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` evenly spaced row indices, including the first and the last."""
    return np.unique(np.rint(np.linspace(0, row_count - 1, min(row_count, max_rows))).astype(int))


def sort_rows(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Flatten `columns`, and sort the rows by the first column."""
    order = np.argsort(np.ravel(next(iter(columns.values()))), kind="stable")
    return {name: np.ravel(values)[order] for name, values in columns.items()}

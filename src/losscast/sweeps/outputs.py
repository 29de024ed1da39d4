"""Convert a function's result to named arrays, and those to a labelled dataset."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._core.curve import Curve, Status
from .._core.digest import is_key
from .._core.xarray_export import get_status_attributes
from .grid import Grid

if TYPE_CHECKING:
    import xarray as xr

# A store's record of which points are finished.
DONE = "done"
Arrays = dict[str, Any]


class Variable(NamedTuple):
    """One output at one point. A curve's field has the `steps_name` of its steps' variable."""

    shape: tuple[int, ...]
    dtype: np.dtype
    steps_name: str | None
    is_status: bool

    @property
    def fill_value(self) -> Any:
        """The value of an entry that has no result."""
        if self.is_status:
            return Status.INVALID
        return np.nan if self.dtype.kind in "fc" else 0


Variables = dict[str, Variable]


def flatten_result(result: Any, grid: Grid) -> tuple[Arrays, Variables]:
    """Name each array of `result` by its key path, joined by "_". A single array is "value"."""
    arrays, variables = {}, {}
    reserved_names = {*grid.axes, *grid.dims, DONE}
    for path, leaf, steps in _iterate_leaves(result):
        name = _make_variable_name(path, reserved_names)
        if name in arrays:
            raise ValueError(f"`function` returns two results named {name!r}. Rename one.")
        if is_key(leaf) or not eqx.is_array_like(leaf) or isinstance(leaf, np.str_):
            raise ValueError(
                f"`function` must return numbers, arrays, curves, or a dict of them, but {name!r} "
                f"is {leaf!r:.60}."
            )
        array: Any = leaf if eqx.is_array(leaf) else np.asarray(leaf)
        # No array type holds an integer of more than 64 bits.
        array = arrays[name] = array.astype(float) if array.dtype == object else array
        is_status = path[-1:] == ("status",) and array.dtype.kind == "i"
        steps_name = None if steps is None else _make_variable_name(steps, reserved_names)
        variables[name] = Variable(array.shape, np.dtype(array.dtype), steps_name, is_status)
    if not arrays:
        raise ValueError("`function` returned nothing. Return a curve, an array or a dict of them.")
    return arrays, variables


def _iterate_leaves(result: Any) -> Iterator[tuple[tuple[str, ...], Any, tuple[str, ...] | None]]:
    """Yield each leaf's path, the leaf, and the path of its steps if it is a field of a curve."""
    for keys, node in jax.tree.leaves_with_path(result, is_leaf=lambda x: isinstance(x, Curve)):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        if isinstance(node, Curve):
            for field, values in node.columns().items():
                yield (*path, field), values, (*path, "steps")
        else:
            yield path, node, None


def _make_variable_name(path: tuple[str, ...], reserved_names: Collection[str]) -> str:
    name = "_".join(filter(None, path)).replace("/", "_").replace("\\", "_")
    name = name or "value"
    while name in reserved_names or not name[0].isalpha():
        name = f"value_{name}"
    return name


def merge_variables(groups: Sequence[Mapping[str, Variable]]) -> Variables:
    """Return variables that can hold those of every group, padded to the largest shape."""
    variables = {}
    for name in dict.fromkeys(name for group in groups for name in group):
        matches = [group[name] for group in groups if name in group]
        shapes = {variable.shape for variable in matches}
        if len({len(shape) for shape in shapes}) > 1:
            raise ValueError(
                f"`function` gives {name!r} the shapes {sorted(shapes)} at different points. "
                "Return the same number of dimensions at each."
            )
        dtype = np.result_type(*(variable.dtype for variable in matches))
        if (len(shapes) > 1 or len(matches) < len(groups)) and not matches[0].is_status:
            # Only floats can represent a missing value.
            dtype = dtype if dtype.kind in "fc" else np.dtype(float)
        shape = tuple(map(max, zip(*shapes, strict=True)))
        variables[name] = matches[0]._replace(shape=shape, dtype=dtype)
    return variables


def find_shared_steps(groups: Iterable[Arrays]) -> Arrays:
    """Return the steps that have the same values in all of `groups`."""
    first, *others = groups
    return {
        name: steps
        for name, steps in first.items()
        if all(np.array_equal(steps, other.get(name, np.nan)) for other in others)
    }


def build_dataset(grid: Grid, variables: Variables, results: Arrays, steps: Arrays) -> "xr.Dataset":
    """Wrap `results`, whose first axis indexes the points, as views with the grid's dimensions.

    `steps` are those that all points share. They become a coordinate, once if curves share them.
    """
    import xarray as xr

    renamed = {}
    if steps and "steps" not in {*grid.axes, *variables} - {*steps}:
        first = steps.get("steps", next(iter(steps.values())))
        renamed = {name: "steps" for name in steps if np.array_equal(steps[name], first)}

    fields, coordinates = {}, dict[str, Any](grid.get_coordinates())
    for name, variable in variables.items():
        owner = variable.steps_name or name
        label, ndim = renamed.get(owner, owner), len(variable.shape)
        is_index = owner in steps and ndim == 1
        dims = (label,) if is_index else tuple(f"{label}_dim_{i}" for i in range(ndim))
        if name in steps:
            coordinates[label] = dims, steps[name]
            continue
        values = results[name].reshape(*grid.shape, *variable.shape)
        attributes = get_status_attributes(variable.dtype) if variable.is_status else {}
        destination = coordinates if name == variable.steps_name and ndim else fields
        destination[name] = (*grid.dims, *dims), values, attributes
    return xr.Dataset(fields, coordinates)

"""Conversion to xarray and pandas, which are imported lazily."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .printing import get_status_names
from .status import Status
from .validation import is_traced

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# Each array by name, with the names of its last axes. Axes before those come from `vmap`.
Variables = dict[str, tuple[tuple[str, ...], Any]]


def assign_dimensions(dimensions: str, arrays: Mapping[str, Any]) -> Variables:
    """Pair each non-None entry of `arrays` with `dimensions`, a space-separated list of names."""
    return {name: (tuple(dimensions.split()), x) for name, x in arrays.items() if x is not None}


class XarrayMixin:
    """Export of arrays with named dimensions. An array named like a dimension is its coordinate."""

    def _get_variables(self) -> Variables:
        raise NotImplementedError

    def to_xarray(self) -> "xr.Dataset":
        """Return the fields with labelled dimensions. The axis of a `vmap` is named `member`.

        `status` stays an integer, with the CF attributes `flag_values` and `flag_meanings`.

        >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
        >>> lc.predict(problem, lc.SGD(0.1), [0, 20, 10]).to_xarray().test_loss.sel(steps=0).item()
        1.0
        """
        import xarray as xr

        if is_traced(self):
            raise ValueError("This result is traced: return it from jit, vmap or grad first.")
        variables = self._get_variables()
        dimension_names = {name for dimensions, _ in variables.values() for name in dimensions}
        fields, coordinates = {}, {}
        for name, (dimensions, values) in variables.items():
            values = np.array(values)
            if name in dimension_names:
                values = _collapse_shared_coordinate(values)
            axes = _get_axis_names(dimensions, values.ndim)
            (coordinates if name in dimension_names else fields)[name] = axes, values
        dataset = xr.Dataset(fields, coordinates)
        if "status" in dataset:
            dataset["status"].attrs.update(get_status_attributes(dataset["status"].dtype))
        return dataset

    def to_pandas(self) -> "pd.DataFrame":
        """Return a table with one column per field, coordinates first, and `status` by name.

        >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
        >>> lc.predict(problem, lc.SGD(0.1), [0, 20, 10]).to_pandas().status.tolist()
        ['OK', 'OK', 'OK']
        """
        import pandas as pd

        dataset = self.to_xarray()
        sizes = dict(sorted(dataset.sizes.items(), key=lambda x: "member" not in str(x[0])))
        columns = {
            str(name): dataset[name].variable.set_dims(sizes).values.ravel()
            for name in [*sizes, *dataset.coords, *dataset.data_vars]
        }
        frame = pd.DataFrame(columns)
        if "status" in frame:
            frame["status"] = pd.Categorical(
                get_status_names(frame["status"]), [*Status.__members__]
            )
        return frame


def get_status_attributes(dtype: Any = np.int32) -> dict[str, Any]:
    """Return the CF-convention attributes that map the status codes to their names."""
    return {
        "flag_values": np.array([*Status], dtype),
        "flag_meanings": " ".join(Status.__members__),
    }


def _get_axis_names(dimensions: tuple[str, ...], ndim: int) -> tuple[str, ...]:
    batch_ndim = ndim - len(dimensions)
    members = ["member"] if batch_ndim == 1 else [f"member_{i}" for i in range(batch_ndim)]
    return (*members, *dimensions)[:ndim]


def _collapse_shared_coordinate(coordinate: np.ndarray) -> np.ndarray:
    """Return one row of `coordinate` if all members' rows are equal, so that it can be an index."""
    if coordinate.ndim < 2 or coordinate.size == 0:
        return coordinate
    rows = coordinate.reshape(-1, coordinate.shape[-1])
    return rows[0] if (rows == rows[0]).all() else coordinate

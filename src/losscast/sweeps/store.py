"""A sweep on disk: a Zarr group that xarray opens, written chunk by chunk.

There is no lock, since the file systems of clusters implement locks unreliably. Every file appears
by a rename, the store's `zarr.json` last; and `done` is written after a chunk's values.
"""

import contextlib
import importlib.metadata
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import ZstdCodec

from .chunks import Chunks
from .grid import Grid
from .outputs import DONE

FORMAT, FORMAT_VERSION = "losscast-sweep", 1
# The status of a point that has not been computed.
PENDING = -1
# Without this, a chunk of NaN would leave no file, and look as if it had been lost.
_WRITE_EMPTY_CHUNKS: Any = {"write_empty_chunks": True}
_SUGGESTION = (
    "It is left as it was, and xarray.open_zarr reads it. Give another `store`, or delete it."
)
# Drafts of a new store are written inside its directory. One of them is renamed to the second name.
_DRAFT_PREFIX, _CHOSEN_DRAFT = ".losscast-draft-", ".losscast-draft-chosen"
_METADATA = "zarr.json"
# For stores with a `function_digest`, which only the releases before these corrections wrote.
_CORRECTIONS = (
    "If `function` is unchanged, the stored values are outdated: they are from a release of "
    "losscast before corrections to a Dataset's SGD noise and max_stable_lr, to mean-field theory "
    "and its uncertainty, to nonlinear and schedule-free optimizers, to the gradients of diverged "
    "losses, and to integers above 2^53."
)


class Store:
    """The store at `path`, created if there is none. It reads into `dataset`, and writes from it.

    A store that exists keeps its own `chunks`. `has_same_digest` is false if its grid has the same
    labels, but different values: the leaves of an object may change between releases.
    """

    def __init__(self, path: Any, dataset: xr.Dataset, grid: Grid, chunks: Chunks) -> None:
        if not isinstance(path, str | os.PathLike) or not str(path) or "://" in str(path):
            raise ValueError(
                f'`store` must be a local path, such as "runs.zarr"; got {path!r:.60}.'
            )
        if DONE in grid.axes:
            raise ValueError(f"A `store` has a variable {DONE!r}, so rename that axis of `grid`.")
        self.path = Path(path).expanduser().resolve()
        self._values = {
            str(name): variable.values
            for name, variable in dataset.variables.items()
            if variable.dims[: len(grid.dims)] == grid.dims and name not in grid.axes
        }
        digest = grid.compute_digest()
        with self._explain_os_errors():
            self._create_if_empty(dataset, grid.dims, chunks, digest)
            group = self._open_group()
            self._attributes = dict(group.attrs)
            self.has_same_digest = self._attributes.get("grid_digest") == digest
            self._check_layout(group, dataset, grid)
            self._arrays: dict[str, Any] = {
                name: group[name].with_config(_WRITE_EMPTY_CHUNKS)  # pyright: ignore[reportAttributeAccessIssue]
                for name in (*self._values, DONE)
            }
        self.chunks = Chunks(chunks.grid_shape, self._arrays[DONE].chunks)

    def read_chunk(self, chunk: int) -> bool:
        """Load `chunk` if it is finished and intact, and return whether it was loaded."""
        slices, index = self.chunks.get_slices(chunk), self.chunks.get_index(chunk)
        for name, array in self._arrays.items():
            key = array.metadata.encode_chunk_key(index + (0,) * (array.ndim - len(index)))
            if array.size and not (self.path / name / key).is_file():
                return False
        try:
            stored = {name: array[slices] for name, array in self._arrays.items()}
        except (RuntimeError, ValueError):  # fmt: skip
            # A power failure can leave a truncated file, which fails its checksum.
            return False
        for name, values in self._values.items():
            values[slices] = stored[name]
        return True

    def write_chunk(self, chunk: int) -> None:
        slices = self.chunks.get_slices(chunk)
        with self._explain_os_errors():
            for name, values in self._values.items():
                self._arrays[name][slices] = values[slices]
            self._arrays[DONE][slices] = True

    @contextlib.contextmanager
    def _explain_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"`store` '{self.path}' cannot be written: {error.strerror or error}. Finished "
                "chunks are kept. Fix the cause, and run the sweep again",
            ) from error

    def make_mismatch_error(self, difference: str) -> ValueError:
        cause, versions = "", {name: self._attributes.get(name) for name in _get_versions()}
        if "function_digest" in self._attributes:
            cause = _CORRECTIONS + " "
        elif versions != _get_versions():
            cause = "It was written with losscast {} and JAX {}. ".format(*versions.values())
        return ValueError(
            f"`store` '{self.path}' holds a sweep of another `function`: {difference}. "
            f"{cause}{_SUGGESTION}"
        )

    def _create_if_empty(
        self, dataset: xr.Dataset, dims: tuple[str, ...], chunks: Chunks, digest: str
    ) -> None:
        """Create the store inside its directory, which keeps its inode, mode and owner."""
        if self.path.exists() and not self.path.is_dir():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        chosen, names = self.path / _CHOSEN_DRAFT, os.listdir(self.path)
        if all(name.startswith(_DRAFT_PREFIX) for name in names):
            draft = self.path / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
            try:
                draft.mkdir()
                self._write_draft(draft, dataset, dims, chunks, digest)
                # This fails if a concurrent sweep came first. Its store is checked like any other.
                try:
                    draft.rename(chosen)
                except OSError:
                    if not (chosen.exists() or (self.path / _METADATA).exists()):
                        raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        # Any later sweep completes the move, so an interruption here is recoverable.
        for entry in sorted(chosen.glob("*"), key=lambda entry: entry.name == _METADATA):
            if not (self.path / _METADATA).exists():
                with contextlib.suppress(FileNotFoundError):
                    entry.rename(self.path / entry.name)
        if (self.path / _METADATA).exists():
            shutil.rmtree(chosen, ignore_errors=True)

    def _write_draft(
        self, draft: Path, dataset: xr.Dataset, dims: tuple[str, ...], chunks: Chunks, digest: str
    ) -> None:
        coordinates_only = dataset.drop_vars(list(self._values)).assign_attrs(
            format=FORMAT, format_version=FORMAT_VERSION, **_get_versions(), grid_digest=digest
        )
        coordinates_only.to_zarr(draft, mode="a", zarr_format=3, consolidated=False)
        group = zarr.open_group(draft, mode="r+")
        coordinates = " ".join(str(name) for name in dataset.coords if name not in dataset.dims)
        group.attrs["coordinates"] = coordinates
        done = xr.Variable(dims, np.broadcast_to(False, chunks.grid_shape))
        for name in (*self._values, DONE):
            _create_array(group, name, dataset.variables.get(name, done), chunks)
        with warnings.catch_warnings():
            # Zarr warns that this is an extension. Without it, xarray warns on every open.
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(draft)

    def _open_group(self) -> zarr.Group:
        attributes: Any = {}
        with contextlib.suppress(ValueError, FileNotFoundError, NotADirectoryError):
            attributes = zarr.open_group(self.path, mode="r").attrs
        prefix = f"`store` '{self.path}'"
        if attributes.get("format") != FORMAT:
            raise ValueError(f"{prefix} exists, and is not a sweep's. Give another path.")
        if attributes.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"{prefix} has format version {attributes.get('format_version')}, and this "
                f"losscast reads version {FORMAT_VERSION}. Upgrade losscast."
            )
        return zarr.open_group(self.path, mode="r+")

    def _check_layout(self, group: zarr.Group, dataset: xr.Dataset, grid: Grid) -> None:
        """Check all but the results: the grid, the variables' shapes and types, and the steps."""
        arrays: dict[str, Any] = dict(group.arrays())

        def has_coordinate(name: str) -> bool:
            expected = dataset[name].values
            if name not in arrays or arrays[name].shape != expected.shape:
                return False
            stored = arrays[name][...]
            if expected.dtype.kind == "f" and name not in grid.axes:
                return np.allclose(stored, expected, rtol=1e-12, atol=0, equal_nan=True)
            return stored.tolist() == expected.tolist()

        has_labels = arrays[DONE].metadata.dimension_names == grid.dims
        if not (self.has_same_digest or (has_labels and all(map(has_coordinate, grid.axes)))):
            raise ValueError(
                f"`store` '{self.path}' holds a sweep over another `grid`. {_SUGGESTION}"
            )
        for name in sorted({*arrays, *map(str, dataset.variables)} - {DONE, *grid.axes}):
            stored, expected = (
                "missing" if x is None else f"{x.dtype}{list(x.shape)}"
                for x in (arrays.get(name), dataset.variables.get(name))
            )
            if stored != expected:
                raise self.make_mismatch_error(f"{name} is {stored} there, and {expected} here")
            if name not in self._values and not has_coordinate(name):
                raise self.make_mismatch_error(f"its {name} differ")


def _get_versions() -> dict[str, str]:
    return {f"{name}_version": importlib.metadata.version(name) for name in ("losscast", "jax")}


def _create_array(group: zarr.Group, name: str, variable: xr.Variable, chunks: Chunks) -> None:
    point_shape = variable.shape[len(chunks.shape) :]
    pending = PENDING if "flag_values" in variable.attrs else 0
    group.create_array(
        name,
        shape=variable.shape,
        dtype=variable.dtype,
        chunks=(*chunks.shape, *(max(length, 1) for length in point_shape)),
        fill_value=np.nan if variable.dtype.kind in "fc" else pending,
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=[str(dim) for dim in variable.dims],
        attributes={key: np.asarray(value).tolist() for key, value in variable.attrs.items()},
    )

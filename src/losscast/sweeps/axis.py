"""One argument's values in a sweep: their labels, and the numeric leaves in which they differ."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from .._core.digest import as_numpy, compute_digest, is_key
from .integers import TracedInteger, get_integer_limits

Indices = Int[np.ndarray, " points"]


class Axis:
    """Values with one structure id differ only in numeric leaves, so they share a traced program.

    Scalars have one structure, and so do `SGD(0.1)` and `SGD(0.2)`. Each string, function or None
    has its own. `value_ids` are equal where the values are. A dict's keys label its values.
    """

    def __init__(self, name: str, values: Any) -> None:
        self.name = name
        is_named = isinstance(values, Mapping)
        self.values = _as_sequence(name, list(values.values()) if is_named else values)
        names = np.array([str(key) for key in values], object) if is_named else None
        scalars = _stack_scalars(self.values)
        if scalars is not None:
            self._bounds = [{0: _find_integer_bound(self.values)}]
            self.labels, self.value_ids = scalars, np.unique(scalars, return_inverse=True)[1]
            if scalars.dtype.kind == "f" and (self._bounds[0][0] or 0) > 2**53:
                # Distinct integers may have been rounded to one float.
                value_ids = _assign_ids(np.asarray(x).item() for x in self.values)
                if value_ids.max() > self.value_ids.max():
                    self.labels, self.value_ids = _make_labels(self.values, value_ids), value_ids
            self.labels = self.labels if names is None else names
            self.structure_ids, self._rows = np.zeros(len(scalars), int), np.arange(len(scalars))
            self._stacks = [{0: scalars}]
            return
        flat = [jax.tree.flatten(value) for value in self.values]
        structures = [(tree, tuple(map(_describe_leaf, leaves))) for leaves, tree in flat]
        digests = [
            tuple(compute_digest(x) if _is_number(x) else "" for x in leaves) for leaves, _ in flat
        ]
        self.value_ids = _assign_ids(zip(structures, digests, strict=True))
        self.structure_ids, self._rows = _assign_ids(structures), np.zeros(len(flat), int)
        self.labels = _make_labels(self.values, self.value_ids) if names is None else names
        self._stacks, self._bounds = [], []
        for structure_id in range(self.structure_ids.max() + 1):
            members = np.flatnonzero(self.structure_ids == structure_id)
            self._rows[members] = np.arange(members.size)
            # A leaf that never varies stays concrete: it may be a size, or an integer 0.
            columns = enumerate(zip(*(digests[member] for member in members), strict=True))
            varying = [leaf for leaf, column in columns if len(set(column)) > 1]
            values_by_leaf = {i: [flat[member][0][i] for member in members] for i in varying}
            self._stacks.append({i: _stack_leaves(x) for i, x in values_by_leaf.items()})
            self._bounds.append({i: _find_integer_bound(x) for i, x in values_by_leaf.items()})

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int) -> Any:
        value = self.values[index]
        return value.item() if isinstance(value, np.generic) else value

    def get_parameters(self, indices: Indices) -> list[Any]:
        """Return the leaves that vary among values of one structure, stacked over `indices`."""
        return [
            stack[self._rows[indices]]
            for stack in self._stacks[self.structure_ids[indices[0]]].values()
        ]

    def replace_parameters(self, index: int, parameters: list[Any], as_floats: bool) -> Any:
        """Return the value at `index`, with its varying leaves replaced by `parameters`."""
        leaves, tree = jax.tree.flatten(self[index])
        for leaf, parameter in zip(
            self._stacks[self.structure_ids[index]], parameters, strict=True
        ):
            leaves[leaf] = (
                parameter.astype(float) if as_floats and _is_integer(parameter) else parameter
            )
        return tree.unflatten(leaves)

    def get_integers(self, index: int, as_floats: bool) -> list[TracedInteger | None]:
        """Return the bound of each leaf that `replace_parameters` takes, or None for a float."""
        structure_id = self.structure_ids[index]
        return [
            None if bound is None else TracedInteger(bound, as_floats or stack.dtype.kind == "f")
            for bound, stack in zip(
                self._bounds[structure_id].values(),
                self._stacks[structure_id].values(),
                strict=True,
            )
        ]

    @property
    def prefers_floats(self) -> bool:
        """Whether it has integers, and none that only an integer type holds exactly."""
        bounds = [x for bounds in self._bounds for x in bounds.values() if x is not None]
        max_float, max_integer = get_integer_limits()
        return bool(bounds) and not max_float < max(bounds) <= max_integer

    def compute_digest(self) -> str:
        """Return the digest of the name, the labels and the varying leaves."""
        labels = self.labels.tolist() if self.labels.dtype == object else self.labels
        return compute_digest(
            (self.name, labels, [list(stacks.values()) for stacks in self._stacks])
        )


def _as_sequence(name: str, values: Any) -> Any:
    is_sequence = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    if not is_sequence or isinstance(values, str | bytes | set | frozenset):
        raise ValueError(
            f"`grid` must give a list of values for {name!r}, not {values!r:.60}. "
            "Put a single value in a list."
        )
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**63:
        values = np.arange(values.start, values.stop, values.step)
    is_array = hasattr(values, "__array__") and not is_key(values)
    sequence = np.asarray(values) if is_array else list(values)
    if len(sequence) == 0:
        raise ValueError(f"`grid` has no values for {name!r}. Give at least one.")
    return sequence


def _stack_scalars(values: Any) -> np.ndarray | None:
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values if values.ndim == 1 and values.dtype.kind in "iufc" else None
    if all(_is_number(value) and np.ndim(value) == 0 and not is_key(value) for value in values):
        return _stack_leaves(list(values))
    return None


def _is_number(leaf: Any) -> bool:
    return eqx.is_array_like(leaf) and not isinstance(leaf, bool | np.bool_ | np.str_)


def _is_integer(number: Any) -> bool:
    return number.ndim == 0 and jnp.issubdtype(number.dtype, jnp.integer)


def _find_integer_bound(values: Any) -> int | None:
    """Return the largest magnitude of the scalar integers in `values`, or None without any."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        values = [values.min(), values.max()]
    is_integer = (isinstance(x, int) or (eqx.is_array(x) and _is_integer(x)) for x in values)
    return max((abs(int(x)) for x in itertools.compress(values, is_integer)), default=None)


def _stack_leaves(leaves: list[Any]) -> Any:
    if is_key(leaves[0]):
        return jnp.stack(leaves)
    stacked = np.array(leaves)
    # NumPy keeps an integer past 64 bits as an object.
    return stacked.astype(float) if stacked.dtype == object else stacked


def _describe_leaf(leaf: Any) -> Hashable:
    if _is_number(leaf):
        return np.shape(leaf), is_key(leaf)
    return leaf if isinstance(leaf, str | bool | np.generic) else ("object", id(leaf))


def _assign_ids(keys: Iterable[Hashable]) -> Indices:
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys])


def _make_labels(values: Any, value_ids: Indices) -> np.ndarray:
    """Convert all but booleans to strings, which any store can hold and `sel` can look up."""
    if all(isinstance(value, bool | np.bool_) for value in values):
        return np.array(values, bool)
    texts = dict(zip(value_ids.tolist(), map(_format_label, values), strict=True))
    counts = Counter(texts.values())
    unique = {i: text if counts[text] == 1 else f"{text} [{i}]" for i, text in texts.items()}
    return np.array([unique[identity] for identity in value_ids.tolist()], object)


def _format_label(value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    if eqx.is_array(value):
        return np.array2string(as_numpy(value), threshold=6)
    text = getattr(value, "__name__", None) or repr(value)
    # An address would differ in the next process.
    text = " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", text).split())
    return text if len(text) <= 100 else type(value).__name__

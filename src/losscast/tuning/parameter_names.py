"""Access by name to the parameters of a problem, an optimizer and a batch."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.solver import RunSpec

_CONTAINER_FIELDS = ("problem", "spectrum", "optimizer", "schedule")


def get_parameters(spec: RunSpec) -> dict[str, Any]:
    """Return each differentiable real leaf of `spec` by name, such as "lr.peak"."""
    leaves = jax.tree.leaves(spec)
    return {name: leaves[index] for name, index in _get_leaf_indices(spec).items()}


def replace_parameters(spec: RunSpec, values: Mapping[str, Any]) -> RunSpec:
    leaves, structure = jax.tree.flatten(spec)
    indices = _get_leaf_indices(spec)
    for name, value in values.items():
        leaves[indices[name]] = value
    return jax.tree.unflatten(structure, leaves)


def parse_names(over: Any) -> list[str]:
    is_collection = (
        isinstance(over, Iterable) and not isinstance(over, str) and getattr(over, "ndim", 1)
    )
    names: list[Any] = list(over) if is_collection else [over]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(
            f'`over` must be a name or a list of names, such as "lr", not {over!r:.60}.'
        )
    return names


def select_names(over: str | Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the `names` that `over` matches, each in full or by a unique dotted suffix."""
    names, selected = list(names), []
    for requested in parse_names(over):
        matches = (
            [requested] if requested in names else [x for x in names if x.endswith(f".{requested}")]
        )
        if len(matches) != 1:
            raise ValueError(f"`over` names {requested!r}, but must pick from: {', '.join(names)}.")
        selected += matches
    if not selected:
        raise ValueError(f"`over` is empty. Pick from: {', '.join(names)}.")
    return list(dict.fromkeys(selected))


def _get_leaf_indices(spec: RunSpec) -> dict[str, int]:
    indices: dict[str, int] = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(spec)):
        parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        # The `edges` of `from_function` are breakpoints for the solver, and do not affect the loss.
        is_solver_setting = parts[0] in ("solver", "key") or parts[-1] == "edges"
        is_fixed = parts[0] == "problem" and not spec.solver.is_parameter(spec, parts[1:])
        if is_solver_setting or is_fixed or not _is_real(leaf):
            continue
        name = ".".join(part for part in parts if part not in _CONTAINER_FIELDS)
        indices[".".join(parts) if name in indices else name] = index
    return indices


def _is_real(leaf: Any) -> bool:
    if eqx.is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.number)
    return isinstance(leaf, int | float) and not isinstance(leaf, bool)

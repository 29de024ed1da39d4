"""Closure conversion: a user's function as a pytree whose leaves are its captured values.

A custom derivative rule receives only its arguments, so it would omit the captured values.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp

from .digest import compute_digest
from .jaxpr_key import make_jaxpr_key
from .validation import is_traced, require_x64


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a valid `jit` argument. A callable pytree keeps its leaves."""
    leaves = jax.tree.leaves(function)
    if all(eqx.is_array_like(leaf) for leaf in leaves):
        return function
    if leaves == [function]:
        return jax.tree_util.Partial(function)
    return _PartitionedFunction(*eqx.partition(function, eqx.is_inexact_array))


class _PartitionedFunction(eqx.Module):
    arrays: Any
    static: Any = eqx.field(static=True)

    def __call__(self, *arguments: Any) -> Any:
        return eqx.combine(self.arrays, self.static)(*arguments)


def convert_closure(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Any]:
    """Return `function` as a pytree, for arguments shaped like `examples`, and its output shape."""
    function = as_pytree(function)
    program, shapes = jax.make_jaxpr(lambda f, *xs: f(*xs), return_shape=True)(function, *examples)
    if not is_traced(program.consts):
        # Keep the function shape-polymorphic. Its jaxpr is the cache key, which tracks its globals.
        version = make_jaxpr_key(program.jaxpr), compute_digest(list(program.consts))
        return _VersionedFunction(function, version), shapes
    return _TracedFunction(
        function, program.consts, program.jaxpr, jax.tree.structure(shapes)
    ), shapes


def trace_function(
    function: Callable[[Any], Any], shape: tuple[int, ...], name: str
) -> Callable[[Any], Any]:
    """Return the jaxpr of `function` as a callable pytree, for a float array of `shape`.

    The jaxpr is then the cache key of compiled code. With `function` as the key, the entry would
    be stale after a change to a global variable that `function` reads.
    """
    require_x64()
    try:
        if jax.tree.leaves(function) != [function]:
            return as_pytree(function)
        program = jax.make_jaxpr(lambda x: jnp.asarray(function(x), float))(jnp.ones(shape))
    except (TypeError, IndexError) as error:
        raise ValueError(
            f"`{name}` must be a JAX function of {'an array' if shape else 'one number'}: use "
            "jax.numpy instead of math or NumPy, and jnp.where instead of `if`."
        ) from error
    return _TracedFunction(None, program.consts, program.jaxpr, jax.tree.structure(0))


class _VersionedFunction(eqx.Module):
    function: Callable[..., Any]
    version: Hashable = eqx.field(static=True, repr=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@dataclass(frozen=True)
class _HashableJaxpr:
    """A jaxpr that is compared and hashed by its `key`."""

    jaxpr: Any = field(compare=False, repr=False)
    key: Hashable = field(repr=False)


class _TracedFunction(eqx.Module):
    function: Any
    constants: list[Any]
    hashable_jaxpr: _HashableJaxpr = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, function: Any, constants: list[Any], jaxpr: Any, structure: Any) -> None:
        # Store only the leaves: the function's own closure would leak its tracers into caches.
        self.function = jax.tree.leaves(function)
        self.constants = list(constants)
        self.hashable_jaxpr = _HashableJaxpr(jaxpr, make_jaxpr_key(jaxpr))
        self.structure = structure

    def __call__(self, *arguments: Any) -> Any:
        jaxpr = self.hashable_jaxpr.jaxpr
        inputs = [*self.function, *jax.tree.leaves(arguments)]
        # Solvers cast every leaf to float, so restore the dtypes of the jaxpr.
        constants, inputs = (
            [jnp.asarray(x, variable.aval.dtype) for x, variable in zip(xs, variables, strict=True)]
            for xs, variables in (
                (self.constants, jaxpr.constvars),
                (inputs, jaxpr.invars),
            )
        )
        results = jax.core.eval_jaxpr(jaxpr, constants, *inputs)
        return jax.tree.unflatten(self.structure, results)

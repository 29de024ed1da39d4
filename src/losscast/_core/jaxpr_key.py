"""A hashable key for the structure of a jaxpr. JAX compares jaxprs only by identity."""

from collections.abc import Hashable, Iterable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .digest import compute_digest


def make_jaxpr_key(jaxpr: Jaxpr, *, jit_by_identity: bool = False) -> Hashable:
    """Return a key that is equal for two traces of one computation, whatever `jaxpr.consts` holds.

    JAX caches the jaxpr of a jitted function. With `jit_by_identity` that object is its key, which
    avoids traversing a solver, but differs once JAX evicts it.
    """
    indices: dict[Any, int] = {}

    def index_variables(variables: Iterable[Any]) -> Hashable:
        return tuple(
            (
                x.aval,
                compute_digest(x.val)
                if isinstance(x, Literal)
                else indices.setdefault(x, len(indices)),
            )
            for x in variables
        )

    def make_parameter_key(value: Any) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(make_parameter_key, value))
        if isinstance(value, Jaxpr):
            structure = make_jaxpr_key(value, jit_by_identity=jit_by_identity)
            return structure, compute_digest(list(value.consts))
        return value

    def make_equation_key(equation: JaxprEqn) -> Hashable:
        parameters = tuple(sorted(equation.params.items()))
        if "call_jaxpr" in equation.params:
            # Derivative rules are new objects in each trace, so their source location is the key.
            rules = (x.debug_info for _, x in parameters if hasattr(x, "debug_info"))
            parameters = equation.params["call_jaxpr"], *(rule.func_src_info for rule in rules)
        if not (jit_by_identity and equation.primitive.name == "jit"):
            parameters = make_parameter_key(parameters)
        variables = index_variables([*equation.invars, *equation.outvars])
        return equation.primitive, parameters, variables

    inputs = index_variables([*jaxpr.constvars, *jaxpr.invars])
    return inputs, *map(make_equation_key, jaxpr.eqns), index_variables(jaxpr.outvars)

"""A function's trace, with every constant that it passes to a solver as an argument."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
from jax.extend.core import Jaxpr, Literal, Var

from .._core.jaxpr_key import make_jaxpr_key


@dataclasses.dataclass(frozen=True)
class Program:
    """Programs with equal keys compute the same function, and share compiled code in a process.

    So a sweep that is run again with another constant, or another dataset, does not compile.
    """

    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)

    def __call__(self, constants: list[Any], parameters: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *constants, *parameters)


def split_constants(traced: Jaxpr) -> tuple[Program, list[Any]]:
    """Return `traced` with its constants, and the literal operands of `jit` calls, as inputs.

    JAX embeds a Python scalar in a jaxpr as a literal, and has no option to make it an input. Each
    value of a concrete axis or of a captured number would then compile the solver again.
    """
    jaxpr = traced.jaxpr
    variables, constants = list(jaxpr.constvars), list(traced.consts)

    def lift_literal(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return atom
        variables.append(Var(atom.aval))
        constants.append(atom.val)
        return variables[-1]

    equations = [
        equation.replace(invars=[lift_literal(atom) for atom in equation.invars])
        if equation.primitive.name == "jit"
        else equation
        for equation in jaxpr.eqns
    ]
    jaxpr = jaxpr.replace(constvars=[], invars=[*variables, *jaxpr.invars], eqns=equations)
    return Program(make_jaxpr_key(jaxpr, jit_by_identity=True), jaxpr), constants

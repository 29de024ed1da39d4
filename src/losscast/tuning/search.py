"""Shared by all searches: the objective, the conversion of arguments to arrays, and retries."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core.retry import retry_with_refinement
from .._core.solver import AbstractSolver, RunSpec
from .._core.validation import (
    Check,
    Scalar,
    as_real_array,
    check_range,
    require_scalar,
    require_x64,
)
from ..problems.teacher_student import TeacherStudent
from ..volterra.request import MAX_STEPS

# The solver does not resolve a loss below this, so the objective must be flat there.
_LOSS_OFFSET = 1e-30


def compute_log_loss(spec: RunSpec, steps: Scalar) -> Array:
    return jnp.log(spec.solve(steps).test_loss + _LOSS_OFFSET)


def invert_log_loss(log_loss: Array) -> Array:
    """Return the loss for a value of `compute_log_loss`."""
    return jnp.maximum(jnp.exp(log_loss) - _LOSS_OFFSET, 0.0)


def check_budget(value: Scalar, name: str) -> Check:
    require_x64()
    require_scalar(value, name)
    return check_range(value, name, 1, MAX_STEPS)


def convert_numbers_to_arrays(tree: Any) -> Any:
    """Convert the Python numbers in `tree` to arrays, so that new values reuse compiled code.

    An integer 0 disables a feature, and a TeacherStudent's `dim` may set shapes: both stay static.
    """

    def convert_leaf(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, TeacherStudent):
            arrays = jax.tree.map(lambda x: convert_leaf((), x), leaf)
            if hasattr(leaf.spectrum, "__dict__") and "dim" in vars(leaf.spectrum):
                dim = leaf.spectrum.dim
                return eqx.tree_at(lambda problem: problem.spectrum.dim, arrays, dim)
            return arrays
        is_number = isinstance(leaf, int | float) and not isinstance(leaf, bool)
        is_static_zero = isinstance(leaf, int) and leaf == 0
        return as_real_array(leaf, "every parameter") if is_number and not is_static_zero else leaf

    return jax.tree.map_with_path(
        convert_leaf, tree, is_leaf=lambda x: isinstance(x, TeacherStudent)
    )


def retry_study[Solver: AbstractSolver, Result](
    run: Callable[[Solver], Result], solver: Solver, needs_refinement: Callable[[Result], Array]
) -> Result:
    """Call `run(solver)`, and again with larger static sizes while `needs_refinement(result)`."""

    def refine_solver(previous: Solver, result: Result) -> Solver | None:
        return solver.refine(previous) if needs_refinement(result).any() else None

    return retry_with_refinement(run, solver, refine_solver, needs_refinement)[0]

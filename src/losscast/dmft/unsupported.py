"""The error for a step whose uncertainty exceeds `MAX_CLOSURE_ERROR` of its loss."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .._core.curve import Curve
from .._core.status import MAX_CLOSURE_ERROR, Status
from ..problems.teacher_student import TeacherStudent


class RelativeErrors(NamedTuple):
    """The two parts of `uncertainty / test_loss`, at the flattened steps."""

    finite_size: Float[Array, " steps"]
    solver: Float[Array, " steps"]


def raise_if_unsupported(problem: TeacherStudent, curve: Curve, errors: RelativeErrors) -> None:
    """Raise ValueError for the first UNSUPPORTED step, with its cause and the call that works."""
    is_unsupported = np.ravel(curve.status) == Status.UNSUPPORTED
    if not is_unsupported.any():
        return
    steps = np.ravel(curve.steps)
    index = np.where(is_unsupported, steps, np.inf).argmin()
    finite_size, solver = (float(np.asarray(error)[index]) for error in errors)
    cause = (
        "The solver's own error dominates: more `particles` lower it, unless the loss is under "
        "1e-6 of the initial one."
        if solver > finite_size
        else "Finite runs do not concentrate on the theory there: the batch or the training set is "
        "too small for this lr, a few eigenvalues dominate, or the run is near a saddle point."
    )
    alternative = (
        " With `init_scale` 0 and an optimizer that is linear in the gradient, lc.predict on "
        "lc.LeastSquares(spectrum, samples=..., ridge=..., noise_variance=...) also works."
        if problem.is_quadratic and problem.hidden == 1 and problem.regularizer is None
        else ""
    )
    raise ValueError(
        f"Mean-field theory does not support step {steps[index]:.6g}: its estimated error is "
        f"{100 * (finite_size + solver):.3g}% of the test loss, and the limit is "
        f"{MAX_CLOSURE_ERROR:.0%}. {cause} Use lc.simulate with the same problem, optimizer, steps "
        f"and batch, and key=jax.random.key(0).{alternative} With throw=False, only the "
        "unsupported steps are NaN."
    )

"""Generalized cross-validation: the test loss, estimated from the training data alone."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.curve import Curve
from .._core.validation import require_flags
from .._core.vanishing_gradient import flag_vanishing_gradient
from ..modes import Modes, Resolution, build_modes
from ..modes.cross_validation import compute_gcv_modes, compute_gcv_residuals
from ..optimizers.rates import Rate
from ..problems.decomposition import decompose
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..volterra.request import get_theory_inputs, make_request
from ..volterra.solver import Volterra
from ..volterra.stages import solve_request
from .ridge import compute_equivalent_risk, evaluate_at_minimizer


def gcv_risk(problem: Any) -> Float[Array, ""]:
    """The ridge minimizer's train loss over (1 - df / samples)^2, which estimates its test loss.

    It never reads test data, so it cannot detect covariate shift.
    `ridge=0` is the ridgeless limit.

    >>> lc.gcv_risk(lc.Dataset([[1.0], [1.0]], [1.0, 3.0])).round(6).item()  # 1 / (1 - 1/2)^2
    4.0
    """
    problem = decompose(problem)
    _require_samples(problem)
    return evaluate_at_minimizer(_estimate_minimizer_risk, problem)


def gcv_curve(
    problem: Any,
    optimizer: Any,
    steps: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: Volterra | None = None,
    throw: bool = True,
) -> Curve:
    """`predict`, with a `test_loss` estimated from the training data alone.

    Its `best()` says when to stop early, with no rows held out.

    >>> data = lc.Dataset([[1.0], [1.0]], [1.0, 3.0])
    >>> lc.gcv_curve(data, lc.SGD(0.5), 100, batch_fraction=1).test_loss.round(4).item()
    4.0
    """
    problem = decompose(problem)
    _require_samples(problem)
    require_flags(throw=throw)
    request = make_request(problem, optimizer, steps, batch, batch_fraction)
    solver = Volterra.from_argument(solver)
    curve = solve_request(
        problem, request, steps, solver, throw=throw, compute_modes=_compute_modes
    )
    return flag_vanishing_gradient(curve)


def _require_samples(problem: Any) -> None:
    if get_theory_inputs(problem)[0].samples is None:
        raise ValueError("Cross-validation needs a training set: give the `problem` `samples`.")


def _remove_covariate_shift(problem: LeastSquares) -> LeastSquares:
    return eqx.tree_at(
        lambda p: p.test_covariance, problem, None, is_leaf=lambda leaf: leaf is None
    )


def _estimate_minimizer_risk(view: LeastSquares | Diagonalized, ridge: Array) -> Array:
    if isinstance(view, LeastSquares):
        # GCV is exact for the deterministic equivalent.
        return compute_equivalent_risk(_remove_covariate_shift(view), ridge).test_loss
    top_eigenvalue = jax.lax.stop_gradient(view.eigenvalues.max())
    ridge = ridge + 1e-30 * jnp.where(top_eigenvalue > 0, top_eigenvalue, 1.0)
    masses, transforms, _ = compute_gcv_residuals(view, ridge[None])
    return masses @ (ridge * transforms[:, 0]) ** 2


def _compute_modes(view: LeastSquares | Diagonalized, resolution: Resolution) -> Modes:
    if isinstance(view, LeastSquares):
        return build_modes(_remove_covariate_shift(view), resolution)
    return compute_gcv_modes(view, resolution)

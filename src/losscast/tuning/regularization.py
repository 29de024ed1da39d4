"""Regularization for finite data: the optimal early-stopping step and the optimal ridge."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.curve import Curve
from .._core.masking import stop_array_gradients, with_nan_gradient
from .._core.result import AbstractResult
from .._core.validation import (
    Scalar,
    as_nonempty_array,
    check_nonnegative,
    is_traced,
    raise_on_failed_check,
)
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rates import Rate
from ..problems.decomposition import decompose
from ..volterra.request import get_theory_inputs
from .golden_section import minimize_scalar
from .parameterization import get_top_eigenvalue
from .ridge import RidgeRisk, ridge_risk
from .search import check_budget, convert_numbers_to_arrays

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_SIZE = 256
# Bounds on log(ridge / top eigenvalue). Values near the lower bound decode to 0.
_MIN_LOG_RIDGE, _MAX_LOG_RIDGE = -50.0, 16.0


class BestStop(AbstractResult):
    """The integer step with the lowest test `loss`, and the `curve` of the full run."""

    steps: Float[Array, ""]
    loss: Float[Array, ""]
    curve: Curve

    def _is_single(self) -> bool:
        return self.loss.ndim == 0

    def _describe(self) -> str:
        return (
            f"Stop at step {self.steps:.6g}: test loss {self.loss:.4e}, against "
            f"{self.curve.test_loss[-1]:.4e} at step {self.curve.steps[-1]:.6g}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The whole run, with the step to stop at."""
        from ..plotting.studies import plot_best_stop

        self._require_single()
        return plot_best_stop(self, ax)

    def _get_variables(self) -> Variables:
        return assign_dimensions("", {"steps": self.steps, "loss": self.loss})


class BestRidge(AbstractResult):
    """The `ridge` whose minimizer has the lowest test `loss`, and that `problem`."""

    ridge: Float[Array, ""]
    loss: Float[Array, ""]
    problem: Any

    def _is_single(self) -> bool:
        return self.loss.ndim == 0

    def _describe(self) -> str:
        return f"ridge {self.ridge:.4g}: test loss {self.loss:.4e}"

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Both losses of the minimizer, for ridges around the best."""
        from ..plotting.studies import plot_best_ridge

        self._require_single()
        return plot_best_ridge(self, ax)

    def risks(self, ridges: Any) -> RidgeRisk:
        """The minimizer's losses at each of these other `ridges`."""
        ridges = as_nonempty_array(ridges, "ridges", "a list, such as [0.01, 0.1]")
        raise_on_failed_check([check_nonnegative(ridges, "ridges")])
        risks = jax.vmap(lambda ridge: ridge_risk(_replace_ridge(self.problem, ridge)))(
            ridges.ravel()
        )
        return jax.tree.map(lambda values: values.reshape(ridges.shape), risks)

    def _get_variables(self) -> Variables:
        return assign_dimensions("", {"ridge": self.ridge, "loss": self.loss})


def best_stop(
    problem: Any,
    optimizer: Any,
    steps: Scalar,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> BestStop:
    """When to stop a run of at most `steps`. The arguments are `predict`'s.

    `loss` can be differentiated. The step is an integer, and its derivative is NaN.

    >>> problem = lc.LeastSquares(lc.isotropic(100), samples=120, noise_variance=0.5)
    >>> lc.best_stop(problem, lc.SGD(0.01), 1e6, batch_fraction=1).steps.item()
    150.0
    """
    checks = [check_budget(steps, "steps")]
    spec = make_run_spec(problem, optimizer, batch, batch_fraction, solver, key)
    spec = spec.disable_diagnostics(steps)
    spec.validate(steps, checks, throw=throw)
    # NumPy steps stay concrete under `jit`, which tabulating an arbitrary callable requires.
    xp = jnp if is_traced(steps) else np
    last_step = xp.floor(stop_array_gradients(steps) if xp is jnp else float(steps))
    fractions = np.linspace(0, 1, _GRID_SIZE)
    grid = xp.sort(
        xp.append(xp.round((last_step + 1) ** fractions - 1), xp.round(last_step * fractions[::4]))
    )
    curve = refined_curve = spec.solve(grid, throw=throw)
    for _ in range(2):
        best = stop_array_gradients(refined_curve.best().steps)
        left = jnp.max(jnp.where(grid < best, grid, 0))
        right = jnp.min(jnp.where(grid > best, grid, last_step))
        refined_grid = jnp.round(left + (right - left) * np.linspace(0, 1, grid.size - 2))
        # Including `last_step` leaves the solver's segments, and so its values, unchanged.
        grid = jnp.append(refined_grid, jnp.array([best, last_step]))
        refined_curve = spec.solve(grid, throw=throw)
    best = refined_curve.best()
    return BestStop(with_nan_gradient(best.steps, (spec, steps)), best.test_loss, curve)


def best_ridge(problem: Any) -> BestRidge:
    """The ridge with the lowest test loss at convergence. The problem's own is ignored.

    For the best ridge after a finite run, use `tune(..., over="ridge")`. `loss` can be
    differentiated once, and the derivative of `ridge` is NaN.

    >>> problem = lc.LeastSquares(lc.isotropic(100), samples=200, noise_variance=0.5)
    >>> lc.best_ridge(problem).ridge.round(4).item()  # noise_variance * dim / samples
    0.25
    """
    decomposed = decompose(problem)
    raise_on_failed_check(get_theory_inputs(decomposed)[0].checks())
    ridge, loss = _optimize_ridge(convert_numbers_to_arrays(decomposed))
    return BestRidge(ridge, loss, _replace_ridge(problem, ridge))


def _replace_ridge(problem: Any, ridge: Array) -> Any:
    return eqx.tree_at(lambda problem: problem.ridge, problem, ridge)


@eqx.filter_jit
def _optimize_ridge(problem: Any) -> tuple[Array, Array]:
    top_eigenvalue = stop_array_gradients(get_top_eigenvalue(problem))

    def decode_ridge(x: Array) -> Array:
        return jnp.where(x < _MIN_LOG_RIDGE + 2, 0.0, top_eigenvalue * jnp.exp(x))

    def compute_loss(x: Array) -> Array:
        return ridge_risk(_replace_ridge(problem, decode_ridge(x))).test_loss

    best = minimize_scalar(compute_loss, _MIN_LOG_RIDGE, _MAX_LOG_RIDGE, points=48, precision=1e-6)
    return with_nan_gradient(stop_array_gradients(decode_ridge(best.point)), problem), best.value

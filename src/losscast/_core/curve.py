"""`Curve`, the result of `predict` and `simulate`, and the computation of its `status`."""

from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .printing import format_table, sort_rows
from .result import MAX_PRINTED_ROWS, AbstractResult
from .status import MAX_CLOSURE_ERROR, Status as Status
from .xarray_export import Variables, assign_dimensions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A step is DIVERGED if its loss exceeds the initial loss by this factor.
DIVERGENCE_RATIO = 1e6


class Curve(AbstractResult):
    """Losses after `steps` updates. Every field has the shape of `steps`.

    `uncertainty` belongs to `test_loss`, in its units: an estimate of the numerical error for
    theory, and the standard error of the mean for a simulation.
    """

    steps: Float[Array, "*steps"]
    train_loss: Float[Array, "*steps"]
    test_loss: Float[Array, "*steps"]
    uncertainty: Float[Array, "*steps"]
    status: Int[Array, "*steps"]

    def columns(self) -> dict[str, Array]:
        """Return the fields that have a value at each step, by name."""
        return {name: value for name, value in vars(self).items() if eqx.is_array(value)}

    def _get_variables(self) -> Variables:
        return assign_dimensions("steps", self.columns())

    def _is_single(self) -> bool:
        return self.test_loss.ndim <= 1

    def _describe(self) -> str:
        return f"{type(self).__name__}\n{format_table(sort_rows(self.columns()), MAX_PRINTED_ROWS)}"

    def best(self) -> Self:
        """Return the curve at the step of minimum test loss along the last axis (early stopping).

        A step whose loss is NaN could be the minimum, so it is returned instead, with its status.

        >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
        >>> lc.predict(problem, lc.SGD(0.1), [0, 20, 10]).best().steps.item()
        20.0
        """
        if self.test_loss.ndim == 0:
            return self
        losses = jnp.where(jnp.isnan(self.test_loss), -jnp.inf, self.test_loss)
        index = jnp.argmin(losses, axis=-1, keepdims=True)
        columns = self.columns()
        selected = jax.tree.map(lambda x: jnp.take_along_axis(x, index, -1)[..., 0], columns)
        return eqx.tree_at(
            lambda curve: [getattr(curve, name) for name in columns],
            self,
            [selected[name] for name in columns],
        )

    def plot(self, ax: "Axes | None" = None, *, label: str | None = None, **style: Any) -> "Axes":
        """Plot the losses on log axes, and return the axes. `style` is passed to Matplotlib."""
        from ..plotting.curves import plot_curve

        return plot_curve(self, ax, label=label, **style)


def detect_divergence(
    train: Array, test: Array, initial_train: Array, initial_test: Array
) -> Array:
    """Return DIVERGED where a loss exceeds `DIVERGENCE_RATIO` times its initial value or is NaN."""
    # If one initial loss is zero, the other initial loss is the reference.
    train_scale = jnp.where(initial_train > 0, initial_train, initial_test)
    test_scale = jnp.where(initial_test > 0, initial_test, initial_train)
    is_bounded = (train <= DIVERGENCE_RATIO * train_scale) & (test <= DIVERGENCE_RATIO * test_scale)
    return jnp.where(is_bounded, Status.OK, Status.DIVERGED).astype(jnp.int32)


def finalize_status(
    status: Array, valid: Array, *, is_resolved: Any = True, closure_error: Any = 0.0
) -> Array:
    """Set UNSUPPORTED, UNRESOLVED and INVALID in `status`. `closure_error` is a relative error."""
    is_supported = (status != Status.OK) | (closure_error <= MAX_CLOSURE_ERROR)
    status = jnp.where(is_supported, status, Status.UNSUPPORTED)
    status = jnp.where(is_resolved, status, Status.UNRESOLVED)
    return jnp.where(valid, status, Status.INVALID).astype(jnp.int32)

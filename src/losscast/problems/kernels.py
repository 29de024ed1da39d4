"""The two-time functions of dynamical mean-field theory."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._core.printing import ReprMixin
from .._core.xarray_export import Variables, XarrayMixin, assign_dimensions
from ..plotting.curves import get_figure, make_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Kernels(XarrayMixin, ReprMixin):
    """Correlations and responses between every two steps. Unit k at step t is row `t * hidden + k`.

    With `theta = Sigma^(1/2) w`, and `f` the derivative of a sample's loss times its batch weight:

        correlation[t, s]         theta(t).theta(s), the covariance of a new input's fields
        overlap[t]                theta(t).theta*
        response[t, s]            the response of a sample's field at t > s to its force f(s)
        force_correlation[t, s]   E[f(t) f(s)]
        force_response[t, s]      E[d f(t) / d field(s)], for t >= s
        teacher_response[t]       E[d f(t) / d (teacher's field)]
        multiplicative_noise[t]   c in the term `c g g'` of a batch gradient's covariance

    The responses are None unless they are requested from the solver: see `lc.dmft.March`.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="square")
    >>> kernels = lc.predict(problem, lc.SGD(lr=0.1), 5).kernels
    >>> round(kernels.response[1, 0].item(), 6)  # -lr * dim / samples
    -0.05
    """

    correlation: Float[Array, "rows rows"]
    overlap: Float[Array, " rows"]
    response: Float[Array, "rows rows"] | None
    force_correlation: Float[Array, "rows rows"]
    force_response: Float[Array, "rows rows"] | None
    teacher_response: Float[Array, " rows"] | None
    hidden: int = eqx.field(static=True, default=1)
    multiplicative_noise: Float[Array, " rows"] | None = None

    @property
    def horizon(self) -> int:
        """The last step."""
        return self.overlap.shape[-1] // self.hidden - 1

    def _get_variables(self) -> Variables:
        steps = np.arange(self.horizon + 1)
        variables = assign_dimensions("t", {"t": steps}) | assign_dimensions("s", {"s": steps})
        row_shape, name_template = (
            ((steps.size,), "{}")
            if self.hidden == 1
            else ((steps.size, self.hidden), "{0} {0}_unit")
        )
        batch_shape = self.overlap.shape[:-1]
        for name, kernel in vars(self).items():
            if eqx.is_array(kernel):
                times = "ts"[: kernel.ndim - len(batch_shape)]
                shape = (*batch_shape, *row_shape * len(times))
                dimensions = " ".join(map(name_template.format, times))
                variables |= assign_dimensions(dimensions, {name: np.reshape(kernel, shape)})
        return variables

    def plot(self, ax: Any = None, *, units: tuple[int, int] = (0, 0)) -> "Figure":
        """Plot each kernel between two `units` as an image, and return the figure.

        `ax` is a list of axes, which take the correlations first, and then the responses.
        The forces' diagonals are masked: they are far larger than the off-diagonal entries.
        """
        if self.overlap.ndim != 1:
            raise ValueError("These kernels come from vmap: index them, and plot one at a time.")
        if not all(0 <= unit < self.hidden for unit in units):
            raise ValueError(f"`units` must be between 0 and {self.hidden - 1}; got {units}.")
        kernels = {
            "weights' correlation": self.correlation,
            "forces' correlation": self.force_correlation,
            "weights' response": self.response,
            "forces' response": self.force_response,
        }
        kernels = {title: kernel for title, kernel in kernels.items() if kernel is not None}
        row_count = len(kernels) // 2
        axes = make_axes(ax, row_count, 2, figsize=(9, 3.6 * row_count))
        for axis, (title, kernel) in zip(axes, kernels.items(), strict=False):
            values = np.array(kernel)[units[0] :: self.hidden, units[1] :: self.hidden]
            if title.startswith("forces"):
                np.fill_diagonal(values, np.nan)
            if title.endswith("response"):
                values[np.triu_indices_from(values)] = np.nan
            _plot_kernel(axis, values, title)
        return get_figure(axes)


def _plot_kernel(ax: Any, values: np.ndarray, title: str) -> None:
    # Outliers at the first steps would otherwise dominate the color scale.
    finite_values = values[np.isfinite(values)]
    low, high = np.quantile(finite_values, [0.005, 0.995]) if finite_values.size else (0.0, 1.0)
    # Viridis is monotonic in lightness, so greyscale preserves the order and the sign.
    color_options = {"cmap": "viridis", "vmin": low, "vmax": high}
    ax.figure.colorbar(ax.imshow(values, origin="lower", interpolation="nearest", **color_options))
    ax.set(title=title, xlabel="step s", ylabel="step t")
    ax.locator_params(integer=True)

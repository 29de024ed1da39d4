"""The result of `predict` and `simulate` for a `TeacherStudent`."""

from typing import TYPE_CHECKING, Any

from jaxtyping import Array, Float

from .._core.curve import Curve
from ..plotting.curves import plot_cosine
from .kernels import Kernels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TeacherStudentCurve(Curve):
    """A `Curve` with measures of the alignment between the student and the teacher.

    `cosine` is the correlation of the teacher's field with that of the units' mean weight, and
    `cosine_uncertainty` its standard error. `test_error` is the probability that a new prediction
    and its label differ in sign. `kernels` cover all steps up to the last; a simulation has none.
    """

    cosine: Float[Array, "*steps"]
    cosine_uncertainty: Float[Array, "*steps"]
    test_error: Float[Array, "*steps"]
    kernels: Kernels | None = None

    def plot_cosine(
        self, ax: "Axes | None" = None, *, label: str | None = None, **style: Any
    ) -> "Axes":
        """Plot the cosine with a band of one standard error. `style` is passed to Matplotlib."""
        return plot_cosine(self, ax, label, style)

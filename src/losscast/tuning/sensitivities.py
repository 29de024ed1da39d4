"""Logarithmic derivatives of the loss in each parameter, along a run."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.curve import Status
from .._core.printing import format_table, sort_rows
from .._core.result import MAX_PRINTED_ROWS, AbstractResult
from .._core.solver import RunSpec
from .._core.steps import as_steps
from .._core.validation import is_traced, require_choice, require_flags, require_x64
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rates import Rate
from ..optimizers.schedules import Smooth
from .parameter_names import get_parameters, replace_parameters, select_names
from .schedule_parameterization import Scaled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Sensitivities(AbstractResult):
    """What `sensitivities` returns. `result["lr"]` has the shape of `steps`, as `loss` does."""

    steps: Float[Array, "*steps"]
    loss: Float[Array, "*steps"]
    slopes: dict[str, Array]
    names: tuple[str, ...] = eqx.field(static=True)

    def __getitem__(self, name: str) -> Array:
        if name not in self.slopes:
            raise KeyError(f"{name!r} is not one of: {', '.join(self.names)}.")
        return self.slopes[name]

    def __iter__(self) -> Any:
        return iter(self.names)

    def keys(self) -> tuple[str, ...]:
        return self.names

    def items(self) -> list[tuple[str, Array]]:
        return [(name, self.slopes[name]) for name in self.names]

    def at(self, index: Any) -> "Sensitivities":
        """The result at `steps[index]`."""
        if not is_traced(index):
            # Index in NumPy first, because JAX clamps an out-of-range index.
            try:
                index = np.indices(self.loss.shape)[:, *np.index_exp[index]]
            except (IndexError, ValueError, OverflowError):  # fmt: skip
                raise ValueError(
                    f"`index` must fit `steps`, of shape {self.loss.shape}; got {index!r:.60}."
                ) from None
            index = tuple(index)
        return jax.tree.map(lambda values: values[index], self)

    def _is_single(self) -> bool:
        return self.loss.ndim <= 1

    def columns(self) -> dict[str, np.ndarray]:
        """The steps, the loss and each sensitivity. Those of an array's entries are summed."""
        columns = {"steps": self.steps, "loss": self.loss, **self}
        return {name: np.reshape(x, (*self.loss.shape, -1)).sum(-1) for name, x in columns.items()}

    def felt(self) -> dict[str, np.ndarray]:
        """The `columns` in order of the steps, without the sensitivities that are always zero."""
        columns = sort_rows(self.columns())
        return {name: x for name, x in columns.items() if name not in self.slopes or x.any()}

    def _describe(self) -> str:
        columns = self.felt()
        signed = {name: [f"{x:+.3f}" for x in columns[name]] for name in list(columns)[2:]}
        return "d log loss / d log x\n" + format_table(columns | signed, MAX_PRINTED_ROWS)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each sensitivity by step. If it is negative, a larger value lowers the loss."""
        from ..plotting.studies import plot_sensitivities

        self._require_single()
        return plot_sensitivities(self, ax)

    def _get_variables(self) -> Variables:
        return assign_dimensions("steps", self.columns())


def sensitivities(
    problem: Any,
    optimizer: Any,
    steps: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    over: str | Iterable[str] | None = None,
    loss: str = "test_loss",
    elementwise: bool = False,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> Sensitivities:
    """d log loss / d log x at `steps`, for each parameter x of problem, optimizer and batch.

    At -0.5, making x 1% larger makes the loss 0.5% smaller. A schedule's parameters have names
    like "lr.peak". A parameter that is 0 or inf is invariant under scaling, so its result is 0.

    It takes `predict`'s arguments, and three more.

    Arguments:
        over: the names to differentiate in. By default all; fewer is faster.
        loss: the field of the curve, such as "train_loss".
        elementwise: whether an array gets a result for each entry, on trailing axes. Otherwise
            the whole array is scaled, as an arbitrary callable is.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> found = lc.sensitivities(problem, lc.SGD(0.15), 46416, over=["lr", "batch"])
    >>> found["lr"].round(2).item(), found["batch"].round(2).item()
    (0.17, -0.34)
    """
    require_x64()
    steps = as_steps(steps)
    spec = make_run_spec(problem, optimizer, batch, batch_fraction, solver, key)
    spec = spec.fill_default_batch().disable_diagnostics()
    spec.validate(steps, throw=throw)
    require_flags(elementwise=elementwise)
    require_choice(loss, "loss", spec.solver.observables)
    spec = _add_scale_parameters(spec)
    parameters = get_parameters(spec)
    names = list(parameters) if over is None else select_names(over, parameters)
    zero_log_factors = {
        name: jnp.zeros(np.shape(parameters[name]) if elementwise else ()) for name in names
    }
    active_log_factors = {
        name: zero_log_factors[name] for name in names if not _is_scale_invariant(parameters[name])
    }

    def compute_log_loss(log_factors: dict[str, Array]) -> tuple[Array, tuple[Array, Array]]:
        scaled = {
            name: _scale_value(parameters[name], log_factor)
            for name, log_factor in log_factors.items()
        }
        curve = replace_parameters(spec, scaled).solve(steps)
        return jnp.log(getattr(curve, loss)), (getattr(curve, loss), curve.status)

    if active_log_factors:
        derivatives, (values, status) = jax.jacfwd(compute_log_loss, has_aux=True)(
            active_log_factors
        )
    else:
        derivatives, (values, status) = {}, compute_log_loss({})[1]
    if throw and not is_traced(status) and (np.asarray(status) > Status.DIVERGED).any():
        spec.solve(steps, throw=True)
    for name in zero_log_factors.keys() - active_log_factors.keys():
        derivatives[name] = jnp.multiply.outer(0 * values, zero_log_factors[name])
    return Sensitivities(jnp.asarray(steps), values, derivatives, tuple(names))


def _is_scale_invariant(value: Any) -> bool:
    return not is_traced(value) and bool(np.all((np.asarray(value) == 0) | np.isinf(value)))


def _scale_value(value: Any, log_factor: Array) -> Array:
    return value + jnp.where(jnp.isinf(value), 0.0, value) * jnp.expm1(log_factor)


class _ScaledCallable(eqx.Module):
    """An arbitrary callable with a differentiable `scale`."""

    function: Any = eqx.field(static=True)
    scale: float = 1.0

    def __call__(self, step: Any) -> Any:
        return self.scale * self.function(step)


def _add_scale_parameters(spec: RunSpec) -> RunSpec:
    def add_scale_parameter(rate: Any) -> Any:
        if isinstance(rate, Smooth):
            return Scaled(rate, 1.0)
        return (
            _ScaledCallable(rate) if callable(rate) and not isinstance(rate, eqx.Module) else rate
        )

    rates = {"batch": spec.batch, "batch_fraction": spec.batch_fraction}
    # An Optax optimizer consists of closures, whose hyperparameters are not leaves.
    if isinstance(spec.optimizer, eqx.Module):
        rates["optimizer"] = spec.optimizer
    return spec.replace(**jax.tree.map(add_scale_parameter, rates, is_leaf=callable))

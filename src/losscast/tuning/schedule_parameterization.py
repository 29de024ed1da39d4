"""The parameterized schedules that searches optimize."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import Check, Scalar, is_traced
from ..optimizers.rates import Rate, Table, has_untabulated_callable, tabulate_callables
from ..optimizers.schedules import PiecewiseLinear, Schedule, piecewise_linear
from ..volterra.request import MAX_EXACT_STEPS

_AMPLITUDE_FIELDS = ("peak", "final", "values")
DURATION_FIELDS = ("warmup_steps", "decay_steps", "total_steps", "at", "steps")


class FreeSchedule(Schedule):
    """A linear warm-up times a curve through `values`, at the steps `knots`.

    Between knots the logarithm of the rate is linear in log(t / (total_steps - t)), so a few knots
    represent power laws in the elapsed and the remaining steps, over any number of decades.
    """

    values: Float[Array, " knots"]
    warmup_steps: Scalar
    total_steps: Scalar

    @property
    def knots(self) -> Float[Array, " knots"]:
        fraction = jax.nn.sigmoid(self._get_knot_coordinates())
        return (self._get_padded_end() + 1) * fraction - 1

    def __call__(self, step: Any) -> Array:
        step = jnp.asarray(step, float)
        coordinate = self._to_coordinate(jnp.clip(step, 0, self.total_steps - 1))
        curve = jnp.exp(jnp.interp(coordinate, self._get_knot_coordinates(), jnp.log(self.values)))
        in_warmup = step < self.warmup_steps
        return curve * jnp.where(in_warmup, step / jnp.where(in_warmup, self.warmup_steps, 1), 1)

    def breakpoints(self) -> Array:
        return jnp.append(self.knots, self.warmup_steps)

    def _get_padded_end(self) -> Array:
        # The relative margin keeps the last steps of a very long run distinct in float64.
        return self.total_steps * (1 + 1e-9) + 1e-3

    def _to_coordinate(self, step: Any) -> Array:
        return jnp.log(step + 1) - jnp.log(self._get_padded_end() - step)

    def _get_knot_coordinates(self) -> Array:
        # Most of a run is in the middle, so knots are densest there.
        offsets = np.sinh(3 * np.linspace(-1, 1, self.values.shape[-1])) / np.sinh(3)
        first, last = self._to_coordinate(0.0), self._to_coordinate(self.total_steps - 1)
        return jnp.where(offsets < 0, -offsets * first, offsets * jnp.maximum(last, 1e-3))


class IndexedSchedule(Schedule):
    """The schedule at `index`, which may be traced: several shapes share one compiled search."""

    schedules: tuple[Schedule, ...]
    index: Array

    def __call__(self, step: Any) -> Array:
        return sum(
            (
                jnp.where(self.index == i, schedule(step), 0.0)
                for i, schedule in enumerate(self.schedules)
            ),
            jnp.zeros(()),
        )

    def breakpoints(self) -> Array:
        edges = [
            (self.index == i) * schedule.breakpoints() for i, schedule in enumerate(self.schedules)
        ]
        return jnp.concatenate(edges)


def build_ramp_with_mean(
    knots: Array, weights: Array, mean: Scalar, steps: Scalar
) -> PiecewiseLinear:
    """Return 1 plus a multiple of `weights` at `knots`, with exactly `mean` over integer steps."""
    knots = jnp.round(knots).at[0].set(0).at[-1].set(jnp.ceil(steps) - 1)
    lengths = jnp.diff(knots)
    segment_sums = (
        lengths * (weights[:-1] + weights[1:]) / 2 - (lengths > 0) * jnp.diff(weights) / 2
    )
    total = segment_sums.sum() + weights[-1]
    return piecewise_linear(knots, 1 + (mean - 1) * jnp.ceil(steps) / total * weights)


class TabulatedCallable(eqx.Module):
    """An arbitrary callable's values. It is not a `Schedule`, so the solver steps it exactly."""

    values: Float[Array, " steps"]

    def __call__(self, step: Any) -> Array:
        return Table(self.values)(step)


class Scaled(Schedule):
    """`scale` times a schedule that has no amplitude parameter."""

    schedule: Schedule
    scale: Scalar

    def __call__(self, step: Any) -> Array:
        return self.scale * self.schedule(step)

    def breakpoints(self) -> Array:
        return self.schedule.breakpoints()

    def checks(self) -> Iterator[Check]:
        return self.schedule.checks()


def tabulate_rates(tree: Any, steps: Scalar) -> Any:
    """Return `tree` with its arbitrary callables tabulated for `steps` updates."""
    if not has_untabulated_callable(tree):
        return tree
    if is_traced(steps) or steps > MAX_EXACT_STEPS:
        raise ValueError(
            f"An arbitrary callable is stepped exactly, for at most {MAX_EXACT_STEPS:,} `steps` "
            "that are not traced. If it is smooth, wrap it in lc.schedules.from_function."
        )
    length = int(np.ceil(steps))
    return jax.tree.map(
        lambda rate: TabulatedCallable(rate.values) if isinstance(rate, Table) else rate,
        tabulate_callables(tree, length, length),
        is_leaf=callable,
    )


def compute_peak(rate: Rate, steps: Scalar) -> Array:
    """Return the maximum of `rate` over `steps` updates."""
    if not callable(rate):
        return jnp.asarray(rate, float)
    if not isinstance(rate, Schedule):
        return jnp.max(rate.values)  # pyright: ignore[reportFunctionMemberAccess]
    fractions = np.linspace(0, 1, 129)
    sample_steps = jnp.concatenate([fractions * steps, steps**fractions, rate.breakpoints()])
    return jnp.max(jax.vmap(rate)(jnp.clip(sample_steps, 0, steps)))


def scale_rate(rate: Rate, factor: Scalar) -> Rate:
    """Return `factor` times `rate`, of the same type if it has an amplitude field."""
    if not callable(rate):
        return factor * rate
    if isinstance(rate, FreeSchedule | TabulatedCallable | PiecewiseLinear) or hasattr(
        rate, "peak"
    ):
        return _scale_fields(rate, _AMPLITUDE_FIELDS, factor)
    return Scaled(rate, factor)  # pyright: ignore[reportArgumentType]


def replace_peak(rate: Rate, peak: Scalar, steps: Scalar) -> Rate:
    """Return `rate`, scaled so that its maximum over `steps` updates is `peak`."""
    return scale_rate(rate, peak / compute_peak(rate, steps)) if callable(rate) else peak


def stretch_schedules(tree: Any, factor: Scalar) -> Any:
    """Return `tree` with the durations of its schedules multiplied by `factor`."""
    return jax.tree.map(
        lambda rate: (
            _scale_fields(rate, DURATION_FIELDS, factor) if isinstance(rate, Schedule) else rate
        ),
        tree,
        is_leaf=callable,
    )


def _scale_fields(rate: Any, names: tuple[str, ...], factor: Scalar) -> Any:
    present_names = [name for name in names if name in vars(rate)]
    if not present_names:
        return rate
    return eqx.tree_at(
        lambda rate: [getattr(rate, name) for name in present_names],
        rate,
        replace_fn=lambda x: factor * x,
    )

"""Schedules for any rate and for the batch: pytrees that declare their breakpoints.

Each is a function of the step, so Optax can run it too. Every argument, lengths included, can
be traced and differentiated.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.closures import trace_function
from .._core.printing import ReprMixin
from .._core.validation import (
    Check,
    Scalar,
    as_real_array,
    check_finite,
    check_magnitude,
    check_nonnegative,
    check_positive,
    require_scalar,
)


class Schedule(ReprMixin):
    """A function of the step that is smooth between its breakpoints."""

    @abc.abstractmethod
    def __call__(self, step: Any) -> Array: ...

    def breakpoints(self) -> Float[Array, " breakpoints"]:
        """Return the steps at which a new smooth piece starts."""
        return jnp.zeros(0)

    def checks(self) -> Iterator[Check]:
        yield from ()


def rate_at(rate: Any, step: Any) -> Any:
    """Return `rate`, or its value if it is callable, for the update after `step` updates."""
    return rate(step) if callable(rate) else rate


class _ParametricSchedule(Schedule):
    """A built-in schedule whose fields are all scalars."""

    def __check_init__(self) -> None:
        for name, value in vars(self).items():
            require_scalar(value, name)


def _compute_progress(step: Any, start: Scalar, length: Scalar) -> Array:
    """Return the completed fraction of a ramp at `step`. For `length` 0, it is 1 from `start`."""
    is_inside = (step >= start) & (step < start + length)
    return jnp.where(
        is_inside, (step - start) / jnp.where(is_inside, length, 1.0), 1.0 * (step >= start)
    )


def _interpolate_cosine(initial: Scalar, final: Scalar, progress: Array) -> Array:
    # (1 + cos) / 2 would cancel catastrophically in the last steps of a long run.
    remaining = jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2
    return initial * remaining + final * (1 - remaining)


class WarmupCosine(_ParametricSchedule):
    """See `warmup_cosine`."""

    _factory_name = "warmup_cosine"

    peak: Scalar
    warmup_steps: Scalar
    total_steps: Scalar
    final: Scalar

    def __call__(self, step: Any) -> Array:
        progress = _compute_progress(step, self.warmup_steps, self.total_steps - self.warmup_steps)
        decayed = _interpolate_cosine(self.peak, self.final, progress)
        return _compute_progress(step, 0, self.warmup_steps) * decayed

    def breakpoints(self) -> Array:
        return jnp.array([self.warmup_steps, self.total_steps], float)

    def checks(self) -> Iterator[Check]:
        yield check_nonnegative(self.warmup_steps, "warmup_steps")
        yield check_nonnegative(self.total_steps, "total_steps")
        yield self.warmup_steps <= self.total_steps, "`warmup_steps` must not exceed `total_steps`."


class WarmupStableDecay(_ParametricSchedule):
    """See `warmup_stable_decay`."""

    _factory_name = "warmup_stable_decay"

    peak: Scalar
    warmup_steps: Scalar
    decay_steps: Scalar
    total_steps: Scalar
    final: Scalar

    def __call__(self, step: Any) -> Array:
        progress = _compute_progress(step, self.total_steps - self.decay_steps, self.decay_steps)
        decayed = self.peak * (1 - progress) + self.final * progress
        return _compute_progress(step, 0, self.warmup_steps) * decayed

    def breakpoints(self) -> Array:
        decay_start = self.total_steps - self.decay_steps
        return jnp.array([self.warmup_steps, decay_start, self.total_steps], float)

    def checks(self) -> Iterator[Check]:
        for name in ("warmup_steps", "decay_steps", "total_steps"):
            yield check_nonnegative(getattr(self, name), name)
        yield (
            self.warmup_steps + self.decay_steps <= self.total_steps * (1 + 1e-12),
            "`warmup_steps` plus `decay_steps` must not exceed `total_steps`.",
        )


class PiecewiseLinear(Schedule):
    """See `piecewise_linear`."""

    _factory_name = "piecewise_linear"

    steps: Float[Array, " knots"]
    values: Float[Array, " knots"]

    def __call__(self, step: Any) -> Array:
        steps, values = jnp.asarray(self.steps), jnp.asarray(self.values)
        next_index = jnp.searchsorted(steps, jnp.asarray(step, float), side="right")
        left, right = jnp.maximum(next_index - 1, 0), jnp.minimum(next_index, steps.size - 1)
        progress = _compute_progress(step, steps[left], steps[right] - steps[left])
        return values[left] + progress * (values[right] - values[left])

    def breakpoints(self) -> Array:
        return jnp.asarray(self.steps)

    def checks(self) -> Iterator[Check]:
        yield check_magnitude(self.steps, "steps")
        yield check_finite(self.values, "values")
        yield self.steps[1:] >= self.steps[:-1], "A schedule's `steps` must be in ascending order."


class StepDecay(_ParametricSchedule):
    """See `step_decay`."""

    _factory_name = "step_decay"

    peak: Scalar
    at: Scalar
    factor: Scalar

    def __call__(self, step: Any) -> Array:
        index = jnp.floor(self.at)
        progress = jnp.where(step >= index + 1, 1.0, (step >= index) * (1 - (self.at - index)))
        return self.peak * (1 - progress + self.factor * progress)

    def breakpoints(self) -> Array:
        return jnp.floor(self.at) + jnp.arange(2.0)

    def checks(self) -> Iterator[Check]:
        yield check_nonnegative(self.at, "at")
        yield check_nonnegative(self.factor, "factor")


class PowerDecay(_ParametricSchedule):
    """See `power_decay`."""

    _factory_name = "power_decay"

    peak: Scalar
    exponent: Scalar
    timescale: Scalar

    def __call__(self, step: Any) -> Array:
        return self.peak * jnp.exp(-self.exponent * jnp.log1p(step / self.timescale))

    def checks(self) -> Iterator[Check]:
        yield check_magnitude(self.exponent, "exponent")
        yield check_positive(self.timescale, "timescale")


class Smooth(Schedule):
    """See `from_function`."""

    _factory_name = "from_function"

    function: Callable[[Any], Any]
    edges: Float[Array, " breakpoints"]

    def __call__(self, step: Any) -> Array:
        return jnp.vectorize(lambda t: jnp.asarray(self.function(t), float))(
            jnp.asarray(step, float)
        )

    def breakpoints(self) -> Array:
        # The update at a breakpoint is its own piece, so both `t < b` and `t <= b` are handled.
        return jnp.concatenate([jnp.floor(self.edges), self.edges, jnp.floor(self.edges) + 1])

    def checks(self) -> Iterator[Check]:
        yield check_magnitude(self.edges, "breakpoints")

    def _get_repr_arguments(self) -> dict[str, Any]:
        return {"f": self.function, "breakpoints": self.edges}


def warmup_cosine(
    peak: Scalar, warmup_steps: Scalar, total_steps: Scalar, final: Scalar = 0
) -> WarmupCosine:
    """A linear ramp from 0 to `peak`, then half a cosine that reaches `final` at `total_steps`.

    >>> lc.schedules.warmup_cosine(1.0, 10, 30)(jnp.array([0, 5, 10, 20, 30])).round(6).tolist()
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    return WarmupCosine(peak, warmup_steps, total_steps, final)


def warmup_stable_decay(
    peak: Scalar, warmup_steps: Scalar, decay_steps: Scalar, total_steps: Scalar, final: Scalar = 0
) -> WarmupStableDecay:
    """A linear ramp from 0, a plateau, and a linear ramp to `final` over the last `decay_steps`.

    >>> lc.schedules.warmup_stable_decay(1.0, 10, 20, 100)(jnp.array([5, 50, 95])).tolist()
    [0.5, 1.0, 0.25]
    """
    return WarmupStableDecay(peak, warmup_steps, decay_steps, total_steps, final)


def piecewise_linear(steps: Any, values: Any) -> PiecewiseLinear:
    """Linear interpolation with constant extrapolation. A repeated step is a discontinuity.

    >>> lc.schedules.piecewise_linear([0, 10], [1, 3])(jnp.array([5, 20])).tolist()
    [2.0, 3.0]
    """
    steps, values = as_real_array(steps, "steps"), as_real_array(values, "values")
    if steps.ndim != 1 or steps.size == 0 or values.shape != steps.shape:
        raise ValueError(
            "`steps` and `values` must be lists of the same length, 1 or more, "
            f"but have shapes {steps.shape} and {values.shape}."
        )
    return PiecewiseLinear(steps, values)


def step_decay(peak: Scalar, at: Scalar, factor: Scalar) -> StepDecay:
    """`peak`, and `peak * factor` from step `at` on. A fractional `at` mixes them for one update.

    >>> lc.schedules.step_decay(1.0, 2.5, 0.5)(jnp.arange(4)).tolist()
    [1.0, 1.0, 0.75, 0.5]
    """
    return StepDecay(peak, at, factor)


def power_decay(peak: Scalar, exponent: Scalar, timescale: Scalar = 1) -> PowerDecay:
    """`peak * (1 + step / timescale) ** -exponent`, the form of DANA's rates.

    >>> lc.schedules.power_decay(1.0, 0.5)(3).round(6).item()
    0.5
    """
    return PowerDecay(peak, exponent, timescale)


def from_function(f: Callable[[Any], Any], breakpoints: Any = ()) -> Smooth:
    """Declare that the JAX function `f` is smooth between the `breakpoints`. This is not checked.

    Theory then evaluates `f` at a few hundred real-valued steps, for any horizon. The schedule
    stores the values that `f` captures at the time of this call.

    >>> lc.schedules.from_function(lambda t: jnp.minimum(t / 4, 1.0), [4])(2).item()
    0.5
    """
    if not callable(f):
        raise ValueError(f"`f` must be a function of the step, not {f!r:.60}.")
    return Smooth(trace_function(f, (), "f"), as_real_array(breakpoints, "breakpoints").reshape(-1))

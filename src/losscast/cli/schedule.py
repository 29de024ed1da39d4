"""The learning rate's schedule, from options."""

import dataclasses
import enum
from typing import Annotated, Any

from .._core.validation import Scalar, check_nonnegative, is_traced, raise_on_failed_check
from ..optimizers import schedules
from ..optimizers.rates import Rate
from .options import Number, make_option

_PANEL = "Schedule"


class Shape(enum.StrEnum):
    constant = "constant"
    cosine = "cosine"
    linear = "linear"
    wsd = "wsd"
    step = "step"


WarmupSteps = Annotated[Number, make_option(_PANEL, "A linear ramp from 0.", show_default="0")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayOptions:
    decay_steps: Annotated[
        Number, make_option(_PANEL, "wsd: the decay's length.", show_default="a fifth of --steps")
    ] = None
    final_lr: Annotated[
        Number, make_option(_PANEL, "cosine, linear, wsd: the last rate.", show_default="0")
    ] = None
    drop_at: Annotated[
        Number, make_option(_PANEL, "step: when the rate drops.", show_default="half of --steps")
    ] = None
    drop_factor: Annotated[
        Number, make_option(_PANEL, "step: what multiplies it then.", show_default="0.1")
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    schedule: Annotated[
        Shape,
        make_option(_PANEL, "How --lr, the peak, falls. wsd is warm-up, stable, linear decay."),
    ] = Shape.constant
    warmup_steps: WarmupSteps = None
    decay: DecayOptions

    def build_rate(self, peak: float, steps: float) -> Rate:
        lengths = {"warmup_steps": self.warmup_steps, **vars(self.decay)}
        return build_schedule(self.schedule, peak, steps, **lengths)

    def get_settings(self) -> dict[str, Any]:
        """Return the schedule's settings for the title."""
        shape = None if self.schedule == Shape.constant else self.schedule
        return {"schedule": shape, "warmup_steps": self.warmup_steps, **vars(self.decay)}


SHAPE_OPTIONS = {
    Shape.constant: ("warmup_steps",),
    Shape.cosine: ("warmup_steps", "final_lr"),
    Shape.linear: ("warmup_steps", "final_lr"),
    Shape.wsd: ("warmup_steps", "decay_steps", "final_lr"),
    Shape.step: ("drop_at", "drop_factor"),
}


def build_schedule(shape: Shape, peak: Scalar, steps: Scalar, **options: Scalar | None) -> Rate:
    """Build the rate of `shape` from `options`, where None is unset. Any number can be traced."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in SHAPE_OPTIONS[shape]:
            shapes = " or ".join(other for other in Shape if name in SHAPE_OPTIONS[other])
            raise ValueError(f"`{name}` needs --schedule {shapes}.")
        raise_on_failed_check([check_nonnegative(value, name)])
    warmup, final = given.get("warmup_steps", 0.0), given.get("final_lr", 0.0)
    raise_on_failed_check([(warmup <= steps, "`warmup_steps` must not exceed `steps`.")])
    if shape == Shape.step:
        at = given.get("drop_at", steps // 2)
        return schedules.step_decay(peak, at, given.get("drop_factor", 0.1))
    if shape == Shape.cosine:
        return schedules.warmup_cosine(peak, warmup, steps, final)
    if shape == Shape.constant:
        has_warmup = is_traced(warmup) or warmup > 0
        return schedules.piecewise_linear([0, warmup], [0, peak]) if has_warmup else peak
    decay = steps - warmup if shape == Shape.linear else given.get("decay_steps", steps // 5)
    rate = schedules.warmup_stable_decay(peak, warmup, decay, steps, final)
    raise_on_failed_check(rate.checks())
    return rate

"""The update rule, from options."""

import dataclasses
import enum
from typing import Annotated, Any

from .._core.validation import Scalar, is_static_zero
from ..optimizers.adaptive import Adam, Lion, SignSGD
from ..optimizers.rates import Rate
from ..optimizers.rules import SGD, Optimizer
from . import options
from .options import Number, as_static_zero, make_option

_PANEL = "Optimizer"
ADAPTIVE_CLASSES = {"adam": Adam, "sign-sgd": SignSGD, "lion": Lion}
# The options that each rule accepts.
RULE_OPTIONS = {"sgd": ("momentum", "nesterov")} | {
    name: tuple(field.name for field in dataclasses.fields(rule) if field.name != "lr")
    for name, rule in ADAPTIVE_CLASSES.items()
}
Rule = enum.StrEnum("Rule", list(RULE_OPTIONS))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveOptions:
    b1: Annotated[
        Number, make_option(_PANEL, "adam, lion: the momentum's decay.", show_default="0.9")
    ] = None
    b2: Annotated[
        Number,
        make_option(_PANEL, "adam, lion: the second decay.", show_default="0.999; lion 0.99"),
    ] = None
    eps: Annotated[
        Number, make_option(_PANEL, "adam: added to the denominator.", show_default="1e-8")
    ] = None
    weight_decay: Annotated[
        Number, make_option(_PANEL, "adam, lion: decoupled, as in AdamW.", show_default="0")
    ] = None

    def get_given_values(self, rule: str) -> dict[str, Scalar]:
        """Return the options that are set. Raise ValueError if `rule` does not accept one."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in (name for name in given if name not in RULE_OPTIONS.get(rule, ())):
            rules = " or ".join(other for other, names in RULE_OPTIONS.items() if name in names)
            raise ValueError(f"`{name}` needs `optimizer` {rules}.")
        return given


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    optimizer: Annotated[Rule, make_option(_PANEL, "The update rule.")] = Rule["sgd"]
    momentum: options.Momentum = 0.0
    nesterov: options.Nesterov = False
    adaptive: AdaptiveOptions

    @property
    def is_adaptive(self) -> bool:
        return self.optimizer in ADAPTIVE_CLASSES

    def build_optimizer(self, lr: Rate) -> Optimizer:
        """Return the optimizer. Any number can be traced."""
        given = self.adaptive.get_given_values(self.optimizer)
        momentum = as_static_zero(self.momentum)
        if not self.is_adaptive:
            return SGD(lr, momentum, self.nesterov)
        if self.nesterov or not is_static_zero(momentum):
            raise ValueError("`momentum` and `nesterov` need `optimizer` sgd. See `b1`.")
        return ADAPTIVE_CLASSES[self.optimizer](lr, **given)

    def get_settings(self) -> dict[str, Any]:
        """Return an adaptive rule's settings for the title, defaults included."""
        if not self.is_adaptive:
            return {}
        values = vars(self.build_optimizer(1.0))
        settings = {name: values[name] for name in RULE_OPTIONS[self.optimizer]}
        settings["weight_decay"] = settings.get("weight_decay") or None
        return {"optimizer": str(self.optimizer), **settings}

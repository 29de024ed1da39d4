"""Single options that commands share. Sizes are floats, so that 1e9 can be typed."""

from typing import Annotated, Any

import typer

from .._core.validation import Scalar, is_static_zero, is_traced
from ..volterra.request import MAX_STEPS

PROBLEM, TRAINING, SIMULATION, OUTPUT = "Problem", "Training", "Simulation", "Output"
Number = float | None


def make_option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    """Return an option that the help lists under the heading `panel`."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


Alpha = Annotated[Number, make_option(PROBLEM, "Eigenvalues fall as j^(-2 alpha).")]
Beta = Annotated[Number, make_option(PROBLEM, "The target falls as j^(-beta).")]
Samples = Annotated[
    Number, make_option(PROBLEM, "The training set's size.", show_default="one pass")
]
NoiseVariance = Annotated[float, make_option(PROBLEM, "The variance of the label noise.")]
Ridge = Annotated[float, make_option(PROBLEM, "Adds ridge * weights to the gradient.")]
Batch = Annotated[float, make_option(TRAINING, "Samples in an update.")]
Momentum = Annotated[float, make_option(TRAINING, "Heavy-ball momentum, as in optax.sgd.")]
Nesterov = Annotated[bool, make_option(TRAINING, "Use Nesterov's momentum.", "--nesterov")]
Simulate = Annotated[bool, make_option(SIMULATION, "Run real SGD beside the theory.", "--simulate")]
Runs = Annotated[int, make_option(SIMULATION, "How many runs to average.", min=1, max=10**6)]
Seed = Annotated[int, make_option(SIMULATION, "Seeds all that is random.", min=0, max=2**63 - 1)]


def as_static_zero(value: Scalar) -> Scalar:
    """Convert a concrete 0.0 to the integer 0, whose terms are left out of the compiled code."""
    return value if is_traced(value) else value or 0


def require_steps(steps: float) -> None:
    if not (1 <= steps <= MAX_STEPS and steps % 1 == 0):
        raise ValueError(f"`steps` must be an integer from 1 to {MAX_STEPS:g}, such as 1e9.")


def require_momentum(momentum: float, nesterov: bool) -> None:
    if nesterov and is_static_zero(as_static_zero(momentum)):
        raise ValueError("`nesterov` needs a `momentum`, such as 0.9.")


def reject_options(given: dict[str, Any], reason: str) -> None:
    """Raise ValueError for the first option in `given` that is not None."""
    for name in (name for name, value in given.items() if value is not None):
        raise ValueError(f"`{name}` {reason}")

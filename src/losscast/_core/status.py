"""The status codes of results."""

import enum


class Status(enum.IntEnum):
    """The status code of a curve at one step."""

    OK = 0
    """The loss is within the solver's tolerance."""
    DIVERGED = 1
    """The loss exceeds 1e6 times the initial loss, and may be inf."""
    INVALID = 2
    """An input was out of range, and the loss is NaN. An eager call raises, naming the input."""
    UNRESOLVED = 3
    """The solver's size limits were too small, and the loss is NaN."""
    UNSUPPORTED = 4
    """The equations do not describe this run, and the loss is NaN. An eager call raises, naming
    a supported alternative."""


# Where the equations are a closure, a step is OK only if its uncertainty is below this fraction
# of its loss.
MAX_CLOSURE_ERROR = 0.25

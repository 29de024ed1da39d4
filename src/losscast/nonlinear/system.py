"""The interface between a moment closure and its integrator."""

import abc
from collections.abc import Callable

import equinox as eqx
from jaxtyping import Array, Float

State = Float[Array, "moments modes"]
# Sums its argument over the last axis, which runs over the modes.
SumOverModes = Callable[[Float[Array, "*terms modes"]], Float[Array, "*terms"]]


class AbstractClosure(eqx.Module):
    """A difference equation for each mode, in which modes interact only through sums."""

    @abc.abstractmethod
    def initialize_state(self) -> State: ...

    @abc.abstractmethod
    def compute_increment(self, state: State, step: Array, sum_modes: SumOverModes) -> State:
        """Return what the update after `step` updates adds to `state`.

        Every differentiated reduction over the modes must be a call of `sum_modes`: the integrator
        replaces it to find the Jacobian's low-rank part.
        """

    @abc.abstractmethod
    def compute_loss(self, state: State) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def measure_difference(self, state: State, other: State) -> Float[Array, ""]:
        """Return the relative distance of two states, for the local error estimate."""

    @abc.abstractmethod
    def estimate_error(self, state: State, step: Array, slope: Array) -> Float[Array, ""]:
        """Return the closure's relative error in a loss whose log-log slope has this magnitude."""

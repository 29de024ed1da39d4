"""The interface between the moment equations and their integrator."""

import abc

import equinox as eqx
from jaxtyping import Array, Bool, Float

from ..modes import Modes
from .collocation import Tableau
from .losses import Term
from .moments import Moments, Update, UpdateRule, sum_weighted


class AbstractSystem(eqx.Module):
    """Linear difference equations for the moments, and the losses that they give.

    `readout` is the combination of the optimizer's state whose loss is reported.
    """

    modes: eqx.AbstractVar[Modes]
    readout: eqx.AbstractVar[Float[Array, " state"]]

    @abc.abstractmethod
    def initialize_moments(self, update_rule: UpdateRule) -> Moments: ...

    @abc.abstractmethod
    def step_exactly(self, updates: Update, start: Moments) -> tuple[Moments, Moments]:
        """The moments before each of the `updates`, and after the last."""

    @abc.abstractmethod
    def solve_block(
        self, updates: Update, start: Moments, tableau: Tableau, length: Array
    ) -> tuple[Moments, Moments]:
        """The moments at a block's start and stages, whose `updates` are given, and at its end."""

    @abc.abstractmethod
    def compute_terms(self, moments: Moments, *, has_drift: bool) -> list[list[Term]]:
        """The terms of the train loss and, if it differs, of the test loss, at several times.

        The first term is the noiseless forcing, and each loss's last term is the noise's
        contribution.
        """

    @abc.abstractmethod
    def compute_growth(
        self, updates: Update, rate: Array | float
    ) -> tuple[Bool[Array, "times modes"], Float[Array, " times"]]:
        """Whether each of the `modes` alone grows more slowly than `rate`, and the loop gain."""

    def compute_mean_terms(self, means: Float[Array, "times state modes"]) -> list[Term]:
        """The train loss of the mean weights, and their test loss if it differs."""
        mean, buffers = sum_weighted(self.readout, means.swapaxes(0, 1)), means[:, 1:]
        terms = [Term(self.modes.train_forcing[None], mean**2, means[:, :1] * buffers)]
        if self.modes.test_forcing is not None:
            terms.append(Term(mean @ self.modes.test_forcing, mean, buffers, gain=2.0))
        return terms

"""The sampling scheme of a minibatch."""

import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx

from .._core.validation import Check, Scalar
from .rates import Rate, check_rate, require_rate
from .schedules import rate_at


class Batch(eqx.Module):
    """`size` samples, fresh or drawn with replacement; or each one with probability `fraction`."""

    size: Rate | None
    fraction: Rate | None

    def noise(self, step: Any, samples: Scalar | None) -> tuple[Any, Any]:
        """Return the coefficients (e, c) of the gradient's covariance, e * loss * H + c * g g'."""
        if self.fraction is None:
            strength = 1 / rate_at(self.size, step)
            return strength, strength
        fraction = rate_at(self.fraction, step)
        strength = (1 - fraction) / (fraction * samples)
        return strength, 2 * strength

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        if self.fraction is None:
            requirement = "positive and finite"
            return check_rate(
                self.size, "batch", horizon, lambda x: (x > 0) & (x < math.inf), requirement
            )
        requirement = "above 0, and at most 1"
        return check_rate(
            self.fraction, "batch_fraction", horizon, lambda x: (x > 0) & (x <= 1), requirement
        )


def make_batch(batch: Rate | None, batch_fraction: Rate | None, *, finite_data: bool) -> Batch:
    """Combine `batch` and `batch_fraction` into one pytree. If both are None, the size is 1."""
    if batch_fraction is None:
        size = 1 if batch is None else batch
        require_rate(size, "batch")
        return Batch(size, None)
    if batch is not None:
        raise ValueError("Give `batch` or `batch_fraction`, not both.")
    if not finite_data:
        raise ValueError(
            "`batch_fraction` is a fraction of a training set: give the problem `samples`, "
            "or use `batch`."
        )
    require_rate(batch_fraction, "batch_fraction")
    return Batch(None, batch_fraction)

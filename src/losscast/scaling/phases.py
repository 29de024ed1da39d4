"""The 4+3 phases of compute-optimal scaling (arXiv:2405.15074), from their formulas."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.masking import mask_failed_values
from .._core.result import AbstractResult
from .._core.validation import (
    Check,
    as_real_array,
    check_magnitude,
    check_positive,
    raise_on_failed_check,
    require_broadcast,
    require_flags,
    require_x64,
)
from .._core.xarray_export import Variables, assign_dimensions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NAMES = ("Ia", "Ib", "Ic", "II", "III", "IVa", "IVb")
# The two terms of `loss_terms` that balance at the optimal width.
BALANCES = (
    *[("bias", "capacity")] * 3,
    ("bias", "distortion"),
    ("noise", "distortion"),
    ("noise", "capacity"),
    ("noise", "bias"),
)
_PHASE_IV_BOUNDARY = 1 - math.sqrt(0.5)


class Phase(AbstractResult):
    """The best loss falls as flops^-`loss_exponent`, at a width of flops^`width_exponent`.

    `index` counts through Ia, Ib, Ic, II, III, IVa and IVb from 0. It is -1 where there is none.
    """

    alpha: Float[Array, "*points"]
    beta: Float[Array, "*points"]
    index: Int[Array, "*points"]
    loss_exponent: Float[Array, "*points"]
    width_exponent: Float[Array, "*points"]

    @property
    def name(self) -> Any:
        """A string, or an array of them. Under a JAX transformation, use `index`."""
        names = np.array([*NAMES, "none"])[np.asarray(self.index)]
        return str(names) if names.ndim == 0 else names

    def _is_single(self) -> bool:
        return self.index.ndim == 0

    def _describe(self) -> str:
        if self.index < 0:
            return "No phase: the loss follows no power law"
        return (
            f"Phase {self.name}: loss ~ flops^-{self.loss_exponent:.4f} at width ~ "
            f"flops^{self.width_exponent:.4f}, where {' meets '.join(BALANCES[int(self.index)])}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The phase diagram, with these points on it."""
        from ..plotting.studies import plot_phase

        return plot_phase(self, ax)

    def _get_variables(self) -> Variables:
        return assign_dimensions("", vars(self) | {"name": self.name})


def check_power_law(alpha: Any, beta: Any) -> list[Check]:
    message = (
        "There is no power law unless `alpha` + `beta` is over 1/2: the labels' variance, the sum "
        "of j^(-2 alpha - 2 beta), then grows without bound with the dimension, and so does the "
        "loss. Raise either, or use lc.predict at a fixed dimension."
    )
    return [
        check_positive(alpha, "alpha"),
        check_magnitude(beta, "beta"),
        (alpha + beta > 0.5, message),
    ]


def phase(alpha: Any, beta: Any, *, throw: bool = True) -> Phase:
    """The phase of one-pass SGD on `power_law(alpha, beta, dim)`, for numbers or arrays.

    A boundary belongs to the phase of lower index. Both exponents are continuous across it, except
    the width's between IVa and IVb. Without a power law it raises and says why; with
    `throw=False`, or under a transformation, the exponents are NaN.

    >>> lc.phase(alpha=1.3, beta=0.8)
    Phase II: loss ~ flops^-0.7619 at width ~ flops^0.3810, where bias meets distortion
    """
    require_x64()
    require_flags(throw=throw)
    alpha, beta = as_real_array(alpha, "alpha"), as_real_array(beta, "beta")
    require_broadcast(alpha=alpha, beta=beta)
    if throw:
        raise_on_failed_check(check_power_law(alpha, beta))
    return _compute_phase(alpha, beta)


@jax.jit
def _compute_phase(alpha: Array, beta: Array) -> Phase:
    alpha, beta = jnp.broadcast_arrays(alpha, beta)
    valid = jnp.stack([passed for passed, _ in check_power_law(alpha, beta)]).all(0)
    a, b = jnp.where(valid, alpha, 1.0), jnp.where(valid, beta, 1.0)

    is_hard_target = b <= 0.5
    regions = [
        is_hard_target & (a >= 0.5),
        is_hard_target,
        a <= 0.25,
        b <= a,
        a >= 0.5,
        a >= _PHASE_IV_BOUNDARY,
    ]
    index = jnp.select(regions, list(range(6)), 6)
    decay, one = 2 * a + 2 * b - 1, jnp.ones_like(a)
    g, j = 2 * b - 1 + a * (3 - 2 * b), 2 * b - a - 2 * a * b
    # The numerators of both exponents, and their denominator, which may be 0 in another phase.
    fractions = [
        (decay, one, 2 * a + 1),
        (decay, one, 2 * one),
        (2 * a * decay, decay, 2 * g),
        (decay, 2 * b, 2 * a + 2 * b),
        (4 * a - 1, 2 * a, 4 * a),
        (2 * a, one, 2 * one),
        ((1 - 2 * a) * decay, 2 * (b - a), 2 * j),
    ]
    phase_masks = [index == i for i in range(len(NAMES))]
    loss, width, divisor = (jnp.select(phase_masks, part) for part in zip(*fractions, strict=True))

    def compute_exponent(numerator: Array) -> Array:
        # Mask elementwise, so that an invalid point does not make the others' derivatives NaN.
        return jnp.vectorize(lambda x, ok, *inputs: mask_failed_values(x, ok, jnp.nan, inputs))(
            numerator / divisor, valid, alpha, beta
        )

    return Phase(
        alpha, beta, jnp.where(valid, index, -1), compute_exponent(loss), compute_exponent(width)
    )

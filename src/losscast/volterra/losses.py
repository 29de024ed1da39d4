"""The train and test losses as sums over the modes' moments, and their spectral errors."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..modes.panels import estimate_interpolation_error


class Term(NamedTuple):
    """Part of a loss: `weights . values`, which responds to `values` `gain` times as strongly.

    `couplings` holds the same moment between the residual and each buffer. `pair_nodes` is None
    for a sum over the system's `modes`, and otherwise holds one eigenvalue of each pair mode.
    `profile` is a factor of `weights` that was interpolated together with `values`.
    """

    weights: Float[Array, "#times modes"]
    values: Float[Array, "times modes"]
    couplings: Float[Array, "times buffers modes"]
    gain: float = 1.0
    pair_nodes: Float[Array, " modes"] | None = None
    profile: Float[Array, " modes"] | None = None


def _sum_parts(parts: list[list[Array]]) -> Float[Array, "times losses"]:
    def sum_loss(arrays: list[Array]) -> Array:
        # Arrays of one shape are added first, so that they share a reduction.
        groups = [list(group) for _, group in itertools.groupby(arrays, jnp.shape)]
        first, *rest = (sum(group[1:], group[0]).sum(-1) for group in groups)
        return sum(rest, first)

    return jnp.stack([sum_loss(arrays) for arrays in parts], axis=-1)


def sum_losses(terms: list[list[Term]]) -> Float[Array, "times losses"]:
    return _sum_parts([[term.weights * term.values for term in loss] for loss in terms])


def estimate_spectral_errors(terms: list[list[Term]]) -> Float[Array, "times losses"]:
    """Estimate each loss's error from interpolation between the panels' nodes."""

    def estimate_error(term: Term) -> Array:
        weights, values = term.weights, term.values
        if term.profile is not None:
            weights, values = weights / term.profile[None], values * term.profile[None]
        return term.gain * estimate_interpolation_error(weights, values)[:, None]

    return _sum_parts([[estimate_error(t) for t in loss if t.pair_nodes is None] for loss in terms])

"""One form for constants and built-in schedules, so that they share a solver's compiled code."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.masking import make_dependency_token
from .._core.validation import Check, Scalar, all_checks_pass
from .schedules import (
    PiecewiseLinear,
    PowerDecay,
    Schedule,
    StepDecay,
    WarmupCosine,
    WarmupStableDecay,
    _compute_progress,
    _interpolate_cosine,
)

_PIECE_COUNT = 8


class StandardSchedule(Schedule):
    """Linear and cosine pieces, times a power decay, for finite steps from 0 on.

    Each row of `pieces` is (start, length, initial value, final value, is_cosine, exponent,
    timescale), in ascending order of start. A piece holds its final value after its length.
    `validity` is 1 if the parameters that gave the pieces passed their checks.
    """

    pieces: Float[Array, "pieces 7"]
    validity: Scalar = 1.0

    def __call__(self, step: Any) -> Array:
        step, piece_count = jnp.asarray(step, float), len(self.pieces)
        index = jnp.sum(step[..., None] >= self.breakpoints().reshape(*[1] * step.ndim, -1), -1)
        # A product with a one-hot vector has a cheaper derivative than a gather.
        piece = jnp.matmul(jax.nn.one_hot(index, piece_count), self.pieces, precision="highest")
        start, length, initial, final, is_cosine, exponent, timescale = jnp.unstack(piece, axis=-1)
        progress = _compute_progress(step, start, length)
        cosine = _interpolate_cosine(initial, final, progress)
        value = jnp.where(is_cosine > 0, cosine, initial * (1 - progress) + final * progress)
        return value * jnp.exp(-exponent * jnp.log1p(step / timescale))

    @property
    def is_constant(self) -> Array:
        return jnp.all(self.pieces[:, 2:4] == self.pieces[0, 2]) & (self.pieces[0, 5] == 0)

    def breakpoints(self) -> Array:
        return self.pieces[1:, 0]

    def checks(self) -> Iterator[Check]:
        yield self.validity > 0, "A schedule's parameters are out of range."


def _make_piece(
    start: Scalar,
    length: Scalar,
    initial: Scalar,
    final: Scalar,
    *,
    is_cosine: bool = False,
    exponent: Scalar = 0,
    timescale: Scalar = 1,
) -> list[Scalar]:
    return [start, length, initial, final, is_cosine, exponent, timescale]


def _make_constant_piece(start: Scalar, value: Scalar, **decay: Scalar) -> list[Scalar]:
    return _make_piece(start, 0, value, value, **decay)


def is_standard(rate: Any) -> bool:
    """Return whether `standardize_rate` accepts `rate`. A subclass may override `__call__`."""
    if type(rate) is PiecewiseLinear:
        return rate.steps.size < _PIECE_COUNT
    return not callable(rate) or type(rate) in (
        WarmupCosine,
        WarmupStableDecay,
        StepDecay,
        PowerDecay,
    )


@jax.jit
def standardize_rate(rate: Any) -> StandardSchedule:
    pieces = _list_pieces(rate)
    pieces += pieces[-1:] * (_PIECE_COUNT - len(pieces))
    is_valid = all_checks_pass(rate.checks() if isinstance(rate, Schedule) else ())
    # The token keeps a derivative in each parameter, even if two cancel in the pieces' sum.
    return StandardSchedule(jnp.array(pieces, float), is_valid + make_dependency_token(rate))


def _list_pieces(rate: Any) -> list[list[Scalar]]:
    match rate:
        case WarmupCosine(peak=peak, warmup_steps=warmup, total_steps=total, final=final):
            return [
                _make_piece(0, warmup, 0, peak),
                _make_piece(warmup, total - warmup, peak, final, is_cosine=True),
                _make_constant_piece(total, final),
            ]
        case WarmupStableDecay(peak=peak, warmup_steps=warmup, total_steps=total, final=final):
            return [
                _make_piece(0, warmup, 0, peak),
                _make_constant_piece(warmup, peak),
                _make_piece(total - rate.decay_steps, rate.decay_steps, peak, final),
                _make_constant_piece(total, final),
            ]
        case StepDecay():
            starts = 0, *rate.breakpoints()
            values = rate.peak, *rate(rate.breakpoints())
            return [_make_constant_piece(*piece) for piece in zip(starts, values, strict=True)]
        case PowerDecay(peak=peak, exponent=exponent, timescale=timescale):
            return [_make_constant_piece(0, peak, exponent=exponent, timescale=timescale)]
        case PiecewiseLinear():
            knots = list(zip(rate.steps, rate.values, strict=True))
            ramps = [
                _make_piece(start, end - start, initial, final)
                for (start, initial), (end, final) in itertools.pairwise(knots)
            ]
            return [_make_constant_piece(*knots[0]), *ramps, _make_constant_piece(*knots[-1])]
    return [_make_constant_piece(0, rate)]

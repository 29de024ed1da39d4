"""The terms of the convolution Volterra equation, as functions of time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.validation import Scalar, require_flags
from ..modes import Modes, Resolution, build_modes
from ..modes.panels import estimate_interpolation_error
from ..optimizers.preconditioned import split_preconditioner
from ..optimizers.rates import find_schedules
from ..optimizers.rules import Averaged, GradientFlow
from ..problems.decomposition import AbstractInstance
from .moments import UpdateRule
from .request import is_noiseless, make_request
from .solver import Volterra
from .stages import solve_request


class Terms(NamedTuple):
    """With `(K * L)[t] = sum(K[t - 1 - s] * L[s] for s < t)`, or that integral for a flow:

    train = train_forcing + train_kernel * train
    test = test_forcing + test_kernel * train
    """

    train_forcing: Float[Array, "*steps"]
    train_kernel: Float[Array, "*steps"]
    test_forcing: Float[Array, "*steps"]
    test_kernel: Float[Array, "*steps"]


def terms(
    problem: Any,
    optimizer: Any,
    steps: Any,
    *,
    batch: Scalar | None = None,
    batch_fraction: Scalar | None = None,
    solver: Volterra | None = None,
    throw: bool = True,
) -> Terms:
    """The forcings at `steps`, and the kernels at those lags, for constant rates.

    The arguments are `predict`'s. On steps 0, 1, 2, ..., `solve` turns the terms into the curve.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> terms = lc.volterra.terms(problem, lc.SGD(0.1), [0, 1, 2])
    >>> lc.volterra.solve(terms.train_forcing, terms.train_kernel).round(6).tolist()
    [1.0, 0.83, 0.6889]
    """
    require_flags(throw=throw)
    request = make_request(problem, optimizer, steps, batch, batch_fraction)
    rule, _ = split_preconditioner(request.optimizer)
    if find_schedules((optimizer, batch, batch_fraction)) or isinstance(rule, Averaged):
        raise ValueError(
            "The loss is a convolution only for an `optimizer` and a `batch` with constant rates "
            "and no averaging. Use lc.predict for the others."
        )
    has_rows = isinstance(problem, AbstractInstance) and problem.x is not None
    if has_rows and not is_noiseless(optimizer, batch_fraction):
        raise ValueError(
            "On a `problem` with fixed training rows, SGD's noise depends on each row's residual, "
            "so the loss is not a convolution. Use lc.predict, or pass the Gaussian problem: a "
            "LeastSquares, or `data.as_least_squares()`."
        )
    solver = Volterra.from_argument(solver)
    solve = functools.partial(solve_request, None, request, steps, solver, throw=throw)
    forcing = solve(compute_modes=_compute_forcing_modes)
    kernel = solve(compute_modes=_compute_kernel_modes, update_rule_type=_ImpulseResponseRule)
    if isinstance(rule, GradientFlow):
        strength = jnp.asarray(rule.temperature)
    else:
        update_rule = UpdateRule(rule, request.batch, None, request.problem.samples)
        update = update_rule.get_updates(jnp.zeros(1))
        strength = update.loss_noise[0] * update.response[0, 0] ** 2
    return Terms(
        forcing.train_loss,
        strength * kernel.train_loss,
        forcing.test_loss,
        strength * kernel.test_loss,
    )


class _ImpulseResponseRule(UpdateRule):
    """The impulse response: starts from one unit of gradient noise, and has no drift."""

    def get_initial_state(self) -> Array:
        update_rule = UpdateRule(self.optimizer, self.batch, None, self.samples)
        response = update_rule.get_updates(jnp.zeros(1)).response[0]
        return response / jnp.where(response[0] == 0, 1.0, response[0])

    @property
    def has_drift(self) -> bool:
        return False


def _zero_kernel_weights(modes: Modes, **weights: Any) -> Modes:
    zeros = jnp.zeros_like(modes.nodes)
    test_kernel = None if modes.test_kernel is None else zeros
    return dataclasses.replace(modes, train_kernel=zeros, test_kernel=test_kernel, **weights)


def _compute_forcing_modes(problem: Any, resolution: Resolution) -> Modes:
    return _zero_kernel_weights(build_modes(problem, resolution))


def _compute_kernel_modes(problem: Any, resolution: Resolution) -> Modes:
    modes = build_modes(problem, resolution)
    if modes.kernel_profile is not None:
        # A forcing has no profile, so the gains' interpolation error is an error of the weights.
        kernel, profile = jax.lax.stop_gradient(
            (modes.train_kernel[None], modes.kernel_profile[None])
        )
        error = estimate_interpolation_error(kernel / profile, profile)[0] / kernel.sum()
        modes = dataclasses.replace(modes, error=modes.error + error)
    test = None if modes.test_kernel is None else jnp.diag(modes.test_kernel)
    return _zero_kernel_weights(
        modes, train_forcing=modes.train_kernel, test_forcing=test, rounding=jnp.zeros(2)
    )

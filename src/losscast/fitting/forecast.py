"""The forecast of a fitted `LossModel` under any schedule, with its standard error."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.curve import Curve, finalize_status
from .._core.masking import mask_failed_values, replace_invalid_inputs, with_nan_gradient
from .._core.status import MAX_CLOSURE_ERROR, Status
from .._core.steps import as_steps
from .._core.validation import (
    MAX_MAGNITUDE,
    Check,
    all_checks_pass,
    as_real_array,
    is_traced,
    raise_on_failed_check,
    require_flags,
    require_x64,
)
from .._core.vanishing_gradient import flag_vanishing_gradient
from ..optimizers.rules import SGD, check_nonnegative_rate
from ..optimizers.schedules import Schedule
from .blocks import Blocks, MeshSizes, as_schedule, build_blocks, find_block, interpolate_blocks
from .loss_model import (
    DELAY_INDEX,
    LossModel,
    Trajectory,
    Units,
    compute_misfit_scale,
    solve_loss_model,
)
from .prior import RUN_LOG_DELAY_STD

_MESH = MeshSizes(uniform=192, geometric=96, knots=128, jumps=32)
_MAX_STEPS = 1e15
# The model error outside the logs' range, as a fraction of the extrapolated loss.
_EXTRAPOLATION_ERROR = 0.15
# Logs do not constrain stability above their peak lr. That error grows as the cube of the peak's
# logarithm, and alone reaches `MAX_CLOSURE_ERROR` at this multiple of the logs' peak.
_MAX_PEAK_RATIO = 8.0
# Peaks within this factor are equal, up to the rounding of logged rates.
PEAK_MARGIN = 1.01
# A fit keeps this many quantiles of its runs' peaks.
PEAK_COUNT = 16
# A power law misses the first steps, which a few large eigenvalues dominate. Its residuals there
# are kept at this many geometrically spaced steps, up to this fraction of the longest log.
EARLY_POINTS, _EARLY_FRACTION = 32, 0.05


class Limits(NamedTuple):
    """The model's range of validity: the logs contradict it above a peak `lr` and after `steps`."""

    lr: Any = MAX_MAGNITUDE
    steps: Any = MAX_MAGNITUDE


class Posterior(NamedTuple):
    """The posterior of a fit, and the range of its logs. The field names are JSON keys.

    `misfit` and `scatter` are the model error and the noise of the fitted points, both relative.
    `reach` is the logs' largest effective time, `warmup_steps` their shortest warm-up, and
    `lowest_lr` the lowest lr after it. `early_misfit` is the relative error that all runs have at
    `get_early_steps`, and `peaks` are the runs' peak rates as fractions of the highest.
    """

    coordinates: Float[Array, " parameters"]
    covariance: Float[Array, "parameters parameters"]
    units: Units
    misfit: Float[Array, ""]
    scatter: Float[Array, ""]
    reach: Float[Array, ""]
    warmup_steps: Float[Array, ""]
    lowest_lr: Float[Array, ""]
    limits: Limits = Limits()
    early_misfit: Any = np.zeros(EARLY_POINTS)
    peaks: Any = np.ones(PEAK_COUNT)


def get_early_steps(units: Units) -> Float[Array, " points"]:
    return jnp.maximum(_EARLY_FRACTION * units.steps, 2) ** np.linspace(0, 1, EARLY_POINTS)


def compute_forecast(belief: Posterior, optimizer: Any, steps: Any, *, throw: bool) -> Curve:
    require_x64()
    require_flags(throw=throw)
    if not isinstance(optimizer, SGD):
        raise ValueError(
            "`optimizer` must be lc.SGD(lr), which only carries the schedule: a fit forecasts "
            f"whichever optimizer made its logs. Got {optimizer!r:.60}."
        )
    steps = as_steps(steps)
    momentum = 0 if optimizer.momentum is None else optimizer.momentum
    momentum = as_real_array(1 if callable(momentum) else momentum, "momentum")
    inputs = as_schedule(optimizer.lr, steps), momentum, steps
    # Compiled separately, so that the solver is reused for any schedule and any steps.
    blocks, valid = _prepare_blocks(*inputs)
    if throw and not is_traced((belief, inputs, valid)) and not valid:
        raise_on_failed_check(_list_checks(*inputs))
    trajectory = _solve_trajectory(belief, blocks)
    # Differentiating the error would cost ten times the curve's gradient. Its derivative is NaN.
    jacobian = _compute_jacobian(*jax.lax.stop_gradient((belief, blocks)))
    curve = _evaluate_curve(belief, blocks, trajectory, jacobian, steps, valid, inputs[0])
    if throw and not is_traced(curve):
        _raise_if_unsupported(belief, blocks, curve)
    return curve


def _raise_if_unsupported(belief: Posterior, blocks: Blocks, curve: Curve) -> None:
    """Steps before the first OK one stay NaN: a grid from step 0 starts before any logged row."""
    steps, status = np.ravel(curve.steps), np.ravel(curve.status)
    first_ok = steps[status == Status.OK].min() if (status == Status.OK).any() else 0
    unsupported = steps[(status == Status.UNSUPPORTED) & (steps >= first_ok)]
    if unsupported.size == 0:
        return
    step = unsupported.min()
    peak = float(_get_peak_lr(blocks, jnp.asarray(step)))
    max_lr = min(float(belief.units.lr), float(belief.limits.lr))
    later_ok_steps = steps[(status == Status.OK) & (steps > step)]
    cause = f"its standard error is over {MAX_CLOSURE_ERROR:.0%} of the loss"
    if step > belief.limits.steps:
        cause = f"a logged loss rises after step {belief.limits.steps:g}, which the law cannot do"
        suggestion = "Keep `steps` up to that step"
    elif peak > PEAK_MARGIN * max_lr:
        if peak > PEAK_MARGIN * belief.limits.lr:
            cause = f"the logged runs with a higher peak lr than {max_lr:g} diverged"
        suggestion = (
            f"The `lr` reaches {peak:g}: keep it up to fit.max_lr, {max_lr:g}, or fit a stable run "
            "with the higher peak too"
        )
    elif later_ok_steps.size:
        suggestion = (
            f"Start `steps` at {later_ok_steps.min():g}, or fit logs that have earlier rows"
        )
    else:
        suggestion = (
            f"Use `steps` and an `lr` closer to the logs' (up to {belief.units.steps:g} steps, "
            f"peak {max_lr:g}), or fit a run that is more like this one too"
        )
    raise ValueError(
        f"The logs do not support a forecast at step {step:g}: {cause}. {suggestion}. With "
        "throw=False, such steps are NaN and have the status UNSUPPORTED."
    )


def _get_peak_lr(blocks: Blocks, steps: Array) -> Array:
    """Return the highest lr before each of `steps`."""
    return jax.lax.cummax(blocks.lr.max(1))[find_block(blocks.edges, steps)]


def _get_horizon(steps: Array) -> Float[Array, ""]:
    return jnp.maximum(jnp.ceil(jax.lax.stop_gradient(steps).max()), 1.0)


def _list_checks(lr: Schedule, momentum: Array, steps: Array) -> Iterator[Check]:
    yield momentum == 0, "A fit knows only the `momentum` of its own logs: leave it out."
    in_range = (steps >= 0) & (steps <= _MAX_STEPS)
    yield in_range, f"`steps` must be between 0 and {_MAX_STEPS:.0e}."
    yield from check_nonnegative_rate(lr, "lr", _get_horizon(steps))


@jax.jit
def _prepare_blocks(lr: Schedule, momentum: Array, steps: Array) -> tuple[Blocks, Array]:
    valid = all_checks_pass(_list_checks(lr, momentum, steps))
    lr, steps = replace_invalid_inputs((lr, steps), valid)
    return build_blocks(lr, _get_horizon(steps), _MESH), valid


@jax.jit
def _solve_trajectory(belief: Posterior, blocks: Blocks) -> Trajectory:
    return solve_loss_model(LossModel.from_coordinates(belief.coordinates), belief.units, blocks)


@jax.jit
def _compute_jacobian(
    belief: Posterior, blocks: Blocks
) -> Float[Array, "blocks points parameters"]:
    def compute_loss(coordinates: Array) -> Array:
        return _solve_trajectory(belief._replace(coordinates=coordinates), blocks).loss

    return jax.jacfwd(compute_loss)(belief.coordinates)


@jax.jit
def _evaluate_curve(
    belief: Posterior,
    blocks: Blocks,
    trajectory: Trajectory,
    jacobian: Array,
    steps: Array,
    valid: Array,
    lr: Any,
) -> Curve:
    flat_steps = replace_invalid_inputs(steps.ravel(), valid)
    loss = belief.units.loss * jnp.maximum(
        interpolate_blocks(blocks.edges, trajectory.loss, flat_steps), 0
    )
    error = _estimate_error(
        *jax.lax.stop_gradient((belief, blocks, trajectory, jacobian, flat_steps))
    )

    diverged = trajectory.diverged[find_block(blocks.edges, flat_steps)] & (flat_steps > 0)
    supported = (error < MAX_CLOSURE_ERROR * loss) & (flat_steps <= belief.limits.steps)
    supported &= _get_peak_lr(blocks, flat_steps) <= PEAK_MARGIN * belief.limits.lr
    status = jnp.where(diverged, Status.DIVERGED, Status.OK)
    status = finalize_status(status, valid, closure_error=jnp.where(supported, 0.0, jnp.inf))
    ok, inputs = status == Status.OK, (belief, lr, steps)
    failure = jnp.where(status == Status.DIVERGED, jnp.inf, jnp.nan)
    loss = mask_failed_values(loss, ok, failure, inputs)
    error = with_nan_gradient(jnp.where(ok, error, failure), inputs)
    fields = loss, loss, error, status
    return flag_vanishing_gradient(Curve(steps, *(x.reshape(steps.shape) for x in fields)))


def _estimate_error(
    belief: Posterior, blocks: Blocks, trajectory: Trajectory, jacobian: Array, steps: Array
) -> Array:
    """Return a new run's standard error: from parameters, run-to-run variation and model error."""
    jacobian = jax.vmap(interpolate_blocks, (None, -1, None), -1)(blocks.edges, jacobian, steps)
    loss = interpolate_blocks(blocks.edges, trajectory.loss, steps)
    variance = ((jacobian @ belief.covariance) * jacobian).sum(-1) + (
        RUN_LOG_DELAY_STD * jacobian[:, DELAY_INDEX]
    ) ** 2
    variance += loss**2 * (belief.scatter**2 + (belief.misfit * compute_misfit_scale(loss)) ** 2)

    variance += (
        _EXTRAPOLATION_ERROR * _get_extrapolated_loss(belief, blocks, trajectory, steps, loss)
    ) ** 2
    excess = jnp.log(jnp.maximum(_get_peak_lr(blocks, steps) / belief.units.lr, 1))
    variance += (MAX_CLOSURE_ERROR * loss * (excess / np.log(_MAX_PEAK_RATIO)) ** 3) ** 2
    early_error = jnp.interp(steps, get_early_steps(belief.units), belief.early_misfit, right=0.0)
    return belief.units.loss * jnp.maximum(jnp.sqrt(variance), early_error * loss)


def _get_extrapolated_loss(
    belief: Posterior, blocks: Blocks, trajectory: Trajectory, steps: Array, loss: Array
) -> Array:
    """Return the loss that depends on extrapolating to more steps, another peak or a lower lr."""
    forcing_at_reach = jnp.interp(
        belief.reach, trajectory.effective_time[:, -1], trajectory.forcing[:, -1]
    )
    beyond_horizon = jnp.maximum(
        forcing_at_reach - interpolate_blocks(blocks.edges, trajectory.forcing, steps), 0
    )
    index, lr = find_block(blocks.edges, steps), blocks.lr / belief.units.lr
    after_warmup = steps > belief.warmup_steps
    # The distance to the nearest logged peak, which the lr may still reach during the warm-up.
    ratios = (_get_peak_lr(blocks, steps) / belief.units.lr)[:, None] / belief.peaks[None]
    distance = jnp.abs(jnp.log(jnp.maximum(ratios, jnp.where(after_warmup, 0.05, 1)[:, None]))).min(
        1
    )
    peak_mismatch = jnp.abs(loss - LossModel.from_coordinates(belief.coordinates).floor) * distance
    # If the logs barely decay the lr, the fraction of the loss that is noise is unconstrained.
    lowest = belief.lowest_lr / belief.units.lr
    below_lowest_lr = loss * lowest**2 * jnp.maximum(lowest - lr[index, -1], 0)
    return beyond_horizon + peak_mismatch + jnp.where(after_warmup, below_lowest_lr, 0.0)

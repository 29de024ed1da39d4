"""Discretization of a schedule into a fixed number of blocks, and interpolation over them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.validation import as_arrays, is_traced
from ..optimizers.rates import Rate, Table, has_untabulated_callable, tabulate_callables
from ..optimizers.schedules import PiecewiseLinear, Schedule
from ..volterra.collocation import Tableau, get_tableau
from ..volterra.request import MAX_EXACT_STEPS, round_up_step_count

STAGE_COUNT = 3
# The number of geometrically graded blocks after each jump, and before the last step.
_GRADED_BLOCK_COUNT = 6


class MeshSizes(NamedTuple):
    """The number of block edges of each kind.

    Up to `knots` of the schedule's sharpest breakpoints are edges, and up to `jumps` of them are
    followed by graded blocks, which resolve the noise transient.
    """

    uniform: int
    geometric: int
    knots: int
    jumps: int


class Blocks(NamedTuple):
    """The edges, in steps, and the mean learning rate around each stage of each block."""

    edges: Float[Array, "*logs edges"]
    lr: Float[Array, "*logs blocks stages"]


@functools.cache
def get_flow_tableau() -> Tableau:
    """Return the Radau collocation tableau in the continuous-time limit."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(np.asarray, get_tableau(STAGE_COUNT, jnp.asarray(jnp.inf)))


def get_integration_matrix() -> Float[np.ndarray, "stages stages"]:
    """Return the matrix that maps stage values to integrals up to each stage of a unit block."""
    return np.linalg.inv(get_flow_tableau().difference[:, 1:])


def as_schedule(lr: Rate, steps: Any) -> Schedule:
    """Return `lr` as a `Schedule` with array leaves that is valid up to the largest of `steps`."""
    if has_untabulated_callable(lr):
        last_step = MAX_EXACT_STEPS
        if not is_traced(steps):
            last_step = int(np.ceil(np.max(np.asarray(steps), initial=1, where=np.isfinite(steps))))
        if last_step > MAX_EXACT_STEPS:
            raise ValueError(
                "An arbitrary callable as `lr` is tabulated at every step, up to "
                f"{MAX_EXACT_STEPS:,}. For a longer run, wrap it in lc.schedules.from_function."
            )
        lr = tabulate_callables(lr, round_up_step_count(last_step), last_step)
    lr = as_arrays(lr)
    if not isinstance(lr, Schedule):
        return PiecewiseLinear(jnp.zeros(1), jnp.reshape(lr, 1))  # pyright: ignore[reportArgumentType]
    if isinstance(lr, PiecewiseLinear) and lr.steps.size > 64:
        # Logs of similar lengths then share their compiled code.
        pad = jnp.pad if is_traced(lr) else np.pad
        pad_count = round_up_step_count(lr.steps.size) - lr.steps.size
        return jax.tree.map(lambda knots: pad(knots, (0, pad_count), mode="edge"), lr)
    return lr


@functools.partial(jax.jit, static_argnames="mesh")
def build_blocks(lr: Schedule, horizon: Float[Array, ""], mesh: MeshSizes) -> Blocks:
    """Partition the first `horizon` updates, an integer count. Some blocks may be empty."""
    knots = jnp.arange(float(lr.values.size)) if isinstance(lr, Table) else lr.breakpoints()
    # The edges belong to the discretization: derivatives are those of the solution on a fixed mesh.
    detached_lr, knots = jax.lax.stop_gradient((lr, knots))
    knots = jnp.clip(jnp.ceil(knots), 0, horizon)
    # A log may have a million knots, which are in order, and XLA sorts slowly.
    knots = knots if isinstance(lr, Table | PiecewiseLinear) else jnp.sort(knots)
    sharpest = (
        knots if knots.size <= mesh.jumps else _find_sharpest_knots(detached_lr, knots, mesh.knots)
    )
    # Every schedule gets as many blocks, so that one compiled solver serves them all.
    sharpest = jnp.pad(sharpest, (0, mesh.knots - sharpest.size), constant_values=horizon)
    graded_offsets = horizon / mesh.uniform * np.geomspace(1 / 200, 1, _GRADED_BLOCK_COUNT)
    edges = [
        horizon * np.linspace(0, 1, mesh.uniform + 1),
        horizon ** np.linspace(0, 1, mesh.geometric, endpoint=False),
        horizon - graded_offsets,
        sharpest,
        (sharpest[: mesh.jumps, None] + graded_offsets[None]).ravel(),
    ]
    edges = jnp.sort(jnp.clip(jnp.round(jnp.concatenate(edges)), 0, horizon))
    return Blocks(edges, _compute_stage_means(lr, edges, knots))


def _find_sharpest_knots(lr: Schedule, knots: Array, count: int) -> Array:
    """The knots at which `lr` is farthest from the line through their neighbours, in order."""
    padded = jnp.pad(knots, 1, mode="edge")
    before, after = jnp.maximum(jnp.minimum(padded[:-2], knots - 1), 0), padded[2:]
    left, middle, right = lr(jnp.stack([before, knots, after]))
    interpolated = left + (right - left) * (knots - before) / jnp.maximum(after - before, 1)
    deviation = jnp.where(after > knots, jnp.abs(middle - interpolated), 0.0)
    # Rounded, so that rounding errors, which depend on the units, break no ties.
    deviation = jnp.round(1e6 * deviation / jnp.where(middle.max() > 0, middle.max(), 1.0))
    return knots[jax.lax.top_k(deviation.astype(jnp.float32), min(count, knots.size))[1]]


def _compute_stage_means(lr: Schedule, edges: Array, knots: Array) -> Float[Array, "blocks stages"]:
    """Average `lr` over each stage's subinterval, which captures variation within a block."""
    stage_weights = get_integration_matrix()[-1]
    starts = (
        edges[:-1, None]
        + jnp.diff(edges)[:, None] * (np.cumsum(stage_weights) - stage_weights)[None]
    )
    starts = starts.ravel()
    boundaries = _merge_sorted(jnp.append(starts, edges[-1]), knots)
    low, high = boundaries[:-1], boundaries[1:]
    # Update k spans k to k + 1, and a subinterval must not sample `lr` beyond a knot.
    sample_steps = jnp.clip((low + high - 1) / 2, jnp.floor(low), jnp.ceil(high) - 1)
    values = lr(jnp.maximum(sample_steps, 0))
    stage_index = jnp.searchsorted(starts, low, side="right") - 1
    total, width = (
        jax.ops.segment_sum(part, stage_index, starts.size, indices_are_sorted=True)
        for part in ((high - low) * values, high - low)
    )
    return (total / jnp.where(width > 0, width, 1.0)).reshape(-1, STAGE_COUNT)


def _merge_sorted(short_array: Array, long_array: Array) -> Array:
    """Merge two sorted arrays into one."""
    short_indices = jnp.arange(short_array.size) + jnp.searchsorted(long_array, short_array)
    long_indices = jnp.arange(long_array.size) + jnp.searchsorted(
        short_array, long_array, side="right"
    )
    return (
        jnp.zeros(short_array.size + long_array.size)
        .at[short_indices]
        .set(short_array)
        .at[long_indices]
        .set(long_array)
    )


def find_block(edges: Float[Array, " edges"], steps: Array) -> Array:
    """Return the index of the block that contains the last update before each of `steps`."""
    return jnp.clip(jnp.searchsorted(edges, steps) - 1, 0, edges.size - 2)


def interpolate_blocks(
    edges: Float[Array, " edges"], values: Float[Array, "blocks points"], steps: Array
) -> Array:
    """Evaluate the polynomials through each block's `values` at its start and stages."""
    return _evaluate_polynomials(edges, values @ get_flow_tableau().monomials.T, steps)


def average_over_windows(
    edges: Float[Array, " edges"],
    values: Float[Array, "blocks points"],
    steps: Array,
    window: Array,
) -> Array:
    """Average the interpolant from `steps - window` to `steps`, or evaluate it if `window` is 0."""
    # Antiderivatives in each block's coordinate, which runs from -1 to 1.
    coefficients = values @ get_flow_tableau().monomials.T
    powers = np.arange(1, coefficients.shape[1] + 1)
    coefficients *= jnp.diff(edges)[:, None] / (2 * powers[None])
    at_start, at_end = coefficients @ (-1.0) ** powers, coefficients.sum(1)
    constant = jnp.cumsum(at_end - at_start) - at_end
    integral = jnp.column_stack([constant, coefficients])
    start, end = (_evaluate_polynomials(edges, integral, x) for x in (steps - window, steps))
    mean = (end - start) / jnp.maximum(window, 1)
    return jnp.where(window > 0, mean, interpolate_blocks(edges, values, steps))


def _evaluate_polynomials(
    edges: Float[Array, " edges"], coefficients: Float[Array, "blocks powers"], steps: Array
) -> Array:
    index = find_block(edges, steps)
    fraction = (steps - edges[index]) / jnp.maximum(edges[index + 1] - edges[index], 1)
    return jnp.polyval(coefficients[index].T[::-1], 2 * fraction - 1)

"""The least-squares solver's static sizes, and their refinement after an UNRESOLVED result."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from .._core.curve import Curve, Status
from ..optimizers.rates import find_schedules
from ..optimizers.rules import GradientFlow
from .adjoint import SEGMENT_GROUP_SIZE
from .dynamics import DenseSolution
from .request import MAX_EXACT_STEPS, Request, round_up_step_count
from .segments import StaticSizes

if TYPE_CHECKING:
    from .solver import Volterra

MAX_BREAKPOINTS = 20_000
_MAX_PANELS = 1728
# A separate test loss has a weight for every pair of nodes.
_MAX_PANELS_WITH_TEST_LOSS = 576
_MAX_SEGMENTS = 8192
# The tape holds the moments of thousands of pair modes for each segment.
_MAX_PAIR_SEGMENTS = 1536
_MAX_EXACT_SEGMENT_LENGTH = 1024


class SolverConfig(NamedTuple):
    """`rank` is None for the default of the problem's size."""

    panels: int
    sizes: StaticSizes
    rank: int | None


def get_initial_config(request: Request, solver: "Volterra") -> SolverConfig:
    optimizer = request.optimizer
    # Plain SGD never oscillates, and its blocks are cheap enough for a higher order.
    is_plain_sgd = isinstance(optimizer, GradientFlow) or len(optimizer.init(np.ones(1))) == 1  # pyright: ignore[reportArgumentType]
    exact_steps, stages = (32, 7) if is_plain_sgd else (64, 5)
    sizes = get_initial_sizes(request, StaticSizes(384, exact_steps, stages), solver.segments)
    sizes = sizes._replace(exact_steps=int(solver.run or sizes.exact_steps))
    return SolverConfig(int(solver.panels or (24 if is_plain_sgd else 32)), sizes, solver.rank)


def get_initial_sizes(
    request: Request, default: StaticSizes, segments: int | None, edge_count: int = 0
) -> StaticSizes:
    """Return `default` with room for the schedules' breakpoints, or with the user's `segments`.

    `edge_count` is the number of segment boundaries that the integrator adds.
    """
    leaves, structure = jax.tree.flatten(find_schedules((request.optimizer, request.batch)))
    breakpoint_count = _count_breakpoints(structure, tuple(np.shape(leaf) for leaf in leaves))
    if breakpoint_count > MAX_BREAKPOINTS:
        raise ValueError(
            f"Schedules may have {MAX_BREAKPOINTS:,} `breakpoints`, not {breakpoint_count:,}. "
            "Use fewer, or pass `lambda step: schedule(step)`, which is stepped exactly."
        )
    sizes = default._replace(segments=default.segments + 6 * breakpoint_count)
    if request.table_length:
        sizes = _get_sizes_for_exact_steps(request.table_length, breakpoint_count + edge_count)
    return sizes._replace(segments=_round_up_to_groups(int(segments or sizes.segments)))


@functools.lru_cache(maxsize=256)
def _count_breakpoints(structure: Any, shapes: tuple[tuple[int, ...], ...]) -> int:
    schedules = structure.unflatten(jax.ShapeDtypeStruct(shape, float) for shape in shapes)
    breakpoint_arrays = jax.eval_shape(
        lambda schedules: [schedule.breakpoints() for schedule in schedules], schedules
    )
    return sum(breakpoints.size for breakpoints in breakpoint_arrays)


def _round_up_to_groups(segments: int) -> int:
    return -(-segments // SEGMENT_GROUP_SIZE) * SEGMENT_GROUP_SIZE


def _get_sizes_for_exact_steps(steps: int, breakpoint_count: int) -> StaticSizes:
    exact_steps = max(int(steps**0.5), 32)
    return StaticSizes(_round_up_to_groups(steps // exact_steps + breakpoint_count), exact_steps, 0)


def refine_config(
    config: SolverConfig, request: Request, solver: "Volterra", dense_solution: DenseSolution
) -> SolverConfig | None:
    """Increase the size that limited `dense_solution`; None if it is fixed or at its maximum."""
    panels, (segments, exact_steps, stages), _ = config
    last_step = float(jax.lax.stop_gradient(request.last_step))
    can_add_segments = stages > 0 and solver.segments is None
    is_flow = isinstance(request.optimizer, GradientFlow)
    can_step_exactly = (
        can_add_segments and solver.run is None and last_step <= MAX_EXACT_STEPS and not is_flow
    )
    is_exact_affordable = dense_solution.out_of_segments and last_step <= 2 * segments * exact_steps
    if can_step_exactly and (dense_solution.needs_exact_steps or is_exact_affordable):
        return config._replace(
            sizes=_get_sizes_for_exact_steps(
                round_up_step_count(last_step), breakpoint_count=segments
            )
        )
    if dense_solution.out_of_segments:
        max_segments = _MAX_SEGMENTS if dense_solution.coarse is None else _MAX_PAIR_SEGMENTS
        if not can_add_segments or segments >= max_segments:
            return None
        new_exact_steps = int(solver.run or min(4 * exact_steps, _MAX_EXACT_SEGMENT_LENGTH))
        return config._replace(sizes=StaticSizes(4 * segments, new_exact_steps, stages))
    max_panels = _MAX_PANELS_WITH_TEST_LOSS if request.has_two_losses else _MAX_PANELS
    if solver.panels is not None or panels >= max_panels:
        return None
    return config._replace(panels=min(3 * panels, max_panels))


def format_unresolved_error(
    config: SolverConfig, curve: Curve, dense_solution: DenseSolution
) -> str:
    first_unresolved_step = np.asarray(jax.lax.stop_gradient(curve.steps))[
        curve.status == Status.UNRESOLVED
    ].min()
    if dense_solution.out_of_segments:
        suggestion = (
            f"Pass solver=lc.Volterra(segments={4 * config.sizes.segments}), or a larger `rtol`."
        )
    elif dense_solution.needs_exact_steps:
        suggestion = (
            "An eigenmode decayed below float64 precision and then became unstable. "
            "Lower the peak `lr`."
        )
    else:
        suggestion = (
            f"Pass solver=lc.Volterra(panels={2 * config.panels}), or a larger `rtol`. "
            "Give a `test_covariance` that is not smooth as a diagonal."
        )
    return f"The loss at step {first_unresolved_step:g} is not resolved within `rtol`. {suggestion}"

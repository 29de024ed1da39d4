"""The static sizes of a mean-field solve, and their memory."""

import bisect
import math
from typing import TYPE_CHECKING, NamedTuple

from .._core.memory import get_device_memory
from .history import get_first_row
from .nodes import get_max_fine_nodes

if TYPE_CHECKING:
    from .solver import March

# The largest kernels for which responses are estimated by default, which doubles the work.
_MAX_DEFAULT_RESPONSE_ROWS = 256
# Horizons are rounded up to these capacities. Round numbers, the usual horizons, need no padding.
_CAPACITIES = (10, 20, 30, 50, 70, 100, 150, 200, 300)
# With more rows, products with the padded histories cost more than compiling again.
_MAX_PADDED_ROWS = 512


class ProblemShape(NamedTuple):
    """The properties that determine a march's array sizes, except its horizon.

    `sampled_dim` is the dimension if weights are sampled, and 0 if they are linear.
    """

    hidden: int
    sampled_dim: int
    isotropic: bool
    thermal: bool
    quadratic: bool


class StaticSizes(NamedTuple):
    """The sizes of one march. `pairs` counts sampled weights' replicas, and is 0 if linear.

    The march ends at `horizon`. Its normals and nodes are those of `capacity >= horizon` steps, so
    that a padded eager call and a transformed call compute the same values.
    """

    horizon: int
    capacity: int
    hidden: int
    particles: int
    pairs: int
    nodes: int

    @property
    def rows(self) -> int:
        return get_first_row(self.horizon + 1, self.hidden)

    def get_stage_ends(self) -> list[int]:
        """Steps that resize the histories. More stages multiply fewer zeros, but each compiles."""
        stages = min(max(round(math.log2(self.rows**2 * self.particles / 2**28)), 1), 8)
        return sorted({math.ceil((self.horizon + 1) * (i + 1) / stages) for i in range(stages)})


class Plan(NamedTuple):
    """The main march, the `pilots` smaller ones, and the one for derivatives in the batch."""

    main: StaticSizes
    pilot: StaticSizes
    coupled: StaticSizes
    pilots: int
    responses: bool
    progress: bool

    @property
    def pilot_variance(self) -> float:
        """A pilot's variance, in units of the main march's, or less."""
        ratio = self.main.particles / self.pilot.particles
        return min(ratio, self.main.pairs / self.pilot.pairs) if self.main.pairs else ratio

    def replace_sizes(self, **fields: int) -> "Plan":
        """Return the plan with `fields` replaced in the sizes of every march."""
        main, pilot, coupled = (
            sizes._replace(**fields) for sizes in (self.main, self.pilot, self.coupled)
        )
        return self._replace(main=main, pilot=pilot, coupled=coupled)


def make_plan(solver: "March", shape: ProblemShape, horizon: int) -> Plan:
    """Return the sizes for `horizon` steps, or raise ValueError with the largest that fits."""
    memory_limit = solver.memory or get_device_memory()

    def fits_limits(horizon: int) -> bool:
        plan = _compute_plan(solver, shape, horizon)
        return (
            plan.main.particles >= 2 * plan.main.rows
            and _estimate_bytes(plan, shape) <= memory_limit
        )

    plan = _compute_plan(solver, shape, horizon)

    def can_pad_to(capacity: int) -> bool:
        """Padding must not change a default, such as `particles`, or exceed a limit."""
        padded = _compute_plan(solver, shape, capacity)
        return (
            padded == plan.replace_sizes(horizon=capacity, capacity=capacity)
            and padded.main.rows <= _MAX_PADDED_ROWS
            and fits_limits(capacity)
        )

    if fits_limits(horizon):
        max_capacity = next((size for size in _CAPACITIES if size >= horizon), horizon)
        capacity = next(filter(can_pad_to, range(max_capacity, horizon, -1)), horizon)
        return plan.replace_sizes(capacity=capacity)
    max_horizon = (
        bisect.bisect(range(min(horizon, 2**24)), False, key=lambda h: not fits_limits(h)) - 1
    )
    supported_steps = (
        f"a `horizon` or `steps` up to {max_horizon}" if max_horizon > 0 else "no `steps`"
    )
    suggestion = f"With these settings, {supported_steps} would fit."
    if plan.main.particles < 2 * plan.main.rows:
        raise ValueError(
            f"{horizon:.6g} steps need `particles` of {2 * plan.main.rows:.6g} or more. "
            + suggestion
        )
    raise ValueError(
        f"{horizon:.6g} steps with {plan.main.particles:.6g} `particles` need about "
        f"{_estimate_bytes(plan, shape) / 1e9:.3g} GB of `memory`, "
        f"and there are {memory_limit / 1e9:.3g} GB. " + suggestion
    )


def _compute_plan(solver: "March", shape: ProblemShape, horizon: int) -> Plan:
    rows = get_first_row(horizon + 1, shape.hidden)
    default = max(min(2**23 // _round_up_to_power_of_two(rows), 2**15), 2**13, 4 * rows)
    particles = _round_up_to_power_of_two(max(solver.particles or default, 256))

    def get_sizes(divisor: int, nodes: int) -> StaticSizes:
        # Normals are white only with more particles than rows.
        particle_count = min(
            max(particles // divisor, _round_up_to_power_of_two(2 * rows), 128), particles
        )
        pairs = shape.sampled_dim and math.ceil(
            max(particle_count / 2, 2 * rows) / shape.sampled_dim
        )
        return StaticSizes(horizon, horizon, shape.hidden, particle_count, pairs, nodes)

    # With fewer nodes, pilots also measure the spectrum's quadrature error.
    pilot = get_sizes(16, math.ceil(solver.nodes * 2 / 3))
    pilots = 8 if 16 * pilot.particles <= particles else 4
    return Plan(
        get_sizes(1, solver.nodes),
        pilot,
        get_sizes(4, solver.nodes),
        pilots if solver.pilots is None else solver.pilots,
        rows <= _MAX_DEFAULT_RESPONSE_ROWS if solver.responses is None else solver.responses,
        solver.progress,
    )


def _estimate_bytes(plan: Plan, shape: ProblemShape) -> int:
    def count_history_entries(sizes: StaticSizes) -> int:
        slots = 2 * sizes.pairs * shape.sampled_dim
        if not slots:
            slots = sizes.rows * (1 + shape.thermal) + shape.quadratic * sizes.horizon
            if not shape.isotropic:
                fine_slots = (1 + shape.hidden) * get_max_fine_nodes(sizes.horizon)
                slots = slots * sizes.nodes + fine_slots
        # A history is copied when it grows, and each side also has square arrays.
        return 2 * (sizes.rows + 8) * (sizes.particles + slots + 3 * sizes.rows)

    kernel_entries = 4 * plan.main.rows**2
    return 8 * ((1 + plan.responses) * (count_history_entries(plan.main) + kernel_entries))


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()

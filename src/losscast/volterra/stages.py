"""From a least-squares request to its curve, with a status at every step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.curve import Curve, Status, detect_divergence, finalize_status
from .._core.masking import (
    clip_negative_rounding,
    make_dependency_token,
    mask_failed_values,
    replace_invalid_inputs,
)
from .._core.retry import retry_with_refinement
from .._core.status import MAX_CLOSURE_ERROR
from .._core.steps import as_steps
from .._core.validation import all_checks_pass, as_real_array, is_traced, raise_on_failed_check
from ..modes import Modes, Resolution, build_modes
from ..modes.preconditioning import precondition_pairs
from ..optimizers.preconditioned import Preconditioner
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..problems.pair_modes import PairModes
from .dynamics import SMALL_LOSS, DenseSolution, solve_moments
from .error_estimate import NEGLIGIBLE_LOSS
from .moments import UpdateRule
from .request import Request, get_pair_modes
from .resolution import UpdateProbes, probe_updates
from .segments import StaticSizes
from .static_sizes import SolverConfig, format_unresolved_error, get_initial_config, refine_config

if TYPE_CHECKING:
    from .solver import Volterra

# An eager call raises the rank of the row basis while the closure's error is over this many `rtol`.
_CLOSURE_TOLERANCE_FACTOR = 100
# An exponential decay accumulates relative error at any rank, so a loss under this fraction of its
# initial value does not raise the rank.
_MIN_REFINED_LOSS = 1e-5
# Two closures can agree more closely than either agrees with the exact recursion. These bounds
# cover every table in tests/test_dataset_noise.py.
_CLOSURE_SAFETY_FACTOR, _MIN_CLOSURE_ERROR = 2.0, 1e-3

ComputeModes = Callable[[Any, Resolution], Modes]


class _PreparedRequest(NamedTuple):
    """A request with its invalid numbers replaced."""

    problem: LeastSquares | Diagonalized
    update_rule: UpdateRule
    probes: UpdateProbes
    horizon: Float[Array, ""]
    is_problem_valid: Bool[Array, ""]
    valid: Bool[Array, ""]
    # Solver steps per user step: 1, or 1 / lr for a gradient flow.
    steps_per_unit: Float[Array, ""]
    # Zero, but it depends on every input, so a failed step has NaN derivatives in all of them.
    dependency_token: Float[Array, ""]


class _Solution(NamedTuple):
    curve: Curve
    closure_error: Float[Array, " steps"] | None
    dense_solution: DenseSolution
    pairs: PairModes | None


def solve_request(
    problem: Any,
    request: Request,
    steps: Any,
    solver: "Volterra",
    *,
    throw: bool,
    retry_enabled: bool = True,
    compute_modes: ComputeModes = build_modes,
    update_rule_type: type[UpdateRule] = UpdateRule,
) -> Curve:
    """The curve, with the smallest static sizes that resolve it.

    `problem` is the request's, decomposed. It gives the pair modes, if they are needed.
    `compute_modes` and `update_rule_type` may change the weights and the initial state.

    Each stage is compiled separately, so a change of optimizer reuses the code of the modes, a
    change of problem that of the integrator, and a change of `steps` both.
    """
    rtol, steps = as_real_array(solver.rtol, "rtol"), as_steps(steps)
    throw = throw and not is_traced((request, steps))
    if throw:
        request.require_tabulated_steps()
    standard = request.standardize()
    initial_config, prepared = (
        get_initial_config(standard, solver),
        _prepare_request(standard, update_rule_type),
    )
    if throw and not is_traced(prepared.valid) and not prepared.valid:
        raise_on_failed_check(request.checks())

    def solve_with_config(config: SolverConfig) -> _Solution:
        pairs = get_pair_modes(problem, request, config.rank)
        modes = _compute_modes(prepared.problem, prepared.probes, config.panels, compute_modes)
        if pairs is not None:
            scaling = prepared.probes.preconditioner, prepared.probes.ridge
            pairs = _prepare_pairs(pairs, modes, prepared.is_problem_valid, compute_modes, *scaling)
        arguments = modes, pairs, prepared.update_rule, prepared.horizon, rtol
        dense_solution = _integrate_moments(*arguments, config.sizes, request.table_length)
        flags = prepared.valid, modes.error, prepared.steps_per_unit, prepared.dependency_token
        curve, closure_error = _read_curve(dense_solution, *flags, steps, rtol)
        return _Solution(curve, closure_error, dense_solution, pairs)

    def get_next_config(config: SolverConfig, solution: _Solution) -> SolverConfig | None:
        curve, closure_error, dense_solution, pairs = solution
        if not retry_enabled:
            return None
        if (np.asarray(curve.status) == Status.UNRESOLVED).any():
            return refine_config(config, request, solver, dense_solution)
        if pairs is None or closure_error is None or solver.rank or pairs.rank >= pairs.max_rank:
            return None
        is_accurate = np.asarray(closure_error).max() <= _CLOSURE_TOLERANCE_FACTOR * rtol
        return None if is_accurate else config._replace(rank=2 * pairs.rank)

    solution, config = retry_with_refinement(
        solve_with_config, initial_config, get_next_config, lambda solution: solution.curve.status
    )
    if throw and not is_traced(solution.curve.status):
        _raise_on_failure(solution, config)
    return solution.curve


def _raise_on_failure(solution: _Solution, config: SolverConfig) -> None:
    curve, _, dense_solution, pairs = solution
    status = np.asarray(curve.status)
    if (status == Status.UNRESOLVED).any():
        raise ValueError(format_unresolved_error(config, curve, dense_solution))
    if pairs is not None and (status == Status.UNSUPPORTED).any():
        raise ValueError(
            f"At step {np.asarray(curve.steps)[status == Status.UNSUPPORTED].min():g}, the error "
            f"of the gradient noise at rank={pairs.rank} exceeds {MAX_CLOSURE_ERROR:.0%} of the "
            "loss. Use lc.simulate with the same problem, optimizer, steps and batch."
        )


@functools.partial(jax.jit, static_argnums=1)
@jax.default_matmul_precision("highest")
def _prepare_request(request: Request, update_rule_type: type[UpdateRule]) -> _PreparedRequest:
    problem, update_rule, steps_per_unit, valid = request.prepare_inputs()
    horizon = jnp.where(valid, jax.lax.stop_gradient(request.last_step * steps_per_unit), 0.0)
    horizon = jnp.maximum(jnp.ceil(horizon), 1.0)
    probes, flags = (
        probe_updates(update_rule, horizon),
        (all_checks_pass(request.problem.checks()), valid),
    )
    update_rule = update_rule_type(**vars(update_rule))
    return _PreparedRequest(
        problem,
        update_rule,
        probes,
        horizon,
        *flags,
        steps_per_unit,
        make_dependency_token(request),
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.default_matmul_precision("highest")
def _compute_modes(
    problem: Any, probes: UpdateProbes, panels: int, compute_modes: ComputeModes
) -> Modes:
    return compute_modes(problem, probes.get_resolution(panels))


@functools.partial(jax.jit, static_argnums=3)
def _prepare_pairs(
    pairs: PairModes,
    modes: Modes,
    is_problem_valid: Array,
    compute_modes: ComputeModes,
    preconditioner: Preconditioner | None,
    ridge: Array | None,
) -> PairModes:
    # Using only the problem's flag keeps the pairs unbatched under a vmap over rates.
    pairs = precondition_pairs(pairs.replace_invalid(is_problem_valid), preconditioner, ridge)
    if compute_modes is not build_modes and modes.test_kernel is not None:
        pairs = pairs.replace_test_kernel(modes.nodes, modes.ridges, modes.test_kernel)
    return pairs.normalize()


@functools.partial(jax.jit, static_argnums=(5, 6))
@jax.default_matmul_precision("highest")
def _integrate_moments(
    modes: Modes,
    pairs: PairModes | None,
    update_rule: UpdateRule,
    horizon: Array,
    rtol: Array,
    sizes: StaticSizes,
    table_length: int,
) -> DenseSolution:
    max_horizon = table_length or jnp.inf
    dense_solution = solve_moments(
        modes, pairs, update_rule, jnp.minimum(horizon, max_horizon), sizes, rtol
    )
    is_truncated = dense_solution.out_of_segments | (horizon > max_horizon)
    return dataclasses.replace(dense_solution, out_of_segments=is_truncated)


@jax.jit
def _read_curve(
    dense_solution: DenseSolution,
    valid: Array,
    weight_error: Array,
    steps_per_unit: Array,
    dependency_token: Array,
    steps: Array,
    rtol: Array,
) -> tuple[Curve, Array | None]:
    """The curve and, if the equations are a closure, its relative error at each step."""
    solver_steps = replace_invalid_inputs(steps, valid).ravel() * steps_per_unit
    losses, errors = dense_solution.evaluate(solver_steps)
    magnitude, initial = jnp.abs(losses), dense_solution.initial_losses
    status = detect_divergence(magnitude[:, 0], magnitude[:, -1], initial[0], initial[-1])
    is_small = (
        magnitude + errors
        <= SMALL_LOSS * initial[None] + 10 * NEGLIGIBLE_LOSS * dense_solution.unit
    )
    resolved = (errors <= rtol * losses) | is_small
    # Divergence needs no tolerance, but inaccurate weights could cause a spurious one.
    is_resolved = jnp.where(status == Status.OK, resolved.all(1), weight_error < 1e-2)
    closure_error, relative_error = None, 0.0
    if dense_solution.coarse is not None:
        relative = dense_solution.estimate_closure_error(solver_steps)
        is_checked = (valid & is_resolved & (status == Status.OK))[:, None] & ~is_small
        is_refined = is_checked & (magnitude > _MIN_REFINED_LOSS * initial[None])
        closure_error = jnp.where(is_refined, relative, 0.0).max(1)
        relative = _CLOSURE_SAFETY_FACTOR * relative + _MIN_CLOSURE_ERROR
        errors += jnp.where(
            solver_steps[:, None] > 0, relative * jax.lax.stop_gradient(magnitude), 0.0
        )
        relative_error = jnp.where(is_checked, relative, 0.0).max(1)
    status = finalize_status(status, valid, is_resolved=is_resolved, closure_error=relative_error)

    # Weights may be negative, so a loss that has converged to zero can be slightly negative.
    diverged = (status == Status.DIVERGED)[:, None]
    losses = jnp.where(diverged, magnitude, clip_negative_rounding(losses))
    has_value = diverged | (status == Status.OK)[:, None]
    fill_value = jnp.where(has_value, jnp.inf, jnp.nan)
    losses = mask_failed_values(
        losses, has_value & jnp.isfinite(losses), fill_value, (dependency_token, steps)
    )
    uncertainty = jnp.where(valid, errors[:, -1], jnp.nan)
    fields = (losses[:, 0], losses[:, -1], uncertainty, status)
    return Curve(steps, *(field.reshape(steps.shape) for field in fields)), closure_error

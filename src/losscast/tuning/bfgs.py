"""Box-constrained BFGS for an objective that may be inf or NaN at trial points.

This is Optimistix's BFGS, with a projected descent and a line search that records NaN values.
Compiling a gradient costs far more than running it, so the objective has a single call site.
Importing Optimistix is slow, so callers import this module lazily.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import Array, Bool, Float, Int

from .._core.masking import stop_array_gradients
from .envelope import Objective, attach_envelope_derivative

Vector = Float[Array, " size"]
# Coordinates are logarithms, so a step changes nothing by more than a factor of e^2.
_MAX_STEP_LENGTH = 2.0
_BOUND_TOLERANCE = 1e-4
# Stop after this many evaluations in which the objective decreased by less than `tolerance`.
_MAX_STALLED_EVALUATIONS = 25
_MAX_RESTARTS = 4


class Minimum(NamedTuple):
    """A minimum. `encountered_nan` means that a trial value was NaN: a larger solver may help."""

    point: Vector
    value: Float[Array, ""]
    converged: Bool[Array, ""]
    encountered_nan: Bool[Array, ""]
    evaluations: Int[Array, ""]


class _DescentState(NamedTuple):
    point: Vector
    direction: Vector
    # Both exclude the coordinates with an active bound. `gradient_norm` is the L1 norm.
    gradient_norm: Float[Array, ""]
    predicted_decrease: Float[Array, ""]


class _ProjectedNewton(optx.AbstractDescent):
    """Bertsekas's projected Newton step, of bounded length."""

    lower: Vector
    upper: Vector

    def init(self, y: Vector, f_info_struct: Any) -> _DescentState:
        return _DescentState(y, jnp.zeros_like(y), jnp.full((), jnp.inf), jnp.full((), jnp.inf))

    def query(self, y: Vector, f_info: Any, state: _DescentState) -> _DescentState:
        active_bound = jnp.where(f_info.grad > 0, self.lower, self.upper)
        is_free = jnp.abs(active_bound - y) > _BOUND_TOLERANCE
        gradient = jnp.where(is_free, f_info.grad, 0.0)
        hessian = jnp.where(
            is_free[:, None] & is_free[None], f_info.hessian.pytree, jnp.eye(y.size)
        )
        newton = -jnp.linalg.solve(hessian, gradient)
        step_factor = jnp.minimum(1, _MAX_STEP_LENGTH / jnp.abs(newton).max())
        direction = jnp.where(is_free, step_factor * newton, active_bound - y)
        return _DescentState(
            y, direction, jnp.abs(gradient).sum(), -step_factor * gradient @ newton
        )

    def step(self, step_size: Array, state: _DescentState) -> tuple[Vector, Any]:
        next_point = jnp.clip(state.point + step_size * state.direction, self.lower, self.upper)
        return next_point - state.point, optx.RESULTS.successful


class _LineSearchState(NamedTuple):
    step_size: Float[Array, ""]
    encountered_nan: Bool[Array, ""]


class _Backtracking(optx.AbstractSearch):
    """Armijo line search. It backtracks by quadratic interpolation, and most after inf or NaN."""

    def init(self, y: Vector, f_info_struct: Any) -> _LineSearchState:
        return _LineSearchState(jnp.ones(()), jnp.zeros((), bool))

    def step(
        self,
        first_step: Array,
        y: Vector,
        y_eval: Vector,
        f_info: Any,
        f_eval_info: Any,
        state: _LineSearchState,
    ) -> tuple[Array, Array, Any, _LineSearchState]:
        predicted_change = jnp.minimum(f_info.grad @ (y_eval - y), 0)
        change = f_eval_info.f - f_info.f
        accept = first_step | (change <= 1e-4 * predicted_change)
        step_factor = jnp.clip(
            jnp.nan_to_num(predicted_change / (2 * (predicted_change - change))), 0.15, 0.5
        )
        step_size = jnp.where(accept, 1.0, state.step_size * step_factor)
        search_state = _LineSearchState(step_size, state.encountered_nan | jnp.isnan(f_eval_info.f))
        return step_size, accept, optx.RESULTS.successful, search_state


class _DampedBFGS(optx.AbstractBFGS):
    """Powell's damping lengthens the steps where the objective is concave, as on a plateau."""

    curvature: Float[Array, "size size"]
    descent: Any
    search: Any = _Backtracking()
    use_inverse: bool = False
    # `minimize` decides when to stop.
    rtol: float = 0.0
    atol: float = 0.0
    norm: Callable[..., Array] = eqx.field(default=optx.max_norm, static=True)
    verbose: Callable[..., None] = eqx.field(default=lambda **_: None, static=True)

    def init_hessian(self, y: Vector, f: Array, grad: Vector) -> tuple[Any, None]:
        info: Any = super().init_hessian(y, f, grad)[0]
        return eqx.tree_at(lambda info: info.hessian.pytree, info, self.curvature), None

    def update_hessian(
        self, y: Vector, y_eval: Vector, f_info: Any, f_eval_info: Any, hessian_update_state: None
    ) -> tuple[Any, None]:
        step = y_eval - y
        gradient_change, predicted_change = f_eval_info.grad - f_info.grad, f_info.hessian.mv(step)
        ratio = gradient_change @ step / (predicted_change @ step)
        weight = jnp.where(ratio < 0.2, 0.8 / (1 - ratio), 1.0)
        damped = f_info.grad + weight * gradient_change + (1 - weight) * predicted_change
        info = optx.FunctionInfo.EvalGrad(f_eval_info.f, damped)
        info = super().update_hessian(y, y_eval, f_info, info, None)[0]
        return eqx.tree_at(lambda info: info.grad, info, f_eval_info.grad), None


def minimize(
    objective: Objective,
    starts: Float[Array, "starts size"],
    lower: Vector,
    upper: Vector,
    *,
    tolerance: float | Array,
    max_evaluations: int | Array,
    curvature: Float[Array, "size size"] | None = None,
) -> Minimum:
    """Minimize from the best of `starts`, until the gradient's L1 norm is `tolerance` / 10.

    The search stops earlier if it stalls. It has then converged if the next step's predicted
    decrease is below `tolerance`. `curvature` is the initial estimate of the Hessian.
    """
    starts, bounds = stop_array_gradients(
        (jnp.clip(starts, lower[None], upper[None]), (lower, upper))
    )

    def objective_with_active_bounds(point: Vector) -> Array:
        # A coordinate at an active bound depends on it, so it must carry that bound's tangent.
        point += jnp.where(point <= bounds[0] + _BOUND_TOLERANCE, lower - bounds[0], 0.0)
        return objective(
            point + jnp.where(point >= bounds[1] - _BOUND_TOLERANCE, upper - bounds[1], 0.0)
        )

    converted_objective: Any = eqx.filter_closure_convert(objective_with_active_bounds, starts[0])
    initial_hessian = jnp.eye(lower.size) if curvature is None else stop_array_gradients(curvature)
    solver = _DampedBFGS(curvature=initial_hessian, descent=_ProjectedNewton(*bounds))
    loop = _SearchLoop(solver, starts, stop_array_gradients(tolerance), max_evaluations)
    take_step = functools.partial(loop.take_step, stop_array_gradients(converted_objective))
    # JAX hashes these functions, and a bound method of a pytree of tracers has no hash.
    is_running = functools.partial(_SearchLoop.is_running, loop)
    minimum = loop.summarize(jax.lax.while_loop(is_running, take_step, loop.initialize()))
    point, value = attach_envelope_derivative(
        converted_objective, minimum.point, minimum.value, minimum.converged
    )
    return minimum._replace(point=point, value=value)


def minimize_on_host(
    objective: Objective,
    starts: Float[Array, "starts size"],
    lower: Vector,
    upper: Vector,
    *,
    tolerance: float | Array,
    max_evaluations: int | Array,
    curvature: Float[Array, "size size"],
) -> Minimum:
    """`minimize` as a Python loop, for concrete input.

    The solver inside `objective` then reuses its compiled gradient, and is not compiled again as
    part of the loop. A stalled search restarts, and has converged if that gains under `tolerance`.
    """
    solver = _DampedBFGS(curvature=curvature, descent=_ProjectedNewton(lower, upper))
    loop = _SearchLoop(solver, np.clip(starts, lower, upper), tolerance, max_evaluations)
    minimum = _run_search(loop, objective)
    for _ in range(_MAX_RESTARTS):
        remaining = max_evaluations - int(minimum.evaluations)
        is_stalled = not (minimum.converged or minimum.encountered_nan) and remaining > 1
        if not (is_stalled and np.isfinite(minimum.value)):
            break
        # Inexact gradients can corrupt the Hessian estimate, which a restart discards.
        loop = _SearchLoop(solver, minimum.point[None], tolerance, jnp.asarray(remaining))
        restarted = _run_search(loop, objective)
        is_stationary = restarted.value > minimum.value - tolerance
        is_stationary &= ~restarted.encountered_nan & (restarted.evaluations < remaining)
        minimum = restarted._replace(
            converged=restarted.converged | is_stationary,
            evaluations=minimum.evaluations + restarted.evaluations,
        )
    return minimum


def _run_search(loop: "_SearchLoop", objective: Objective) -> Minimum:
    carry, point = eqx.filter_jit(_SearchLoop.initialize)(loop), loop.starts[0]
    while True:
        carry, point, is_running, minimum = _advance(
            loop, carry, *jax.value_and_grad(objective)(point)
        )
        if not is_running:
            return minimum


class _Carry(NamedTuple):
    """`incumbent` is the best point, with the arrays of Optimistix's state there."""

    evaluation_count: Int[Array, ""]
    incumbent: tuple[Vector, Any]
    encountered_nan: Bool[Array, ""]
    last_improvement: tuple[Int[Array, ""], Float[Array, ""]]


def _select_tree(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


class _SearchLoop(eqx.Module):
    """Evaluates each of `starts`, and then descends from the best."""

    solver: _DampedBFGS
    starts: Any
    tolerance: Any
    max_evaluations: Any

    def _initialize_state(self, point: Vector) -> tuple[Any, Any]:
        scalar: Any = jax.ShapeDtypeStruct((), point.dtype)
        # Optimistix's `init` does not call the objective.
        state = self.solver.init(cast(Any, None), point, None, {}, scalar, None, frozenset())
        return eqx.partition(state, eqx.is_array)

    def initialize(self) -> _Carry:
        zero, point = jnp.zeros((), int), self.starts[0]
        incumbent = point, self._initialize_state(point)[0]
        return _Carry(zero, incumbent, jnp.asarray(False), (zero, jnp.zeros(())))

    def select_state(self, carry: _Carry) -> tuple[Vector, Any]:
        """Return the point and the state of the next step, which evaluates `state.y_eval`."""
        start = self.starts[jnp.minimum(carry.evaluation_count, len(self.starts) - 1)]
        arrays, static = self._initialize_state(start)
        point, arrays = _select_tree(
            carry.evaluation_count < len(self.starts), (start, arrays), carry.incumbent
        )
        return point, eqx.combine(arrays, static)

    def is_running(self, carry: _Carry) -> Array:
        count, (_, state), _, (last_improvement_count, _) = carry
        decrease, step_size = state.descent_state.predicted_decrease, state.search_state.step_size
        stalled = (step_size < 1) & (step_size * decrease < 1e-5 * self.tolerance)
        stalled |= count > last_improvement_count + _MAX_STALLED_EVALUATIONS
        is_steep = state.descent_state.gradient_norm > self.tolerance / 10
        is_progressing = is_steep & jnp.isfinite(decrease) & ~stalled
        return (count < len(self.starts)) | (is_progressing & (count < self.max_evaluations))

    def take_step(self, objective: Objective, carry: _Carry) -> _Carry:
        count, incumbent, encountered_nan, last_improvement = carry
        is_evaluating_starts, (point, state) = count < len(self.starts), self.select_state(carry)
        point, state, _ = self.solver.step(
            lambda point, _: (objective(point), None), point, None, {}, state, frozenset()
        )
        best_value = incumbent[1].f_info.f
        is_better = (state.f_info.f < best_value) | jnp.isnan(best_value) | (count == 0)
        trial = point, eqx.filter(state, eqx.is_array)
        incumbent = _select_tree(is_better | ~is_evaluating_starts, trial, incumbent)
        value = incumbent[1].f_info.f
        has_improved = is_evaluating_starts | (value < last_improvement[1] - self.tolerance)
        last_improvement = _select_tree(has_improved, (count, value), last_improvement)
        encountered_nan |= state.search_state.encountered_nan
        return _Carry(count + 1, incumbent, encountered_nan, last_improvement)

    def summarize(self, carry: _Carry) -> Minimum:
        count, (point, state), encountered_nan, _ = carry
        descent_state, value = state.descent_state, state.f_info.f
        converged = (descent_state.gradient_norm <= self.tolerance / 10) | (
            (descent_state.predicted_decrease < self.tolerance) & (count < self.max_evaluations)
        )
        return Minimum(point, value, converged & jnp.isfinite(value), encountered_nan, count)


@eqx.filter_jit
def _advance(
    loop: _SearchLoop, carry: _Carry, value: Array, gradient: Vector
) -> tuple[_Carry, Vector, Array, Minimum]:
    """Take one step, given the objective at the trial point. Also return the next trial point."""
    carry = loop.take_step(functools.partial(_attach_gradient, value, gradient), carry)
    return carry, loop.select_state(carry)[1].y_eval, loop.is_running(carry), loop.summarize(carry)


@jax.custom_jvp
def _attach_gradient(value: Array, gradient: Vector, point: Vector) -> Array:
    """Return `value`, with the derivative `gradient` in `point`, even where that is NaN."""
    return value


_attach_gradient.defjvp(lambda primals, tangents: (primals[0], primals[1] @ tangents[2]))

"""The solver object for Adam, sign SGD and Lion on one-pass least squares."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.curve import DIVERGENCE_RATIO, Curve, Status, detect_divergence, finalize_status
from .._core.masking import make_dependency_token, mask_failed_values, replace_invalid_inputs
from .._core.retry import retry_with_refinement
from .._core.solver import AbstractSolver, RunSpec
from .._core.status import MAX_CLOSURE_ERROR
from .._core.steps import as_steps
from .._core.validation import (
    Scalar,
    as_real_array,
    as_static_size,
    is_traced,
    raise_on_failed_check,
    require_scalar,
)
from ..optimizers.adaptive import Adam, Lion, SignSGD
from ..optimizers.rates import find_schedules
from ..optimizers.schedules import rate_at
from ..problems.decomposition import AbstractInstance, decompose
from ..problems.diagonal import Diagonalized
from ..problems.instance import Instance
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import Spectrum
from ..volterra.dynamics import collect_breakpoints
from ..volterra.request import Request, make_request
from ..volterra.segments import StaticSizes, read_records
from ..volterra.static_sizes import get_initial_sizes
from .adaptive import AdaptiveClosure
from .extrapolation import DEGREE, MIN_LOSS
from .groups import ModeGroups, group_equivalent, group_instance, list_coordinates
from .integrator import EARLY_EDGES, Trajectory, integrate_closure

# Each listed coordinate is a mode, and the tape holds its state for every segment.
MAX_COORDINATES = 20_000
_DEFAULT_SIZES = StaticSizes(segments=400, exact_steps=32, stages=DEGREE)
_MAX_SEGMENTS = 8192


class MomentClosure(AbstractSolver):
    """The solver for `Adam`, `SignSGD` and `Lion` on one-pass least squares.

    Arguments:
        rtol: the relative error of the integration, from 1e-6 to 0.1. The closure's own error is
            larger, and `uncertainty` includes both.
        groups: the groups into which the spectrum is divided, from 24 to 1,024.
        segments: the most blocks and runs of exact steps that a curve may take. If it is None, an
            eager call raises it as needed.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=4e6), width=1e6)
    >>> curve = lc.predict(problem, lc.Adam(1e-5), 1e9, batch=8, solver=lc.MomentClosure())
    >>> bool(curve.uncertainty < 0.1 * curve.test_loss)
    True
    """

    has_stable_lr: ClassVar[bool] = True
    can_diverge: ClassVar[bool] = False
    is_closure: ClassVar[bool] = True
    larger_example: ClassVar[str] = "lc.MomentClosure(segments=6400)"
    compiles_in_stages: ClassVar[bool] = True
    search_suggestion: ClassVar[str] = (
        " The closure may not support this spectrum and batch: compare settings with lc.simulate."
    )

    rtol: Scalar = 1e-3
    groups: int = eqx.field(default=48, static=True, kw_only=True)
    segments: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __check_init__(self) -> None:
        require_scalar(self.rtol, "rtol")
        if not is_traced(self.rtol) and not 1e-6 <= self.rtol <= 0.1:
            raise ValueError(f"`rtol` must be between 1e-6 and 0.1; got {self.rtol}.")
        as_static_size(self.groups, "groups", minimum=24, maximum=1024)
        if self.segments is not None:
            as_static_size(self.segments, "segments", maximum=2**16)

    @classmethod
    def supports(cls, problem: Any, optimizer: Any) -> bool:
        is_adaptive = type(optimizer) in (Adam, SignSGD, Lion)
        return is_adaptive and isinstance(problem, LeastSquares | AbstractInstance)

    @classmethod
    def from_argument(cls, solver: Any) -> Self:
        if not isinstance(solver, cls | None):
            raise ValueError(
                f"`solver` must be an lc.MomentClosure for this optimizer, not {solver!r:.60}."
            )
        return cls() if solver is None else solver

    def validate(self, spec: RunSpec, steps: Any, *, throw: bool) -> None:
        request = _make_request(spec, steps)
        if throw:
            raise_on_failed_check(request.checks())

    def solve(self, spec: RunSpec, steps: Any, *, throw: bool) -> Curve:
        request, steps = _make_request(spec, steps), as_steps(steps)
        throw = throw and not is_traced((request, steps))
        if throw:
            request.require_tabulated_steps()
        standard, rtol = request.standardize(), as_real_array(self.rtol, "rtol")
        prepared = _prepare_request(standard)
        if throw and not is_traced(prepared.valid) and not prepared.valid:
            raise_on_failed_check(request.checks())
        groups = _compute_groups(prepared.problem, int(self.groups))

        def solve_with_sizes(sizes: StaticSizes) -> Curve:
            trajectory = _integrate_groups(groups, *prepared.rates, prepared.horizon, rtol, sizes)
            error = groups.error + rtol
            return _read_curve(
                trajectory, prepared.valid, error, prepared.token, steps, sizes.stages
            )

        def refine_sizes(sizes: StaticSizes, curve: Curve) -> StaticSizes | None:
            can_grow = spec.retry_enabled and self.segments is None and sizes.stages > 0
            if not (can_grow and (np.asarray(curve.status) == Status.UNRESOLVED).any()):
                return None
            larger = StaticSizes(4 * sizes.segments, 4 * sizes.exact_steps, sizes.stages)
            return larger if larger.segments <= _MAX_SEGMENTS else None

        sizes = get_initial_sizes(standard, _DEFAULT_SIZES, self.segments, EARLY_EDGES.size)
        curve, sizes = retry_with_refinement(
            solve_with_sizes, sizes, refine_sizes, lambda curve: curve.status
        )
        if throw and not is_traced(curve.status):
            _raise_on_failure(curve, sizes)
        return curve

    @property
    def search_tolerance(self) -> Scalar:
        return self.rtol

    def fill_default_batch(self, spec: RunSpec) -> RunSpec:
        return spec.replace(batch=1)

    def precompute(self, spec: RunSpec, *, varies_noise: bool) -> RunSpec:
        return spec.replace(problem=decompose(spec.problem))

    def refine(self, previous: Any) -> Self | None:
        if self.segments is not None or previous.segments is not None:
            return None
        return dataclasses.replace(self, segments=4 * _DEFAULT_SIZES.segments)

    def compute_stable_lr(self, spec: RunSpec, step: Scalar) -> Array:
        """Return the lr that moves every weight by the target's size in one step."""
        return _compute_max_useful_lr(_make_request(spec, 1.0))

    def is_parameter(self, spec: RunSpec, path: list[str]) -> bool:
        return path == ["ridge"] or not isinstance(spec.problem, AbstractInstance)


def _make_request(spec: RunSpec, steps: Any) -> Request:
    problem = spec.problem
    source = getattr(problem, "source", problem)
    is_one_pass = (source.samples if isinstance(source, LeastSquares) else source.x) is None
    if not is_one_pass or source.test_covariance is not None:
        raise ValueError(
            f"The theory of this `optimizer`, {type(spec.optimizer).__name__}, needs a `problem` "
            "with fresh samples: no `samples`, no `test_covariance` and no Dataset. Use "
            "lc.simulate with the same arguments and a `key`."
        )
    if isinstance(source, Instance) and source.features is None:
        # The modes must stay the coordinates, which an eigendecomposition could rotate.
        options = {"noise_variance": source.noise_variance, "ridge": problem.ridge}
        problem = LeastSquares(source.spectrum, **options)
    is_listed = isinstance(problem, LeastSquares) and isinstance(problem.spectrum, Spectrum)
    if is_listed and problem.width is None and problem.spectrum.dim > MAX_COORDINATES:
        raise ValueError(
            f"Without a `width`, a Spectrum may have {MAX_COORDINATES:,} eigenvalues for this "
            "`optimizer`. Use lc.power_law, which has no limit, or lc.simulate."
        )
    arguments = spec.optimizer, steps, spec.batch, spec.batch_fraction
    return make_request(problem, *arguments, requires_linear=False)


class _PreparedRequest(NamedTuple):
    """A request with its invalid numbers replaced. `rates` are the optimizer, batch and ridge."""

    problem: LeastSquares | Diagonalized
    rates: tuple[Any, Any, Any]
    horizon: Float[Array, ""]
    valid: Bool[Array, ""]
    token: Float[Array, ""]


@jax.jit
def _prepare_request(request: Request) -> _PreparedRequest:
    problem, rule, _, valid = request.prepare_inputs()
    horizon = jnp.where(valid, jnp.ceil(jax.lax.stop_gradient(request.last_step)), 1.0)
    horizon = jnp.clip(horizon, 1.0, request.table_length or jnp.inf)
    # Invalid numbers were replaced by 1, which is no decay rate.
    optimizer = jax.tree.map(lambda x: jnp.where(valid, x, 0.5), rule.optimizer)
    rates = optimizer, rule.batch.size, rule.ridge
    return _PreparedRequest(problem, rates, horizon, valid, make_dependency_token(request))


@functools.partial(jax.jit, static_argnums=1)
@jax.default_matmul_precision("highest")
def _compute_groups(problem: LeastSquares | Diagonalized, group_count: int) -> ModeGroups:
    if isinstance(problem, Diagonalized):
        return group_instance(problem, group_count)
    return (list_coordinates if problem.width is None else group_equivalent)(problem, group_count)


@jax.jit
def _compute_max_useful_lr(request: Request) -> Array:
    problem, rule, *_ = request.prepare_inputs()
    if isinstance(problem, Diagonalized):
        loss, top = problem.label_power, problem.eigenvalues.max()
        variance = problem.eigenvalues.size * problem.eigenvalues.sum()
    else:
        groups = list_coordinates(problem, 24)
        loss, top = groups.floor + groups.counts @ groups.targets**2, groups.eigenvalues.max()
        # With features, the top mode's step is the sum of `width` weights' steps over sqrt(width).
        trace = groups.counts @ groups.eigenvalues
        variance = top if problem.width is None else problem.width * trace
    # Where eps dominates, Adam is SGD with the rate lr / eps.
    eps = rate_at(getattr(rule.optimizer, "eps", 0.0), jnp.zeros(()))
    return jax.lax.stop_gradient(3 * jnp.sqrt(loss / variance) + 4 * eps / top)


@functools.partial(jax.jit, static_argnums=6)
@jax.default_matmul_precision("highest")
def _integrate_groups(
    groups: ModeGroups,
    optimizer: Any,
    batch: Any,
    ridge: Any,
    horizon: Array,
    rtol: Array,
    sizes: StaticSizes,
) -> Trajectory:
    edges = jnp.minimum(jnp.ceil(collect_breakpoints((optimizer, batch))), horizon)
    schedules = find_schedules(jax.lax.stop_gradient(optimizer))

    def get_rates(steps: Array) -> Array:
        return jnp.stack([jax.vmap(schedule)(steps) for schedule in schedules], axis=1)

    closure = AdaptiveClosure(groups, optimizer, batch, ridge)
    edges = jnp.append(edges, horizon)
    return integrate_closure(closure, edges, get_rates if schedules else None, rtol, sizes)


@functools.partial(jax.jit, static_argnums=5)
def _read_curve(
    trajectory: Trajectory,
    valid: Array,
    solver_error: Array,
    token: Array,
    steps: Array,
    degree: int,
) -> Curve:
    segments, records, closure_errors, reached, overflowed = trajectory
    times = replace_invalid_inputs(steps, valid).ravel()
    logs = read_records(segments, records, times, degree)[0][:, 0]
    loss = jnp.where(logs > np.log(10 * MIN_LOSS), jnp.exp(logs), 0.0)
    loss = jnp.where(jnp.isnan(logs) | (times > reached), jnp.inf, loss)
    error = solver_error + jnp.interp(times, segments.start, closure_errors)
    error = jax.lax.stop_gradient(jnp.where(times > 0, error, 1e-6))

    initial = jnp.exp(records[0, 0, 0])
    status = detect_divergence(loss, loss, initial, initial)
    # A NaN is an overflow only after the loss has diverged.
    has_diverged = overflowed & (jnp.nanmax(records[..., 0]) > jnp.log(DIVERGENCE_RATIO * initial))
    is_resolved = (jnp.isfinite(loss) | has_diverged) & jnp.isfinite(solver_error)
    status = finalize_status(status, valid, is_resolved=is_resolved, closure_error=error)
    has_value = status <= Status.DIVERGED
    failure = jnp.where(has_value, jnp.inf, jnp.nan)
    uncertainty = jnp.where(valid & is_resolved, error * jax.lax.stop_gradient(loss), jnp.nan)
    loss = mask_failed_values(loss, has_value & jnp.isfinite(loss), failure, (token, steps))
    return Curve(steps, *(x.reshape(steps.shape) for x in (loss, loss, uncertainty, status)))


def _raise_on_failure(curve: Curve, sizes: StaticSizes) -> None:
    steps, status = np.asarray(curve.steps), np.asarray(curve.status)
    if (status == Status.UNSUPPORTED).any():
        raise ValueError(
            f"At step {steps[status == Status.UNSUPPORTED].min():g}, the closure's error exceeds "
            f"{MAX_CLOSURE_ERROR:.0%} of the loss. Use lc.simulate with the same arguments and a "
            "`key`, lower the `lr` or the `batch`, or pass throw=False to keep the other steps."
        )
    if (status == Status.UNRESOLVED).any():
        raise ValueError(
            f"The loss at step {steps[status == Status.UNRESOLVED].min():g} is not resolved. Pass "
            f"solver=lc.MomentClosure(segments={4 * sizes.segments}), or use lc.simulate."
        )

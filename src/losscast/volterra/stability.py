"""The largest stable learning rate."""

import dataclasses
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.masking import mask_failed_values
from .._core.retry import retry_with_refinement
from .._core.validation import (
    Scalar,
    all_checks_pass,
    check_range,
    is_traced,
    raise_on_failed_check,
    require_scalar,
)
from ..modes import Modes, Resolution
from ..modes.contour import build_contour
from ..modes.panels import Panels, build_panels
from ..modes.preconditioning import precondition_modes, precondition_pairs, precondition_resolution
from ..optimizers.adaptive import AbstractAdaptiveOptimizer
from ..optimizers.langevin import LANGEVIN_PROBLEM_MESSAGE, Langevin
from ..optimizers.preconditioned import Preconditioned, Preconditioner
from ..optimizers.rates import Rate, has_untabulated_callable
from ..optimizers.rules import SGD, Averaged, Optimizer
from ..optimizers.selection import OPTAX_SUGGESTION, select_optimizer
from ..problems.decomposition import decompose
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..problems.pair_modes import PairModes
from ..problems.spectrum import PowerLaw
from ..resolvent.population import Population, build_population
from ..resolvent.roots import bisect, compute_df, compute_spectral_edges, solve_complex
from .gaussian_system import GaussianSystem
from .heavy_ball import compute_heavy_ball_stable_lr
from .moments import Update, UpdateRule, build_equations, evaluate_at_nodes
from .pair_system import PairSystem
from .request import MAX_EXACT_STEPS, MAX_STEPS, Request, get_pair_modes, make_request
from .system import AbstractSystem

_PANEL_COUNT = 48
# An eager call doubles the rank while halving it changes the limit by more than this fraction.
_CLOSURE_TOLERANCE = 0.01
# The search range of log(lr * top eigenvalue).
_MIN_LOG_LR, _MAX_LOG_LR = -50.0, 14.5


def max_stable_lr(
    problem: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    momentum: Scalar = 0,
    nesterov: bool = False,
    optimizer: Optimizer | None = None,
    step: Scalar = 1e12,
) -> Float[Array, ""]:
    """The largest constant lr at which the expected loss stays bounded.

    Arguments:
        problem: a `LeastSquares`, one draw of it, or a `Dataset`. One draw of a small problem
            can be less stable than the problem itself.
        batch, batch_fraction: as in `predict`. By default, batch 1.
        momentum, nesterov: those of `SGD`.
        optimizer: any other linear optimizer, whose own `lr` is ignored.
        step: where any schedules are read. The default is their late limit.

    >>> lc.max_stable_lr(lc.LeastSquares(lc.Spectrum([1.0], [1.0]))).round(6).item()  # 2 / 3
    0.666667
    """
    optimizer = select_optimizer(optimizer, momentum, nesterov)
    require_scalar(step, "step")
    in_range = check_range(step, "step", 0, MAX_STEPS)
    # A request that ends before step 0 is not valid.
    last_step = step + 1 - 2 * (step < 0)
    optimizer = _replace_lr(optimizer, 1.0)
    problem = decompose(problem)
    request = make_request(problem, optimizer, last_step, batch, batch_fraction)
    is_eager = not is_traced(request)
    if is_eager:
        raise_on_failed_check([in_range])
        raise_on_failed_check(request.checks())
        if has_untabulated_callable((optimizer, batch, batch_fraction)) and step >= MAX_EXACT_STEPS:
            raise ValueError(
                f"An arbitrary callable is tabulated, so `step` must be under {MAX_EXACT_STEPS:,}. "
                "Pass a smaller `step`, or wrap the function in lc.schedules.from_function."
            )

    def solve_at_rank(rank: int | None) -> tuple[Array, Array, PairModes | None]:
        # Fresh samples need pair modes only for a shifted test loss, which leaves stability alone.
        pairs = None if request.problem.samples is None else get_pair_modes(problem, request, rank)
        return *_compute_max_stable_lr(request, pairs), pairs

    def refine_rank(_: int | None, result: tuple[Array, Array, PairModes | None]) -> int | None:
        is_accurate, pairs = result[1:]
        if pairs is None or is_accurate or pairs.rank >= pairs.max_rank:
            return None
        return 2 * pairs.rank

    (lr, *_), _ = retry_with_refinement(solve_at_rank, None, refine_rank, lambda result: result[1])
    if is_eager and not is_traced(lr) and jnp.isnan(lr):
        if isinstance(request.problem, Diagonalized) and not request.problem.eigenvalues.any():
            raise ValueError("The training inputs of `problem` are all 0, so no lr is unstable.")
        raise ValueError("No lr is stable with the other rates of this `optimizer`. Lower them.")
    return lr


def _replace_lr(optimizer: Any, lr: Scalar) -> Optimizer:
    if isinstance(optimizer, Averaged):
        # The average is stable whenever the weights are.
        return _replace_lr(optimizer.optimizer, lr)
    if isinstance(optimizer, Preconditioned):
        return Preconditioned(
            _replace_lr(optimizer.optimizer, lr), optimizer.power, optimizer.damping
        )
    if isinstance(optimizer, Langevin):
        raise ValueError(LANGEVIN_PROBLEM_MESSAGE)
    if isinstance(optimizer, AbstractAdaptiveOptimizer):
        raise ValueError(
            f"`optimizer` must be linear and have an `lr`. {type(optimizer).__name__} normalizes "
            "its updates, so it has no stability limit: use lc.tune to find the best one."
        )
    if not isinstance(optimizer, Optimizer) or not hasattr(optimizer, "lr"):
        raise ValueError(
            "`optimizer` must be linear and have an `lr`, as lc.SGD and lc.Dana do; "
            f"got {optimizer!r:.60}. {OPTAX_SUGGESTION}"
        )
    return eqx.tree_at(lambda optimizer: optimizer.lr, optimizer, lr)


def _compute_kernel_nodes(problem: LeastSquares | Diagonalized) -> tuple[Array, Array, Array]:
    """Positive nodes, their weights in the sum of z^2, and the top of the spectrum."""
    if isinstance(problem, Diagonalized):
        eigenvalues, top = problem.eigenvalues, problem.eigenvalues.max()
        return jnp.where(eigenvalues > 0, eigenvalues, top), eigenvalues**2, top
    population = build_population(problem, 1e-14, _PANEL_COUNT)
    low, top, floor = compute_spectral_edges(population)
    panels = build_panels(_make_resolution(top), low, top, jnp.zeros(1), jnp.ones(1))
    nodes, trace = _integrate_trace(population, panels, floor)
    scale = population.scale
    return nodes * scale, trace * nodes * scale**2, top * scale


def _make_resolution(top: Scalar) -> Resolution:
    # With a large batch, the gain is nearly singular at the top.
    return Resolution(
        _PANEL_COUNT, 1e-14 * top, lambda z: -jnp.diff(jnp.log(jnp.log(z[-1] / z) + 1e-6))
    )


def _integrate_trace(population: Population, panels: Panels, floor: Array) -> tuple[Array, Array]:
    """Positive nodes and their weights in the sum of z, in units of the population's scale."""
    contour = build_contour(panels)
    k, _ = solve_complex(population, -contour.z, floor)
    # The gain is z^2 times a function with a pole at 0, so interpolate z times that function.
    trace = contour.integrate(compute_df(population, k)[None])[0]
    return jnp.maximum(panels.compute_nodes(), 1e-6 * panels.first), trace


def _compute_preconditioned_nodes(
    problem: LeastSquares | Diagonalized, resolution: Resolution, ridge: Scalar
) -> tuple[Array, Array]:
    """Nodes that have a gain, and their weights in the sum of z^2.

    The largest curvature may be anywhere in the spectrum, so no node lies outside it.
    """
    preconditioner = cast(Preconditioner, resolution.preconditioner)
    power, damping = preconditioner.power, preconditioner.damping
    if isinstance(problem, Diagonalized):
        z = problem.eigenvalues
        # With damping, the ridge amplifies the rounding error in a null mode.
        null_node = jnp.where((damping > 0) & (ridge > 0), 1e-20 * damping, z.max())
        return jnp.where(z > 0, z, null_node), z**2
    population = build_population(problem, resolution.slowest, _PANEL_COUNT)
    scale = population.scale
    if problem.width is None and problem.samples is None:
        z = population.eigenvalues * scale
        kernel, spectrum = population.counts * z**2, problem.spectrum
        if isinstance(spectrum, PowerLaw):
            # No lr is stable if the preconditioned Hessian's trace diverges.
            is_unbounded = jnp.isinf(spectrum.dim) & (damping == 0)
            is_unbounded &= 2 * spectrum.alpha * (1 - power) <= 1
            kernel += jnp.where(is_unbounded, jnp.nan, 0.0)
        return z, kernel
    low, top, floor = compute_spectral_edges(population)
    relative = resolution._replace(
        slowest=resolution.slowest / scale,
        panel_density=lambda z: resolution.panel_density(z * scale),
    )
    panels = build_panels(relative, low, top, jnp.zeros(1), jnp.ones(1))
    nodes, trace = _integrate_trace(population, panels, floor)
    is_atom = (panels.gap | (damping == 0)) & (jnp.arange(nodes.size) % panels.count == 0)
    # The curvature is largest at an edge, or at its stationary point.
    low = jnp.where(panels.gap, low, nodes.min())
    stationary = (damping - power * ridge) / jnp.where(power > 1, power - 1, 1.0) / scale
    extrema = jnp.stack([jnp.clip(jax.lax.stop_gradient(stationary), low, top), low, top])
    kernel = jnp.where(is_atom, 0.0, trace * nodes * scale**2)
    return jnp.append(jnp.where(is_atom, top, nodes), extrema) * scale, jnp.pad(kernel, (0, 3))


def _build_stability_modes(
    problem: LeastSquares | Diagonalized, update_rule: UpdateRule
) -> tuple[Modes, Array]:
    """Modes whose weights give the loop gain, and the largest node."""

    def make_modes(nodes: Array, kernel: Array) -> Modes:
        return Modes(nodes, kernel, kernel, None, None, jnp.zeros(()), jnp.zeros(2), False)

    preconditioner, ridge = update_rule.preconditioner, update_rule.ridge
    if preconditioner is None:
        nodes, kernel, top = _compute_kernel_nodes(problem)
        return make_modes(jnp.append(nodes, top), jnp.append(kernel, 0.0)), top
    scale = (
        1.0 if isinstance(problem, Diagonalized) else problem.spectrum.sample_eigenvalues().max()
    )
    curvature = jax.lax.stop_gradient(scale * preconditioner.compute_gains(jnp.asarray(scale)))
    resolution = precondition_resolution(_make_resolution(curvature), preconditioner, ridge)
    nodes, kernel = _compute_preconditioned_nodes(
        problem, resolution, 0.0 if ridge is None else ridge
    )
    modes = precondition_modes(make_modes(nodes, kernel), resolution)
    return modes, modes.nodes.max()


@jax.jit
def _compute_max_stable_lr(request: Request, pairs: PairModes | None) -> tuple[Array, Array]:
    """The limit, and whether the coarse closure, if there is one, agrees with it."""
    problem, update_rule, _, valid = request.prepare_inputs()
    step = jnp.where(valid, request.last_step - 1, 0.0)
    if isinstance(problem, LeastSquares):
        # Stability does not depend on the test inputs.
        problem = LeastSquares(problem.spectrum, width=problem.width, samples=problem.samples)
    if pairs is not None:
        pairs = pairs.replace_invalid(all_checks_pass(request.problem.checks()))
    optimizer = update_rule.optimizer
    is_heavy_ball = type(optimizer) is SGD and not optimizer.nesterov and update_rule.ridge is None
    with jax.default_matmul_precision("highest"):
        if (
            isinstance(problem, LeastSquares)
            and is_heavy_ball
            and update_rule.preconditioner is None
        ):
            lr = compute_heavy_ball_stable_lr(
                problem, cast(SGD, optimizer), update_rule.batch, step
            )
            is_found, is_accurate = valid, jnp.asarray(True)
        else:
            lr, is_found, is_accurate = _search_stable_lr(problem, pairs, update_rule, step)
    return mask_failed_values(lr, valid & is_found, jnp.nan, request), is_accurate | ~(
        valid & is_found
    )


def _search_stable_lr(
    problem: LeastSquares | Diagonalized,
    pairs: PairModes | None,
    update_rule: UpdateRule,
    step: Array,
) -> tuple[Array, Array, Array]:
    """The limit of any linear rule, whether there is one, and whether it is accurate."""
    modes, top = _build_stability_modes(problem, update_rule)
    is_preconditioned = update_rule.preconditioner is not None
    if pairs is None:
        system = GaussianSystem(modes, update_rule.get_readout())
    else:
        pairs = precondition_pairs(pairs, update_rule.preconditioner, update_rule.ridge)
        # A null mode receives no noise, but its gain would be 0 / 0.
        pairs = dataclasses.replace(pairs, nodes=jnp.where(pairs.nodes > 0, pairs.nodes, top))
        system = PairSystem(modes, update_rule.get_readout(), pairs.select_model(0))

    def get_updates(lr: Array) -> Update:
        optimizer = _replace_lr(update_rule.optimizer, lr)
        return dataclasses.replace(update_rule, optimizer=optimizer).get_updates(step[None])

    def evaluate_stability(lr: Array, system: AbstractSystem = system) -> tuple[Array, Array]:
        constant_system, updates = jax.lax.stop_gradient((system, get_updates(lr)))
        is_bounded, gain = constant_system.compute_growth(updates, 0.0)
        return is_bounded.all(), gain[0]

    def is_unstable(log_lr: Array) -> Array:
        is_bounded, gain = evaluate_stability(jnp.exp(log_lr))
        return ~(is_bounded & (gain < 1))

    # DANA is also unstable when its lr is too small, so search from above.
    max_curvature = jax.lax.stop_gradient(
        top + (0.0 if update_rule.ridge is None or is_preconditioned else update_rule.ridge)
    )
    offset = -jnp.log(max_curvature)
    low = jax.lax.while_loop(
        lambda low: is_unstable(low + offset) & (low >= _MIN_LOG_LR),
        lambda low: low - 0.5,
        jnp.asarray(_MAX_LOG_LR),
    )
    is_found = low >= _MIN_LOG_LR
    low = jnp.where(is_found, low, -10.0) + offset
    lr = jnp.exp(bisect(is_unstable, low, low + 0.5, iteration_count=40))
    is_noise_limited = evaluate_stability(lr * (1 + 1e-11))[0]
    critical_node = None
    if is_preconditioned:
        is_bounded = jax.lax.stop_gradient(system).compute_growth(
            jax.lax.stop_gradient(get_updates(lr * (1 + 1e-11))), 0.0
        )[0][0]
        # Of equal nodes, the last is an edge, which has a derivative.
        index = is_bounded.size - 1 - jnp.argmin(is_bounded[::-1])
        critical_node = modes.monomials[..., index, None]

    def compute_residual(lr: Array) -> Array:
        updates = get_updates(lr)
        # Each form is singular where the other holds, so the unused one is evaluated at a shifted
        # rate.
        gain = system.compute_growth(updates, jnp.where(is_noise_limited, 0, 9.0))[1]
        second = build_equations(
            updates if pairs is None else updates._replace(self_noise=jnp.zeros(1)), modes.ridges
        ).second
        at_top = evaluate_at_nodes(
            second[0], top[None] if critical_node is None else critical_node
        )[..., 0]
        return jnp.where(is_noise_limited, gain[0] - 1, _compute_determinant(at_top))

    is_accurate = jnp.asarray(True)
    if pairs is not None:
        # A projection only lowers the loop gain, so the coarse closure's limit is the higher one.
        coarse = PairSystem(modes, update_rule.get_readout(), pairs.select_model(-1))
        is_bounded, gain = evaluate_stability(lr * (1 + _CLOSURE_TOLERANCE), coarse)
        is_accurate = ~(is_bounded & (gain < 1))
    lr = jax.lax.custom_root(
        compute_residual, lr, lambda _, lr: lr, lambda g, y: y / g(jnp.ones(()))
    )
    return lr, is_found, is_accurate


def _compute_determinant(matrix: Array) -> Array:
    """By Newton's identities, since the derivative of `det` fails at a singular matrix."""
    power, traces, coefficients = matrix, [], [jnp.ones(())]
    for size in range(1, len(matrix) + 1):
        traces.append(jnp.trace(power))
        power = power @ matrix
        terms = [(-1) ** i * coefficients[size - 1 - i] * traces[i] for i in range(size)]
        coefficients.append(sum(terms[1:], terms[0]) / size)
    return coefficients[-1]

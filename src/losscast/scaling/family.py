"""A family of runs on one power law, with a problem and an optimizer for every width."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.closures import as_pytree
from .._core.curve import Curve, Status
from .._core.solver import RunSpec
from .._core.validation import (
    Check,
    Scalar,
    check_positive,
    is_static_zero,
    is_traced,
    require_arguments,
    require_choice,
)
from .._predict import make_run_spec
from ..optimizers.rates import Rate, has_untabulated_callable
from ..optimizers.rules import SGD, Dana, Optimizer
from ..optimizers.schedules import warmup_cosine, warmup_stable_decay
from ..optimizers.selection import OPTAX_SUGGESTION
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import power_law
from ..tuning.parabolic import minimize_from_start
from ..tuning.parameterization import get_lr, replace_lr
from ..tuning.schedule_parameterization import replace_peak
from .phases import check_power_law

OPTIMIZERS = ("sgd", "dana-constant", "dana-decaying")
SCHEDULES = ("constant", "cosine", "linear")
DEFAULT_LR_SHARE = 0.5
# The predicted decrease of the log loss at which a search for the lr stops.
_LR_TOLERANCE = 1e-4
# The first step of that search, with and without the result of a previous run as its start.
_WARM_LOG_LR_STEP, _COLD_LOG_LR_STEP = 0.1, 0.7


class Family(eqx.Module):
    """`compute_optimal`'s arguments. `problem` and `optimizer_for` give the run at any width."""

    alpha: Scalar
    beta: Scalar
    batch: Scalar
    lr_share: Scalar
    momentum: Scalar
    dim_ratio: Scalar
    samples: Scalar | None
    noise_variance: Scalar
    ridge: Scalar
    solver: Any
    custom_optimizer: Any
    preset: str | None = eqx.field(static=True)
    schedule: str = eqx.field(static=True)

    def __init__(self, *, optimizer: Any, schedule: str, solver: Any, **parameters: Any) -> None:
        for name, value in parameters.items():
            setattr(self, name, value)
        require_choice(schedule, "schedule", SCHEDULES)
        if callable(optimizer):
            require_arguments(optimizer, "optimizer", "problem", "steps")
        self.solver, self.schedule = solver, schedule
        self.preset = optimizer if isinstance(optimizer, str) else None
        self.custom_optimizer = as_pytree(optimizer) if callable(optimizer) else None
        if isinstance(optimizer, Optimizer) and not has_untabulated_callable(optimizer):
            self.custom_optimizer = optimizer
        if self.custom_optimizer is None and self.preset not in OPTIMIZERS:
            raise ValueError(
                f"`optimizer` must be one of {OPTIMIZERS}, a linear optimizer whose schedules are "
                f"from lc.schedules, an adaptive one with such schedules, or a function of problem "
                f"and steps; got {optimizer!r:.60}. {OPTAX_SUGGESTION}"
            )
        takes_schedule = self.tunes_lr and not callable(get_lr(self.custom_optimizer))
        has_conflict = (schedule != "constant" and not takes_schedule) or not is_static_zero(
            self.momentum
        )
        if self.preset != "sgd" and has_conflict:
            raise ValueError(
                "`momentum` and `schedule` go with the `optimizer` sgd only, and `schedule` also "
                "with an adaptive one whose lr is a number."
            )
        if self.tunes_lr and not is_traced(self.lr_share) and self.lr_share != DEFAULT_LR_SHARE:
            raise ValueError("`lr_share` does not apply to this `optimizer`, whose lr is tuned.")

    @property
    def tunes_lr(self) -> bool:
        """Whether each run has its own tuned lr, since the optimizer has no stable limit."""
        is_optimizer = isinstance(self.custom_optimizer, Optimizer)
        return is_optimizer and not self.make_example_spec().solver.can_diverge

    def make_example_spec(self) -> RunSpec:
        """Return a run that has the problem's type and the solver of every run of this family."""
        problem, optimizer = self.problem(1.0), self.custom_optimizer or SGD(1.0)
        if callable(optimizer):
            optimizer = eqx.filter_eval_shape(
                lambda family, x: family.optimizer_for(x, x), self, jnp.ones(())
            )
        return make_run_spec(problem, optimizer, self.batch, solver=self.solver)

    def with_solver(self, solver: Any) -> "Family":
        return eqx.tree_at(lambda family: family.solver, self, solver, is_leaf=lambda x: x is None)

    def checks(self) -> Iterator[Check]:
        yield from check_power_law(self.alpha, self.beta)
        yield check_positive(self.batch, "batch")
        yield (self.lr_share > 0) & (self.lr_share < 1), "`lr_share` must be between 0 and 1."
        is_valid_infinite = (self.dim_ratio == jnp.inf) & (self.alpha > 0.5)
        yield (
            (self.dim_ratio >= 1) & ((self.dim_ratio <= 1e20) | is_valid_infinite),
            "`dim_ratio` must be between 1 and 1e20, or inf if alpha is over 1/2.",
        )
        yield from self.problem(1.0).checks()
        checked_optimizer = (
            self.custom_optimizer
            if isinstance(self.custom_optimizer, Optimizer)
            else SGD(1.0, self.momentum)
        )
        yield from checked_optimizer.checks(1.0)

    def compute_max_width_exponent(self) -> Array:
        """The largest power of the width that a term of the loss can have, at fixed flops."""
        decay = 2 * self.alpha + 2 * self.beta - 1
        bias = decay / (2 * self.alpha) * jnp.maximum(1, 2 - 2 * self.alpha)
        return jax.lax.stop_gradient(jnp.maximum(jnp.maximum(bias, 2 * self.alpha), 2))

    def problem(self, width: Scalar) -> LeastSquares:
        return LeastSquares(
            power_law(self.alpha, self.beta, self.dim_ratio * width),
            width=width,
            samples=self.samples,
            noise_variance=self.noise_variance,
            ridge=self.ridge,
        )

    def optimizer_for(self, width: Scalar, steps: Scalar) -> Optimizer:
        lr = (
            self.tune_final_losses(jnp.asarray(width), jnp.asarray(steps))[1]
            if self.tunes_lr
            else None
        )
        return self._make_optimizer_factory(self.problem(width), lr)(steps)

    def solve_final_losses(
        self, width: Scalar, steps: Float[Array, " runs"], lr: Scalar | None = None
    ) -> Curve:
        """The losses at the end of a run of each length. `lr` replaces a tuned one."""
        if self.tunes_lr and lr is None:
            return self.tune_final_losses(width, steps)[0]
        problem = self.problem(width)
        optimizer_for = self._make_optimizer_factory(problem, lr)

        def solve_curve(optimizer: Optimizer, steps: Array) -> Curve:
            return make_run_spec(problem, optimizer, self.batch, solver=self.solver).solve(steps)

        if self.schedule == "constant" and not callable(self.custom_optimizer):
            # Shorter runs are then prefixes of the longest.
            return solve_curve(optimizer_for(steps.max()), steps)
        return jax.lax.map(lambda steps: solve_curve(optimizer_for(steps), steps), steps)

    @eqx.filter_jit
    def tune_final_losses(
        self, widths: Any, steps: Any, tolerance: float = _LR_TOLERANCE
    ) -> tuple[Curve, Array]:
        """The final loss and the best peak lr of each run, for `widths` and `steps` that broadcast.

        Each search starts from the result of the previous run.
        """

        def tune_run(
            previous: Array, run: tuple[Array, Array]
        ) -> tuple[Array, tuple[Curve, Array]]:
            width, steps = run
            spec = self.make_example_spec().replace(problem=self.problem(width))
            limit = spec.compute_stable_lr()

            def compute_log_loss(log_fraction: Array) -> tuple[Array, Curve]:
                curve = self.solve_final_losses(width, steps[None], limit * jnp.exp(log_fraction))
                curve = jax.tree.map(lambda x: x[0], curve)
                return jnp.log(curve.test_loss), jax.lax.stop_gradient(curve)

            reference = jnp.log(spec.compute_reference_lr(jnp.maximum(steps, 1)) / limit)
            is_warm = jnp.isfinite(previous)
            start = reference + jnp.where(is_warm, previous, 0.0)
            initial_step = jnp.where(is_warm, _WARM_LOG_LR_STEP, _COLD_LOG_LR_STEP)
            best = minimize_from_start(compute_log_loss, start, initial_step, 0.0, tolerance)
            loss, curve = jnp.exp(best.value), best.auxiliary
            status = jnp.where(
                best.resolved | (curve.status != Status.OK), curve.status, Status.UNRESOLVED
            )
            offset = jax.lax.stop_gradient(best.point - reference)
            result = Curve(steps, loss, loss, curve.uncertainty, status)
            return offset, (result, limit * jnp.exp(best.point))

        widths, steps = jnp.broadcast_arrays(jnp.asarray(widths, float), jnp.asarray(steps, float))
        runs = widths.ravel(), steps.ravel()
        results = jax.lax.scan(tune_run, jnp.full((), jnp.nan, float), runs)[1]
        return jax.tree.map(lambda x: x.reshape(steps.shape), results)

    def _make_optimizer_factory(self, problem: LeastSquares, lr: Scalar | None) -> Any:
        """Return a function from steps to the optimizer, with the stable lr computed once."""
        if lr is not None:
            optimizer, rate = self.custom_optimizer, get_lr(self.custom_optimizer)
            return lambda steps: replace_lr(
                optimizer,
                replace_peak(rate, lr, steps) if callable(rate) else self._make_rate(lr, steps),
            )
        if self.custom_optimizer is not None:
            return lambda steps: (
                self.custom_optimizer(problem, steps)
                if callable(self.custom_optimizer)
                else self.custom_optimizer
            )
        sgd_spec = make_run_spec(problem, SGD(1.0, self.momentum), self.batch)
        lr = self.lr_share * sgd_spec.compute_stable_lr()
        if self.preset == "dana-constant":
            return lambda _: Dana.constant(lr, problem.width)
        if self.preset == "dana-decaying":
            return lambda _: Dana.decaying(lr, self.alpha)
        return lambda steps: SGD(self._make_rate(lr, steps), self.momentum)

    def _make_rate(self, peak: Scalar, steps: Scalar) -> Rate:
        if self.schedule == "cosine":
            return warmup_cosine(peak, 0, steps)
        return warmup_stable_decay(peak, 0, steps, steps) if self.schedule == "linear" else peak

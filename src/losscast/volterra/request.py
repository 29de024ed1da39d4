"""The inputs of a least-squares prediction, validated and converted to arrays."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.masking import replace_invalid_inputs
from .._core.steps import as_steps
from .._core.validation import (
    Check,
    Scalar,
    all_checks_pass,
    as_arrays,
    check_nonnegative,
    is_static_zero,
    is_traced,
    require_x64,
)
from ..optimizers.batch import Batch, make_batch
from ..optimizers.preconditioned import split_preconditioner
from ..optimizers.rates import Rate, has_untabulated_callable, tabulate_callables
from ..optimizers.rules import GradientFlow, Optimizer, as_optimizer
from ..optimizers.selection import describe_nonlinear_optimizer
from ..optimizers.standard_schedule import is_standard, standardize_rate
from ..problems.decomposition import AbstractInstance, Decomposed
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..problems.pair_modes import PairModes
from .custom_rules import depends_on_step, is_custom
from .flow import discretize_flow
from .moments import UpdateRule

MAX_STEPS = 1e30
MAX_EXACT_STEPS = 2**20


def get_theory_inputs(problem: Any) -> tuple[LeastSquares | Diagonalized, Scalar | None]:
    """Return the form of `problem` that the solver reads, and its ridge (None if zero)."""
    require_x64()
    if not isinstance(problem, LeastSquares | AbstractInstance):
        raise ValueError(
            f"`problem` must be a LeastSquares, one draw of it, or a Dataset, not {problem!r:.60}."
        )
    view = problem if isinstance(problem, LeastSquares) else problem.diagonalized
    return view, None if is_static_zero(problem.ridge) else problem.ridge


class Request(eqx.Module):
    """A run up to `last_step`. `table_length` is the length of tabulated callables, or 0."""

    problem: LeastSquares | Diagonalized
    ridge: Scalar | None
    optimizer: Optimizer | GradientFlow
    batch: Batch
    last_step: Float[Array, ""]
    table_length: int = eqx.field(static=True)

    @property
    def has_two_losses(self) -> bool:
        problem = self.problem
        test = problem.test if isinstance(problem, Diagonalized) else problem.test_covariance
        return test is not None or problem.samples is not None

    def checks(self) -> Iterator[Check]:
        yield from self.problem.checks()
        yield from self._iterate_run_checks()

    def _iterate_run_checks(self) -> Iterator[Check]:
        if self.ridge is not None:
            yield check_nonnegative(self.ridge, "ridge")
        in_range = (self.last_step >= 0) & (self.last_step <= MAX_STEPS)
        yield in_range, f"`steps` must be between 0 and {MAX_STEPS:.0e}."
        horizon = jax.lax.stop_gradient(self.last_step)
        yield from self.optimizer.checks(horizon)
        yield from self.batch.checks(horizon)

    def require_tabulated_steps(self) -> None:
        if self.table_length and MAX_EXACT_STEPS < self.last_step <= MAX_STEPS:
            raise ValueError(
                f"An arbitrary callable is stepped exactly, for at most {MAX_EXACT_STEPS:,} "
                "`steps`. If it is smooth between known steps, wrap it in "
                "lc.schedules.from_function(f, breakpoints)."
            )

    def standardize(self) -> "Request":
        """Convert built-in schedules to `StandardSchedule`, if the optimizer is built in.

        In an eager call so is a constant lr, since a schedule is likely to follow it. Under a
        transformation a constant keeps its own program, which is smaller and faster.
        """
        if isinstance(self.optimizer, GradientFlow) or is_custom(self.optimizer):
            return self
        is_eager = not is_traced(self)

        def convert_rate(path: Any, rate: Any) -> Any:
            is_converted = callable(rate) or (is_eager and path[-1].name == "lr")
            return standardize_rate(rate) if is_converted and is_standard(rate) else rate

        rates = self.optimizer, self.batch
        optimizer, batch = jax.tree.map_with_path(convert_rate, rates, is_leaf=callable)
        return Request(
            self.problem, self.ridge, optimizer, batch, self.last_step, self.table_length
        )

    def prepare_inputs(
        self,
    ) -> tuple[LeastSquares | Diagonalized, UpdateRule, Array, Bool[Array, ""]]:
        """Return the problem, the update rule, solver steps per user step, and a validity flag.

        Invalid inputs are replaced, so that loops terminate and cotangents stay finite.
        """
        # Masked separately, the problem stays unbatched when only the optimizer is vmapped.
        valid_problem, valid_run = (
            all_checks_pass(self.problem.checks()),
            all_checks_pass(self._iterate_run_checks()),
        )
        problem = replace_invalid_inputs(self.problem, valid_problem)
        ridge, optimizer, batch = replace_invalid_inputs(
            (self.ridge, self.optimizer, self.batch), valid_run
        )
        steps_per_unit = jnp.ones(())
        if isinstance(optimizer, GradientFlow):
            optimizer, batch = discretize_flow(optimizer, problem, ridge)
            steps_per_unit = 1 / jnp.asarray(optimizer.lr)
        optimizer, preconditioner = split_preconditioner(optimizer)
        update_rule = UpdateRule(optimizer, batch, ridge, problem.samples, preconditioner)
        return problem, update_rule, steps_per_unit, valid_problem & valid_run


def make_request(
    problem: Any,
    optimizer: Any,
    steps: Any,
    batch: Rate | None,
    batch_fraction: Rate | None,
    *,
    requires_linear: bool = True,
) -> Request:
    view, ridge = get_theory_inputs(problem)
    last_step = _get_last_step(as_steps(steps))
    if isinstance(optimizer, GradientFlow):
        optimizer = optimizer.prepared(batch, batch_fraction)
    else:
        optimizer = as_optimizer(optimizer)
        if requires_linear and not optimizer.linear:
            raise ValueError(describe_nonlinear_optimizer(optimizer))
    rates = optimizer, make_batch(batch, batch_fraction, finite_data=view.samples is not None)
    length = 0
    if has_untabulated_callable(rates) or (is_custom(optimizer) and depends_on_step(optimizer)):
        length, used_length = _get_table_sizes(last_step)
        rates = tabulate_callables(rates, length, used_length)
    return Request(*as_arrays((view, ridge, *rates)), last_step, length)


def is_noiseless(optimizer: Any, batch_fraction: Rate | None) -> bool:
    """Whether the gradient is known to have no noise, before any rate is traced."""
    is_flow = isinstance(optimizer, GradientFlow)
    rate, noiseless_value = (optimizer.temperature, 0) if is_flow else (batch_fraction, 1)
    is_number = not (rate is None or callable(rate) or is_traced(rate))
    return is_number and bool(np.all(np.asarray(rate) == noiseless_value))


def get_pair_modes(problem: Any, request: Request, rank: int | None) -> PairModes | None:
    """The pair modes of a decomposed `problem`, or None if the request does not need them."""
    has_noise = not is_noiseless(request.optimizer, request.batch.fraction)
    if not (has_noise and isinstance(problem, Decomposed)):
        return None
    return problem.add_pair_modes(rank).pair_modes


def round_up_step_count(steps: float) -> int:
    """Round `steps` up to a power of 4, so that few static sizes need compiling."""
    return 4 ** max(5, ((int(np.ceil(steps)) - 1).bit_length() + 1) // 2)


def _get_last_step(steps: Any) -> Any:
    """The largest step, or a negative one if there is any."""
    if is_traced(steps):
        return jnp.where(steps.min() < 0, steps.min(), steps.max())
    steps = np.asarray(steps)
    return np.asarray(steps.min() if steps.min() < 0 else steps.max())


def _get_table_sizes(last_step: Any) -> tuple[int, int]:
    if is_traced(last_step):
        return MAX_EXACT_STEPS, MAX_EXACT_STEPS
    last_step = min(last_step, MAX_EXACT_STEPS) if last_step > 1 else 1
    return round_up_step_count(last_step), int(np.ceil(last_step))

"""Validation of a mean-field prediction's arguments, and construction of its two processes."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._core.closures import convert_closure
from .._core.validation import (
    Check,
    Scalar,
    as_arrays,
    as_static_size,
    is_traced,
    require_key,
    require_x64,
)
from ..optimizers.batch import Batch
from ..optimizers.evaluation_point import average_to_evaluation_point
from ..optimizers.parts import OptimizerParts
from ..optimizers.rates import Rate, check_rate, tabulate_callables
from ..optimizers.rules import Optax, Optimizer, State, as_optimizer
from ..optimizers.schedules import Smooth
from ..problems.spectrum import Isotropic, Spectrum
from ..problems.teacher_student import TeacherStudent, make_teacher_student_batch
from .linear_weights import LinearWeights
from .masks import MAX_DRAWS, compute_mean_counts
from .plan import Plan, ProblemShape, StaticSizes, make_plan
from .sampled_weights import SampledWeights
from .samples import SampleProcess
from .weights import WeightProcess

if TYPE_CHECKING:
    from .solver import March


class Setup(eqx.Module):
    """Float leaves are traced. `dim` stays a Python int where weights are sampled."""

    problem: TeacherStudent
    optimizer_parts: OptimizerParts
    batch: Batch
    key: PRNGKeyArray
    plan: Plan = eqx.field(static=True)
    last_step: Int[Array, ""] | None = None
    """If given, loops end at this step instead of the plan's horizon, and have no derivative."""

    @property
    def horizon(self) -> Array | int:
        return self.plan.main.horizon if self.last_step is None else self.last_step

    def pad_to_capacity(self) -> "Setup":
        """Return a setup whose compiled code is shared by all horizons of the same capacity."""
        sizes = self.plan.main
        plan = self.plan.replace_sizes(horizon=sizes.capacity)
        return dataclasses.replace(self, plan=plan, last_step=np.asarray(sizes.horizon))

    def checks(self) -> Iterator[Check]:
        horizon = self.horizon
        yield from self.problem.checks()
        yield from self.optimizer_parts.checks(horizon)
        yield from self.batch.checks(horizon)
        if self.batch.size is not None:
            maximum, requirement = (
                MAX_DRAWS * self.problem.samples,
                f"at most {MAX_DRAWS} times `samples`",
            )
            yield from check_rate(
                self.batch.size, "batch", horizon, lambda x: x <= maximum, requirement
            )

    def get_mask_rates(self) -> Float[Array, " steps"]:
        return compute_mean_counts(
            self.batch, self.problem.samples, self.horizon, self.plan.main.capacity
        )

    def make_processes(
        self, sizes: StaticSizes, rates: Array, draw: Array | int = 0
    ) -> tuple[SampleProcess, WeightProcess]:
        """The two processes. Each `draw` has independent particles."""
        sample_key, weight_key = jax.random.split(jax.random.fold_in(self.key, draw))
        model = self.problem, self.optimizer_parts
        if sizes.pairs:
            weights = SampledWeights(*model, sizes.capacity, sizes.pairs, weight_key)
        else:
            weights = LinearWeights(*model, sizes.capacity, sizes.nodes)
        poisson, variance = self.batch.fraction is None, weights.get_teacher_variance()
        return SampleProcess(*model, variance, rates, poisson, sizes.particles, sample_key), weights


def as_setup(
    problem: TeacherStudent,
    optimizer: Any,
    horizon: int,
    batch: Rate | None,
    batch_fraction: Rate | None,
    solver: "March",
    key: PRNGKeyArray | None,
) -> Setup:
    require_x64()
    if not isinstance(problem, TeacherStudent):
        raise ValueError(f"`problem` must be a TeacherStudent, not {problem!r:.60}.")
    optimizer = as_optimizer(optimizer)
    optimizer_parts = OptimizerParts(optimizer)
    is_sampled = problem.regularizer is not None or not optimizer_parts.rule.linear
    dim = as_static_size(problem.spectrum.dim, "dim") if is_sampled else 0
    isotropic = isinstance(problem.spectrum, Isotropic)
    shape = ProblemShape(
        problem.hidden, dim, isotropic, optimizer_parts.thermal, problem.is_quadratic
    )
    plan = make_plan(solver, shape, horizon)

    rates = optimizer, make_teacher_student_batch(batch, batch_fraction)
    # Tabulating a callable exposes the tracers that it closes over to the derivative rules.
    rates = jax.tree.map(
        lambda x: x.__call__ if isinstance(x, Smooth) else x, rates, is_leaf=callable
    )
    optimizer, batches = as_arrays(
        tabulate_callables(rates, plan.main.capacity + 1, max(horizon, 1))
    )
    shape = problem.weight_shape() if is_sampled else ()
    optimizer = average_to_evaluation_point(optimizer, shape, horizon)
    arrays = as_arrays(problem)
    if is_sampled:
        optimizer = jax.tree.map(
            lambda x: (
                _convert_optax_closure(x, problem.weight_shape()) if isinstance(x, Optax) else x
            ),
            optimizer,
            is_leaf=lambda x: isinstance(x, Optax),
        )
        if not isinstance(problem.spectrum, Spectrum):
            arrays = eqx.tree_at(lambda problem: problem.spectrum.dim, arrays, dim)
    return Setup(arrays, OptimizerParts(optimizer), batches, _as_key(key), plan)


def _as_key(key: Any) -> PRNGKeyArray:
    if key is None:
        return jax.random.key(0)
    require_key(key)
    return key


class _ClosureConvertedOptax(Optimizer):
    """An Optax optimizer whose rates are traced, with those as its leaves."""

    init_fn: Any
    change_fn: Any

    def init(self, weights: Array) -> State:
        return self.init_fn(weights)

    def change(self, state: State, gradient: Array, step: Any) -> State:
        return self.change_fn(state, gradient)

    @property
    def linear(self) -> bool:
        return False

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        yield from ()


def _convert_optax_closure(optax: Optax, shape: tuple[int, ...]) -> Optimizer:
    weights = jnp.zeros(shape)
    init_fn, state = convert_closure(lambda weights: optax.init(weights), weights)
    change_fn, _ = convert_closure(
        lambda state, gradient: optax.change(state, gradient, 0), state, weights
    )
    return _ClosureConvertedOptax(init_fn, change_fn) if is_traced((init_fn, change_fn)) else optax

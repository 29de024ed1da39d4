"""`predict`, and the dispatch from a problem's type to its solver."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from jaxtyping import PRNGKeyArray

from ._core.curve import Curve
from ._core.solver import AbstractSolver, RunSpec
from ._core.validation import raise_on_failed_check, require_flags, require_key
from .dmft.solver import March
from .nonlinear.solver import MomentClosure
from .optimizers.rates import Rate
from .optimizers.rules import as_optimizer
from .volterra.solver import Volterra


class _ModelSolver(AbstractSolver):
    """An adapter for any object with a `predict(optimizer, steps)` method, such as a `CurveFit`."""

    has_batch: ClassVar[bool] = False
    search_suggestion: ClassVar[str] = (
        " A fit's logs may not support this run: its `predict` reports the supported range."
    )

    @classmethod
    def supports(cls, problem: Any, optimizer: Any) -> bool:
        return callable(getattr(problem, "predict", None))

    @classmethod
    def from_argument(cls, solver: Any) -> Self:
        return cls()

    def validate(self, spec: RunSpec, steps: Any, *, throw: bool) -> None:
        is_default = spec.batch is None or (isinstance(spec.batch, int) and spec.batch == 1)
        if not is_default or spec.batch_fraction is not None:
            raise ValueError("A fitted model supports only the `batch` of its logs: omit `batch`.")
        optimizer = as_optimizer(spec.optimizer)
        if throw:
            raise_on_failed_check(optimizer.checks(steps.max()))

    def solve(self, spec: RunSpec, steps: Any, *, throw: bool) -> Curve:
        return spec.problem.predict(spec.optimizer, steps)


# The first solver that supports a problem is used.
_THEORY_SOLVERS = (March, MomentClosure, Volterra)


def make_run_spec(
    problem: Any,
    optimizer: Any,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    solver_types: Sequence[type[AbstractSolver]] = (_ModelSolver, *_THEORY_SOLVERS),
) -> RunSpec:
    solver_type = next((x for x in solver_types if x.supports(problem, optimizer)), None)
    if solver_type is None:
        raise ValueError(
            "`problem` must be a LeastSquares, one draw of it, a Dataset or a TeacherStudent, "
            f"not {problem!r:.60}."
        )
    return RunSpec(
        problem, optimizer, batch, batch_fraction, solver_type.from_argument(solver), key
    )


def predict(
    problem: Any,
    optimizer: Any,
    steps: Any,
    *,
    batch: Rate | None = None,
    batch_fraction: Rate | None = None,
    solver: Any = None,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> Curve:
    """Compute the expected loss after `steps` updates, without training.

    Arguments:
        problem: a `LeastSquares`, one draw of it, a `Dataset` or a `TeacherStudent`.
        optimizer: such as `SGD(lr)`. Every rate is a number or a schedule.
        steps: a number or an array, in any order. The curve's fields take its shape.
        batch: the samples in an update, fresh or drawn with replacement. By default 1.
        batch_fraction: the probability that an update includes each training sample, instead of
            `batch`. 1 is gradient descent.
        solver: sets the tolerance and the size limits, such as `Volterra(rtol=1e-6)`.
        key: seeds a solver that samples.
        throw: whether invalid input or an exceeded size limit raises ValueError. Otherwise, and
            under a JAX transformation, those steps are NaN and their `status` gives the cause.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> curve = lc.predict(problem, lc.SGD(lr=0.15), [100, 1e8])
    >>> [f"{loss:.3e}" for loss in curve.test_loss]
    ['1.401e-02', '2.723e-04']
    """
    require_flags(throw=throw)
    if key is not None:
        require_key(key)
    spec = make_run_spec(problem, optimizer, batch, batch_fraction, solver, key, _THEORY_SOLVERS)
    return spec.solve(steps, throw=throw)

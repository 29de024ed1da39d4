"""The solver object for dynamical mean-field theory."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import equinox as eqx

from .._core.solver import AbstractSolver, RunSpec
from .._core.validation import MAX_MAGNITUDE, Scalar, as_static_size, is_traced, require_flags
from ..optimizers.parts import OptimizerParts
from ..optimizers.rules import Optimizer
from ..problems.teacher_student import TeacherStudent
from ..problems.teacher_student_curve import TeacherStudentCurve
from .curve import make_validated_setup, predict_curve


class March(AbstractSolver):
    """The settings of the dynamical mean-field solver. The error is about 1 / sqrt(particles).

    Arguments:
        particles: the Monte Carlo sample size for the training samples, and for sampled weights.
            Rounded up to a power of 2. By default 32,768, and 8,192 or more for long runs.
        pilots: smaller, independent marches, whose variance gives the uncertainties. By default
            8, or 4 for long runs. With 0, the uncertainties are inf, and the status does not
            depend on the sampling error.
        responses: whether to measure the response kernels, at about twice the cost. By default,
            only if `hidden * steps` is under 256.
        nodes: the size of the quadrature rule for the gradient noise's spectrum.
        horizon: the last step to solve. It is needed only if `steps` is traced.
        memory: the memory limit of a march, in bytes. By default, the device's memory.
        progress: whether to show a progress bar.

    >>> problem = lc.TeacherStudent(lc.isotropic(1000), samples=3000, loss="logistic", ridge=1 / 3)
    >>> quick = lc.dmft.March(particles=4096, pilots=0, responses=False)
    >>> curve = lc.predict(problem, lc.SGD(lr=0.12), 100, batch_fraction=0.2, solver=quick)
    >>> curve.cosine.round(2).item()
    0.85
    """

    is_closure: ClassVar[bool] = True
    observables: ClassVar[tuple[str, ...]] = ("test_loss", "train_loss", "cosine", "test_error")
    search_suggestion: ClassVar[str] = (
        " Mean-field theory may not support this batch and spectrum at any lr: compare settings "
        "with lc.simulate."
    )

    particles: int | None = eqx.field(static=True)
    pilots: int | None = eqx.field(static=True)
    responses: bool | None = eqx.field(static=True)
    nodes: int = eqx.field(static=True)
    horizon: int | None = eqx.field(static=True)
    memory: int | None = eqx.field(static=True)
    progress: bool = eqx.field(static=True)

    def __init__(
        self,
        particles: int | None = None,
        *,
        pilots: int | None = None,
        responses: bool | None = None,
        nodes: int = 12,
        horizon: int | None = None,
        memory: float | None = None,
        progress: bool = False,
    ) -> None:
        require_flags(progress=progress, responses=False if responses is None else responses)
        self.particles = particles if particles is None else as_static_size(particles, "particles")
        self.pilots = (
            pilots if pilots is None else as_static_size(pilots, "pilots", minimum=0, maximum=1024)
        )
        self.responses = responses
        self.nodes = as_static_size(nodes, "nodes", maximum=256)
        self.horizon = horizon if horizon is None else as_static_size(horizon, "horizon")
        self.memory = memory if memory is None else as_static_size(memory, "memory")
        self.progress = progress

    @classmethod
    def supports(cls, problem: Any, optimizer: Any) -> bool:
        return isinstance(problem, TeacherStudent)

    @classmethod
    def from_argument(cls, solver: Any) -> Self:
        if not isinstance(solver, cls | None):
            raise ValueError(
                f"A TeacherStudent's `solver` must be lc.dmft.March, not {solver!r:.60}."
            )
        return cls() if solver is None else solver

    def validate(self, spec: RunSpec, steps: Any, *, throw: bool) -> None:
        make_validated_setup(spec, self, steps, throw=throw)

    def solve(self, spec: RunSpec, steps: Any, *, throw: bool) -> TeacherStudentCurve:
        return predict_curve(spec, self, steps, throw=throw)

    @property
    def search_tolerance(self) -> float:
        """The relative sampling error of the particles."""
        return 2e-3

    @property
    def max_steps(self) -> int | None:
        return self.horizon

    def fill_default_batch(self, spec: RunSpec) -> RunSpec:
        return spec.replace(batch_fraction=1)

    def disable_diagnostics(self, horizon: Scalar | None) -> Self:
        last_step = self.horizon
        if last_step is None and horizon is not None and not is_traced(horizon):
            # A horizon out of range is reported with the study's other checks.
            last_step = math.ceil(horizon) if 1 <= horizon <= MAX_MAGNITUDE else 1
        return dataclasses.replace(self, horizon=last_step, pilots=0, responses=False)

    def is_parameter(self, spec: RunSpec, path: list[str]) -> bool:
        if path != ["spectrum", "dim"]:
            return True
        # Otherwise the weights are sampled, and `dim` is the size of their array.
        is_linear = (
            isinstance(spec.optimizer, Optimizer) and OptimizerParts(spec.optimizer).rule.linear
        )
        return is_linear and spec.problem.regularizer is None

"""The solver object for least squares."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
from jaxtyping import Array

from .._core.curve import Curve
from .._core.solver import AbstractSolver, RunSpec
from .._core.validation import (
    Scalar,
    as_static_size,
    is_traced,
    raise_on_failed_check,
    require_scalar,
)
from ..optimizers.rules import GradientFlow
from ..problems.decomposition import AbstractInstance, decompose
from ..problems.least_squares import LeastSquares
from ..problems.pair_modes import MAX_RANK
from .request import is_noiseless, make_request
from .stability import max_stable_lr
from .stages import solve_request

# The panel counts with which a whole study is retried.
_STUDY_PANELS = (96, 288)
# Finite differences of curves need more panels than a loss does.
_FINE_PANELS = 40


class Volterra(AbstractSolver):
    """The solver for least squares.

    Arguments:
        rtol: the relative error that a loss with status OK stays within, from 1e-7 to 0.1.
        panels: subintervals of the spectrum, of 10 nodes each. Fast oscillation needs more.
        segments: the maximum number of segments, each a collocation block or `run` exact steps.
        run: the exact steps in one segment.
        rank: the vectors over the training rows that carry a `Dataset`'s or a draw's gradient
            noise, from 2 to 128. An eager call doubles it while its error exceeds `100 * rtol`.

    A size left as None starts at a default, and an eager call increases it as needed. Under `jit`
    or `vmap` sizes are static, so the status is UNRESOLVED if they are too small.

    >>> problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    >>> solver = lc.Volterra(rtol=1e-6)
    >>> lc.predict(problem, lc.SGD(0.1), 100, solver=solver).uncertainty.item() < 1e-6 * 0.83**100
    True
    """

    has_stable_lr: ClassVar[bool] = True
    compiles_in_stages: ClassVar[bool] = True
    larger_example: ClassVar[str] = "lc.Volterra(panels=600)"

    rtol: Scalar = 1e-4
    panels: int | None = eqx.field(default=None, static=True, kw_only=True)
    segments: int | None = eqx.field(default=None, static=True, kw_only=True)
    run: int | None = eqx.field(default=None, static=True, kw_only=True)
    rank: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __check_init__(self) -> None:
        require_scalar(self.rtol, "rtol")
        if not is_traced(self.rtol) and not 1e-7 <= self.rtol <= 0.1:
            raise ValueError(f"`rtol` must be between 1e-7 and 0.1; got {self.rtol}.")
        limits = {"panels": (6, 4096), "segments": (1, 2**16), "run": (16, 2**12)}
        limits["rank"] = (2, MAX_RANK)
        for name, (minimum, maximum) in limits.items():
            size = getattr(self, name)
            if size is not None and not minimum <= as_static_size(size, name) <= maximum:
                raise ValueError(f"`{name}` must be between {minimum} and {maximum}; got {size}.")

    @classmethod
    def supports(cls, problem: Any, optimizer: Any) -> bool:
        return isinstance(problem, LeastSquares | AbstractInstance)

    @classmethod
    def from_argument(cls, solver: Any) -> Self:
        if not isinstance(solver, cls | None):
            raise ValueError(
                f"`solver` must be an lc.Volterra for least squares, not {solver!r:.60}."
            )
        return cls() if solver is None else solver

    def validate(self, spec: RunSpec, steps: Any, *, throw: bool) -> None:
        request = make_request(spec.problem, spec.optimizer, steps, spec.batch, spec.batch_fraction)
        if throw:
            raise_on_failed_check(request.checks())

    def solve(self, spec: RunSpec, steps: Any, *, throw: bool) -> Curve:
        problem = decompose(spec.problem)
        request = make_request(problem, spec.optimizer, steps, spec.batch, spec.batch_fraction)
        return solve_request(
            problem, request, steps, self, throw=throw, retry_enabled=spec.retry_enabled
        )

    @property
    def search_tolerance(self) -> Scalar:
        return self.rtol

    def fill_default_batch(self, spec: RunSpec) -> RunSpec:
        return spec if isinstance(spec.optimizer, GradientFlow) else spec.replace(batch=1)

    def precompute(self, spec: RunSpec, *, varies_noise: bool) -> RunSpec:
        if not isinstance(spec.problem, AbstractInstance):
            return spec
        problem = spec.problem.decompose()
        if not varies_noise and is_noiseless(spec.optimizer, spec.batch_fraction):
            problem = dataclasses.replace(problem, is_noiseless=True)
        return spec.replace(problem=problem.add_pair_modes(self.rank))

    def refine(self, previous: Any) -> Self | None:
        larger = [panels for panels in _STUDY_PANELS if panels > (previous.panels or 0)]
        if self.panels is not None or not larger:
            return None
        return dataclasses.replace(self, panels=larger[0], segments=self.segments or 16 * larger[0])

    def refine_for_differences(self) -> Self:
        return dataclasses.replace(self, panels=self.panels or _FINE_PANELS)

    def compute_stable_lr(self, spec: RunSpec, step: Scalar) -> Array:
        batches = {"batch": spec.batch, "batch_fraction": spec.batch_fraction}
        return max_stable_lr(spec.problem, optimizer=spec.optimizer, step=step, **batches)

    def is_parameter(self, spec: RunSpec, path: list[str]) -> bool:
        if isinstance(spec.problem, AbstractInstance):
            # The other leaves are data.
            return path == ["ridge"]
        # `dim` is the size of a test covariance that is an array.
        return not (path == ["spectrum", "dim"] and eqx.is_array(spec.problem.test_covariance))

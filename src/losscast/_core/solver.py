"""`RunSpec`, which specifies one training run, and the interface of every solver."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array

from .curve import Curve
from .printing import ReprMixin
from .steps import as_steps
from .validation import Check, Scalar, raise_on_failed_check, require_flags, require_key
from .vanishing_gradient import flag_vanishing_gradient


class AbstractSolver(ReprMixin):
    """A theory with its tolerance and static sizes. Studies and sweeps use only this interface."""

    # The fields of its curves that `sensitivities` can differentiate.
    observables: ClassVar[tuple[str, ...]] = ("test_loss", "train_loss")
    # Whether `compute_stable_lr` is implemented.
    has_stable_lr: ClassVar[bool] = False
    # Whether a large lr diverges. If not, `compute_stable_lr` is only an upper bound for searches,
    # and studies tune the lr instead of taking a fraction of that bound.
    can_diverge: ClassVar[bool] = True
    # Whether `uncertainty` includes the error of the equations, so that a step may be UNSUPPORTED.
    is_closure: ClassVar[bool] = False
    # Whether the problem has a batch and a size, so that a budget may be in samples or flops.
    has_batch: ClassVar[bool] = True
    # Whether an eager gradient reuses compiled code, so that a search can loop in Python.
    compiles_in_stages: ClassVar[bool] = False
    # The suffix of the error message of a search that found no finite loss.
    search_suggestion: ClassVar[str] = ""
    # A solver with larger static sizes, for the error message of an unresolved study.
    larger_example: ClassVar[str] = ""

    @classmethod
    @abc.abstractmethod
    def supports(cls, problem: Any, optimizer: Any) -> bool:
        """Return whether this solver applies to `problem`."""

    @classmethod
    @abc.abstractmethod
    def from_argument(cls, solver: Any) -> Self:
        """Return `solver`, or the default for None. Raise ValueError for any other type."""

    @abc.abstractmethod
    def validate(self, spec: "RunSpec", steps: Any, *, throw: bool) -> None:
        """Raise the errors of `solve` before compilation. Values are checked only if `throw`."""

    @abc.abstractmethod
    def solve(self, spec: "RunSpec", steps: Any, *, throw: bool) -> Curve: ...

    @property
    def search_tolerance(self) -> Scalar:
        """The smallest relative change of the loss that a search can resolve."""
        return 1e-4

    @property
    def max_steps(self) -> int | None:
        """The last step that compiled code reaches, if that is a static size."""
        return None

    def fill_default_batch(self, spec: "RunSpec") -> "RunSpec":
        """Return `spec` with the default batch set explicitly, so that a study can vary it."""
        return spec

    def disable_diagnostics(self, horizon: Scalar | None) -> Self:
        """Return a solver that computes only the losses. `horizon` permits traced `steps`."""
        return self

    def precompute(self, spec: "RunSpec", *, varies_noise: bool) -> "RunSpec":
        """Return `spec` with its data-dependent arrays, so that a search computes them once.

        `varies_noise` is whether the search varies `batch_fraction` or a flow's temperature.
        """
        return spec

    def refine(self, previous: "AbstractSolver") -> Self | None:
        """Return a solver with larger static sizes than `previous` after UNRESOLVED, or None.

        `self` is the user's solver, whose explicit sizes are kept.
        """
        return None

    def refine_for_differences(self) -> Self:
        """Return a solver whose curves are accurate enough for finite differences."""
        return self

    def compute_stable_lr(self, spec: "RunSpec", step: Scalar) -> Array:
        """Return the largest stable lr, with the other rates evaluated at `step`."""
        raise NotImplementedError(f"{type(self).__name__} has no stable lr.")

    def is_parameter(self, spec: "RunSpec", path: list[str]) -> bool:
        """Return whether the loss is differentiable in the leaf of `spec.problem` at `path`."""
        return True


class RunSpec(eqx.Module):
    """The arguments of `predict` except `steps`. `make_run_spec` chooses the solver."""

    problem: Any
    optimizer: Any
    batch: Any
    batch_fraction: Any
    solver: AbstractSolver
    key: Any
    # Whether an eager call raises its static sizes after an UNRESOLVED result.
    retry_enabled: bool = eqx.field(default=True, static=True)

    def replace(self, **fields: Any) -> "RunSpec":
        return dataclasses.replace(self, **fields)

    def solve(self, steps: Any, *, throw: bool = False) -> Curve:
        return flag_vanishing_gradient(self.solver.solve(self, steps, throw=throw))

    def validate(self, steps: Any, checks: Iterable[Check] = (), *, throw: bool) -> None:
        """Raise for a study's `checks`, then raise the errors of `solve`, before compilation."""
        require_flags(throw=throw)
        if throw:
            raise_on_failed_check(checks)
        steps = as_steps(steps)
        if self.key is not None:
            require_key(self.key)
        self.solver.validate(self, steps, throw=throw)

    def fill_default_batch(self) -> "RunSpec":
        is_given = self.batch is not None or self.batch_fraction is not None
        return self if is_given else self.solver.fill_default_batch(self)

    def disable_diagnostics(self, horizon: Scalar | None = None) -> "RunSpec":
        return self.replace(solver=self.solver.disable_diagnostics(horizon))

    def precompute(self, *, varies_noise: bool = False) -> "RunSpec":
        return self.solver.precompute(self, varies_noise=varies_noise)

    def compute_stable_lr(self, step: Scalar = 1e12) -> Array:
        # Evaluated here, a callable needs no table of its own in each evaluation of a search.
        rates = {name: getattr(self, name) for name in ("optimizer", "batch", "batch_fraction")}
        rates = jax.tree.map(lambda x: x(step) if callable(x) else x, rates, is_leaf=callable)
        return self.solver.compute_stable_lr(self.replace(**rates), step)

    def compute_reference_lr(self, steps: Scalar) -> Array:
        """Return an lr of which a quarter is a reasonable default for a run of `steps`."""
        limit = self.compute_stable_lr()
        # Normalized updates of random sign move a weight by lr * sqrt(steps).
        return limit if self.solver.can_diverge else limit / steps**0.5

"""Problems with a fixed Hessian, and the arrays that solvers derive from them.

A `Dataset` or an `Instance` stores only its inputs, so `eqx.tree_at` and derivatives reach every
result. Arrays derived from concrete inputs are cached for the lifetime of those inputs.
"""

import abc
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
from jaxtyping import Array, Float

from .._core.printing import ReprMixin
from .._core.validation import Scalar
from .diagonal import Diagonalized
from .pair_modes import (
    PairModes,
    compute_gaussian_pair_modes,
    compute_pair_modes,
    get_default_rank,
    get_max_rank,
)

_cache: dict[Hashable, tuple[Any, list[weakref.ref]]] = {}


class Decomposition(eqx.Module):
    """`basis` has the Hessian's eigenvectors as columns, and `diagonalized` is in that basis.

    `coordinates` are the training rows in that basis, or None for `x @ basis`.
    """

    diagonalized: Diagonalized
    basis: Float[Array, "weights modes"]
    coordinates: Float[Array, "rows modes"] | None = None


class AbstractInstance(ReprMixin):
    """One least-squares problem with a fixed Hessian. `x` and `y` are None for one pass."""

    x: eqx.AbstractVar[Any]
    y: eqx.AbstractVar[Any]
    ridge: eqx.AbstractVar[Scalar]

    @abc.abstractmethod
    def _decompose(self) -> Decomposition:
        """Diagonalize the problem, without reading `ridge`."""

    @property
    def diagonalized(self) -> Diagonalized:
        return self.decompose().diagonalized

    @property
    def basis(self) -> Float[Array, "weights modes"]:
        return self.decompose().basis

    def decompose(self) -> "Decomposed":
        """Return this problem with its eigendecomposition, to pass into compiled code."""
        source = self.replace_ridge(0)
        fields = {"source": source, "ridge": self.ridge}
        return Decomposed(**fields, decomposition=_memoize(source._decompose, source, None))

    def replace_ridge(self, ridge: Scalar) -> Self:
        return eqx.tree_at(lambda problem: problem.ridge, self, ridge)


class Decomposed(AbstractInstance):
    """An internal snapshot of `source` with its derived arrays. Only `ridge` may change.

    `is_noiseless` records that every update is on the full batch, before the rates are traced.
    """

    source: AbstractInstance
    ridge: Scalar
    decomposition: Decomposition
    pair_modes: PairModes | None = None
    is_noiseless: bool = eqx.field(default=False, static=True)

    @property
    def x(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The training inputs that a simulator multiplies by the weights."""
        is_kernel = getattr(self.source, "kernel", False)
        return self.decomposition.coordinates if is_kernel else self.source.x

    @property
    def y(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return None if self.source.y is None else self.source.y.reshape(len(self.x), -1)

    @property
    def diagonalized(self) -> Diagonalized:
        return self.decomposition.diagonalized

    @property
    def basis(self) -> Float[Array, "weights modes"]:
        return self.decomposition.basis

    def _decompose(self) -> Decomposition:
        return self.decomposition

    def decompose(self) -> "Decomposed":
        return self

    def add_pair_modes(self, rank: int | None) -> "Decomposed":
        """Add the modes of the gradient noise, at `rank` or at the default for the data's shape.

        One pass needs them only for a shifted test loss, which reads the covariance of two modes.
        """
        is_needed = self.x is not None or self.diagonalized.test is not None
        if self.is_noiseless or not is_needed or (self.pair_modes is not None and rank is None):
            return self
        if self.x is None:
            modes = _memoize(lambda: compute_gaussian_pair_modes(self.diagonalized), self.source, 1)
            return dataclasses.replace(self, pair_modes=modes)
        row_count, mode_count = len(self.x), self.basis.shape[1]
        rank = rank or get_default_rank(row_count, mode_count)
        rank = min(rank, get_max_rank(row_count, mode_count))
        if self.pair_modes is not None and self.pair_modes.rank == rank:
            return self

        def compute_modes() -> PairModes:
            coordinates = self.decomposition.coordinates
            coordinates = self.x @ self.basis if coordinates is None else coordinates
            return compute_pair_modes(self.diagonalized, coordinates, self.y, rank)

        return dataclasses.replace(self, pair_modes=_memoize(compute_modes, self.source, rank))


def decompose(problem: Any) -> Any:
    """Return an instance with its eigendecomposition, and any other `problem` unchanged."""
    return problem.decompose() if isinstance(problem, AbstractInstance) else problem


def _memoize[Result](compute: Callable[[], Result], inputs: Any, variant: Hashable) -> Result:
    """Return `compute()`, cached on the identity of the arrays in `inputs` if all are immutable.

    The result must not refer to those arrays, or the entry would keep them alive.
    """
    leaves, structure = jax.tree.flatten(inputs)
    arrays = [leaf for leaf in leaves if not isinstance(leaf, int | float)]
    if not all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in arrays):
        return compute()
    identities = (("id", id(x)) if isinstance(x, jax.Array) else x for x in leaves)
    key = (structure, variant, *identities)
    if (entry := _cache.get(key)) is None:
        # Under the caller's `jit`, concrete inputs are still decomposed once, while tracing.
        with jax.core.eval_context():
            result = compute()
        evict = functools.partial(_cache.pop, key)
        entry = _cache[key] = result, [weakref.ref(array, evict) for array in arrays]
    return entry[0]

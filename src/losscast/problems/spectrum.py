"""The inputs' covariance and the target, in the covariance's eigenbasis."""

import abc
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.masking import clip_negative_rounding
from .._core.printing import ReprMixin
from .._core.validation import (
    MAX_MAGNITUDE,
    Check,
    Scalar,
    as_real_array,
    as_static_size,
    check_at_least_one,
    check_magnitude,
    require_scalar,
)
from .._core.xarray_export import Variables, XarrayMixin, assign_dimensions

# Negative eigenvalues within this fraction of the largest are treated as rounding errors of 0.
EIGENVALUE_RTOL = 1e-12
MAX_MATERIALIZED_DIM = 10**8


class AbstractSpectrum(XarrayMixin, ReprMixin):
    """Every spectrum has a `dim`, `eigenvalues` and a `target`."""

    dim: eqx.AbstractVar[Scalar]
    eigenvalues: eqx.AbstractVar[Float[Array, " dim"]]
    target: eqx.AbstractVar[Float[Array, " dim"]]

    @abc.abstractmethod
    def checks(self) -> Iterator[Check]: ...

    def listed(self, key: PRNGKeyArray | None = None) -> "Spectrum":
        """Materialize every eigenvalue. With `key`, a random target is drawn."""
        return Spectrum(self.eigenvalues, self.target)

    def sample_eigenvalues(self) -> Float[Array, " some"]:
        """Sample the eigenvalues' full range, even if `dim` is traced or too large to allocate."""
        return self.listed().eigenvalues

    def rank(self) -> Scalar:
        """Return the number of nonzero eigenvalues."""
        return self.dim

    def effective_dim(self) -> Scalar:
        """Return an approximate upper bound on the trace divided by the largest eigenvalue."""
        return self.dim

    def _get_variables(self) -> Variables:
        eigenvalues = self.eigenvalues
        modes = {"mode": np.arange(1, eigenvalues.shape[-1] + 1), "eigenvalue": eigenvalues}
        return assign_dimensions("mode", modes | {"target": self.target})


class Spectrum(AbstractSpectrum):
    """The covariance's eigenvalues, and the target weights w* in that basis. Never rescaled.

    >>> lc.Spectrum([1.0, 0.5], [1.0, 2.0]).dim
    2
    """

    eigenvalues: Float[Array, " dim"]
    target: Float[Array, " dim"]

    def __init__(self, eigenvalues: Any, target: Any) -> None:
        self.eigenvalues = as_real_array(eigenvalues, "eigenvalues")
        self.target = as_real_array(target, "target")
        if self.eigenvalues.ndim != 1 or self.eigenvalues.size == 0:
            raise ValueError(
                "`eigenvalues` must be a list of at least one number, "
                f"but has shape {self.eigenvalues.shape}."
            )
        if self.target.shape != self.eigenvalues.shape:
            raise ValueError(
                f"`target` needs one entry for each of the {self.eigenvalues.size} eigenvalues, "
                f"but has shape {self.target.shape}."
            )

    @property
    def dim(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.eigenvalues.shape[-1]

    def rank(self) -> Scalar:
        return jnp.sum(self.eigenvalues > 0)

    def checks(self) -> Iterator[Check]:
        yield check_magnitude(self.eigenvalues, "eigenvalues")
        yield check_magnitude(self.target, "target")
        max_eigenvalue = self.eigenvalues.max()
        yield (
            self.eigenvalues >= -EIGENVALUE_RTOL * max_eigenvalue,
            "`eigenvalues` must not be negative.",
        )
        yield (
            max_eigenvalue >= 1 / MAX_MAGNITUDE,
            f"`eigenvalues` must include a positive one, {1 / MAX_MAGNITUDE:g} or more.",
        )

    def listed(self, key: PRNGKeyArray | None = None) -> "Spectrum":
        return Spectrum(clip_negative_rounding(self.eigenvalues), self.target)


class PowerLaw(AbstractSpectrum):
    """See `power_law`."""

    _factory_name = "power_law"

    alpha: Scalar
    beta: Scalar
    dim: Scalar

    @property
    def eigenvalues(self) -> Float[Array, " dim"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _make_ranks(self.dim) ** (-2.0 * self.alpha)

    @property
    def target(self) -> Float[Array, " dim"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _make_ranks(self.dim) ** (-1.0 * self.beta)

    def sample_eigenvalues(self) -> Float[Array, " some"]:
        ranks = jnp.floor(jnp.minimum(self.dim, 1e12) ** jnp.linspace(0, 1, 64))
        return ranks ** (-2.0 * self.alpha)

    def effective_dim(self) -> Scalar:
        return abs(self.dim) ** ((1.0 - 2 * self.alpha) * (self.alpha < 0.5))

    def checks(self) -> Iterator[Check]:
        yield (self.alpha >= 0) & (self.alpha <= 20), "`alpha` must be between 0 and 20."
        yield abs(self.beta) <= 20, "`beta` must be between -20 and 20."
        in_range = (self.dim >= 1) & ((self.dim <= MAX_MAGNITUDE) | (self.dim == math.inf))
        yield in_range, f"`dim` must be between 1 and {MAX_MAGNITUDE:g}, or inf."
        yield (
            (self.dim < math.inf) | ((self.alpha > 0.5) & (self.alpha + self.beta > 0.5)),
            "`dim` can be inf only if alpha > 1/2 and alpha + beta > 1/2: otherwise the inputs or "
            "the labels have infinite variance. Give a finite `dim`.",
        )


class Isotropic(AbstractSpectrum):
    """See `isotropic`."""

    _factory_name = "isotropic"

    dim: Scalar

    @property
    def eigenvalues(self) -> Float[Array, " dim"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return jnp.ones_like(_make_ranks(self.dim))

    @property
    def target(self) -> Float[Array, " dim"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The standard deviation of each entry, which suffices for least-squares theory."""
        return self.eigenvalues / jnp.sqrt(self.dim)

    def sample_eigenvalues(self) -> Float[Array, " some"]:
        return jnp.ones(1)

    def checks(self) -> Iterator[Check]:
        yield check_at_least_one(self.dim, "dim")

    def listed(self, key: PRNGKeyArray | None = None) -> Spectrum:
        scale = self.target
        normals = 1.0 if key is None else jax.random.normal(key, scale.shape)
        return Spectrum(self.eigenvalues, scale * normals)


def power_law(alpha: Scalar, beta: Scalar, dim: Scalar) -> PowerLaw:
    """Eigenvalues j^(-2 alpha) and target j^(-beta), for j = 1 to `dim` (arXiv:2405.15074).

    Theory never materializes them, so `dim` can be very large, traced, or inf if the sums converge.

    >>> lc.power_law(alpha=0.5, beta=1.0, dim=2).eigenvalues.tolist()
    [1.0, 0.5]
    """
    for name, value in {"alpha": alpha, "beta": beta, "dim": dim}.items():
        require_scalar(value, name)
    return PowerLaw(alpha=alpha, beta=beta, dim=dim)  # pyright: ignore[reportCallIssue]


def isotropic(dim: Scalar) -> Isotropic:
    """Eigenvalues 1, and a random target with independent N(0, 1/dim) entries.

    >>> lc.isotropic(2).eigenvalues.tolist()
    [1.0, 1.0]
    """
    require_scalar(dim, "dim")
    return Isotropic(dim=dim)  # pyright: ignore[reportCallIssue]


def require_spectrum(spectrum: Any) -> None:
    if not isinstance(spectrum, AbstractSpectrum):
        raise ValueError(
            "`spectrum` must come from lc.power_law, lc.isotropic or lc.Spectrum, "
            f"not {spectrum!r:.60}."
        )


def _make_ranks(dim: Scalar) -> Float[Array, " dim"]:
    size = as_static_size(dim, "dim")
    if size > MAX_MATERIALIZED_DIM:
        raise ValueError(
            f"`dim` must be at most {MAX_MATERIALIZED_DIM:.0e} to store the eigenvalues."
        )
    return jnp.arange(1.0, size + 1)

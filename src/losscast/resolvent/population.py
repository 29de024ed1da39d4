"""A `LeastSquares` problem as weighted eigenvalues, and sums of its resolvent over them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._core.validation import Scalar
from ..problems.least_squares import LeastSquares, compute_test_eigenvalues
from ..problems.spectrum import Isotropic, PowerLaw
from .compression import Compressed, compress

# Above this many (eigenvalue, ridge) pairs, sums are chunked to bound the memory.
_CHUNK_ENTRIES = 2**21


class Population(eqx.Module):
    """Eigenvalues in units of `scale`, the largest one. Every weight includes the counts.

    `power` is eigenvalue * target**2. `test_trace` and `test_power` are `trace` and `power` with
    the test covariance's diagonal in place of the eigenvalues. `test_matrix` holds the rest of a
    full test covariance, between the target's entries. `error` is relative, from compression.
    """

    eigenvalues: Float[Array, " dim"]
    counts: Float[Array, " dim"]
    power: Float[Array, " dim"]
    test_trace: Float[Array, " dim"]
    test_power: Float[Array, " dim"]
    test_matrix: Float[Array, "dim dim"] | None
    noise_variance: Float[Array, ""]
    inverse_width: Float[Array, ""]
    inverse_samples: Float[Array, ""]
    scale: Float[Array, ""]
    error: Float[Array, ""]

    @property
    def trace(self) -> Float[Array, " dim"]:
        return self.counts * self.eigenvalues

    @property
    def trusted(self) -> Bool[Array, ""]:
        return self.error < 1e-4

    def compute_sums(
        self, weights: Float[Array, "rows dim"], k: Inexact[Array, " points"], order: int = 1
    ) -> Inexact[Array, "rows points"]:
        """The sum of weights / (eigenvalue + k) ** order, for order 1 or 2."""
        size = max(_CHUNK_ENTRIES // k.size, 256)
        if self.eigenvalues.size <= size:
            return _sum_resolvent(self.eigenvalues, weights, k, order)
        padding = -self.eigenvalues.size % size
        chunks = (
            jnp.pad(self.eigenvalues, (0, padding), constant_values=1.0).reshape(-1, size),
            jnp.pad(weights, ((0, 0), (0, padding))).reshape(len(weights), -1, size).swapaxes(0, 1),
        )
        return jax.lax.map(
            jax.checkpoint(lambda chunk: _sum_resolvent(chunk[0], chunk[1], k, order)), chunks
        ).sum(0)


def _sum_resolvent(eigenvalues: Array, weights: Array, k: Array, order: int) -> Array:
    if not jnp.iscomplexobj(k):
        return weights @ (eigenvalues[:, None] + k[None]) ** -order
    # 1 / (s + k) = (s + conj k) / |s + k|^2 is one real product, seven times as fast on a CPU.
    inverse = 1 / ((eigenvalues[:, None] + k.real[None]) ** 2 + k.imag[None] ** 2)
    moments = jnp.concatenate([weights * eigenvalues[None] ** i for i in range(order + 1)])
    parts = jnp.split(moments @ inverse**order, order + 1)
    conjugate = k.conj()[None]
    if order == 1:
        return parts[1] + conjugate * parts[0]
    return parts[2] + conjugate * (2 * parts[1] + conjugate * parts[0])


def build_population(problem: LeastSquares, smallest_ridge: Scalar, groups: int) -> Population:
    """The population, accurate for ridges of magnitude `smallest_ridge` or more."""
    spectrum, covariance = problem.spectrum, problem.test_covariance
    inverse_width, inverse_samples = (
        jnp.zeros(()) if size is None else 1 / jnp.asarray(size, float)
        for size in (problem.width, problem.samples)
    )
    target: Any = None
    if covariance is not None and not callable(covariance):
        spectrum = (
            spectrum
            if not isinstance(spectrum, PowerLaw | Isotropic)
            else _materialize_spectrum(problem)
        )
    if isinstance(spectrum, PowerLaw):
        # No renormalized ridge falls far below the eigenvalue whose rank is the width or samples.
        capacity = jnp.maximum(inverse_width, inverse_samples) ** (2 * spectrum.alpha + 1e-30)
        negligible = 1e-3 * jnp.maximum(smallest_ridge, 0.01 * capacity)
        negligible = jnp.where(negligible > 0, negligible, 1e-40)
        if callable(covariance):
            nodes = _compress_for_test_covariance(covariance, spectrum, groups, negligible)
        else:
            nodes = compress(spectrum, groups, negligible)
    elif isinstance(spectrum, Isotropic):
        one = jnp.ones(1)
        nodes = Compressed(one, spectrum.dim * one, one, jnp.zeros(()))
    else:
        explicit_spectrum = spectrum.listed()
        target = explicit_spectrum.target
        nodes = Compressed(
            explicit_spectrum.eigenvalues, jnp.ones_like(target), target**2, jnp.zeros(())
        )
    eigenvalues, counts, squares, error = nodes
    # Nodes without weight are set to 1, so that they do not widen the spectrum.
    eigenvalues = jnp.where((counts > 0) | (squares > 0), eigenvalues, 1.0)

    test_matrix = None
    if covariance is None:
        test_diagonal = eigenvalues
    elif callable(covariance):
        test_diagonal = compute_test_eigenvalues(covariance, eigenvalues)
    elif covariance.ndim == 1:
        test_diagonal = covariance
    else:
        test_diagonal = jnp.diagonal(covariance)
        # An isotropic target's random signs average the off-diagonal terms away.
        if not isinstance(problem.spectrum, Isotropic):
            test_matrix = (covariance - jnp.diag(test_diagonal)) * jnp.outer(target, target)
    scale = jax.lax.stop_gradient(eigenvalues.max())
    return Population(
        eigenvalues=eigenvalues / scale,
        counts=counts,
        power=squares * eigenvalues,
        test_trace=counts * test_diagonal / scale,
        test_power=squares * test_diagonal,
        test_matrix=test_matrix,
        noise_variance=jnp.asarray(problem.noise_variance, float),
        inverse_width=inverse_width,
        inverse_samples=inverse_samples,
        scale=scale,
        error=error,
    )


def _compress_for_test_covariance(
    function: Callable[[Array], Array], power_law: PowerLaw, groups: int, negligible: Array
) -> Compressed:
    """Compress `power_law` for a test covariance that may be non-smooth or heavy-tailed.

    The error is measured against a second compression, by test losses at every scale.
    """
    scales = negligible ** jnp.linspace(0, 1, 16)

    def compute_test_losses(nodes: Compressed) -> Array:
        eigenvalues = nodes.eigenvalues[:, None]
        residual_fractions = (scales[None] / (eigenvalues + scales[None])) ** 2
        weights = jnp.stack([nodes.target_squares, nodes.counts * nodes.eigenvalues])
        return (
            weights
            * compute_test_eigenvalues(function, nodes.eigenvalues)[None]
            @ residual_fractions
        )

    # Tail nodes match no moment of `function`, so they are used only for an infinite `dim`.
    cutoff = jnp.where(jnp.isinf(power_law.dim), negligible, 0.0)
    nodes, reference_nodes = (
        compress(power_law, groups, 1e-6 * cutoff),
        compress(power_law, groups + 1, 1e-3 * cutoff),
    )
    losses = compute_test_losses(nodes)
    mismatch = jnp.max(jnp.abs(compute_test_losses(reference_nodes) - losses) / (losses + 1e-300))
    return nodes._replace(error=nodes.error + jax.lax.stop_gradient(mismatch))


def _materialize_spectrum(problem: LeastSquares) -> Any:
    """Materialize the spectrum at the test covariance's size, since its own `dim` is traced."""
    size = len(problem.test_covariance)  # pyright: ignore[reportArgumentType]
    return eqx.tree_at(lambda spectrum: spectrum.dim, problem.spectrum, size).listed()

"""Conversion between kernel rows, teacher's column first, and the public `Kernels`."""

import jax.numpy as jnp
from jaxtyping import Array

from ..problems.kernels import Kernels
from .history import KernelRows


def as_kernels(weights: KernelRows, forces: KernelRows, *, responses: bool = True) -> Kernels:
    """Build `Kernels` from each process's rows, stacked over steps."""
    hidden = weights.covariance.shape[1]

    def to_matrix(rows: Array) -> Array:
        return rows.reshape(-1, rows.shape[-1])[:, 1:]

    def to_symmetric(rows: Array) -> Array:
        index = jnp.arange(rows.shape[-1] - 1)
        return jnp.where(index[:, None] >= index[None], to_matrix(rows), to_matrix(rows).T)

    return Kernels(
        correlation=to_symmetric(weights.covariance),
        overlap=weights.covariance[:, :, 0].ravel(),
        response=to_matrix(weights.response) if responses else None,
        force_correlation=to_symmetric(forces.covariance),
        force_response=to_matrix(forces.response) if responses else None,
        teacher_response=forces.response[:, :, 0].ravel() if responses else None,
        hidden=hidden,
        multiplicative_noise=jnp.repeat(forces.multiplicative_noise, hidden),  # pyright: ignore[reportArgumentType]
    )


def as_rows(kernels: Kernels) -> tuple[KernelRows, KernelRows]:
    """The weights' rows and the forces', stacked over steps."""

    def to_rows(kernel: Array | None, teacher: Array | None) -> Array:
        assert kernel is not None and teacher is not None
        return jnp.column_stack([teacher, kernel]).reshape(kernels.horizon + 1, kernels.hidden, -1)

    zeros = jnp.zeros_like(kernels.overlap)
    noise = zeros if kernels.multiplicative_noise is None else kernels.multiplicative_noise
    return (
        KernelRows(to_rows(kernels.correlation, kernels.overlap), to_rows(kernels.response, zeros)),
        KernelRows(
            to_rows(kernels.force_correlation, zeros),
            to_rows(kernels.force_response, kernels.teacher_response),
            noise[:: kernels.hidden],
        ),
    )

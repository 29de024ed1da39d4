"""A matrix of standard normals: stored densely, or sampled lazily, one product at a time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .counter_rng import CounterRng

# The relative distance below which a vector counts as in the span of the earlier ones.
_SPAN_RTOL = {"float64": 1e-13, "float32": 1e-6}


class DenseMatrix(NamedTuple):
    """The literal matrix. It is a constant, so that a loop need not carry it."""

    matrix: Float[Array, "samples dim"]

    def init_state(self) -> tuple[()]:
        return ()

    def multiply(
        self, matrix_state: tuple[()], vectors: Array, _: Array | int
    ) -> tuple[tuple[()], Array]:
        return matrix_state, jnp.inner(vectors, self.matrix)

    def multiply_transposed(
        self, matrix_state: tuple[()], vectors: Array, _: Array
    ) -> tuple[tuple[()], Array]:
        return matrix_state, vectors @ self.matrix


class ProductHistory(NamedTuple):
    """The orthonormal vectors that the matrix has multiplied from one side, and their images."""

    basis: Float[Array, "products size"]
    images: Float[Array, "products other_size"]


class ImplicitMatrix(NamedTuple):
    """The same distribution without the matrix, by Gaussian conditioning (arXiv:2101.07464).

    The image of a vector orthogonal to all earlier ones is fresh normals, except for the component
    fixed by products from the other side. A run costs O((dim + samples) product_count^2).
    """

    samples: int
    dim: int
    product_count: int
    rng: CounterRng
    dtype: Any

    def init_state(self) -> tuple[ProductHistory, ProductHistory]:
        inputs, outputs = (
            jnp.zeros((self.product_count, size), self.dtype) for size in (self.dim, self.samples)
        )
        return ProductHistory(inputs, outputs), ProductHistory(outputs, inputs)

    def multiply(
        self,
        matrix_state: tuple[ProductHistory, ProductHistory],
        vectors: Array,
        first_index: Array | int,
    ) -> tuple[tuple[ProductHistory, ProductHistory], Array]:
        """Multiply the matrix by each of `vectors`, and record the products from `first_index`."""
        right, images = _sample_products(*matrix_state, vectors, first_index, self.rng.fold_in(0))
        return (right, matrix_state[1]), images

    def multiply_transposed(
        self,
        matrix_state: tuple[ProductHistory, ProductHistory],
        vectors: Array,
        first_index: Array,
    ) -> tuple[tuple[ProductHistory, ProductHistory], Array]:
        left, images = _sample_products(
            matrix_state[1], matrix_state[0], vectors, first_index, self.rng.fold_in(1)
        )
        return (matrix_state[0], left), images


def _sample_products(
    history: ProductHistory,
    transposed_history: ProductHistory,
    vectors: Array,
    first_index: Array | int,
    rng: CounterRng,
) -> tuple[ProductHistory, Array]:
    coordinates = []
    for offset, vector in enumerate(vectors):
        index = first_index + offset
        coefficients = history.basis @ vector
        residual = vector - coefficients @ history.basis
        # Reorthogonalize: one Gram-Schmidt pass is inaccurate when training has nearly converged.
        residual -= (history.basis @ residual) @ history.basis
        residual_norm = jnp.linalg.norm(residual)
        is_independent = residual_norm > _SPAN_RTOL[vector.dtype.name] * jnp.linalg.norm(vector)
        direction = jnp.where(
            is_independent, residual / jnp.where(is_independent, residual_norm, 1.0), 0.0
        )
        normals = is_independent * rng.fold_in(index).normal(history.images.shape[1]).astype(
            vector.dtype
        )
        image = (
            normals
            + (transposed_history.images @ direction - transposed_history.basis @ normals)
            @ transposed_history.basis
        )
        history = ProductHistory(
            history.basis.at[index].set(direction), history.images.at[index].set(image)
        )
        coordinates.append(coefficients.at[index].set(residual_norm))
    return history, jnp.stack(coordinates) @ history.images

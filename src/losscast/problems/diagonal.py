"""One least-squares instance in the eigenbasis of its training Hessian."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.masking import clip_negative_rounding
from .._core.validation import Check
from .eigendecomposition import eigendecompose


class Quadratic(eqx.Module):
    """The loss `label_power - 2 <correlation, v> + <v, covariance v>` of weights v."""

    covariance: Float[Array, "modes modes"]
    correlation: Float[Array, "modes outputs"]
    label_power: Float[Array, ""]

    def change_basis(self, basis: Float[Array, "modes rotated"]) -> "Quadratic":
        covariance = basis.T @ self.covariance @ basis
        return Quadratic(covariance, basis.T @ self.correlation, self.label_power)

    def __call__(self, weights: Float[Array, "modes outputs"]) -> Float[Array, ""]:
        loss = self.label_power + jnp.vdot(
            weights, self.covariance @ weights - 2 * self.correlation
        )
        return clip_negative_rounding(loss)


class Diagonalized(eqx.Module):
    """The sufficient statistics of an instance for theory, without its training rows.

    The train loss is the `Quadratic` whose covariance is `diag(eigenvalues)`. `test` is None when
    the test loss is the train loss. `samples` is None for one pass.
    """

    eigenvalues: Float[Array, " modes"]
    correlation: Float[Array, "modes outputs"]
    label_power: Float[Array, ""]
    test: Quadratic | None
    samples: Float[Array, ""] | None

    def checks(self) -> Iterator[Check]:
        sums = [jnp.sum(leaf) for leaf in jax.tree.leaves(self)]
        yield jnp.isfinite(jnp.array(sums)), "`problem` was made from values that are out of range."


def diagonalize(
    train: Quadratic, factor: Float[Array, "rows weights"], samples: int | None
) -> tuple[Diagonalized, Float[Array, "weights modes"]]:
    """Return `train` in its eigenbasis, and that basis. Its covariance is `factor.T @ factor`."""
    eigenvalues, basis = eigendecompose(train.covariance, jax.lax.stop_gradient(factor))
    correlation = basis.T @ train.correlation
    # Rounding error in a null direction would grow with the steps. Keep only its derivative.
    correlation -= jax.lax.stop_gradient(jnp.where(eigenvalues[:, None] > 0, 0.0, correlation))
    sample_count = None if samples is None else jnp.asarray(samples, float)
    return Diagonalized(eigenvalues, correlation, train.label_power, None, sample_count), basis


def compute_empirical_loss(
    x: Float[Array, "rows weights"], y: Float[Array, "rows outputs"]
) -> Quadratic:
    """Return the mean over rows of the squared error, summed over outputs."""
    return Quadratic(x.T @ x / len(x), x.T @ y / len(x), jnp.vdot(y, y) / len(x))

"""`Modes`, the interface between problems and the integrator."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float


class Modes(eqx.Module):
    """Nodes z on the Hessian's spectrum, with weights that turn their moments into losses.

    For the residual's mean m and second moment u, and the second moment h that SGD's noise adds:

        train = train_forcing . u + train_kernel . h
        test = m' test_forcing m + rowsum(test_forcing) . (u - m^2) + test_kernel . h

    The test weights are None when the two losses are equal. If `interpolated`, the nodes come
    from `Panels`, and the weights may be negative. `error` is the weights' relative error, and
    `rounding` is the absolute error of the train and test losses.

    Under a preconditioner the nodes are curvatures, of which `ridges` are due to the ridge, and the
    kernels include the squared gains. `kernel_profile` is proportional to those.
    """

    nodes: Float[Array, " modes"]
    train_forcing: Float[Array, " modes"]
    train_kernel: Float[Array, " modes"]
    test_forcing: Float[Array, "modes modes"] | None
    test_kernel: Float[Array, " modes"] | None
    error: Float[Array, ""]
    rounding: Float[Array, " 2"]
    interpolated: bool = eqx.field(static=True)
    ridges: Float[Array, " modes"] | None = None
    kernel_profile: Float[Array, " modes"] | None = None

    @property
    def data_nodes(self) -> Float[Array, " modes"]:
        """The curvature without the ridge, which scales a mode's own noise."""
        return self.nodes if self.ridges is None else self.nodes - self.ridges

    @property
    def monomials(self) -> Float[Array, "*terms modes"]:
        """The variables of the second moments' polynomial."""
        if self.ridges is None:
            return self.nodes
        return jnp.stack([self.nodes, self.nodes**2, self.data_nodes**2])

    @property
    def train_weights(self) -> Float[Array, "2 modes"]:
        return jnp.stack([self.train_forcing, self.train_kernel])

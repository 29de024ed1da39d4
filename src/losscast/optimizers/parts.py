"""An optimizer decomposed into its update rule, its thermal noise, and its moving averages."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core.validation import Check, Scalar
from .langevin import Langevin
from .preconditioned import Preconditioned
from .rules import Averaged, Optimizer, State
from .schedules import rate_at


class OptimizerParts(eqx.Module):
    """The optimizer as run by both the theory and the simulators of `TeacherStudent`.

    The moving averages are linear and do not affect the weights. They are therefore stored
    separately, and the same code averages weights and fields.
    """

    optimizer: Optimizer

    def __check_init__(self) -> None:
        if isinstance(self.rule, Preconditioned):
            raise ValueError(
                "A Preconditioned `optimizer` needs a constant Hessian, which a TeacherStudent "
                "does not have. Use the `problem` lc.LeastSquares(spectrum, samples=...)."
            )

    def _get_layers(self) -> list[Any]:
        """Return the nested optimizers, from the update rule outwards."""
        layers = [self.optimizer]
        while isinstance(layers[0], Averaged | Langevin):
            layers.insert(0, layers[0].optimizer)
        return layers

    @property
    def rule(self) -> Optimizer:
        return self._get_layers()[0]

    @property
    def thermal(self) -> bool:
        return any(isinstance(layer, Langevin) for layer in self._get_layers())

    def checks(self, horizon: Scalar) -> Iterator[Check]:
        return self.optimizer.checks(horizon)

    def thermal_variance(self, step: Any, dim: Scalar) -> Any:
        return sum(x.variance(step, dim) for x in self._get_layers() if isinstance(x, Langevin))

    def update(
        self, state: State, gradient: Array, step: Any, noise_increment: Array | None
    ) -> State:
        """Return the rule's next state, with the thermal `noise_increment` added to the weights."""
        weights, *buffers = self.rule.update(state, gradient, step)
        return weights if noise_increment is None else weights + noise_increment, *buffers

    def init_averages(self, template: Array) -> tuple[Array, ...]:
        return tuple(
            jnp.zeros_like(template) for x in self._get_layers() if isinstance(x, Averaged)
        )

    def averaged(
        self, averages: tuple[Array, ...], value: Array, step: Array
    ) -> tuple[tuple[Array, ...], Array]:
        """Return `averages` updated with `value` at `step`, and the outermost average."""
        layers = [layer for layer in self._get_layers() if isinstance(layer, Averaged)]
        updated = []
        for layer, average in zip(layers, averages, strict=True):
            decay = jnp.where(step > 0, rate_at(layer.decay, jnp.maximum(step - 1, 0)), 0.0)
            value = decay * average + (1 - decay) * value
            updated.append(value)
        return tuple(updated), value

"""Gradient flow, as SGD with a negligible lr. The cost is logarithmic in 1 / lr."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.validation import Scalar
from ..optimizers.batch import Batch
from ..optimizers.rates import Rate
from ..optimizers.rules import SGD, GradientFlow
from ..optimizers.schedules import PiecewiseLinear, Schedule, rate_at
from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import PowerLaw, Spectrum


class _FlowTimeSchedule(Schedule):
    rate: Schedule
    lr: Float[Array, ""]

    def __call__(self, step: Any) -> Array:
        # The last step before a breakpoint must not round up onto it.
        return self.rate(step * self.lr * (1 - 2e-15))

    def breakpoints(self) -> Array:
        return self.rate.breakpoints() / self.lr


class _TemperatureBatch(Batch):
    """Holds the temperature in `size`: the batch itself, lr / temperature, may be infinite."""

    lr: Float[Array, ""] = eqx.field(kw_only=True)

    def noise(self, step: Any, samples: Scalar | None) -> tuple[Any, Any]:
        strength = rate_at(self.size, step) / self.lr
        return strength, strength


def _estimate_broadening(problem: LeastSquares | Diagonalized) -> Scalar:
    """Estimate the factor by which finite `width` and `samples` raise the top eigenvalue."""
    if isinstance(problem, Diagonalized):
        return 1.0
    spectrum = problem.spectrum
    decay = 2 * spectrum.alpha if isinstance(spectrum, PowerLaw) else 0.0
    trace = jnp.minimum(spectrum.dim, 1e30) ** jnp.maximum(1 - decay, 0.0)
    return 1 + sum(trace / size for size in (problem.width, problem.samples) if size is not None)


def discretize_flow(
    flow: GradientFlow, problem: LeastSquares | Diagonalized, ridge: Scalar | None
) -> tuple[SGD, Batch]:
    spectrum = problem if isinstance(problem, Diagonalized) else problem.spectrum
    has_eigenvalues = isinstance(spectrum, Diagonalized | Spectrum)
    max_eigenvalue = (
        spectrum.eigenvalues.max() if has_eigenvalues else 1.0
    ) * _estimate_broadening(problem)
    max_eigenvalue += 0.0 if ridge is None else ridge
    lr = jax.lax.stop_gradient(1e-13 / jnp.where(max_eigenvalue > 0, max_eigenvalue, 1.0))
    temperature: Rate = flow.temperature
    if isinstance(temperature, PiecewiseLinear):
        # A jump becomes a steep ramp, which gives its time a derivative.
        times = temperature.steps
        jumps = jnp.diff(times, prepend=-jnp.inf) == 0
        widths = jax.lax.stop_gradient(jumps * (1e-9 * jnp.abs(times) + 1e3 * lr))
        temperature = PiecewiseLinear(times + jnp.cumsum(widths), temperature.values)
    if isinstance(temperature, Schedule):
        temperature = _FlowTimeSchedule(temperature, lr)
    return SGD(lr, None), _TemperatureBatch(temperature, None, lr=lr)

"""The moment equations of Adam, sign SGD and Lion, for one pass of least squares.

Mode k has a whitened residual d, so that the loss is `floor + sum E[d^2]`, and a momentum m. Its
gradient is `d + noise`, where the noise has the variance `(loss + E[d^2]) / batch`. The update is
linearized about its mean, with the coefficients of gains.py.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._core.validation import Scalar
from ..optimizers.adaptive import Adam, Lion, SignSGD, compute_bias_correction
from ..optimizers.rates import Rate
from ..optimizers.schedules import rate_at
from .error_model import estimate_adaptive_error
from .gains import (
    Gains,
    Vector,
    compute_adam_gains,
    compute_chi_mean,
    compute_ridge_factors,
    compute_sign_gains,
)
from .groups import ModeGroups
from .system import AbstractClosure, State, SumOverModes

# The squared displacement is compared with its own value this fraction of the run earlier. Its
# increase in one step would be all truncation error in the modes that have converged.
_LEAK_LAG = 0.03


class _Moments(NamedTuple):
    """The rows of the state. A row that an optimizer does not have is 0."""

    residual: Any
    residual_variance: Any
    lagged_displacement: Any = 0.0
    momentum: Any = 0.0
    covariance: Any = 0.0
    momentum_variance: Any = 0.0
    averaged_gradient: Any = 0.0
    averaged_square: Any = 0.0


class _Rates(NamedTuple):
    """The update's argument mixes in the momentum by `b1`. It is stored with `momentum_decay`."""

    lr: Any
    b1: Any
    b2: Any
    momentum_decay: Any
    weight_decay: Any
    batch: Any


class AdaptiveClosure(AbstractClosure):
    groups: ModeGroups
    optimizer: Adam | SignSGD | Lion
    batch: Rate
    ridge: Scalar | None

    def _get_fields(self) -> list[str]:
        count = {SignSGD: 3, Lion: 6, Adam: 8}[type(self.optimizer)]
        has_leak = self.groups.width is not None
        return [x for x in _Moments._fields[:count] if has_leak or x != "lagged_displacement"]

    def _unpack_state(self, state: State) -> _Moments:
        return _Moments(**dict(zip(self._get_fields(), state, strict=True)))

    def get_rates(self, step: Array) -> _Rates:
        lr, b1, b2, weight_decay = (
            rate_at(getattr(self.optimizer, name, 0.0), step)
            for name in ("lr", "b1", "b2", "weight_decay")
        )
        momentum_decay = b2 if isinstance(self.optimizer, Lion) else b1
        return _Rates(lr, b1, b2, momentum_decay, weight_decay, rate_at(self.batch, step))

    def initialize_state(self) -> State:
        targets = self.groups.targets
        return jnp.pad(-targets[None], ((0, len(self._get_fields()) - 1), (0, 0)))

    def compute_loss(self, state: State) -> Array:
        return self.groups.floor + self.groups.counts @ (state[0] ** 2 + state[1])

    def compute_increment(self, state: State, step: Array, sum_modes: SumOverModes) -> State:
        groups, moments, rates = self.groups, self._unpack_state(state), self.get_rates(step)
        (lr, b1, _, momentum_decay, weight_decay, batch), z = rates, groups.eigenvalues
        d, dd, _, m, dm, mm, *_ = moments
        square, displacement = d**2 + dd, d + groups.targets
        loss = groups.floor + sum_modes(groups.counts * square)
        noise = (loss + square) / batch
        slope, gradient, chi_factor = 1.0, d, 1.0
        if self.ridge is not None:
            ridge = self.ridge / z
            if isinstance(self.optimizer, SignSGD):
                ridge_factor, chi_factor = self._compute_ridge_factors(
                    moments, ridge, loss, batch, sum_modes
                )
                ridge *= ridge_factor
            slope, gradient = 1 + ridge, d + ridge * displacement

        argument = b1 * m + (1 - b1) * gradient
        weight = (1 - b1) * slope
        argument_variance = b1**2 * mm + 2 * b1 * weight * dm + weight**2 * dd
        averages = 0.0, 0.0
        if isinstance(self.optimizer, Adam):
            gradient_square = gradient**2 + slope**2 * dd + noise
            averages = (
                (1 - rates.b2) * (gradient - moments.averaged_gradient),
                (1 - rates.b2) * (gradient_square - moments.averaged_square),
            )
            gains, noise_factor = self._compute_adam_gains(
                moments, averages, argument, noise, rates, step, sum_modes
            )
            noise *= noise_factor
        else:
            gains = self._compute_sign_gains(
                moments, argument, argument_variance, loss, chi_factor, rates, sum_modes
            )

        # The fluctuations of d and m change by (a d + b m + p noise) and (c d + e m + r noise).
        rate = lr * gains.gain * z
        a, b, p = -lr * weight_decay - rate * weight, -rate * b1, -rate * (1 - b1)
        c, e, r = (1 - momentum_decay) * slope, momentum_decay - 1, 1 - momentum_decay
        d_with_change, m_with_change = a * dd + b * dm, a * dm + b * mm
        d_with_momentum_change, m_with_momentum_change = c * dd + e * dm, c * dm + e * mm
        d_change = -lr * (z * gains.drift + weight_decay * displacement)
        dd_change = (2 + a) * d_with_change + b * m_with_change + p**2 * noise
        # The sign of a gradient that is exactly 0 adds no noise.
        dd_change += lr**2 * gains.remainder * z * (loss > 0)
        dm_change = m_with_change + (1 + a) * d_with_momentum_change + b * m_with_momentum_change
        mm_change = c * d_with_momentum_change + (2 + e) * m_with_momentum_change

        lag_change = 0.0
        if gains.leak is not None and groups.width is not None:
            # Unequal gains scatter each mode's displacement over all the others.
            lag_change = (displacement**2 + dd - moments.lagged_displacement) / (
                1 + _LEAK_LAG * step
            )
            scattered = sum_modes(groups.counts * gains.leak * lag_change / z)
            leakage = z / groups.width * jnp.maximum(scattered, 0.0)
            dd_change, lag_change = dd_change + leakage, lag_change + leakage
        changes = _Moments(
            d_change,
            dd_change,
            lag_change,
            r * (gradient - m),
            dm_change + p * r * noise,
            mm_change + r**2 * noise,
            *averages,
        )
        return jnp.stack([getattr(changes, name) for name in self._get_fields()])

    def _compute_adam_gains(
        self,
        moments: _Moments,
        changes: tuple[Any, Any],
        argument: Vector,
        noise: Vector,
        rates: _Rates,
        step: Array,
        sum_modes: SumOverModes,
    ) -> tuple[Gains, Array]:
        """Also return the factor by which the second moment's fluctuations scale the noise."""
        b1, b2 = rates.b1, rates.b2
        b1_correction, b2_correction, joint_correction = (
            compute_bias_correction(x, step) for x in (b1, b2, b1 * b2)
        )
        mean = (moments.averaged_gradient + changes[0]) / b2_correction
        square = (moments.averaged_square + changes[1]) / b2_correction
        variance = jnp.maximum(square - mean**2, 0.0)
        eps = rate_at(getattr(self.optimizer, "eps", 0.0), step)
        gains = compute_adam_gains(self.groups, argument, mean, variance, eps, sum_modes)

        # v averages finitely many squares, so it fluctuates, and is correlated with the momentum.
        if self.groups.width is None:
            fraction = jnp.minimum(noise / (square + 1e-300), 1.0)
            fraction *= 1 - eps * gains.gain
        else:
            trace = self.groups.counts * self.groups.eigenvalues
            noise_sum, square_sum = sum_modes(trace[None] * jnp.stack([noise, square]))
            fraction = jnp.minimum(noise_sum / (square_sum + 1e-300), 1.0)
            fraction /= 1 + eps / jnp.sqrt(square_sum / self.groups.width + 1e-300)
        kurtosis = (2 + 6 / rates.batch) * fraction**2
        square_ratio = 1 + kurtosis * (1 - b2) / (1 + b2) * (2 - b2_correction) / b2_correction
        product_ratio = 1 + kurtosis * (1 - b1) * (1 - b2) / (1 - b1 * b2) * joint_correction / (
            b1_correction * b2_correction
        )
        factor = square_ratio**0.375 / jnp.sqrt(product_ratio)
        gains = gains._replace(
            gain=gains.gain * factor / b1_correction, drift=gains.drift * factor / b1_correction
        )
        return gains, square_ratio**0.25

    def _compute_ridge_factors(
        self, moments: _Moments, ridge: Vector, loss: Array, batch: Array, sum_modes: SumOverModes
    ) -> tuple[Array, Array]:
        groups, d, dd = self.groups, moments.residual, moments.residual_variance
        displacement = d + groups.targets
        products = d**2 + dd, ridge * (d * displacement + dd), ridge**2 * (displacement**2 + dd)
        terms = jnp.stack([jnp.full_like(d, loss / batch), *products]) * groups.eigenvalues[None]
        if groups.width is not None:
            terms = sum_modes(terms * groups.counts[None])
        return compute_ridge_factors(batch, *terms)

    def _compute_sign_gains(
        self,
        moments: _Moments,
        argument: Vector,
        variance: Vector,
        loss: Array,
        chi_factor: Array | float,
        rates: _Rates,
        sum_modes: SumOverModes,
    ) -> Gains:
        """`variance` is that of the argument without the present batch's noise."""
        mean_square, dd = moments.residual**2, moments.residual_variance
        if isinstance(self.optimizer, Lion):
            variance += (1 - rates.b1) ** 2 * (loss + mean_square + dd) / rates.batch
            return compute_sign_gains(
                self.groups, argument, jnp.maximum(variance, 0), 1.0, sum_modes
            )
        # A sign ignores the noise along the gradient itself, which only scales it.
        orthogonal = loss - mean_square - dd
        if self.groups.width is None:
            # A coordinate's gradient over its scale is Student's t. This is Wallace's normal form.
            fraction = jnp.clip((mean_square + dd) / (loss + 1e-300), 1e-8, 1 - 1e-12)
            orthogonal = loss * fraction / -jnp.log1p(-fraction)
        variance = jnp.maximum(variance + orthogonal / rates.batch, 0.0)
        chi = compute_chi_mean(rates.batch) * chi_factor
        return compute_sign_gains(self.groups, argument, variance, chi, sum_modes)

    def measure_difference(self, state: State, other: State) -> Array:
        groups, moments, other_moments = (
            self.groups,
            self._unpack_state(state),
            self._unpack_state(other),
        )
        difference = jnp.abs(state[0] ** 2 - other[0] ** 2) + jnp.abs(state[1] - other[1])
        distance = groups.counts @ difference / (self.compute_loss(state) + 1e-300)
        if not isinstance(self.optimizer, Adam):
            return distance
        trace = groups.counts * groups.eigenvalues
        change = trace @ jnp.abs(moments.averaged_square - other_moments.averaged_square)
        return distance + change / (2 * trace @ moments.averaged_square + 1e-300)

    def estimate_error(self, state: State, step: Array, slope: Array) -> Array:
        rates, optimizer_type = self.get_rates(step), type(self.optimizer)
        return estimate_adaptive_error(
            *(optimizer_type, self.groups, state[0] ** 2, state[1]),
            step=step,
            slope=slope,
            batch=rates.batch,
            b1=rates.b1,
            b2=rates.b2,
            eps=rate_at(getattr(self.optimizer, "eps", 0.0), step),
        )

"""The step-by-step reference recursion, with update rules independent of the solver's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import losscast as lc


class ReferenceModes(NamedTuple):
    z: np.ndarray
    train_forcing: np.ndarray
    train_kernel: np.ndarray
    test_forcing: np.ndarray | None = None
    test_kernel: np.ndarray | None = None


def make_explicit_modes(eigenvalues, target, noise_variance=0.0):
    z = np.append(0.0, eigenvalues)
    return ReferenceModes(z, np.append(noise_variance, z[1:] * np.square(target)), z**2)


def compute_data_modes(x, y, x_test, y_test):
    """From a singular value decomposition of the arrays."""
    left, singular, right = np.linalg.svd(x / np.sqrt(len(x)), full_matrices=False)
    is_kept = singular > 1e-7 * singular[0]
    left, singular, right = left[:, is_kept], singular[is_kept], right[is_kept]
    labels = left.T @ y / np.sqrt(len(x))
    directions = x_test @ right.T / np.sqrt(len(x_test))
    parts = directions * (labels / singular)
    errors = np.column_stack([y_test / np.sqrt(len(x_test)) - parts.sum(1), parts])
    z = np.append(0.0, singular**2)
    forcing = np.append(np.mean(y**2) - labels @ labels, labels**2)
    return ReferenceModes(
        z, forcing, z**2, errors.T @ errors, z * np.append(0, (directions**2).sum(0))
    )


def _tabulate_rate(rate, step_count):
    steps = jnp.arange(step_count)
    return np.broadcast_to(jax.vmap(rate)(steps) if callable(rate) else rate, step_count).astype(
        float
    )


def _tabulate_optimizer_rates(optimizer, step_count):
    """Return momentum, gradient_lr, momentum_lr and decay at each step, for the update

    y <- momentum y + g
    d <- d - gradient_lr g - momentum_lr y
    average <- decay average + (1 - decay) d
    """
    decay = np.zeros(step_count)
    if isinstance(optimizer, lc.Averaged):
        optimizer, decay = optimizer.optimizer, _tabulate_rate(optimizer.decay, step_count)
    lr = _tabulate_rate(optimizer.lr, step_count)
    if isinstance(optimizer, lc.Dana):
        damping, momentum_lr = (
            _tabulate_rate(optimizer.damping, step_count),
            _tabulate_rate(optimizer.momentum_lr, step_count),
        )
        return 1 - damping, lr, momentum_lr * (lr if optimizer.relative else 1), decay
    momentum = _tabulate_rate(optimizer.momentum, step_count)
    if optimizer.nesterov:
        return momentum, lr, lr * momentum, decay
    return momentum, 0 * lr, lr, decay


@jax.jit
def _advance_moments(state, first_step, last_step, rates, modes, ridge, gains):
    z = modes.z

    def take_step(t, state):
        momentum, gradient_lr, momentum_lr, decay, e, c = rates[t]

        def apply_update(d, y, average, one, gradient=None):
            gradient = z * d + ridge * (d - one) if gradient is None else gradient
            gradient = gains * gradient
            y = momentum * y + gradient
            d = d - gradient_lr * gradient - momentum_lr * y
            return jnp.stack([d, y, decay * average + (1 - decay) * d, one + 0 * d])

        def apply_congruence(moment):
            half = jax.lax.optimization_barrier(apply_update(*moment))
            return apply_update(*half.swapaxes(0, 1))

        # u is kept centred, so that a converged mean leaves no rounding error in it.
        mean, u, h = state
        square = u[0, 0] + mean[0] ** 2
        noise_response = apply_update(0.0, 0.0, 0.0, 0.0, gradient=1.0)
        noise_increment = noise_response[:, None] * noise_response[None]
        train = modes.train_forcing @ square + modes.train_kernel @ h[0, 0]
        return (
            apply_update(*mean),
            apply_congruence(u) + noise_increment * c * z**2 * square,
            apply_congruence(h) + noise_increment * (c * z**2 * h[0, 0] + e * train),
        )

    return jax.lax.fori_loop(first_step, last_step, take_step, state)


def tabulate_rates(optimizer, step_count, batch, batch_fraction, samples):
    """For each step, the optimizer's four rates and the noise's strengths e and c."""
    if batch_fraction is None:
        e = c = 1 / _tabulate_rate(batch, step_count)
    else:
        fraction = _tabulate_rate(batch_fraction, step_count)
        e = (1 - fraction) / (fraction * samples)
        c = 2 * e
    return np.column_stack([*_tabulate_optimizer_rates(optimizer, step_count), e, c])


def compute_reference_losses(
    modes, optimizer, steps, *, batch=1, batch_fraction=None, samples=None, ridge=0.0, gains=1.0
):
    """The train and test losses at increasing integer `steps`. `gains` multiply the gradient."""
    gains = gains * np.ones_like(modes.z)
    step_count = 4 ** int(np.ceil(np.log(max(steps) + 2) / np.log(4)))
    rates = jnp.asarray(tabulate_rates(optimizer, step_count, batch, batch_fraction, samples))
    mean = np.outer([1.0, 0.0, 1.0, 1.0], np.ones_like(modes.z))
    state = mean, *np.zeros((2, 4, 4, len(modes.z)))
    losses, current_step = [], 0
    for step in steps:
        state = _advance_moments(
            state, current_step, int(step), rates, ReferenceModes(*modes[:3]), float(ridge), gains
        )
        current_step = int(step)
        m, u, h = np.asarray(state[0])[2], np.asarray(state[1])[2, 2], np.asarray(state[2])[2, 2]
        with np.errstate(all="ignore"):
            train = test = modes.train_forcing @ (u + m**2) + modes.train_kernel @ h
            if modes.test_forcing is not None:
                pairs = modes.test_forcing
                test = m @ pairs @ m + pairs.sum(0) @ u + modes.test_kernel @ h
        losses.append((train, test))
    return np.array(losses).T

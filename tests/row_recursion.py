"""The exact second moments of SGD on fixed training rows, one step at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from recursion import tabulate_rates


@jax.jit
def _run_recursion(x, y, x_test, y_test, rates, ridge, preconditioner):
    """The state is the weights, the momentum buffer and the moving average."""
    hessian, test_hessian = x.T @ x / len(x), x_test.T @ x_test / len(x_test)

    def precondition(gradient):
        return jnp.tensordot(preconditioner, gradient, 1)

    def take_step(state, rate):
        mean, covariance = state
        momentum, gradient_lr, momentum_lr, decay, strength, centring = rate

        def apply_update(weights, buffer, average, data_gradient, multiply=precondition):
            gradient = multiply(data_gradient + ridge * weights)
            buffer = momentum * buffer + gradient
            weights = weights - gradient_lr * gradient - momentum_lr * buffer
            return jnp.stack([weights, buffer, decay * average + (1 - decay) * weights])

        def update_rows(blocks):
            return apply_update(*blocks, jnp.tensordot(hessian, blocks[0], 1))

        losses = [
            jnp.sum((inputs @ mean[2] - labels) ** 2) / len(inputs)
            + jnp.vdot(second_moment, covariance[2, :, 2])
            for inputs, labels, second_moment in [(x, y, hessian), (x_test, y_test, test_hessian)]
        ]
        residuals, weight_covariance = x @ mean[0] - y, covariance[0, :, 0]
        gradient = x.T @ residuals / len(x)
        squares = jnp.sum(residuals**2, 1) + jnp.sum((x @ weight_covariance) * x, 1)
        noise = strength * (x.T * squares[None]) @ x / len(x)
        noise -= centring * (hessian @ weight_covariance @ hessian + gradient @ gradient.T)
        noise = preconditioner @ noise @ preconditioner
        response = apply_update(0.0, 0.0, 0.0, 1.0, multiply=lambda gradient: gradient)
        covariance = update_rows(update_rows(covariance).transpose(2, 3, 0, 1))
        covariance += jnp.einsum("a,b,kl->akbl", response, response, noise)
        return (apply_update(*mean, gradient), covariance), jnp.stack(losses)

    size = x.shape[1]
    start = jnp.zeros((3, size, y.shape[1])), jnp.zeros((3, size, 3, size))
    return jax.lax.scan(take_step, start, rates)[1]


def compute_exact_losses(
    arrays, optimizer, steps, *, batch=1, batch_fraction=None, ridge=0.0, preconditioner=None
):
    """The train and test losses at integer `steps`, for `arrays = x, y, x_test, y_test`."""
    x, y, x_test, y_test = arrays
    step_count = int(np.max(steps)) + 1
    *rates, strength, _ = tabulate_rates(optimizer, step_count, batch, batch_fraction, len(x)).T
    rates = np.column_stack([*rates, strength, strength * (batch_fraction is None)])
    arrays = x, y.reshape(len(x), -1), x_test, y_test.reshape(len(x_test), -1)
    preconditioner = np.eye(x.shape[1]) if preconditioner is None else preconditioner
    return _run_recursion(*arrays, rates, ridge, preconditioner)[np.asarray(steps, int)].T


def compute_exact_stable_lr(x, *, batch=1, batch_fraction=None, momentum=0.0):
    """Where the stationary map of the rows' squared residuals has spectral radius 1.

    `response` is the stationary covariance of two heavy-ball modes under the same unit noise.
    """
    _, singular, right = np.linalg.svd(x / len(x) ** 0.5, full_matrices=False)
    is_kept = singular > 1e-7 * singular[0]
    x, z = x @ right[is_kept].T, singular[is_kept] ** 2
    strength = 1 / batch if batch_fraction is None else (1 / batch_fraction - 1) / len(x)
    centring = strength * (batch_fraction is None) * np.outer(z, z)
    low, high, squares = 0.0, 2 * (1 + momentum) / z[0], np.ones(len(x))
    for _ in range(24):
        lr = (low + high) / 2
        a, b = lr * z[:, None], lr * z[None]
        damped = (1 - momentum) ** 2 * ((1 + momentum) * (a + b) - a * b)
        response = lr**2 * (1 - momentum**2) / (damped + momentum * (a - b) ** 2)
        response = strength * response / (1 + centring * response)
        for _ in range(12):
            squares = np.sum(x @ (response * ((x.T * squares) @ x) / len(x)) * x, 1)
            radius = np.linalg.norm(squares)
            squares /= radius
        low, high = (lr, high) if radius < 1 else (low, lr)
    return lr

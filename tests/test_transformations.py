"""jit, vmap and derivatives of every order, alone and combined."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences

import losscast as lc

STEPS = np.array([3.0, 500.0, 1e5, 1e9])
# alpha, beta, width, noise, lr, batch, dim
PARAMETERS = np.array([0.7, 0.7, 1600.0, 1e-4, 0.15, 2.0, 6400.0])


def predict_curve(x):
    problem = lc.LeastSquares(lc.power_law(x[0], x[1], x[6]), width=x[2], noise_variance=x[3])
    return lc.predict(problem, lc.SGD(x[4]), STEPS, batch=x[5])


@jax.jit
def compute_log_loss(x):
    return jnp.log(predict_curve(x).test_loss)


compute_forward_jacobian = jax.jit(jax.jacfwd(compute_log_loss))


@jax.jit
def compute_vjp(x, weights):
    return jax.vjp(lambda x: predict_curve(x).test_loss, x)[1](weights)[0]


@pytest.mark.parametrize(
    "x",
    [
        PARAMETERS,
        [0.5, 0.5, 1e4, 1e-4, 0.05, 2.0, 1e12],
        [0.25, 0.25, 1e9, 1e-4, 1e-6, 2.0, 4e9],
        [1.5, -0.3, 50.0, 1e-4, 0.3, 1.0, 100.5],
    ],
)
def test_both_modes_match_finite_differences(x):
    x = np.array(x)
    jacobian = compute_forward_jacobian(x)
    np.testing.assert_allclose(
        jacobian * x, central_differences(compute_log_loss, x) * x, 1e-3, atol=2e-4
    )
    weights = np.array([1.0, -2.0, 3.0, 0.5])
    np.testing.assert_allclose(
        compute_vjp(x, weights / np.exp(compute_log_loss(x))) * x,
        weights @ jacobian * x,
        rtol=1e-6,
        atol=1e-9,
    )


def test_jit_matches_the_eager_call():
    np.testing.assert_allclose(
        compute_log_loss(PARAMETERS), np.log(predict_curve(PARAMETERS).test_loss), rtol=1e-10
    )


def test_hessian():
    hessian = jax.jit(jax.hessian(lambda x: compute_log_loss(x)[2]))(PARAMETERS)
    expected = central_differences(lambda x: compute_forward_jacobian(x)[2], PARAMETERS)
    scale = np.outer(PARAMETERS, PARAMETERS)
    np.testing.assert_allclose(hessian * scale, expected * scale, rtol=2e-3, atol=2e-3)


def test_reverse_over_reverse_and_the_derivative_in_steps():
    def compute_loss(lr, step):
        return lc.predict(lc.LeastSquares(lc.Spectrum([1.0], [1.0])), lc.SGD(lr), step).test_loss

    def compute_exact_loss(lr, step):
        return (1 - 2 * lr + 3 * lr**2) ** step

    actual, expected = (
        jax.jit(jax.grad(jax.grad(f), (0, 1)))(1e-3, 900.0)
        for f in (compute_loss, compute_exact_loss)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


PARAMETER_BATCH = np.tile(PARAMETERS, (5, 1))
PARAMETER_BATCH[1, 4], PARAMETER_BATCH[2, 4], PARAMETER_BATCH[3, 0], PARAMETER_BATCH[4, 4] = (
    5.0,
    -1.0,
    np.nan,
    0.3,
)


def test_a_failed_batch_element_does_not_affect_the_others():
    curves = jax.jit(jax.vmap(predict_curve))(PARAMETER_BATCH)
    status = lc.Status
    expected = [status.OK, status.DIVERGED, status.INVALID, status.INVALID, status.OK]
    assert curves.status[:, -1].tolist() == expected
    assert np.isposinf(curves.test_loss[1, -1])
    assert np.isnan(curves.test_loss[2:4]).all()
    last_step_cotangent = np.eye(4)[-1]
    gradients = jax.jit(jax.vmap(compute_vjp, (0, None)))(PARAMETER_BATCH, last_step_cotangent)
    assert np.isnan(gradients[1:4]).all()
    for i in (0, 4):
        np.testing.assert_allclose(
            np.log(curves.test_loss[i]), compute_log_loss(PARAMETER_BATCH[i]), rtol=1e-9
        )
        np.testing.assert_allclose(
            gradients[i], compute_vjp(PARAMETER_BATCH[i], last_step_cotangent), rtol=1e-6
        )


def test_a_failed_batch_element_does_not_affect_shared_gradients():
    def sum_valid_losses(shared):
        parameter_batch = jnp.tile(shared, (3, 1)).at[1:, 4].set(jnp.array([5.0, jnp.nan]))
        return jax.vmap(predict_curve)(parameter_batch).test_loss[0].sum()

    np.testing.assert_allclose(
        jax.jit(jax.grad(sum_valid_losses))(PARAMETERS),
        compute_vjp(PARAMETERS, np.ones(4)),
        rtol=1e-6,
    )


def test_steps_before_divergence_keep_their_derivatives():
    diverging = PARAMETER_BATCH[1]
    expected = central_differences(lambda x: np.exp(compute_log_loss(x)[0]), diverging)
    np.testing.assert_allclose(compute_vjp(diverging, np.eye(4)[0]), expected, rtol=1e-3)
    jacobian = compute_forward_jacobian(diverging)
    assert np.isfinite(jacobian[0]).all()
    assert np.isnan(jacobian[-1]).all()

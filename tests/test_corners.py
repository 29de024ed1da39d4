"""Derivatives at boundaries, and user-defined functions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import losscast as lc
from losscast import schedules

ONE_MODE = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))


def test_the_derivative_at_an_integer_dim_is_the_backward_difference():
    @jax.jit
    def compute_risk(dim):
        spectrum = lc.power_law(0.7, 0.7, dim)
        return lc.ridge_risk(
            lc.LeastSquares(spectrum, width=300, samples=100, noise_variance=0.1)
        ).test_loss

    assert jax.jvp(compute_risk, (400.0,), (1.0,))[1] == pytest.approx(
        float(compute_risk(400.0) - compute_risk(399.0)), 5e-3
    )


def test_a_loss_that_converged_to_zero_keeps_its_derivative():
    @jax.jit
    def compute_loss(noise, dim):
        problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim), width=40, noise_variance=noise)
        return lc.predict(problem, lc.SGD(0.02), 1e7).test_loss

    derivative = jax.jit(jax.jacfwd(compute_loss))
    for dim in np.arange(10.0, 30.0):
        assert derivative(0.0, dim) == pytest.approx(float(compute_loss(1.0, dim)), rel=1e-4)


def test_the_ridgeless_train_loss_is_stationary_in_the_ridge():
    def compute_train_loss(ridge):
        spectrum = lc.power_law(0.7, 0.7, 4000)
        problem = lc.LeastSquares(
            spectrum, width=1000, samples=3000, noise_variance=0.1, ridge=ridge
        )
        return lc.ridge_risk(problem).train_loss

    assert jax.jacfwd(compute_train_loss)(0.0) == pytest.approx(0, abs=1e-8)


def test_the_risk_of_an_infinite_spectrum_is_its_noise_variance():
    problem = lc.LeastSquares(lc.power_law(1.5, 0.7, math.inf), noise_variance=0.1)
    assert lc.ridge_risk(problem).test_loss == pytest.approx(0.1)


def test_edges_have_two_derivatives_and_skip_zeros():
    def compute_edges(samples):
        return lc.resolvent.edges(lc.LeastSquares(lc.isotropic(100), samples=samples))

    exact = jax.hessian(lambda samples: (1 + jnp.array([-10, 10]) / samples**0.5) ** 2)(400.0)
    np.testing.assert_allclose(jax.jacfwd(jax.jacfwd(compute_edges))(400.0), exact, rtol=1e-4)
    padded = lc.LeastSquares(lc.Spectrum([1, 0.5, 0], [1, 1, 1]))
    np.testing.assert_allclose(lc.resolvent.edges(padded), [0.5, 1])


def test_a_second_derivative_at_repeated_eigenvalues_is_nan():
    direction = np.random.default_rng(0).normal(size=(3, 3))

    def compute_risk(size):
        data = lc.Dataset(np.eye(3) + size * direction, [1.0, 2.0, 3.0], ridge=0.1)
        return lc.ridge_risk(data).train_loss

    derivative = jax.jacfwd(compute_risk)
    assert derivative(0.0) == pytest.approx(
        float(compute_risk(1e-5) - compute_risk(-1e-5)) / 2e-5, rel=1e-3
    )
    assert np.isnan(jax.jacfwd(derivative)(0.0))


def test_a_schedule_is_retraced_and_divergence_gives_its_closure_nan_derivatives():
    def constant_schedule(step):
        return lr + 0 * step

    for lr in (0.1, 0.01):
        loss = lc.predict(
            ONE_MODE, lc.SGD(schedules.from_function(constant_schedule)), 20
        ).test_loss
        assert loss == pytest.approx((1 - 2 * lr + 3 * lr**2) ** 20)

    def compute_diverged_loss(peak):
        return lc.predict(ONE_MODE, lc.SGD(schedules.from_function(lambda _: peak)), 1e4).test_loss

    assert np.isnan(jax.jacfwd(compute_diverged_loss)(5.0))


def test_unsupported_callables_raise_errors_that_name_the_argument():
    with pytest.raises(ValueError, match="`f`"):
        schedules.from_function(math.cos)
    for shift in (lambda s: np.sqrt(s), lambda s: s / s.sum()):
        with pytest.raises(ValueError, match="`test_covariance`"):
            lc.LeastSquares(lc.power_law(1, 1, 100), test_covariance=shift)
    with pytest.raises(ValueError, match="`steps`"):
        lc.predict(ONE_MODE, lc.SGD(lambda step: [0.1, 0.2][step]), 3)


class SignDescent(lc.Optimizer):
    def init(self, weights):
        return (weights,)

    def change(self, state, gradient, step):
        return (-0.1 * jnp.sign(gradient),)


class PeriodicLrDescent(SignDescent):
    def change(self, state, gradient, step):
        return (-jnp.where(step % 4 == 0, 4e-4, 1e-4) * gradient,)


def test_a_custom_optimizer_must_be_linear_and_may_be_discontinuous():
    with pytest.raises(ValueError, match="simulate"):
        lc.predict(ONE_MODE, SignDescent(), 10)
    cycle = np.prod([1 - 2 * lr + 3 * lr**2 for lr in (4e-4, 1e-4, 1e-4, 1e-4)])
    assert lc.predict(ONE_MODE, PeriodicLrDescent(), 10_000).test_loss == pytest.approx(
        cycle**2500, rel=1e-9
    )


@pytest.mark.parametrize("at", [0.5, 1.0])
def test_a_flow_with_a_temperature_step_matches_its_closed_form(at):
    def compute_loss(at):
        flow = lc.GradientFlow(schedules.step_decay(0.5, at, 0.0))
        return lc.predict(ONE_MODE, flow, 2.0).test_loss

    np.testing.assert_allclose(
        jax.jvp(compute_loss, (at,), (1.0,)), 2 * [math.exp(at - 4)], rtol=1e-4
    )


def test_a_custom_loss_is_retraced():
    def compute_loss(prediction, label):
        return weight * (prediction - label) ** 2

    actual = []
    for weight in (0.5, 2.0):
        problem = lc.TeacherStudent(lc.isotropic(100), samples=300, loss=compute_loss)
        solver = lc.dmft.March(1024, pilots=0, responses=False)
        actual.append(lc.predict(problem, lc.SGD(0.1 / weight), 3, solver=solver).cosine)
    assert actual[0] == pytest.approx(float(actual[1]), rel=1e-6)


@pytest.mark.parametrize(
    ("alpha", "batch", "lr_factor"), [(0.2461, 1.762, 9.02), (1.247, 404.9, 1.014), (0.7, 1.0, 1.2)]
)
def test_a_slow_divergence_overflows_within_the_initial_static_sizes(alpha, batch, lr_factor):
    problem = lc.LeastSquares(lc.power_law(alpha, 0.6, dim=4e4), width=1e4)
    optimizer = lc.SGD(lr_factor * lc.max_stable_lr(problem, batch=batch))
    fixed_size_solver = lc.Volterra(panels=24, segments=384, run=32)
    curve = lc.predict(
        problem, optimizer, lc.log_steps(1e12), batch=batch, solver=fixed_size_solver
    )
    assert (curve.status[-1], curve.test_loss[-1]) == (lc.Status.DIVERGED, np.inf)


@pytest.mark.parametrize("samples", [None, 5, 60])
def test_a_converged_loss_is_constant_up_to_the_maximum_step(samples):
    for width in (10, 23, 158):
        problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 4 * width), width=width, samples=samples)
        curve = lc.predict(problem, lc.SGD(0.1), [1e12, 1e22, 1e24, 1e26, 1e30])
        assert (curve.status == lc.Status.OK).all()
        np.testing.assert_allclose(curve.test_loss, float(curve.test_loss[0]), rtol=1e-4)

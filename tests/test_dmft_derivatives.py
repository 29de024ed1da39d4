"""Mean-field theory's derivatives are correct, or NaN, or raise ValueError."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from teacher_student_cases import CASES, build, make_values_only_solver

import losscast as lc


def compute_finite_differences(function, point, step=1e-5):
    function = jax.jit(function)
    shifts = step * np.diag(point)
    derivatives = [
        (function(point + shift) - function(point - shift)) / shift.sum() for shift in shifts
    ]
    return np.stack(derivatives, axis=-1) / 2


def test_both_modes_match_finite_differences():
    def predict_outputs(point):
        lr, momentum, ridge, samples, noise, alpha, beta, init_scale, temperature = point
        problem = lc.TeacherStudent(
            lc.power_law(alpha, beta, 1000),
            samples=samples,
            loss="logistic",
            ridge=ridge,
            noise_variance=noise,
            init_scale=init_scale,
        )
        rate = lc.schedules.warmup_cosine(lr, 3, 30)
        optimizer = lc.Langevin(lc.SGD(rate, momentum), temperature)
        curve = lc.predict(
            problem, optimizer, 20, batch_fraction=0.3, solver=make_values_only_solver(2048)
        )
        return jnp.stack([curve.cosine, curve.train_loss, curve.test_loss, curve.test_error])

    point = np.array([0.5, 0.6, 0.02, 2000, 0.2, 0.3, 0.5, 0.7, 0.05])
    expected = compute_finite_differences(predict_outputs, point) * point[None]
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(
            jax.jit(mode(predict_outputs))(point) * point[None], expected, rtol=1e-4, atol=1e-7
        )


def test_derivatives_with_respect_to_closure_variables():
    def predict_loss(point):
        problem = lc.TeacherStudent(
            lc.isotropic(300),
            samples=900,
            loss=lambda prediction, label: optax.huber_loss(prediction, label, delta=point[0]),
            hidden=2,
            activation=lambda field: jnp.tanh(point[1] * field),
            regularizer=lambda weights: point[2] * jnp.sum(weights**4),
        )
        rate = lc.schedules.from_function(lambda step: point[3] / (1 + step / 10))
        return lc.predict(
            problem, lc.SGD(rate), 8, batch_fraction=0.5, solver=make_values_only_solver(1024)
        ).test_loss

    point = np.array([0.5, 0.8, 10.0, 1.0])
    assert_allclose(
        jax.grad(predict_loss)(point),
        compute_finite_differences(predict_loss, point, 1e-7),
        rtol=1e-4,
    )


def test_the_gradient_across_history_resizing():
    def predict_cosine(point):
        problem, _ = build(CASES[2])
        return lc.predict(
            problem, lc.SGD(point[0]), 260, batch_fraction=0.5, solver=make_values_only_solver(4096)
        ).cosine

    point = np.array([0.05])
    assert_allclose(
        jax.jit(jax.grad(predict_cosine))(point),
        compute_finite_differences(predict_cosine, point),
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    ("name", "values"), [("batch_fraction", (0.2, 0.9, 1.0)), ("batch", (400.0, 4000.0))]
)
def test_square_loss_has_the_derivatives_of_least_squares(name, values):
    def predict_loss(point, key):
        lr, momentum, ridge, samples, noise, batch = point
        shared = {"samples": samples, "ridge": ridge, "noise_variance": noise}
        run = {"optimizer": lc.SGD(lr, momentum), "steps": 20, name: batch}
        if key is None:
            return lc.predict(lc.LeastSquares(lc.isotropic(1000), **shared), **run).test_loss
        problem = lc.TeacherStudent(lc.isotropic(1000), loss="square", init_scale=0, **shared)
        return lc.predict(problem, **run, solver=make_values_only_solver(), key=key).test_loss

    gradient = jax.jit(jax.grad(predict_loss))
    for value in values:
        point = jnp.array([0.05, 0.4, 0.05, 2000, 0.2, value])
        mean = np.mean([gradient(point, jax.random.key(seed)) for seed in range(8)], axis=0)
        assert_allclose(mean, gradient(point, None), rtol=0.03)


def test_the_derivative_in_the_batch_fraction():
    def predict_cosine(fraction, key):
        run = *build(CASES[2]), 30
        return lc.predict(
            *run, batch_fraction=fraction, solver=make_values_only_solver(), key=key
        ).cosine

    value, cosine_derivative = jax.jit(predict_cosine), jax.jit(jax.grad(predict_cosine))
    # No endpoint is 1: there the factors lose rank, which shifts the particles' bias by about 3e-5.
    for fraction, low, high, seed_count in ((0.2, 1 / 6, 1 / 4, 64), (0.9, 5 / 6, 45 / 46, 256)):
        keys = [jax.random.key(seed) for seed in range(seed_count)]
        # The endpoints are equidistant in 1 / fraction, in which the cosine is nearly linear.
        difference = np.mean([value(high, key) - value(low, key) for key in keys])
        expected = difference / (1 / low - 1 / high) / fraction**2
        assert_allclose(
            np.mean([cosine_derivative(fraction, key) for key in keys]), expected, rtol=0.03
        )
    assert_allclose(cosine_derivative(1.0, keys[0]), expected * 0.9**2, rtol=0.5)


def test_nan_gradients_do_not_propagate_across_vmap_elements_or_steps():
    problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="square")

    def predict_outputs(lr):
        curve = lc.predict(
            problem, lc.SGD(lr), [1, 60], solver=make_values_only_solver(512, pilots=1)
        )
        return jnp.append(curve.test_loss, curve.uncertainty[0])

    derivatives = jax.jit(jax.vmap(jax.jacrev(predict_outputs)))(jnp.array([0.1, 20.0, -1.0]))
    assert np.isfinite(derivatives).tolist() == [
        [True, True, False],
        [True, False, False],
        [False] * 3,
    ]
    # One step from an error of squared norm 2: the Hessian's second moment is 1 + dim / samples.
    assert_allclose(derivatives[:2, 0], [2 * (3 * lr - 2) for lr in (0.1, 20)], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "optimizer", "name"),
    [
        ({"loss": "hinge"}, lc.SGD, "hinge"),
        ({"loss": lambda p, y: jnp.abs(p - y)}, lc.SGD, "`loss`"),
        ({"loss": lambda p, y: (p - (y > 0.5)) ** 2}, lc.SGD, "`loss`"),
        ({"activation": jax.nn.relu}, lc.SGD, "`activation`"),
        ({"regularizer": lambda w: 1e-3 * jnp.abs(w).sum()}, lc.SGD, "`regularizer`"),
        ({}, optax.adam, "Adam"),
    ],
)
def test_the_derivative_of_a_nonsmooth_run_raises(settings, optimizer, name):
    problem = lc.TeacherStudent(lc.isotropic(50), samples=100, **{"loss": "square"} | settings)
    with pytest.raises(ValueError, match=name):
        jax.grad(
            lambda lr: (
                lc.predict(problem, optimizer(lr), 3, solver=make_values_only_solver(256)).cosine
            )
        )(0.1)


def test_a_jump_that_depends_on_a_tracer_gives_nan():
    def predict_cosine(margin):
        def loss(prediction, label):
            return jax.nn.relu(margin - prediction * jnp.sign(label))

        problem = lc.TeacherStudent(lc.isotropic(50), samples=100, loss=loss)
        return lc.predict(problem, lc.SGD(0.1), 3, solver=make_values_only_solver(256)).cosine

    assert np.isnan(jax.jit(jax.grad(predict_cosine))(1.0))


def test_second_derivatives_are_an_error():
    def predict_cosine(lr, fraction):
        problem, _ = build(CASES[2])
        return lc.predict(
            problem, lc.SGD(lr), 3, batch_fraction=fraction, solver=make_values_only_solver(256)
        ).cosine

    with pytest.raises(ValueError, match="first derivatives only"):
        jax.jacfwd(jax.grad(predict_cosine), argnums=1)(0.1, 0.5)


def test_an_optax_rate_can_be_vmapped():
    problem, _ = build(CASES[5])

    def predict_cosine(lr):
        return lc.predict(problem, optax.adam(lr), 3, solver=make_values_only_solver(1024)).cosine

    assert_allclose(
        jax.vmap(predict_cosine)(jnp.array([0.01, 0.02]))[1], predict_cosine(0.02), rtol=1e-6
    )

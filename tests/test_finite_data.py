"""Many passes: limits, shift, gradient flow, derivatives and the Volterra terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from recursion import compute_data_modes, compute_reference_losses

import losscast as lc

STEPS = lc.log_steps(1e12, 40)


def make_finite_problem(width=200, samples=500, dim=800, **options):
    options = {"noise_variance": 0.05, **options}
    return lc.LeastSquares(lc.power_law(0.6, 0.5, dim), width=width, samples=samples, **options)


def predict_gradient_descent(problem, steps=STEPS):
    return lc.predict(problem, lc.SGD(0.5), steps, batch_fraction=1)


@pytest.mark.parametrize(
    ("width", "samples", "ridge"),
    [(200, 500, 0.0), (500, 200, 0.0), (2000, 3000, 0.0), (800, 500, 0.0), (300, 300, 1e-4)],
)
def test_gradient_descent_ends_at_the_ridge_risk(width, samples, ridge):
    problem = make_finite_problem(width, samples, ridge=ridge)
    curve, risk = predict_gradient_descent(problem), lc.ridge_risk(problem)
    assert curve.test_loss[-1] == pytest.approx(float(risk.test_loss), rel=1e-5)
    assert curve.train_loss[-1] == pytest.approx(float(risk.train_loss), rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("spectrum", [lc.power_law(0.6, 0.5, 800), lc.isotropic(800)])
def test_at_the_interpolation_threshold_the_test_loss_grows_as_a_square_root(spectrum):
    problem = lc.LeastSquares(spectrum, width=300, samples=300, noise_variance=0.05)
    curve = lc.predict(problem, lc.SGD(0.1), [0, 1e10, 1e12], batch_fraction=1)
    assert curve.test_loss[0] == pytest.approx(float(curve.train_loss[0]), rel=1e-6)
    assert curve.test_loss[2] / curve.test_loss[1] == pytest.approx(10, rel=2e-2)
    assert curve.train_loss[1] / curve.train_loss[2] == pytest.approx(10, rel=2e-2)
    assert np.isposinf(lc.ridge_risk(problem).test_loss)


def test_many_samples_tend_to_one_pass():
    many = lc.predict(make_finite_problem(samples=1e12), lc.SGD(0.2), STEPS, batch=4)
    one_pass = lc.predict(make_finite_problem(samples=None), lc.SGD(0.2), STEPS, batch=4)
    np.testing.assert_allclose(many.test_loss, one_pass.test_loss, rtol=1e-4)
    np.testing.assert_allclose(many.train_loss, one_pass.test_loss, rtol=1e-4)


def test_a_function_a_diagonal_and_a_matrix_are_the_same_shift():
    diagonal = lc.power_law(0.6, 0.5, 800).eigenvalues ** 0.5
    function, *others = (
        predict_gradient_descent(make_finite_problem(test_covariance=covariance)).test_loss
        for covariance in (jnp.sqrt, diagonal, np.diag(diagonal))
    )
    np.testing.assert_allclose(others, [function, function], rtol=1e-4)


def test_a_discontinuous_shift_is_resolved_or_raises():
    def truncate_eigenvalues(eigenvalues):
        return jnp.where(eigenvalues < 1.7e-3, eigenvalues, 0.0)

    diagonal = truncate_eigenvalues(lc.power_law(0.6, 0.5, 500).eigenvalues)
    function, explicit = (
        predict_gradient_descent(make_finite_problem(dim=500, test_covariance=c))
        for c in (truncate_eigenvalues, diagonal)
    )
    np.testing.assert_allclose(function.test_loss, explicit.test_loss, rtol=1e-4)
    with pytest.raises(ValueError, match="test_covariance"):
        lc.ridge_risk(
            make_finite_problem(dim=1e7, test_covariance=lambda s: jnp.where(s < 1e-4, s, 0.0))
        )


def test_a_full_test_covariance_matches_the_mean_over_draws():
    rng = np.random.default_rng(0)
    spectrum = lc.power_law(0.3, 0.3, 200)
    factors = rng.normal(size=(200, 30)) / 50 + np.asarray(spectrum.target)[:, None] / 30
    problem = lc.LeastSquares(
        spectrum, width=120, samples=300, noise_variance=0.1, test_covariance=factors @ factors.T
    )
    steps = np.array([0, 1, 10, 100, 1e4])
    draws = np.array(
        [
            predict_gradient_descent(problem.draw(jax.random.key(i)), steps).test_loss
            for i in range(100)
        ]
    )
    curve = predict_gradient_descent(problem, steps)
    # The finite-size error is about 1 / width.
    tolerance = 4 * draws.std(0) / 10 + 0.01 * draws.mean(0)
    assert (np.abs(curve.test_loss - draws.mean(0)) <= tolerance).all()
    assert predict_gradient_descent(problem).test_loss[-1] == pytest.approx(
        float(lc.ridge_risk(problem).test_loss), 1e-5
    )


@pytest.mark.parametrize(
    "covariance", [-np.ones(3), [[1, 2, 0], [2, 1, 0], [0, 0, 1]], np.ones(4), lambda s: s - 0.9]
)
def test_invalid_test_covariance_raises_an_error_that_names_it(covariance):
    with pytest.raises(ValueError, match="`test_covariance`"):
        lc.ridge_risk(lc.LeastSquares(lc.power_law(1, 1, 3), test_covariance=covariance))


@jax.jit
def compute_log_losses(x):
    alpha, width, samples, noise, ridge, shift, lr, fraction = x
    problem = lc.LeastSquares(
        lc.power_law(alpha, 0.5, 800),
        width=width,
        samples=samples,
        noise_variance=noise,
        ridge=ridge,
        test_covariance=lambda eigenvalues: eigenvalues**shift,
    )
    curve = lc.predict(problem, lc.SGD(lr), [20, 3000, 1e9], batch_fraction=fraction)
    return jnp.log(jnp.append(curve.train_loss, curve.test_loss))


compute_log_loss_jacobian = jax.jit(jax.jacrev(compute_log_losses))


@pytest.mark.parametrize("samples", [500.0, 200.0, 80.0])
def test_derivatives_in_all_parameters(samples):
    x = np.array([0.6, 200.0, samples, 0.05, 1e-4, 1.2, 0.4, 0.05])
    expected = central_differences(compute_log_losses, x, relative_step=3e-3)
    np.testing.assert_allclose(compute_log_loss_jacobian(x) * x, expected * x, rtol=1e-3, atol=2e-4)


def test_the_derivative_in_the_batch_fraction_at_gradient_descent():
    x = np.array([0.6, 200.0, 500.0, 0.05, 1e-4, 1.2, 0.4, 1.0])
    noisy = compute_log_losses(x * np.append(np.ones(7), 0.5))
    # The noise is (1 - b) / b, and the loss is nearly linear in it.
    np.testing.assert_allclose(
        compute_log_loss_jacobian(x)[:, -1], compute_log_losses(x) - noisy, rtol=1e-2
    )


def test_gradient_flow_is_the_limit_of_small_steps():
    time = np.array([0.01, 1.0, 77.0, 1e4, 1e8])
    cooling = lc.schedules.step_decay(0.1, 50, 0.2)
    flow = lc.predict(make_finite_problem(), lc.GradientFlow(cooling), time)
    batch = lc.schedules.step_decay(1e-6 / 0.1, 50e6, 5)
    steps = lc.predict(make_finite_problem(), lc.SGD(1e-6), time / 1e-6, batch=batch)
    np.testing.assert_allclose(flow.test_loss, steps.test_loss, rtol=1e-4)
    np.testing.assert_allclose(flow.train_loss, steps.train_loss, rtol=1e-4)


def test_gradient_flow_on_one_mode():
    time = np.array([1e-3, 1.0, 20.0]) / 1e6
    problem = lc.LeastSquares(lc.Spectrum([1e6], [1e-3]))
    curve = lc.predict(problem, lc.GradientFlow(0.3e-6), time)
    np.testing.assert_allclose(curve.test_loss, np.exp((2 * 0.3 - 2) * 1e6 * time), rtol=1e-4)


def make_arrays(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    scales = np.arange(1, columns + 1) ** -0.6
    x, x_test = (rng.normal(size=(count, columns)) * scales for count in (rows, 4000))
    y, y_test = (a @ scales + 0.3 * rng.normal(size=len(a)) for a in (x, x_test))
    return x, y, x_test, y_test


@pytest.mark.parametrize("columns", [40, 600])
def test_a_mean_that_alternates_in_sign(columns):
    data = make_arrays(900, columns)
    modes, steps = compute_data_modes(*data), np.r_[250:262, 1000:1004, 5000:5002]
    optimizer = lc.SGD(1.998 / modes.z.max())
    expected = compute_reference_losses(modes, optimizer, steps, batch_fraction=1, samples=900)
    assert abs(expected[1, 6] / expected[1, 7] - 1) > 1e-3
    curve = lc.predict(lc.Dataset(*data), optimizer, steps, batch_fraction=1)
    np.testing.assert_allclose([curve.train_loss, curve.test_loss], expected, rtol=1e-4)


def test_solving_the_volterra_terms_reproduces_the_curve():
    problem, optimizer, steps = make_finite_problem(ridge=1e-3), lc.SGD(0.05, 0.8), np.arange(3000)
    terms = lc.volterra.terms(problem, optimizer, steps, batch=4)
    curve = lc.predict(problem, optimizer, steps, batch=4)
    train = lc.volterra.solve(terms.train_forcing, terms.train_kernel)
    test = terms.test_forcing + np.append(0, np.convolve(terms.test_kernel, train)[:2999])
    np.testing.assert_allclose([train, test], [curve.train_loss, curve.test_loss], rtol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(60, 20), (20, 60)])
def test_cross_validation_matches_its_closed_form(rows, columns):
    x, y, *_ = make_arrays(rows, columns)
    gram = x @ x.T / rows
    gram_resolvent = np.linalg.inv(gram + 0.01 * np.eye(rows))
    expected = np.mean((gram_resolvent @ y) ** 2) / np.mean(np.diag(gram_resolvent)) ** 2
    data = lc.Dataset(x, y, ridge=0.01)
    assert lc.gcv_risk(data) == pytest.approx(expected, rel=1e-7)
    for data in (lc.Dataset(x, y, ridge=0.01), lc.Dataset(x, y, ridge=0.0)):
        final_loss = lc.gcv_curve(data, lc.SGD(0.3), 1e9, batch_fraction=1).test_loss
        assert final_loss == pytest.approx(float(lc.gcv_risk(data)), rel=1e-4)


@pytest.mark.parametrize("rows", [200, 500])
def test_cross_validation_follows_the_test_curve(rows):
    steps, ratios = lc.log_steps(1e6, 20), []
    for seed in range(12):
        data = lc.Dataset(*make_arrays(rows, 300, seed))
        estimate = lc.gcv_curve(data, lc.SGD(0.4), steps, batch=4)
        expected = lc.predict(data, lc.SGD(0.4), steps, batch=4)
        np.testing.assert_allclose(estimate.train_loss, expected.train_loss, rtol=1e-4, atol=1e-12)
        ratios.append(estimate.test_loss / expected.test_loss)
    assert (np.abs(np.mean(ratios, 0) - 1) < 4 * np.std(ratios, 0) / 12**0.5).all()
    assert expected.test_loss[-1] > 2 * expected.train_loss[-1]

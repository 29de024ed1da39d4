"""Fixed points and deterministic equivalents, against closed forms and sampled matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from hypothesis import given, settings, strategies as st

import losscast as lc
from losscast import resolvent


@settings(max_examples=100)
@given(st.floats(-3, 3), st.floats(-8, 4), st.floats(-3.1415, 3.1415))
def test_the_isotropic_root_is_the_physical_branch_of_its_quadratic(log_ratio, log_size, angle):
    ratio, ridge = 10**log_ratio, 10**log_size * np.exp(1j * angle)
    problem = lc.LeastSquares(lc.isotropic(1e4 * ratio), samples=1e4)
    low, top = (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2
    root, linear = np.sqrt(ridge + low) * np.sqrt(ridge + top), ridge + ratio - 1
    expected = (
        (linear + root) / 2 if abs(linear + root) > abs(linear) else 2 * ridge / (root - linear)
    )
    assert resolvent.fixed_point(problem, ridge).kappa == pytest.approx(expected, rel=1e-7)


@settings(max_examples=60)
@given(st.floats(0.1, 2), st.sampled_from([30, 100, 400, 3000]), st.sampled_from([30, 100, 1000]))
def test_the_branch_matches_slow_continuation(alpha, width, samples):
    spectrum = lc.power_law(alpha, 0.5, 400)
    s = np.asarray(spectrum.eigenvalues)[:, None]
    sizes = np.geomspace(s[-1, 0] / 10, 10, 30)
    problem = lc.LeastSquares(spectrum, width=width, samples=samples)
    k = np.asarray(resolvent.fixed_point(problem, sizes).kappa, complex)
    for gap in np.geomspace(np.pi, 1e-3, 100).repeat(2):
        ridge = -sizes * np.exp(-1j * gap)
        df, negative_df_derivative = (s / (s + k)).sum(0), (s / (s + k) ** 2).sum(0)
        a, b = 1 - df / width, 1 - df / samples
        k -= (k * a * b - ridge) / (a * b + k * negative_df_derivative * (b / width + a / samples))
    np.testing.assert_allclose(resolvent.fixed_point(problem, ridge).kappa, k, rtol=1e-6)


def test_the_fixed_point_is_differentiated_implicitly():
    @jax.jit
    def compute_kappa(x):
        problem = lc.LeastSquares(lc.power_law(x[0], 0.5, 400), width=x[1], samples=x[2])
        values = [resolvent.fixed_point(problem, r).kappa for r in (x[3], x[3] * (0.1j - 1))]
        return jnp.array([values[0], values[1].real, values[1].imag])

    x = np.array([0.5, 100.0, 150.0, 0.02])
    np.testing.assert_allclose(
        jax.jacrev(compute_kappa)(x), central_differences(compute_kappa, x), rtol=1e-6
    )


def test_the_density_and_edges_match_a_draw():
    problem = lc.LeastSquares(lc.power_law(0.2, 0.5, 1500), width=600, samples=1200)
    eigenvalues = np.asarray(problem.draw(jax.random.key(0)).diagonalized.eigenvalues)
    low, top = resolvent.edges(problem)
    np.testing.assert_allclose([low, top], eigenvalues[[0, -1]], rtol=0.15)
    z = np.geomspace(low, top, 2000)
    cumulative = np.cumsum(resolvent.spectral_density(problem, z) * np.gradient(z))
    assert cumulative[-1] == pytest.approx(1, abs=1e-3)
    assert np.abs(cumulative - np.searchsorted(eigenvalues, z) / 600).max() < 0.01


def test_a_density_finer_than_the_compression_raises():
    problem = lc.LeastSquares(lc.power_law(0.5, 0.5, 4e9), width=1e9)
    with pytest.raises(ValueError, match="broadening"):
        resolvent.spectral_density(problem, 1e-5)
    # Far above the width's floor, eigenvalue 1 / j has rank j.
    fine, coarse = (
        resolvent.spectral_density(problem, 1e-5, broadening) for broadening in (0.01, 0.02)
    )
    # The width raises it by the fraction df / width, which itself grows as j.
    width_correction = 1 + 2 * float(resolvent.degrees_of_freedom(problem, 1e-5)) / 1e9
    assert 2 * fine - coarse == pytest.approx(width_correction * 1e10 / 1e9, rel=1e-3)


def compute_sampling_error(dim, ridges, product):
    """The equivalent's error in a few bilinear forms, against the mean of 20 draws."""
    rng = np.random.default_rng(dim)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    root = rotation * np.linspace(0.3, 1.5, dim) @ rotation.T
    a, identity = root @ root, np.eye(dim)
    matrix = np.diag(np.linspace(0, 2, dim)) + a + rng.normal(size=(dim, dim)) / dim**0.5
    one_point_samples, two_point_samples = [], []
    for _ in range(20):
        x = rng.normal(size=(3 * dim // 2, dim))
        b = x.T @ x / len(x)
        left, right = (a @ b, b @ a) if product else (root @ b @ root,) * 2
        one_point_samples.append(np.linalg.inv(ridges[0] * identity + left))
        two_point_samples.append(
            one_point_samples[-1] @ matrix @ np.linalg.inv(ridges[1] * identity + right)
        )
    one_point = resolvent.one_point(a, ridges[0], samples=len(x))
    two_point = resolvent.two_point(a, matrix, *ridges, samples=len(x), product=product)
    return max(
        abs(np.trace(probe @ np.mean(draws, 0)) / np.trace(probe @ equivalent) - 1)
        for probe in (identity, a, matrix)
        for draws, equivalent in ((one_point_samples, one_point), (two_point_samples, two_point))
    )


@pytest.mark.parametrize("product", [False, True])
@pytest.mark.parametrize("ridges", [(0.05, 0.1), (0.2j, 0.1 - 0.1j)])
def test_equivalents_approach_sampled_matrices(ridges, product):
    small, large = (compute_sampling_error(dim, ridges, product) for dim in (10, 240))
    assert large < min(small / 4, 0.02)


def test_responses_and_transforms_agree():
    problem = lc.LeastSquares(lc.power_law(0.6, 0.5, 400), width=100, samples=150, ridge=0.02)
    point = resolvent.fixed_point(problem)
    s = problem.spectrum.eigenvalues
    assert point.df == pytest.approx(np.sum(s / (s + point.kappa)))
    assert point.df2 == pytest.approx(np.sum(s**2 / (s + point.kappa) ** 2))
    assert point.s_width == pytest.approx(1 / (1 - point.df / 100))
    assert point.kappa_samples == pytest.approx(0.02 / (1 - point.df / 150))
    assert resolvent.s_transform(problem) == pytest.approx(point.kappa / 0.02)
    kappa = resolvent.fixed_point(problem, 0.3j).kappa
    assert resolvent.response(problem, 0.3) == pytest.approx(0.3j / kappa)


def test_the_risk_form_matches_ridge_solutions_at_two_ridges():
    problem = lc.LeastSquares(
        lc.power_law(0.3, 0.3, 400), width=150, samples=250, noise_variance=0.2
    )
    products = []
    for seed in range(30):
        instance = problem.draw(jax.random.key(seed))
        x, y, spectrum = np.asarray(instance.x), np.asarray(instance.y)[:, 0], instance.spectrum
        errors = [
            spectrum.target
            - instance.features @ np.linalg.solve(x.T @ x + 250 * r * np.eye(150), x.T @ y)
            for r in (1e-3, 0.1)
        ]
        products.append(np.sum(errors[0] * spectrum.eigenvalues * errors[1]) + 0.2)
    tolerance = 4 * np.std(products) / 30**0.5
    assert resolvent.risk_form(problem, 1e-3, 0.1) == pytest.approx(
        np.mean(products), abs=tolerance
    )


@pytest.mark.parametrize("samples", [20.0, 99.0, 101.0, 1000.0])
def test_ridgeless_regression_has_its_closed_form(samples):
    risk = lc.ridge_risk(lc.LeastSquares(lc.isotropic(100), samples=samples, noise_variance=0.3))
    learned_fraction = min(samples / 100, 1)
    label_variance = 0.3 * min(samples, 100) / abs(samples - 100)
    assert risk.bias == pytest.approx((1 - learned_fraction) ** 2, abs=1e-9)
    assert risk.label_variance == pytest.approx(label_variance)
    assert risk.test_loss == pytest.approx(1 - learned_fraction + label_variance + 0.3)
    assert risk.test_loss == pytest.approx(risk.bias + risk.variance + 0.3)
    assert risk.train_loss == pytest.approx(0.3 * max(1 - 100 / samples, 0), abs=1e-12)


def test_double_descent_and_its_derivatives():
    @jax.jit
    def compute_risk(x):
        spectrum = lc.power_law(x[0], 0.5, 4000)
        problem = lc.LeastSquares(
            spectrum, width=x[1], samples=x[2], noise_variance=0.1, ridge=x[3]
        )
        return lc.ridge_risk(problem).test_loss

    losses = [compute_risk(np.array([0.6, width, 300, 0])) for width in (50, 290, 300, 310, 3000)]
    assert losses[0] < losses[1] < losses[2] > losses[3] > losses[4]
    x = np.array([0.6, 500, 300, 1e-4])
    np.testing.assert_allclose(
        jax.jit(jax.grad(compute_risk))(x), central_differences(compute_risk, x), rtol=1e-5
    )


def test_one_draws_ridge_risk_is_its_linear_solve():
    problem = lc.LeastSquares(lc.power_law(0.6, 0.5, 50), samples=30, noise_variance=0.1)
    instance = problem.draw(jax.random.key(0))
    error = np.linalg.pinv(instance.x) @ instance.y[:, 0] - instance.spectrum.target
    expected = np.sum(instance.spectrum.eigenvalues * error**2) + 0.1
    assert lc.ridge_risk(instance).test_loss == pytest.approx(float(expected), rel=1e-7)


@pytest.mark.parametrize("ridge", [-1.0, np.nan, [], "small"])
def test_invalid_ridge_raises_an_error_that_names_it(ridge):
    with pytest.raises(ValueError, match="`ridge`"):
        resolvent.fixed_point(lc.LeastSquares(lc.isotropic(10), samples=5), ridge)

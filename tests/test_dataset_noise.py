"""SGD on fixed training rows, against the exact recursion of its second moments."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from approximation import approx
from row_recursion import compute_exact_losses, compute_exact_stable_lr
from sklearn.datasets import load_diabetes, load_digits

import losscast as lc

STEPS = np.array([0, 1, 3, 10, 30, 100, 300, 1000])
KEY = jax.random.key(0)


def standardize_columns(array):
    deviation = array.std(0)
    return (array - array.mean(0)) / np.where(deviation > 0, deviation, 1)


@functools.cache
def load_public_dataset(name):
    """Return the full dataset as both the training set and the test set."""
    if name == "diabetes":
        x, y = map(standardize_columns, load_diabetes(return_X_y=True))
    else:
        pixels, digits = load_digits(return_X_y=True)
        x, y = (
            pixels / 16 if name == "digits" else standardize_columns(pixels),
            2.0 * (digits % 2) - 1,
        )
    return x, y, x, y


@functools.cache
def make_arrays(name, mode_count=30):
    """Return data with two outputs and `mode_count` eigenvalues, so all share compiled code."""
    rng = np.random.default_rng(0)
    row_count = mode_count if name == "wide" else 4 * mode_count + 150
    shape = row_count + 100, 3 * mode_count if name == "wide" else mode_count
    ranks = np.arange(1.0, shape[1] + 1)
    x = {
        "heavy_tailed": rng.standard_t(3, shape) * ranks**-0.5,
        "long_rows": rng.normal(size=shape) * rng.lognormal(0, 0.7, (shape[0], 1)) / ranks,
        "sparse": rng.normal(size=shape) * (rng.random(shape) < 0.05),
        "noiseless": rng.normal(size=shape) * (rng.random(shape) < 0.05),
        "binary": 1.0 * (rng.random(shape) < 0.7 / ranks),
        "one_hot": np.eye(shape[1])[np.arange(shape[0]) % shape[1]],
        "wide": rng.standard_t(4, shape) * ranks**-0.5,
    }[name]
    y = x @ rng.normal(size=(shape[1], 2))
    y += (name != "noiseless") * 0.3 * y.std() * rng.normal(size=y.shape)
    return x[:row_count], y[:row_count], x[row_count:], y[row_count:]


def assert_matches_recursion(arrays, optimizer, steps=STEPS, *, ridge=0, **batch):
    curve = lc.predict(lc.Dataset(*arrays, ridge=ridge), optimizer, steps, **batch)
    train, test = compute_exact_losses(arrays, optimizer, steps, ridge=ridge, **batch)
    np.testing.assert_array_equal(curve.status, lc.Status.OK)
    np.testing.assert_allclose(curve.train_loss, train, rtol=1e-2, atol=1e-9 * train[0])
    np.testing.assert_allclose(curve.test_loss, test, rtol=1e-2, atol=1e-9 * test[0])
    assert np.all(np.abs(curve.test_loss - test) <= curve.uncertainty + 1e-12 * test[0])


@pytest.mark.parametrize(
    ("name", "batch", "expected"),
    [
        ("digits", 1, 0.1302),
        ("digits", 16, 0.1903),
        ("standardized_digits", 1, 0.000986),
        ("standardized_digits", 16, 0.01563),
        ("diabetes", 1, 0.1429),
        ("diabetes", 16, 0.4538),
    ],
)
def test_public_datasets_near_their_stable_lr(name, batch, expected):
    arrays = load_public_dataset(name)
    stable_lr = lc.max_stable_lr(lc.Dataset(*arrays), batch=batch)
    assert stable_lr == approx(expected, rel=1e-3)
    assert_matches_recursion(arrays, lc.SGD(0.9 * expected), batch=batch)


def test_standardized_digits_diverge_when_simulated_sgd_does():
    data = lc.Dataset(*load_public_dataset("standardized_digits"))
    steps = 3 * STEPS
    for lr, expected in [(0.055, lc.Status.DIVERGED), (0.01563 / 4, lc.Status.OK)]:
        simulated = lc.simulate(data, lc.SGD(lr), steps, batch=16, key=KEY, runs=32)
        curve = lc.predict(data, lc.SGD(lr), steps, batch=16)
        assert curve.status[-1] == simulated.status[-1] == expected
    assert abs(curve.test_loss[-1] - simulated.test_loss[-1]) < 4 * simulated.uncertainty[-1]


@pytest.mark.parametrize("batch", [{"batch": 1}, {"batch": 8}, {"batch": 4096}], ids=str)
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize(
    "name", ["heavy_tailed", "long_rows", "sparse", "noiseless", "binary", "one_hot"]
)
def test_non_gaussian_datasets_near_their_stable_lr(name, momentum, batch):
    arrays = make_arrays(name)
    expected = compute_exact_stable_lr(arrays[0], momentum=momentum, **batch)
    stable_lr = lc.max_stable_lr(lc.Dataset(*arrays), momentum=momentum, **batch)
    assert stable_lr == approx(expected, rel=1e-3)
    assert_matches_recursion(arrays, lc.SGD(0.9 * expected, momentum), **batch)


@pytest.mark.parametrize("name", ["heavy_tailed", "sparse", "wide"])
def test_datasets_whose_pair_modes_are_interpolated(name):
    arrays = make_arrays(name, 140)
    expected = compute_exact_stable_lr(arrays[0], batch=2)
    assert lc.max_stable_lr(lc.Dataset(*arrays), batch=2) == approx(expected, rel=1e-3)
    assert_matches_recursion(arrays, lc.SGD(0.9 * expected), STEPS[:-1], batch=2)


@pytest.mark.parametrize("fraction", [0.005, 0.3])
def test_batch_fraction_with_schedule_ridge_and_averaging(fraction):
    arrays = make_arrays("heavy_tailed")
    expected = compute_exact_stable_lr(arrays[0], batch_fraction=fraction)
    stable_lr = lc.max_stable_lr(lc.Dataset(*arrays), batch_fraction=fraction)
    assert stable_lr == approx(expected, rel=1e-3)
    optimizer = lc.Averaged(lc.SGD(lc.schedules.warmup_cosine(0.9 * expected, 50, 1000)), 0.9)
    assert_matches_recursion(arrays, optimizer, ridge=0.01, batch_fraction=fraction)


def test_a_kernel_has_the_noise_of_its_features():
    x, y, x_test, y_test = arrays = make_arrays("wide")
    optimizer = lc.SGD(0.9 * compute_exact_stable_lr(x))
    expected = compute_exact_losses(arrays, optimizer, STEPS)
    for data in (lc.Dataset(*arrays), lc.Dataset.from_kernel(x @ x.T, y, x_test @ x.T, y_test)):
        curve = lc.predict(data, optimizer, STEPS)
        # The rank covers all 30 rows, so there is no closure.
        np.testing.assert_allclose([curve.train_loss, curve.test_loss], expected, 1e-4, 1e-9)


def test_a_long_run_ends_at_the_stationary_covariance():
    x, y, x_test, y_test = arrays = make_arrays("long_rows")
    lr, size = 0.9 * compute_exact_stable_lr(x), x.shape[1]
    minimizer, hessian = np.linalg.lstsq(x, y)[0], x.T @ x / len(x)
    squares, products = np.sum((x @ minimizer - y) ** 2, 1), np.einsum("pk,pl->pkl", x, x)
    products = products.reshape(len(x), -1)
    operator = np.kron(hessian, np.eye(size)) + np.kron(np.eye(size), hessian)
    operator -= lr * products.T @ products / len(x)
    covariance = np.linalg.solve(operator, lr * squares @ products / len(x)).reshape(size, size)
    expected = np.sum((x_test @ minimizer - y_test) ** 2) + np.vdot(x_test @ covariance, x_test)
    curve = lc.predict(lc.Dataset(*arrays), lc.SGD(lr), 1e9 * STEPS)
    np.testing.assert_allclose(curve.test_loss[1:], expected / len(x_test), rtol=1e-3)


def test_a_draw_has_the_noise_of_its_own_rows():
    instance = lc.LeastSquares(lc.power_law(1.0, 0.5, 30), samples=60, noise_variance=0.1).draw(KEY)
    x, y = np.asarray(instance.x), np.asarray(instance.y)
    optimizer = lc.SGD(0.9 * compute_exact_stable_lr(x))
    expected, _ = compute_exact_losses((x, y, x, y), optimizer, STEPS)
    np.testing.assert_allclose(lc.predict(instance, optimizer, STEPS).train_loss, expected, 1e-3)


def test_gradients_reach_every_array_and_rate():
    arrays = make_arrays("heavy_tailed")
    lr = 0.7 * compute_exact_stable_lr(arrays[0], batch=2)

    def predict_loss(arguments):
        data, lr, batch = arguments
        return lc.predict(data, lc.SGD(lr), 300, batch=batch).test_loss

    def compute_exact_loss(arrays, lr=lr, batch=2.0):
        return compute_exact_losses(arrays, lc.SGD(lr), [300], batch=batch)[1, 0]

    arguments = lc.Dataset(*arrays), jnp.asarray(lr), jnp.asarray(2.0)
    data, lr_derivative, batch_derivative = eqx.filter_grad(predict_loss)(arguments)
    expected = jax.grad(compute_exact_loss)(arrays)
    for actual, exact in zip((data.x, data.y, data.x_test, data.y_test), expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=1e-2 * np.abs(exact).max())
    for name, value, actual in [("lr", lr, lr_derivative), ("batch", 2.0, batch_derivative)]:
        low, high = (compute_exact_loss(arrays, **{name: value * x}) for x in (0.9999, 1.0001))
        assert actual == approx((high - low) / (2e-4 * value), rel=1e-3)


def test_vmap_isolates_diverged_and_invalid_members():
    arrays = make_arrays("sparse")
    data, stable_lr = lc.Dataset(*arrays), compute_exact_stable_lr(arrays[0])
    curves = jax.vmap(lambda lr: lc.predict(data, lc.SGD(lr), 1000))(
        stable_lr * np.array([0.5, 2, -1])
    )
    assert curves.status.tolist() == [lc.Status.OK, lc.Status.DIVERGED, lc.Status.INVALID]
    expected = compute_exact_losses(arrays, lc.SGD(0.5 * stable_lr), [1000])[1, 0]
    assert curves.test_loss[0] == approx(expected, rel=1e-3)


def test_the_stable_lr_has_its_derivative_in_the_batch():
    arrays = make_arrays("long_rows")
    actual = jax.grad(lambda batch: lc.max_stable_lr(lc.Dataset(*arrays), batch=batch))(4.0)
    low, high = (compute_exact_stable_lr(arrays[0], batch=batch) for batch in (3.9, 4.1))
    assert actual == approx((high - low) / 0.2, rel=1e-2)


def test_a_rank_that_is_too_low_is_unsupported():
    arrays = make_arrays("noiseless")
    run = lc.Dataset(*arrays), lc.SGD(0.9 * compute_exact_stable_lr(arrays[0])), STEPS
    curve = lc.predict(*run, solver=lc.Volterra(rank=2), throw=False)
    assert curve.status[0] == lc.Status.OK and curve.status[-1] == lc.Status.UNSUPPORTED
    assert np.isnan(curve.test_loss[-1])
    with pytest.raises(ValueError, match=r"rank=2 .* lc\.simulate"):
        lc.predict(*run, solver=lc.Volterra(rank=2))


def test_the_convolution_terms_need_gaussian_noise():
    data = lc.Dataset(*make_arrays("sparse"))
    with pytest.raises(ValueError, match="as_least_squares"):
        lc.volterra.terms(data, lc.SGD(0.1), STEPS)


def test_a_one_pass_draw_under_shift_is_exact():
    spectrum = lc.power_law(0.7, 0.5, 120)
    problem = lc.LeastSquares(spectrum, width=30, noise_variance=0.1, test_covariance=jnp.sqrt)
    instance, lr = problem.draw(KEY), 0.2
    features, variances = np.asarray(instance.features), np.asarray(spectrum.eigenvalues)
    hessian, test_hessian = ((features.T * s) @ features for s in (variances, variances**0.5))
    mean, covariance, expected = np.zeros(30), np.zeros((30, 30)), []
    for _ in range(STEPS[-1] + 1):
        error = features @ mean - np.asarray(spectrum.target)
        expected.append(variances**0.5 @ error**2 + np.vdot(test_hessian, covariance) + 0.1)
        train = variances @ error**2 + np.vdot(hessian, covariance) + 0.1
        gradient, decay = features.T @ (variances * error), np.eye(30) - lr * hessian
        noise = train * hessian + hessian @ covariance @ hessian + np.outer(gradient, gradient)
        mean, covariance = mean - lr * gradient, decay @ covariance @ decay + lr**2 * noise
    curve = lc.predict(instance, lc.SGD(lr), STEPS)
    np.testing.assert_allclose(curve.test_loss, np.array(expected)[STEPS], rtol=1e-4)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e60, 1), (1e-60, 1e40), (1e15, 1e-40)])
@pytest.mark.parametrize("mode_count", [30, 140])
def test_the_curve_does_not_depend_on_units(mode_count, x_scale, y_scale):
    x, y, x_test, y_test = make_arrays("heavy_tailed", mode_count)
    data = lc.Dataset(x, y, x_test, y_test)
    scaled = lc.Dataset(x_scale * x, y_scale * y, x_scale * x_test, y_scale * y_test)
    lr = 0.5 * float(lc.max_stable_lr(data, batch=2))
    expected = lc.predict(data, lc.SGD(lr), STEPS[:-1], batch=2).test_loss * y_scale**2
    actual = lc.predict(scaled, lc.SGD(lr / x_scale**2), STEPS[:-1], batch=2).test_loss
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_concrete_arrays_stay_concrete_under_jit():
    x, y, *_ = make_arrays("sparse")
    x, y = jnp.asarray(x), jnp.asarray(y[:, 0])

    def build_dataset(ridge):
        data = lc.Dataset(x, y, ridge=ridge)
        assert not isinstance(data.basis, jax.core.Tracer)

    jax.eval_shape(build_dataset, 1.0)


def test_zero_inputs_have_no_stable_limit():
    with pytest.raises(ValueError, match="all 0"):
        lc.max_stable_lr(lc.Dataset(*(0 * array for array in make_arrays("sparse"))))

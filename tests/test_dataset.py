"""`Dataset`: exact gradient descent, ill-conditioned data, and estimated exponents."""

import gc
import operator
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from approximation import approx
from sklearn.datasets import load_digits

import losscast as lc

PIXELS, DIGITS = load_digits(return_X_y=True)
X, Y = PIXELS / 16, np.eye(10)[DIGITS]
TEST_ARRAYS = X[1500:], Y[1500:]
STEPS = np.array([0, 1, 10, 100, 1000, 10_000])
ROWS = {"tall": np.arange(1000), "wide": np.arange(40), "repeated": np.arange(40) % 25}


def run_gradient_descent(x, y, x_test, y_test, lr, steps, ridge=0.0):
    """Return the train and test losses of explicit gradient descent at every step."""

    def update(weights, _):
        losses = [jnp.sum((a @ weights - b) ** 2) / len(a) for a, b in [(x, y), (x_test, y_test)]]
        return weights - lr * (x.T @ (x @ weights - y) / len(x) + ridge * weights), losses

    return jax.lax.scan(update, jnp.zeros((x.shape[1], y.shape[1])), length=steps + 1)[1]


@pytest.mark.parametrize("rows", ROWS)
def test_gradient_descent_is_exact_on_digits(rows):
    x, y = X[ROWS[rows]], Y[ROWS[rows]]
    train, test = run_gradient_descent(x, y, *TEST_ARRAYS, 0.1, STEPS[-1], ridge=1e-3)
    datasets = [lc.Dataset(x, y, *TEST_ARRAYS, ridge=1e-3)]
    if rows != "tall":
        datasets.append(
            lc.Dataset.from_kernel(x @ x.T, y, TEST_ARRAYS[0] @ x.T, TEST_ARRAYS[1], ridge=1e-3)
        )
    for data in datasets:
        curve = lc.predict(data, lc.SGD(0.1), STEPS, batch_fraction=1)
        np.testing.assert_allclose(curve.train_loss, train[STEPS], rtol=1e-4)
        np.testing.assert_allclose(curve.test_loss, test[STEPS], rtol=1e-4)
        long_run = lc.predict(data, lc.SGD(0.1), 100.0 ** np.arange(1, 7), batch_fraction=0.5)
        losses = np.array([long_run.train_loss, long_run.test_loss])
        assert np.all(long_run.status == lc.Status.OK) and np.all(
            np.isfinite(losses) & (losses >= 0)
        )
    key = jax.random.key(0)
    simulated = lc.simulate(datasets[-1], lc.SGD(0.1), STEPS[:4], batch_fraction=1, key=key, runs=1)
    np.testing.assert_allclose(simulated.test_loss, test[STEPS[:4]], rtol=1e-7)


def test_digits_have_rank_61():
    assert np.count_nonzero(lc.Dataset(X, DIGITS).diagonalized.eigenvalues) == 61


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_gradients_at_repeated_and_zero_eigenvalues(shape):
    # Eigenvalues 1, 1, 1 and 0, 0: a repeated row when wide, and zero columns when tall.
    rng = np.random.default_rng(0)
    x = np.zeros((7, 5))
    x[:6, :3] = np.tile(np.eye(3), (2, 1))
    x = x if shape == "tall" else x.T
    y, x_test, y_test = (rng.normal(size=s) for s in [(len(x), 2), (4, x.shape[1]), (4, 2)])

    def predict_loss(x, y):
        curve = lc.predict(lc.Dataset(x, y, x_test, y_test), lc.SGD(0.5), 20, batch_fraction=1)
        return curve.train_loss + curve.test_loss

    def compute_exact_loss(x, y):
        return sum(losses[-1] for losses in run_gradient_descent(x, y, x_test, y_test, 0.5, 20))

    actual, expected = (jax.grad(loss, (0, 1))(x, y) for loss in (predict_loss, compute_exact_loss))
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            gradient, expected_gradient, atol=1e-4 * abs(expected_gradient).max()
        )


def test_types_and_label_shapes_do_not_matter():
    expected = lc.Dataset(PIXELS, DIGITS.astype(float))
    for x, y in [
        (PIXELS.astype(np.uint8), DIGITS),
        (PIXELS.astype(np.float32), DIGITS[:, None].astype(np.float32)),
        (PIXELS.tolist(), DIGITS.tolist()),
    ]:
        jax.tree.map(np.testing.assert_array_equal, lc.Dataset(x, y), expected)


def corrupt_entry(array, value=np.nan):
    array = np.array(array)
    array.flat[7] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((corrupt_entry(X), Y), "`x` must be finite"),
        ((X, corrupt_entry(Y, np.inf)), "`y` must be finite"),
        ((X, Y, corrupt_entry(X), Y), "`x_test` must be finite"),
        ((X, Y[:5]), "`y` must have shape"),
        ((X[:, 0], Y), "`x` must have shape"),
        ((X[:0], Y[:0]), "`x` must have shape"),
        ((X, Y, X), "`y_test`"),
        ((X, Y, X[:, :5], Y), "`x_test` must have the 64 columns"),
        ((X, Y, X, DIGITS), "`y_test` must have the 10 columns"),
        ((X, ["one"] * len(X)), "`y` must hold real numbers"),
        ((np.broadcast_to(np.uint8(1), (10**6, 10**6)), Y), "subset of the rows"),
    ],
)
def test_errors_name_the_invalid_array(arrays, message):
    with pytest.raises(ValueError, match=message):
        lc.Dataset(*arrays)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(np.ones((2, 3)), "square"), ([[1, 1], [0, 1]], "symmetric"), ([[1, 2], [2, 1]], "positive")],
)
def test_errors_name_the_invalid_kernel_property(kernel, message):
    with pytest.raises(ValueError, match=f"`kernel` must be {message}"):
        lc.Dataset.from_kernel(kernel, [1, 2])


def make_gaussian_dataset(alpha, beta, dim, rows, noise_variance, seed=0):
    rng = np.random.default_rng(seed)
    ranks = np.arange(1, dim + 1)
    x = rng.normal(size=(rows, dim)) * ranks**-alpha
    return lc.Dataset(x, x @ ranks**-beta + noise_variance**0.5 * rng.normal(size=rows))


def test_as_least_squares_recovers_the_source_problem():
    data = make_gaussian_dataset(0.5, 0.3, 100, 4000, 0.5)
    default = data.as_least_squares()
    assert default.samples == 4000 and data.as_least_squares(samples=None).samples is None
    assert default.noise_variance == pytest.approx(0.5, rel=4 * (2 / 4000) ** 0.5)
    power = default.spectrum.eigenvalues @ default.spectrum.target**2
    assert power + default.noise_variance == pytest.approx(float(np.mean(data.y**2)))
    source = lc.LeastSquares(lc.power_law(0.5, 0.3, 100), samples=300, width=50, noise_variance=0.5)
    measured = data.as_least_squares(samples=300, width=50)
    np.testing.assert_allclose(*(lc.ridge_risk(p).test_loss for p in (measured, source)), rtol=0.05)


def test_too_few_rows_to_extrapolate_give_a_warning():
    with pytest.warns(UserWarning, match="too few"):
        lc.Dataset(X[:40], Y[:40]).as_least_squares(samples=400)


def test_intervals_cover_the_true_exponents():
    fits = [
        lc.estimate_exponents(make_gaussian_dataset(0.7, 0.2, 200, 4000, 0.01, i))
        for i in range(20)
    ]
    for name, expected, max_width in [("alpha", 0.7, 0.05), ("beta", 0.2, 0.5)]:
        low, high = np.transpose([getattr(fit, f"{name}_interval") for fit in fits])
        assert np.sum((low < expected) & (expected < high)) >= 17
        assert np.median(high - low) < max_width
    assert len(fits[0].plot().axes) == 2


def test_the_interval_is_wide_without_a_power_law():
    x = np.random.default_rng(0).normal(size=(4000, 60)) * np.exp(-np.arange(60) / 10)
    low, high = lc.estimate_exponents(lc.Dataset(x, x.sum(1))).alpha_interval
    assert high - low > 1


def test_exponents_need_enough_modes():
    with pytest.raises(ValueError, match="`ranks`"):
        lc.estimate_exponents(lc.Dataset(X[:, 20:24], DIGITS))


def test_source_and_capacity_round_trip():
    assert lc.from_source_capacity(*lc.to_source_capacity(0.7, -0.1)) == pytest.approx((0.7, -0.1))


def test_replacing_an_array_changes_the_result():
    x, y = X[:300, 20:25], Y[:300, :2]
    data, run = lc.Dataset(x, y, x[::2], y[::2]), (lc.SGD(0.1), 100)
    lc.predict(data, *run, batch_fraction=1)
    for name, arrays in {
        "x": (2 * x, y, x[::2], y[::2]),
        "y": (x, 2 * y, x[::2], y[::2]),
        "x_test": (x, y, 2 * x[::2], y[::2]),
        "y_test": (x, y, x[::2], 2 * y[::2]),
    }.items():
        changed = eqx.tree_at(operator.attrgetter(name), data, replace_fn=lambda array: 2 * array)
        expected = run_gradient_descent(*arrays, 0.1, 100)[1][-1]
        assert lc.predict(changed, *run, batch_fraction=1).test_loss == approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="`y` must be finite"):
        lc.predict(eqx.tree_at(lambda data: data.y, data, corrupt_entry(y)), *run)


def test_the_loss_of_a_draw_depends_on_its_replaced_fields():
    problem = lc.LeastSquares(lc.power_law(0.5, 0.5, 12), width=5, noise_variance=0.1)
    instance = problem.draw(jax.random.key(0))

    def compute_floor(instance):
        scales = jnp.sqrt(instance.spectrum.eigenvalues)
        arrays = scales[:, None] * instance.features, scales * instance.spectrum.target
        residual = arrays[0] @ jnp.linalg.lstsq(*arrays)[0] - arrays[1]
        return residual @ residual + instance.noise_variance

    changed = eqx.tree_at(lambda x: x.spectrum.target, instance, jnp.ones(12))
    assert lc.ridge_risk(changed).test_loss == approx(compute_floor(changed), rel=1e-9)
    actual = eqx.filter_grad(lambda x: lc.ridge_risk(x).test_loss)(instance)
    expected = eqx.filter_grad(compute_floor)(instance)
    for pair in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(*map(np.asarray, pair), atol=1e-8)


def test_the_decomposition_is_cached_and_freed_with_its_arrays():
    data = lc.Dataset(X[:300, 20:25], Y[:300, :2])
    assert eqx.tree_at(lambda data: data.ridge, data, 0.1).basis is data.basis
    reference = weakref.ref(data.basis)
    del data
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "scales", [[1e8, 1, 1], [1, 1e-12, 1e5], [1e-30, 1e30, 1], [1e9, 0, 1], [1e20, 1e10, 1e10]]
)
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_column_scales_do_not_change_the_minimum(scales, noise):
    rng = np.random.default_rng(0)
    unscaled = (rng.normal(size=(300, 3)) + 0.5) * np.sign(scales)
    y = unscaled.sum(1) + noise * rng.normal(size=300)
    squares = (unscaled @ np.linalg.lstsq(unscaled[:200], y[:200])[0] - y) ** 2
    x = unscaled * scales
    risk = lc.ridge_risk(lc.Dataset(x[:200], y[:200], x[200:], y[200:]))
    expected = squares[:200].mean(), squares[200:].mean()
    np.testing.assert_allclose([risk.train_loss, risk.test_loss], expected, rtol=1e-6, atol=1e-12)


def test_a_label_dominated_by_the_largest_column_is_fitted():
    x = np.random.default_rng(0).normal(size=(300, 3)) * [1e8, 1, 1]
    risk = lc.ridge_risk(lc.Dataset(x[:200], x[:200].sum(1), x[200:], x[200:].sum(1)))
    assert risk.train_loss < 1e-10 and risk.test_loss < 1e-10


def test_nearly_collinear_columns_are_kept():
    times = np.random.default_rng(0).normal(size=300)
    x, y = np.column_stack([np.ones(300), 1e5 + times, np.ones(300)]), 2 * times + 1
    risk = lc.ridge_risk(lc.Dataset(x[:200], y[:200], x[200:], y[200:]))
    assert risk.train_loss < 1e-6 and risk.test_loss < 1e-6


def test_a_wide_dataset_with_one_large_column_interpolates():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 40)) * np.append(1e8, np.ones(39)), rng.normal(size=30)
    # The large column's weight adds a negligible norm, so the other weights have minimum norm.
    complement = np.linalg.svd(x[:20, :1])[0][:, 1:]
    other_weights = np.linalg.lstsq(complement.T @ x[:20, 1:], complement.T @ y[:20])[0]
    weights = np.append(
        np.linalg.lstsq(x[:20, :1], y[:20] - x[:20, 1:] @ other_weights)[0], other_weights
    )
    risk = lc.ridge_risk(lc.Dataset(x[:20], y[:20], x[20:], y[20:]))
    assert risk.train_loss < 1e-10
    assert risk.test_loss == pytest.approx(np.mean((x[20:] @ weights - y[20:]) ** 2), rel=1e-5)

"""`Preconditioned`, against step-by-step recursions, closed forms and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from differences import central_differences
from numpy.testing import assert_allclose
from recursion import compute_reference_losses, make_explicit_modes
from row_recursion import compute_exact_losses

import losscast as lc

KEY = jax.random.key(0)
STEPS = np.array([0, 1, 10, 100, 300, 1000])
SPECTRUM = lc.power_law(0.7, 0.7, 600).listed()
MODES = make_explicit_modes(SPECTRUM.eigenvalues, SPECTRUM.target, 0.01)
RIDGE = 1e-3
# These two problems have the same number of nodes, so they share the compiled integrator.
EXPLICIT = lc.LeastSquares(SPECTRUM, noise_variance=0.01, ridge=RIDGE)
POWER_LAW = lc.LeastSquares(lc.power_law(0.7, 0.7, 600), noise_variance=0.01, ridge=RIDGE)
POWERS_AND_DAMPINGS = [(0.0, 0.0), (0.5, 1e-3), (1.0, 0.0), (1.0, 1e-5), (2.0, 1e-2)]


def make_rows():
    """Return training and test arrays whose last column repeats the first."""
    rng = np.random.default_rng(0)
    x = rng.standard_t(6, size=(48, 6)) * np.arange(1.0, 7) ** -0.7
    x[:24, -1] = x[:24, 0]
    y = x.sum(1) + 0.2 * rng.normal(size=48)
    return x[:24], y[:24], x[24:], y[24:]


ROWS = make_rows()
DATA = lc.Dataset(*ROWS, ridge=1e-2)


def compute_preconditioner_matrix(x, power, damping):
    z, basis = np.linalg.eigh(x.T @ x / len(x))
    shifted = np.where(z > 1e-12, z, 0.0) + damping
    return basis * (np.where(shifted > 0, shifted, np.inf) ** -power) @ basis.T


def compute_expected_losses(optimizer, power, damping, ridge=RIDGE):
    gains = np.append(0.0, (MODES.z[1:] + damping) ** -power)
    return compute_reference_losses(MODES, optimizer, STEPS, batch=4, ridge=ridge, gains=gains)[1]


def compute_stable_lr(problem, power, damping):
    optimizer = lc.Preconditioned(lc.SGD(1.0), power, damping)
    return float(lc.max_stable_lr(problem, optimizer=optimizer, batch=4))


@pytest.mark.parametrize("problem", [EXPLICIT, POWER_LAW], ids=["explicit", "power_law"])
@pytest.mark.parametrize(("power", "damping"), POWERS_AND_DAMPINGS)
def test_one_pass_with_ridge_matches_the_recursion(problem, power, damping):
    sgd = lc.SGD(compute_stable_lr(POWER_LAW, power, damping) / 2)
    curve = lc.predict(problem, lc.Preconditioned(sgd, power, damping), STEPS, batch=4)
    expected = compute_expected_losses(sgd, power, damping)
    assert_allclose(curve.test_loss, expected, rtol=1e-4)
    assert (np.abs(curve.test_loss - expected) <= curve.uncertainty + 1e-7 * expected).all()


@pytest.mark.parametrize(("power", "damping"), POWERS_AND_DAMPINGS)
def test_max_stable_lr_separates_bounded_from_diverging_runs(power, damping):
    limit = compute_stable_lr(POWER_LAW, power, damping)
    for share, status in [(0.99, lc.Status.OK), (1.01, lc.Status.DIVERGED)]:
        optimizer = lc.Preconditioned(lc.SGD(share * limit), power, damping)
        assert lc.predict(POWER_LAW, optimizer, STEPS * 1e9, batch=4).status[-1] == status


def test_momentum_and_a_schedule_inside_or_around_an_average():
    sgd = lc.SGD(lc.schedules.warmup_cosine(0.01, 20, 1000), momentum=0.8)
    expected = compute_expected_losses(lc.Averaged(sgd, 0.9), 0.5, 1e-4, ridge=0.0)
    problem = lc.LeastSquares(SPECTRUM, noise_variance=0.01)
    for optimizer in (
        lc.Preconditioned(lc.Averaged(sgd, 0.9), 0.5, 1e-4),
        lc.Averaged(lc.Preconditioned(sgd, 0.5, 1e-4), 0.9),
    ):
        assert_allclose(lc.predict(problem, optimizer, STEPS, batch=4).test_loss, expected, 1e-4)


@pytest.mark.parametrize(("alpha", "width"), [(0.7, 1e9), (1.5, 1e6)])
def test_newtons_method_on_random_features_matches_its_closed_form(alpha, width):
    """Every preconditioned eigenvalue is 1, so the loss converges geometrically."""
    law = lc.power_law(alpha, 0.7, 4 * width)
    problem = lc.LeastSquares(law, width=width, noise_variance=0.01, ridge=0.0)
    lr, steps = 1 / (width + 2), STEPS * width / 100
    curve = lc.predict(problem, lc.Preconditioned(lc.SGD(lr), 1, 0), steps)
    stationary = lc.ridge_risk(problem).test_loss * (1 + lr * width)
    expected = stationary + (curve.test_loss[0] - stationary) * np.exp(steps * np.log1p(-lr))
    assert_allclose(curve.test_loss, expected, rtol=1e-4)


@pytest.mark.parametrize(("power", "damping"), [(0.5, 1e-3), (1.0, 0.0), (1.0, 0.1)])
def test_a_rank_deficient_dataset_matches_the_dense_recursion(power, damping):
    sgd, matrix = lc.SGD(0.1), compute_preconditioner_matrix(ROWS[0], power, damping)
    optimizer = lc.Preconditioned(sgd, power, damping)
    expected = compute_exact_losses(ROWS, sgd, STEPS, batch=4, ridge=1e-2, preconditioner=matrix)
    curve = lc.predict(DATA, optimizer, STEPS, batch=4)
    assert_allclose([curve.train_loss, curve.test_loss], expected, rtol=1e-4)
    runs = lc.simulate(DATA, optimizer, STEPS, batch=4, key=KEY, runs=256)
    assert (np.abs(runs.test_loss - expected[1]) <= 4 * runs.uncertainty + 1e-12).all()


@pytest.mark.parametrize("damping", [0.0, 1e-3])
def test_gcv_curve_converges_to_gcv_risk(damping):
    optimizer = lc.Preconditioned(lc.SGD(0.1), 1.0, damping)
    curve = lc.gcv_curve(DATA, optimizer, STEPS * 100, batch_fraction=1)
    assert_allclose(curve.test_loss[-1], lc.gcv_risk(DATA), rtol=1e-4)


def test_the_fast_simulator_matches_the_prediction_for_one_draw():
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 600), width=30, ridge=RIDGE).draw(KEY)
    optimizer = lc.Preconditioned(lc.SGD(0.1), 0.75, 1e-3)
    expected = lc.predict(problem, optimizer, STEPS, batch=4).test_loss
    runs = lc.simulate(problem, optimizer, STEPS, batch=4, key=KEY, runs=256)
    assert (np.abs(runs.test_loss - expected) <= 4 * runs.uncertainty + 1e-12).all()


@pytest.mark.parametrize("inner", [lc.Adam(0.05), optax.adam(0.05)], ids=["Adam", "optax"])
def test_simulated_adam_matches_dense_preconditioning_with_fewer_rows_than_columns(inner):
    x, y, x_test, y_test = ROWS[2][:4], ROWS[3][:4], *ROWS[:2]
    matrix, adam = compute_preconditioner_matrix(x, 0.5, 0.1), optax.adam(0.05)
    weights = np.zeros(6)
    state = adam.init(weights)
    for _ in range(20):
        change, state = adam.update(matrix @ (x.T @ (x @ weights - y) / 4 + 0.3 * weights), state)
        weights = weights + change
    data, optimizer = (
        lc.Dataset(x, y, x_test, y_test, ridge=0.3),
        lc.Preconditioned(inner, 0.5, 0.1),
    )
    curve = lc.simulate(data, optimizer, 20, batch_fraction=1, key=KEY, runs=1)
    assert_allclose(curve.train_loss, np.mean((x @ weights - y) ** 2), rtol=1e-6)


def test_derivatives_match_differences_of_the_recursion():
    def compute_loss(parameters):
        lr, power, damping = parameters
        optimizer = lc.Preconditioned(lc.SGD(lr), power, damping)
        return lc.predict(EXPLICIT, optimizer, STEPS, batch=4).test_loss[-1]

    points = np.array([[0.1, 0.5, 1e-3], [0.005, 1.0, 1e-4]])
    expected = [
        central_differences(lambda x: compute_expected_losses(lc.SGD(x[0]), *x[1:])[-1], point)
        for point in points
    ]
    assert_allclose(jax.jit(jax.vmap(jax.grad(compute_loss)))(points), expected, rtol=1e-3)


def test_the_stable_lr_has_derivatives_when_the_lowest_mode_limits_it():
    """With ridge > damping, gradient descent is stable up to 2 / the lowest mode's curvature."""
    problem = lc.LeastSquares(lc.Spectrum([1.0, 0.1, 0.01], [1.0, 1.0, 1.0]), ridge=0.5)

    def compute_limit(parameters):
        optimizer = lc.Preconditioned(lc.SGD(1.0), *parameters)
        return lc.max_stable_lr(problem, optimizer=optimizer, batch=1e15)

    point = jnp.array([1.0, 0.02])
    expected = jax.jacfwd(lambda x: 2 * (0.01 + x[1]) ** x[0] / 0.51)(point)
    assert_allclose(jax.jacfwd(compute_limit)(point), expected, rtol=1e-6)


def test_tune_finds_a_stationary_point_in_lr_power_and_damping():
    start = lc.Preconditioned(lc.SGD(0.1), 0.5, 1e-3)
    problem = lc.LeastSquares(POWER_LAW.spectrum, noise_variance=0.01, ridge=1e-6)
    best = lc.tune(problem, start, 1000, batch=4, over=["lr", "power", "damping"])
    assert best.converged
    values = np.array([best.values[name] for name in ("lr", "power", "damping")])
    for factors in np.concatenate([1 + 0.1 * np.eye(3), 1 - 0.1 * np.eye(3)]):
        lr, power, damping = values * factors
        loss = compute_expected_losses(lc.SGD(lr), min(power, 2), damping, ridge=1e-6)[-1]
        assert loss > best.loss * (1 - 1e-3)


def test_unsupported_combinations_name_the_argument_and_the_alternative():
    optimizer = lc.Preconditioned(lc.SGD(0.1), 0.5, 1e-3)
    student = lc.TeacherStudent(lc.isotropic(10), samples=20, loss="square")
    for wrapped in (optimizer, lc.Averaged(optimizer, 0.5), lc.Langevin(optimizer, 0.1)):
        for run in (lc.predict, lc.simulate):
            with pytest.raises(ValueError, match=r"`optimizer`.*lc\.LeastSquares"):
                run(student, wrapped, 5, key=KEY)
    with pytest.raises(ValueError, match=r"`power`.*lc\.Preconditioned"):
        lc.Preconditioned(lc.SGD(0.1), lc.schedules.power_decay(1.0, 0.5), 0.0)
    with pytest.raises(ValueError, match="`optimizer` is already preconditioned"):
        lc.Preconditioned(lc.Averaged(optimizer, 0.5), 0.5, 0.0)
    with pytest.raises(ValueError, match=r"`optimizer`.*lc\.simulate"):
        lc.predict(POWER_LAW, lc.Preconditioned(lc.Adam(0.1), 0.5, 0.0), 5)
    with pytest.raises(ValueError, match=r"`optimizer`.*without lc\.Preconditioned"):
        lc.simulate(DATA, lc.Preconditioned(optax.polyak_sgd(), 0.5, 0.0), 5, key=KEY)

"""The least-squares simulators, against each other and against theory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import losscast as lc
from losscast.simulation.counter_rng import CounterRng
from losscast.simulation.literal import compute_sample_weights

KEY = jax.random.key(0)
STEPS = np.array([0, 1, 3, 10, 30, 100, 300])
SPECTRUM = lc.power_law(0.6, 0.4, 48)
ONE_PASS = lc.LeastSquares(SPECTRUM, width=16, noise_variance=0.05, ridge=0.01)
RUNS = 2000


@pytest.fixture(scope="module")
def instance():
    return ONE_PASS.draw(jax.random.key(1))


def assert_losses_agree(first, second, *, bias=0.0):
    """Assert agreement within four standard errors, each of which is under 3% of the loss."""
    error = np.hypot(first.uncertainty, second.uncertainty)
    assert np.all(error < 0.03 * second.test_loss)
    tolerance = 4 * error + (bias + 1e-9) * second.test_loss
    np.testing.assert_array_less(abs(first.test_loss - second.test_loss), tolerance)


def test_counter_rng_has_the_expected_distributions():
    rng = CounterRng.from_key(KEY)
    normals = np.asarray(jax.vmap(lambda step: rng.fold_in(step).normal(500))(jnp.arange(2000)))
    assert scipy.stats.kstest(normals.ravel(), "norm").pvalue > 1e-3
    assert abs(np.mean(normals**4) - 3) < 4 * (96 / normals.size) ** 0.5
    for first, second in [(normals[1:], normals[:-1]), (normals[:, 1:], normals[:, :-1])]:
        assert abs(np.mean(first * second)) < 4e-3
        assert abs(np.mean(first**2 * second**2) - 1) < 0.02
    draw = jax.jit(jax.vmap(lambda i, k: rng.fold_in(i).chi_squared(k), (0, None)))
    for degrees in (1.0, 2.5, 1e6):
        draws = draw(jnp.arange(100_000), degrees)
        assert scipy.stats.kstest(draws, "chi2", (degrees,)).pvalue > 1e-3
    derivative = jax.grad(lambda k: draw(jnp.arange(100_000), k).mean())(1.0)
    assert derivative == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("size", [1.0, 1.3, 2.0, 2.999, 4.0])
def test_sample_weights_give_the_variance_of_any_batch_size(size):
    sample_weights = compute_sample_weights(size, 4)
    np.testing.assert_allclose([sample_weights.sum(), (sample_weights**2).sum()], [1, 1 / size])


@pytest.mark.parametrize(
    ("optimizer", "batch"),
    [
        (lc.SGD(0.1), 1),
        (lc.SGD(0.05, 0.8), 4),
        (lc.SGD(0.05, 0.8, nesterov=True), 4),
        (lc.Dana(0.1, 0.004, lc.schedules.power_decay(1.0, 1.0, 4.0)), 2),
        (lc.Averaged(lc.SGD(0.3), 0.9), 3),
        (
            lc.SGD(lc.schedules.warmup_cosine(0.3, 20, 300)),
            lc.schedules.piecewise_linear([0, 200], [1.5, 6]),
        ),
    ],
    ids=["plain", "momentum", "nesterov", "dana", "averaged", "schedules"],
)
def test_prediction_of_one_instance_matches_its_simulation(instance, optimizer, batch):
    simulated = lc.simulate(instance, optimizer, STEPS, batch=batch, key=KEY, runs=RUNS)
    assert_losses_agree(simulated, lc.predict(instance, optimizer, STEPS, batch=batch))


@pytest.mark.parametrize(
    ("optimizer", "batch"),
    [(lc.SGD(0.1), lambda step: 1.5 if step < 50 else 3), (optax.adam(0.03), 1)],
    ids=["sgd", "adam"],
)
def test_the_two_simulators_agree(optimizer, batch):
    shifted = lc.LeastSquares(
        SPECTRUM, width=16, noise_variance=0.05, ridge=0.01, test_covariance=jnp.sqrt
    )
    fast, literal = (
        lc.simulate(shifted, optimizer, STEPS, batch=batch, key=KEY, runs=RUNS, method=method)
        for method in ("fast", "literal")
    )
    assert_losses_agree(fast, literal)
    np.testing.assert_allclose(fast.train_loss, literal.train_loss, rtol=0.04)


def test_without_features_any_dimension_is_simulated():
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 17_001), noise_variance=0.1)
    simulated = lc.simulate(problem, lc.SGD(0.2), [0, 30], batch=8, key=KEY, runs=100)
    assert_losses_agree(simulated, lc.predict(problem, lc.SGD(0.2), [0, 30], batch=8))


def test_sgd_matches_optax_at_every_step():
    data = lc.Dataset(jax.random.normal(KEY, (30, 5)), jnp.arange(60.0).reshape(30, 2))
    lr = lc.schedules.step_decay(0.02, 17, 0.1)
    actual, expected = (
        lc.simulate(data, optimizer, np.arange(40), batch=3, key=KEY, runs=1)
        for optimizer in (lc.SGD(lr, 0.9), optax.sgd(lr, 0.9))
    )
    np.testing.assert_allclose(actual.train_loss, expected.train_loss, rtol=1e-12)
    assert np.all(actual.uncertainty == np.inf)


@pytest.mark.parametrize("batches", [{"batch": 8}, {"batch_fraction": 0.05}], ids=str)
def test_many_passes_with_noise_features_and_shift(batches):
    problem = lc.LeastSquares(
        lc.power_law(0.4, 0.3, 300),
        width=100,
        samples=200,
        noise_variance=0.3,
        test_covariance=lambda eigenvalues: eigenvalues**0.8,
    )
    steps = [0, 10, 100, 1000, 2000]
    simulated = lc.simulate(problem, lc.SGD(0.3), steps, **batches, key=KEY, runs=100)
    theory = lc.predict(problem, lc.SGD(0.3), steps, **batches)
    assert_losses_agree(simulated, theory)
    # The train loss of one draw scatters by about sqrt(2 / (samples - width)).
    np.testing.assert_allclose(
        simulated.train_loss, theory.train_loss, rtol=4 * (2 / 100 / 100) ** 0.5
    )


def test_gradient_flow_is_exact():
    problem = lc.LeastSquares(lc.Spectrum([1.0, 0.1, 0.0], [1.0, 2.0, 3.0]))
    times = np.array([2.5, 0, 1e12, 0.3])
    curve = lc.simulate(problem, lc.GradientFlow(), times, key=KEY, runs=2)
    expected = np.exp(-2 * times) + 0.4 * np.exp(-0.2 * times)
    np.testing.assert_allclose(curve.test_loss, expected, rtol=1e-12, atol=1e-30)


def test_a_temperature_matches_theory(instance):
    flow, times = lc.GradientFlow(0.08), [0.5, 2, 8]
    simulated = lc.simulate(instance, flow, times, key=KEY, runs=RUNS)
    assert_losses_agree(simulated, lc.predict(instance, flow, times))


def test_a_temperature_on_data_is_the_limit_of_sgd():
    data = lc.Dataset(jax.random.normal(KEY, (12, 4)), jnp.arange(12.0))
    flow = lc.simulate(data, lc.GradientFlow(0.04), [0.4, 4], key=KEY, runs=500)
    assert_losses_agree(
        flow, lc.simulate(data, lc.SGD(0.04), [10, 100], key=KEY, runs=500), bias=0.005
    )


def test_steps_take_any_order_and_shape_and_change_no_run(instance, capsys):
    def run_simulation(steps, **options):
        return lc.simulate(instance, lc.SGD(0.1), steps, key=KEY, runs=2, **options)

    grid = run_simulation([[30, 0], [7, 30]], progress=True)
    assert "Simulating" in capsys.readouterr().err
    assert grid.test_loss.shape == grid.status.shape == (2, 2)
    separate_losses = [run_simulation(step).test_loss for step in (30, 0, 7.0, 30)]
    np.testing.assert_allclose(grid.test_loss.ravel(), separate_losses, rtol=1e-12)


def test_new_values_reuse_the_compiled_code(instance, caplog):
    def run_simulation(lr, last):
        return lc.simulate(instance, lc.SGD(lr), last, batch=10 * lr, key=KEY, runs=2)

    run_simulation(0.1, 10)
    with jax.log_compiles():
        run_simulation(0.25, 5000)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_failed_vmap_members_do_not_affect_other_values_or_gradients(instance):
    def simulate_curve(lr):
        return lc.simulate(instance, lc.SGD(lr), jnp.array([20, 3000]), key=KEY, runs=2)

    def compute_early_loss(lr):
        result = simulate_curve(lr)
        return result.test_loss[0], result

    rates = jnp.array([0.1, -1.0, 4.0])
    derivatives, curves = jax.jit(jax.vmap(jax.grad(compute_early_loss, has_aux=True)))(rates)
    assert curves.status[:, 1].tolist() == [lc.Status.OK, lc.Status.INVALID, lc.Status.DIVERGED]
    assert np.isnan(curves.test_loss[1]).all() and np.isnan(derivatives[1])
    assert curves.test_loss[2, 1] == curves.train_loss[2, 1] == curves.uncertainty[2, 1] == np.inf
    for member in (0, 2):
        up, down = (simulate_curve(rates[member] + shift).test_loss[0] for shift in (1e-7, -1e-7))
        assert derivatives[member] == pytest.approx(float(up - down) / 2e-7, rel=1e-5)


def test_a_vmap_over_rates_does_not_copy_the_data():
    data = lc.Dataset(jax.random.normal(KEY, (2000, 100)), jnp.ones(2000))
    sweep = jax.vmap(lambda data, lr: lc.simulate(data, lc.SGD(lr), 9, key=KEY, runs=1), (None, 0))
    memory = jax.jit(sweep).lower(data, jnp.ones(20)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * data.x.nbytes


def test_forward_derivatives_reach_the_problem_and_an_optax_rate():
    def compute_loss(alpha, lr, fraction):
        problem = lc.LeastSquares(lc.power_law(alpha, 0.5, 6), samples=10)
        curve = lc.simulate(problem, optax.sgd(lr), 20, batch_fraction=fraction, key=KEY, runs=1)
        return curve.test_loss

    *derivatives, fraction_derivative = jax.jacfwd(compute_loss, (0, 1, 2))(0.7, 0.1, 0.5)
    compute_loss = jax.jit(compute_loss)
    for derivative, (a, b) in zip(derivatives, 1e-6 * np.eye(2), strict=True):
        difference = compute_loss(0.7 + a, 0.1 + b, 0.5) - compute_loss(0.7 - a, 0.1 - b, 0.5)
        assert derivative == pytest.approx(float(difference) / 2e-6, rel=1e-5)
    assert np.isnan(fraction_derivative)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 1.5}, "`steps` must be integers"),
        ({"steps": -1}, "`steps`"),
        ({"steps": 1e12}, "`steps` must be at most"),
        ({"runs": 0}, "`runs`"),
        ({"key": 0}, "`key`"),
        ({"batch": 0.5}, "`batch` must be 1 or more"),
        ({"batch": 1e9, "method": "literal"}, "Lower `batch`"),
        ({"batch_fraction": 0.5}, "`batch_fraction`"),
        ({"method": "quick"}, "`method`"),
        ({"optimizer": lc.SGD(-1.0)}, "`lr`"),
        ({"optimizer": lc.SGD(lambda step: 0.1), "steps": 1e8}, "from_function"),
        ({"optimizer": lc.GradientFlow(), "batch": 2}, "`temperature`"),
        ({"optimizer": lc.GradientFlow(0.1), "steps": 1e12}, "`steps`"),
        ({"problem": SPECTRUM}, "`problem`"),
        ({"problem": lc.LeastSquares(SPECTRUM, samples=9), "method": "fast"}, "`method`"),
        ({"problem": lc.LeastSquares(SPECTRUM, width=1e9)}, "`width`"),
        ({"problem": lc.LeastSquares(lc.power_law(0.7, 0.7, np.inf))}, "`dim`"),
    ],
)
def test_invalid_argument_is_named_in_the_error(changes, message):
    arguments = {"problem": ONE_PASS, "optimizer": lc.SGD(0.1), "steps": 10, "key": KEY}
    with pytest.raises(ValueError, match=message):
        lc.simulate(**arguments | changes)

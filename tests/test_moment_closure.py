"""Adam, sign SGD and Lion on one-pass least squares, against training and exact stepping."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import losscast as lc
from losscast.nonlinear.adaptive import AdaptiveClosure
from losscast.nonlinear.groups import group_equivalent

CASES = json.loads((Path(__file__).parent / "reference" / "adaptive.json").read_text())["cases"]
STEPS = np.array(CASES[0]["steps"])
KEY = jax.random.key(0)


def make_problem(alpha=0.7, beta=0.7, width=200, noise_variance=0.0):
    spectrum = lc.power_law(alpha, beta, 4 * width)
    return lc.LeastSquares(spectrum, width=width, noise_variance=noise_variance)


def make_optimizer(kind, lr, b1=0.9, b2=0.99, weight_decay=0.0):
    if kind == "sign":
        return lc.SignSGD(lr)
    rule = lc.Lion if kind == "lion" else lc.Adam
    return rule(lr, 0.0 if kind == "rmsprop" else b1, b2, weight_decay=weight_decay)


def predict_reference_case(case):
    lr = case["lr"]
    lr = lr if case["schedule"] == "constant" else lc.schedules.warmup_cosine(lr, 200, 10_000)
    optimizer = make_optimizer(case["kind"], lr, case["b1"], case["b2"], case["weight_decay"])
    problem = make_problem(case["alpha"], case["beta"], case["width"], case["noise_variance"])
    return lc.predict(problem, optimizer, STEPS, batch=case["batch"], throw=False)


def assert_matches_training(curve, mean, standard_error):
    """Within 10% from step 100 and 5% at the last, and covered by twice the uncertainty."""
    assert (curve.status == lc.Status.OK).all()
    excess = np.abs(curve.test_loss - np.array(mean)) - 2 * np.array(standard_error)
    assert (excess / np.array(mean))[curve.steps >= 100].max() < 0.1
    assert excess[-1] < 0.05 * mean[-1]
    assert (excess[1:] < 2 * curve.uncertainty[1:]).all()


@pytest.mark.parametrize("case", [case for case in CASES if not case["may_be_unsupported"]])
def test_matches_the_reference_training(case):
    assert_matches_training(predict_reference_case(case), case["test_loss"], case["standard_error"])


@pytest.mark.parametrize("case", [case for case in CASES if case["may_be_unsupported"]])
def test_a_steep_spectrum_is_accurate_or_unsupported(case):
    curve, mean = predict_reference_case(case), np.array(case["test_loss"])
    is_ok = curve.status == lc.Status.OK
    assert (curve.status[~is_ok] == lc.Status.UNSUPPORTED).all()
    assert np.isnan(curve.test_loss[~is_ok]).all()
    excess = np.abs(curve.test_loss - mean) - 2 * np.array(case["standard_error"])
    assert (excess < np.minimum(0.1 * mean, 2 * curve.uncertainty))[1:][is_ok[1:]].all()


@pytest.mark.parametrize(("kind", "lr"), [("adam", 4e-4), ("sign", 4e-4), ("lion", 4e-5)])
def test_matches_the_simulation_of_a_wide_draw(kind, lr):
    instance, steps = draw_wide_instance(), np.array([0, 10, 100, 300, 1000])
    optimizer = make_optimizer(kind, lr)
    real = lc.simulate(instance, optimizer, steps, batch=16, key=KEY, runs=8, dtype="float32")
    curve = lc.predict(instance, optimizer, steps, batch=16)
    assert_matches_training(curve, real.test_loss, real.uncertainty)


@functools.cache
def draw_wide_instance():
    problem = lc.LeastSquares(lc.power_law(0.5, 0.4, 2400), width=1600, noise_variance=0.01)
    return problem.draw(KEY)


@pytest.mark.parametrize(("kind", "lr"), [("adam", 2e-3), ("sign", 2e-3), ("lion", 2e-4)])
def test_matches_the_simulation_without_features(kind, lr):
    problem = lc.LeastSquares(lc.power_law(0.6, 0.5, 300), noise_variance=0.05, ridge=1e-3)
    optimizer = make_optimizer(kind, lc.schedules.warmup_cosine(lr, 100, 3000), weight_decay=0.1)
    steps = np.array([0, 10, 100, 300, 1000, 3000])
    real = lc.simulate(problem, optimizer, steps, batch=8, key=KEY, runs=16)
    curve = lc.predict(problem, optimizer, steps, batch=8)
    assert_matches_training(curve, real.test_loss, real.uncertainty)


@pytest.mark.parametrize(("ridge", "batch"), [(0.01, 1), (0.1, 1), (1.0, 2)])
def test_sign_sgd_with_a_ridge_at_a_small_batch(ridge, batch):
    problem = lc.LeastSquares(lc.power_law(0.6, 0.5, 400), width=100, ridge=ridge).draw(KEY)
    run = problem, lc.SignSGD(1e-3), np.array([0, 10, 100, 300, 1000])
    real = lc.simulate(*run, batch=batch, key=KEY, runs=32)
    assert_matches_training(lc.predict(*run, batch=batch), real.test_loss, real.uncertainty)


@pytest.mark.parametrize(
    ("b1", "b2", "batch"), [(0, 0, 4), (0.5, 0.5, 1), (0.9, 0, 4), (0, 0.8, 1)]
)
def test_a_short_second_moment_is_covered_or_unsupported(b1, b2, batch):
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 400), width=100).draw(KEY)
    run = problem, lc.Adam(7e-4, b1, b2), np.array([30, 100, 200, 500, 1000])
    real = lc.simulate(*run, batch=batch, key=KEY, runs=32)
    curve = lc.predict(*run, batch=batch, throw=False)
    excess = np.abs(curve.test_loss - real.test_loss) - 2 * real.uncertainty
    is_covered = (excess < 2 * curve.uncertainty) & (curve.status == lc.Status.OK)
    assert (is_covered | (curve.status == lc.Status.UNSUPPORTED)).all()


@pytest.mark.parametrize(("alpha", "beta"), [(0.51, 0.0), (0.55, 0.0), (0.7, 0.7)])
def test_infinitely_many_coordinates_keep_their_tail(alpha, beta):
    problem = lc.LeastSquares(lc.power_law(alpha, beta, np.inf), noise_variance=0.01)
    steps = np.array([0, 10, 1e3, 1e6, 1e9, 1e12])
    curve = lc.predict(problem, lc.Adam(1e4, 0.0, eps=1e6), steps, batch=4)
    expected = lc.predict(problem, lc.SGD(1e-2), steps, batch=4).test_loss
    np.testing.assert_allclose(curve.test_loss, expected, rtol=0.01)


def test_a_wide_model_is_supported_through_warmup_and_decay():
    adam = lc.Adam(lc.schedules.warmup_cosine(1e-5, 1e3, 1e9), b2=0.99)
    curve = lc.predict(make_problem(width=1e6), adam, lc.log_steps(1e9), batch=8)
    assert (curve.status == lc.Status.OK).all()


def test_an_arbitrary_callable_equals_the_same_schedule():
    steps, solved = np.array([10, 500, 1024]), []
    for lr in (
        optax.warmup_cosine_decay_schedule(0.0, 1e-3, 50, 1024),
        lc.schedules.warmup_cosine(1e-3, 50, 1024),
    ):
        solved.append(lc.predict(make_problem(), lc.SignSGD(lr), steps, batch=4).test_loss)
    np.testing.assert_allclose(*solved, rtol=1e-3)


def test_a_large_weight_decay_diverges():
    curve = lc.predict(make_problem(), lc.Adam(1e-2, weight_decay=300.0), STEPS, throw=False)
    assert (curve.status[STEPS >= 100] == lc.Status.DIVERGED).all()
    assert np.isposinf(curve.test_loss[STEPS >= 1000]).all()


def test_a_listed_spectrum_a_power_law_and_a_draw_agree_without_features():
    ranks, optimizer = np.arange(1.0, 301), lc.Adam(1e-3)
    power_law = lc.LeastSquares(lc.power_law(0.6, 0.5, 300), noise_variance=0.05)
    listed = lc.LeastSquares(lc.Spectrum(ranks**-1.2, ranks**-0.5), noise_variance=0.05)
    expected = lc.predict(listed, optimizer, STEPS, batch=8).test_loss
    for problem in power_law, listed.draw(KEY):
        np.testing.assert_allclose(
            lc.predict(problem, optimizer, STEPS, batch=8).test_loss, expected, rtol=0.01
        )


@pytest.mark.parametrize("seed", range(3))
def test_adam_with_a_large_eps_is_sgd(seed):
    rng = np.random.default_rng(seed)
    problem = make_problem(*rng.uniform(0.55, 0.9, 2), 10 ** rng.uniform(3, 9), 1e-6)
    lr, steps = float(lc.max_stable_lr(problem, batch=4)) / 10, np.geomspace(10, 1e12, STEPS.size)
    curve = lc.predict(problem, lc.Adam(1e6 * lr, 0.0, eps=1e6), steps, batch=4)
    expected = lc.predict(problem, lc.SGD(lr), steps, batch=4).test_loss
    np.testing.assert_allclose(curve.test_loss, expected, rtol=0.02)
    assert (np.abs(curve.test_loss - expected) < curve.uncertainty).all()


@jax.jit
def step_exactly(problem, optimizer, batch):
    closure = AdaptiveClosure(group_equivalent(problem, 48), optimizer, batch, None)

    def take_step(state, step):
        change = closure.compute_increment(state, step, lambda values: values.sum(-1))
        return state + change, closure.compute_loss(state)

    return jax.lax.scan(take_step, closure.initialize_state(), jnp.arange(STEPS[-1] + 1.0))[1]


@pytest.mark.parametrize("kind", ["adam", "sign", "lion"])
@pytest.mark.parametrize("seed", range(4))
def test_blocks_match_exact_stepping(kind, seed):
    rng = np.random.default_rng(seed)
    problem = make_problem(*rng.uniform(0.3, 0.9, 2), rng.integers(200, 2000), 1e-3 * (seed % 2))
    lr = lc.schedules.warmup_cosine(10 ** rng.uniform(-4.5, -3.5), 200, 10_000 * (1 + seed // 2))
    optimizer, batch = make_optimizer(kind, lr), float(rng.integers(1, 32))
    curve = lc.predict(problem, optimizer, STEPS, batch=batch)
    np.testing.assert_allclose(
        curve.test_loss, step_exactly(problem, optimizer, batch)[STEPS], rtol=1e-3
    )


def test_sign_sgd_has_the_published_noise_floor():
    """arXiv:2603.02069: lr^2 N^(2 - min(1, 2 alpha)), where the features have variance 1 / N."""
    for alpha in 0.3, 0.7:
        losses = [
            lc.predict(make_problem(alpha, 1.5, width), lc.SignSGD(lr), 1e12 + STEPS).test_loss[-1]
            for width, lr in ((1e6, 2e-5), (1e6, 4e-5), (1e7, 2e-5))
        ]
        np.testing.assert_allclose(losses[1] / losses[0], 4, rtol=0.02)
        assert np.log10(losses[2] / losses[0]) == pytest.approx(2 - min(1, 2 * alpha), abs=0.03)


def compute_log_losses(values, rtol=2e-5):
    alpha, beta, width, noise, ridge, lr, b1_gap, b2_gap, eps, weight_decay, batch = values
    spectrum = lc.power_law(alpha, beta, 4 * width)
    problem = lc.LeastSquares(spectrum, width=width, noise_variance=noise, ridge=ridge)
    lr = lc.schedules.warmup_cosine(lr, 100, 1e7)
    optimizer = lc.Adam(lr, 1 - b1_gap, 1 - b2_gap, eps, weight_decay)
    steps, solver = jnp.array([30, 3000, 1e5, 1e7]), lc.MomentClosure(rtol, segments=1600)
    return jnp.log(lc.predict(problem, optimizer, steps, batch=batch, solver=solver).test_loss)


def test_derivatives_match_finite_differences():
    values = np.array([0.7, 0.6, 1e5, 1e-6, 1e-7, 2e-5, 0.1, 0.01, 1e-5, 0.01, 8])
    evaluate = jax.jit(compute_log_losses)
    differences = [
        (evaluate(values * (1 + change)) - evaluate(values * (1 - change))) / 0.02
        for change in 0.01 * np.eye(values.size)
    ]
    forward = jax.jit(jax.jacfwd(compute_log_losses))(values) * values
    np.testing.assert_allclose(forward, np.transpose(differences), rtol=3e-3, atol=3e-3)
    reverse = jax.jit(jax.grad(lambda x: compute_log_losses(x).sum()))(values) * values
    np.testing.assert_allclose(reverse, forward.sum(0), rtol=1e-6, atol=1e-8)


def test_vmap_matches_a_loop_and_isolates_an_invalid_element():
    def predict_curve(lr):
        return lc.predict(make_problem(), lc.SignSGD(lr), STEPS, batch=8)

    curves = jax.vmap(predict_curve)(jnp.array([1e-4, -1.0, 1e-3]))
    assert (curves.status[1] == lc.Status.INVALID).all()
    assert np.isnan(curves.test_loss[1]).all()
    for index, lr in (0, 1e-4), (2, 1e-3):
        np.testing.assert_allclose(curves.test_loss[index], predict_curve(lr).test_loss, rtol=1e-6)


def test_an_unsupported_step_raises_and_names_simulate():
    with pytest.raises(ValueError, match=r"At step \d+.*lc\.simulate"):
        lc.predict(make_problem(1.3), lc.SignSGD(1e-3), STEPS, batch=64)


@pytest.mark.parametrize(
    "problem",
    [
        lc.LeastSquares(lc.power_law(0.7, 0.7, 40), samples=20),
        lc.Dataset(np.eye(3), np.ones(3)),
    ],
    ids=["samples", "Dataset"],
)
def test_finite_data_names_a_call_that_works(problem):
    with pytest.raises(ValueError, match=r"lc\.simulate with the same arguments"):
        lc.predict(problem, lc.Adam(1e-2), 10)
    assert np.isfinite(lc.simulate(problem, lc.Adam(1e-2), 10, key=KEY).test_loss)


def test_an_optax_optimizer_names_the_class_to_pass():
    with pytest.raises((TypeError, ValueError), match=r"lc\.Adam"):
        lc.predict(make_problem(), optax.adam(1e-3), 10)

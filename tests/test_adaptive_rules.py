"""The update rules of Adam, sign SGD and Lion against Optax, and the presets of DANA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from teacher_student_cases import make_values_only_solver

import losscast as lc

KEY = jax.random.key(0)
LR = lc.schedules.warmup_cosine(0.02, 3, 40)
PAIRS = {
    "adam": (lc.Adam(0.01), optax.adamw(0.01, weight_decay=0)),
    "adamw": (lc.Adam(LR, 0.8, 0.9, 1e-3, 0.3), optax.adamw(LR, 0.8, 0.9, 1e-3, weight_decay=0.3)),
    "rmsprop": (lc.Adam(0.01, b1=0), optax.adamw(0.01, b1=0, weight_decay=0)),
    "no_averages": (lc.Adam(0.01, 0, 0), optax.adamw(0.01, 0, 0, weight_decay=0)),
    "sign": (lc.SignSGD(LR), optax.sign_sgd(LR)),
    "lion": (lc.Lion(0.01), optax.lion(0.01, weight_decay=0)),
    "lion_decay": (lc.Lion(LR, 0.5, 0.8, 0.3), optax.lion(LR, 0.5, 0.8, weight_decay=0.3)),
}
WIDE = lc.LeastSquares(lc.power_law(0.7, 0.7, 20), width=8, ridge=0.01).draw(KEY)
STUDENT = lc.TeacherStudent(lc.isotropic(64), samples=256, loss="logistic", ridge=0.1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 2e-6)])
@pytest.mark.parametrize("name", PAIRS)
def test_updates_match_optax(name, dtype, tolerance):
    rule, reference = PAIRS[name]
    rng = np.random.default_rng(0)
    # The gradients span 12 decades, and one weight has none.
    gradients = (rng.normal(size=(40, 8)) * np.append(0, np.logspace(-9, 3, 7))).astype(dtype)
    weights = jnp.asarray(rng.normal(size=8), dtype)
    state, reference_state = rule.init(weights), reference.init(weights)
    for step, gradient in enumerate(gradients):
        state = tuple(x.astype(dtype) for x in rule.update(state, jnp.asarray(gradient), step))
        change, reference_state = reference.update(gradient, reference_state, weights)
        weights = optax.apply_updates(weights, change)
        assert_allclose(state[0], weights, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "problem", "options"),
    [
        ("adamw", WIDE, {"method": "fast", "dtype": "float32"}),
        ("lion_decay", WIDE, {"method": "literal"}),
        ("sign", STUDENT, {"method": "fast", "batch_fraction": 0.5}),
        ("adamw", STUDENT, {"method": "literal", "batch": 32, "dtype": "float32"}),
    ],
)
def test_simulations_match_those_of_optax(name, problem, options):
    actual, expected = (
        lc.simulate(problem, optimizer, [1, 10], key=KEY, runs=1, **options).test_loss
        for optimizer in PAIRS[name]
    )
    assert_allclose(actual, expected, rtol=1e-5 if "dtype" in options else 1e-12)


@pytest.mark.parametrize("name", ["adamw", "lion_decay"])
def test_mean_field_theory_matches_that_of_optax(name):
    options = {"batch_fraction": 0.5, "solver": make_values_only_solver(1024)}
    actual, expected = (
        lc.predict(STUDENT, optimizer, [1, 8], **options).test_loss for optimizer in PAIRS[name]
    )
    assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("rule", [lc.Adam, lc.SignSGD, lc.Lion])
def test_mean_field_theory_refuses_derivatives(rule):
    with pytest.raises(ValueError, match=r"no derivative.*`optimizer`"):
        jax.grad(lambda lr: lc.predict(STUDENT, rule(lr), 3).test_loss)(0.01)


def test_a_simulation_has_adams_derivative_and_none_through_a_sign():
    def simulate_loss(b1, rule, problem=WIDE):
        return lc.simulate(problem, rule(0.01, b1), 10, key=KEY, runs=1).test_loss

    def differentiate(*arguments):
        return jax.jacfwd(simulate_loss)(0.5, *arguments)

    difference = simulate_loss(0.5 + 1e-5, lc.Adam) - simulate_loss(0.5 - 1e-5, lc.Adam)
    assert_allclose(differentiate(lc.Adam), difference / 2e-5, rtol=1e-6)
    assert np.isnan(differentiate(lc.Lion))
    assert np.isnan(differentiate(lc.Lion, STUDENT))


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [(lc.Adam(0.1, b2=1), "b2"), (lc.Lion(0.1, b2=1), "b2"), (lc.Adam(0.1, eps=-1e-8), "eps")],
)
def test_a_rate_at_the_edge_of_its_range_is_rejected(optimizer, name):
    for run, problem in [(lc.simulate, WIDE), (lc.simulate, STUDENT), (lc.predict, STUDENT)]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            run(problem, optimizer, 5, key=KEY)


def test_the_dana_presets_scale_the_momentum_lr_with_the_lr():
    decay = lc.schedules.power_decay
    state, gradient = (jnp.ones(1), jnp.full(1, 3.0)), jnp.full(1, 2.0)
    for preset, momentum_lr in [
        (lc.Dana.constant(LR, 50), 0.1 * LR(7) / 50),
        (lc.Dana.decaying(LR, 0.8), 0.1 * LR(7) * 8 ** (-1 / 1.6)),
    ]:
        expected = lc.Dana(LR, momentum_lr, decay(1.0, 1.0, 5.0)).update(state, gradient, 7)
        assert_allclose(preset.update(state, gradient, 7), expected, rtol=1e-14)

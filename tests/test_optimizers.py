"""Optimizers and schedules, against the reference recursion."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from differences import central_differences
from hypothesis import Phase, given, settings, strategies as st
from random_cases import KINDS, check_case
from recursion import compute_reference_losses, make_explicit_modes

import losscast as lc
from losscast import schedules

SPECTRUM = lc.power_law(0.8, 0.6, 300).listed()
PROBLEM = lc.LeastSquares(SPECTRUM, noise_variance=1e-3)
MODES = make_explicit_modes(SPECTRUM.eigenvalues, SPECTRUM.target, 1e-3)


def assert_matches_recursion(optimizer, steps, problem=PROBLEM, modes=MODES, **batch):
    curve = lc.predict(problem, optimizer, steps, **batch)
    expected = compute_reference_losses(modes, optimizer, steps, ridge=problem.ridge, **batch)[1]
    is_ok = np.asarray(curve.status == lc.Status.OK)
    np.testing.assert_array_equal(is_ok, expected <= 1e6 * (modes.train_forcing.sum()))
    np.testing.assert_allclose(curve.test_loss[is_ok], expected[is_ok], rtol=1e-4)
    assert (np.abs(curve.test_loss - expected) <= curve.uncertainty + 1e-7 * expected)[is_ok].all()
    return curve, expected


@settings(max_examples=40, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_no_ok_result_is_outside_its_tolerance(seed):
    outcome = check_case(seed, kinds=KINDS[:3], max_steps=5000)
    assert outcome.error <= 1e-4
    assert outcome.error_to_estimate_ratio <= 3
    assert not outcome.unresolved
    assert not outcome.wrong_status


@pytest.mark.parametrize("momentum", [0.99, 0.995])
def test_momentum_that_oscillates_for_thousands_of_steps(momentum):
    assert_matches_recursion(lc.SGD(0.05, momentum), np.arange(0, 6000, 37), batch=1024)


@pytest.mark.parametrize(
    "lr",
    [
        schedules.warmup_cosine(0.3, 100, 50_000),
        schedules.warmup_stable_decay(0.3, 100, 5000, 50_000),
    ],
)
def test_the_last_steps_of_a_decay(lr):
    assert_matches_recursion(lc.SGD(lr), np.r_[45_000:49_990:200, 49_990:50_003])


@pytest.mark.parametrize("at", [12_345, 12_345.3])
def test_a_drop_at_an_odd_step(at):
    optimizer = lc.SGD(schedules.step_decay(0.03, at, 0.1), momentum=0.9)
    assert_matches_recursion(optimizer, np.r_[12_340:12_400, 12_400:20_000:300])


def test_a_short_unstable_interval_gives_the_exact_loss_spike():
    lr = schedules.piecewise_linear([0, 5000, 5010, 5040, 5050], [0.2, 0.2, 0.8, 0.8, 0.2])
    curve, _ = assert_matches_recursion(lc.SGD(lr), np.r_[4990:5200, 6000, 20_000])
    assert curve.test_loss.max() > 1e3 * curve.test_loss[0]
    assert curve.status[-1] == lc.Status.OK


def test_a_spike_past_the_threshold_still_recovers():
    lr = schedules.piecewise_linear([0, 5000, 5010, 5080, 5090], [0.2, 0.2, 0.8, 0.8, 0.2])
    curve, expected = assert_matches_recursion(lc.SGD(lr), np.r_[5000:5400:10, 60_000])
    assert (curve.status == lc.Status.DIVERGED).any()
    np.testing.assert_allclose(curve.test_loss, expected, rtol=1e-3)


@pytest.mark.parametrize("batch", [1, 1e300])
@pytest.mark.parametrize("warmup", [1e3, 1e6, 1e10])
def test_a_warm_up_past_the_stable_lr_diverges(warmup, batch):
    peak = 1.05 * lc.max_stable_lr(PROBLEM, batch=batch)
    lr = schedules.warmup_stable_decay(peak, warmup, 0, 1e12)
    curve = lc.predict(PROBLEM, lc.SGD(lr), [0.9 * warmup, 100 * warmup, 1e12], batch=batch)
    assert curve.status.tolist() == [lc.Status.OK, lc.Status.DIVERGED, lc.Status.DIVERGED]


@pytest.mark.parametrize(("ridge", "base_lr"), [(0, 0.1), (1e-3, 0.5)])
def test_a_mode_that_becomes_unstable_after_decaying_below_precision(ridge, base_lr):
    lr = schedules.piecewise_linear([0, 400, 401, 520, 521], [base_lr, base_lr, 2.2, 2.2, base_lr])
    problem, modes = (
        lc.LeastSquares(SPECTRUM, ridge=ridge),
        make_explicit_modes(SPECTRUM.eigenvalues, SPECTRUM.target),
    )
    assert_matches_recursion(lc.SGD(lr), np.r_[0:900:7], problem, modes, batch=1e300)


@pytest.mark.parametrize(
    "optimizer",
    [
        lc.SGD(0.02, 0.9, nesterov=True),
        lc.SGD(0.02, schedules.piecewise_linear([0, 3000], [0.0, 0.9])),
        lc.Dana(0.2, schedules.power_decay(0.02, 0.6), schedules.power_decay(1, 1, 5)),
        lc.Averaged(lc.SGD(0.02, 0.9), 0.999),
    ],
)
def test_optimizers_with_ridge_and_a_batch_ramp(optimizer):
    problem = lc.LeastSquares(SPECTRUM, noise_variance=1e-3, ridge=1e-3)
    batch = schedules.piecewise_linear([1000, 9000], [2, 64])
    assert_matches_recursion(optimizer, lc.log_steps(20_000, 40), problem, batch=batch)


class DecoupledDecay(lc.Optimizer):
    lr: float
    decay: float

    def init(self, weights):
        return (weights,)

    def change(self, state, gradient, step):
        return (-self.lr * gradient - self.decay * state[0],)


def test_a_custom_optimizer_with_weight_decay_matches_ridge():
    steps, optimizer = lc.log_steps(20_000, 40), DecoupledDecay(0.2, 2e-4)
    expected = compute_reference_losses(MODES, lc.SGD(0.2), steps, ridge=1e-3)[1]
    np.testing.assert_allclose(lc.predict(PROBLEM, optimizer, steps).test_loss, expected, rtol=1e-4)


SPIKES = np.where(np.arange(3000) % 701 == 700, 0.9, 0.1)


@pytest.mark.parametrize(
    ("callable_lr", "equivalent_lr"),
    [
        (lambda t: jnp.asarray(SPIKES)[t], None),
        (lambda t: SPIKES[t], lambda t: jnp.asarray(SPIKES)[t]),
        (lambda t: 0.2 if t < 777 else 0.01, schedules.step_decay(0.2, 777, 0.05)),
        (
            optax.warmup_cosine_decay_schedule(0, 0.3, 99, 3000),
            schedules.warmup_cosine(0.3, 99, 3000),
        ),
    ],
)
def test_an_arbitrary_callable_is_stepped_exactly(callable_lr, equivalent_lr):
    steps = np.arange(0, 3001, 3)
    expected = compute_reference_losses(MODES, lc.SGD(equivalent_lr or callable_lr), steps)[1]
    np.testing.assert_allclose(
        lc.predict(PROBLEM, lc.SGD(callable_lr), steps).test_loss, expected, 1e-10
    )


def test_an_arbitrary_callable_is_limited_to_a_million_steps():
    problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    loss = lc.predict(problem, lc.SGD(lambda t: 1e-6), 1e6).test_loss
    assert loss == pytest.approx(math.exp(1e6 * math.log1p(3e-12 - 2e-6)), rel=1e-9)
    with pytest.raises(ValueError, match="from_function"):
        lc.predict(problem, lc.SGD(lambda t: 1e-6), 1e9)


def test_from_function_reaches_any_horizon_and_differentiates_its_closure():
    def compute_loss(peak, wrap):
        smooth = schedules.from_function(lambda t: jnp.where(t < 1e11, peak, peak / 8), [1e11])
        lr = smooth if wrap else schedules.step_decay(peak, 1e11, 1 / 8)
        return lc.predict(PROBLEM, lc.SGD(lr), [1e11, 1e11 + 100, 1e12]).test_loss

    wrapped, built_in = (
        jax.jvp(lambda p, w=wrap: compute_loss(p, w), (0.2,), (1.0,)) for wrap in (1, 0)
    )
    np.testing.assert_allclose(wrapped, built_in, rtol=1e-4)


def test_the_gradient_in_every_step_of_a_tabulated_schedule():
    def compute_loss(rates):
        return lc.predict(PROBLEM, lc.SGD(lambda t: rates[t]), 200).test_loss

    rates, direction = jnp.full(200, 0.2), np.random.default_rng(0).normal(size=200)
    expected = (
        compute_loss(rates + 1e-6 * direction) - compute_loss(rates - 1e-6 * direction)
    ) / 2e-6
    assert jax.grad(compute_loss)(rates) @ direction == pytest.approx(float(expected), rel=1e-6)


@jax.jit
def compute_scheduled_loss(x):
    peak, warmup, decay, total, momentum, at, factor = x
    lr = schedules.warmup_stable_decay(peak, warmup, decay, total)
    optimizer = lc.Dana(schedules.step_decay(0.1, at, factor), lr, 1 - momentum)
    return jnp.log(lc.predict(PROBLEM, optimizer, [300, 9000], batch=2).test_loss)


compute_scheduled_jacobian = jax.jit(jax.jacrev(compute_scheduled_loss))


def test_derivatives_in_the_lengths():
    x = np.array([0.02, 200.5, 3000.25, 10_000.5, 0.9, 8500.5, 0.25])
    jacobian = compute_scheduled_jacobian(x)
    expected = central_differences(compute_scheduled_loss, x, relative_step=2e-3)
    np.testing.assert_allclose(jacobian * x, expected * x, rtol=5e-3, atol=2e-4)
    assert (jacobian[1] != 0).all()


def test_a_warm_up_of_length_zero():
    assert schedules.warmup_cosine(0.3, 0, 100)(0) == 0.3
    assert schedules.warmup_stable_decay(0.3, 0, 10, 100)(0) == 0.3
    assert np.isfinite(
        compute_scheduled_jacobian(np.array([0.03, 0, 0, 1e4, 0.9, 8500, 0.25]))
    ).all()


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (lc.SGD(0.1, 1.0), "momentum"),
        (lc.SGD(schedules.warmup_cosine(0.1, 200, 100)), "warmup_steps"),
        (lc.SGD(schedules.warmup_cosine(-0.1, 10, 100)), "lr"),
        (lc.SGD(schedules.piecewise_linear([0, 9, 5, 10, 11], np.ones(5))), "steps"),
        (lc.SGD(lambda t: jnp.where(t == 77, jnp.nan, 0.1)), "lr"),
    ],
)
def test_an_invalid_rate_raises_an_error_that_names_it(optimizer, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        lc.predict(PROBLEM, optimizer, 3000)


@pytest.mark.parametrize("batch", [1, 16, 4096])
def test_the_stable_lr_of_heavy_ball_has_a_closed_form(batch):
    lr = lc.max_stable_lr(PROBLEM, batch=batch, momentum=0.9)
    momentum_factor, z = 1.9 / 0.1, SPECTRUM.eigenvalues
    pole = 2 * 1.9 / (lr * (1 + momentum_factor / batch))
    assert np.sum(z / (pole - z)) == pytest.approx(1 + batch / momentum_factor, rel=1e-5)


@pytest.mark.parametrize(
    "make_optimizer", [lambda lr: lc.SGD(lr, 0.9, nesterov=True), lambda lr: lc.Dana(lr, 0.01, 0.1)]
)
def test_the_stable_lr_of_other_optimizers_matches_the_recursion(make_optimizer):
    problem = lc.LeastSquares(SPECTRUM, noise_variance=1e-3, ridge=0.05)
    limit = lc.max_stable_lr(problem, batch=8, optimizer=lc.Averaged(make_optimizer(1.0), 0.9))
    below, above = (
        compute_reference_losses(
            MODES, make_optimizer(lr_factor * limit), [15_000], batch=8, ridge=0.05
        )[1]
        for lr_factor in (0.995, 1.005)
    )
    assert below < 1e3
    assert not above < 1e6


@pytest.mark.parametrize("batch", [2.0, 1e9])
def test_the_stable_lr_is_differentiable(batch):
    x = np.array([0.7, 300.0, 0.8, batch])
    np.testing.assert_allclose(
        compute_stable_lr_gradient(x) * x,
        central_differences(compute_stable_lr, x) * x,
        rtol=1e-3,
        atol=1e-5,
    )


@jax.jit
def compute_stable_lr(x):
    problem = lc.LeastSquares(lc.power_law(x[0], 0.7, 1200), width=x[1])
    return lc.max_stable_lr(problem, momentum=x[2], batch=x[3])


compute_stable_lr_gradient = jax.jit(jax.grad(compute_stable_lr))

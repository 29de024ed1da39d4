"""One pass at a constant lr: closed forms, inputs, and the stability limit."""

import logging
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st
from recursion import compute_reference_losses, make_explicit_modes

import losscast as lc

PROBLEM = lc.LeastSquares(lc.power_law(0.7, 0.7, 6400), width=1600)
ONE_MODE = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))


@pytest.mark.parametrize("lr", [1e-12, 1e-3, 0.1, 0.6, 1.0])
def test_one_mode_decays_by_its_closed_form(lr):
    rate = math.log1p(3 * lr**2 - 2 * lr)
    steps = np.round(np.array([0, 0.1, 1, 10, 50]) / abs(rate))
    np.testing.assert_allclose(
        lc.predict(ONE_MODE, lc.SGD(lr), steps).test_loss, np.exp(rate * steps), rtol=1e-4
    )


def test_zero_and_rounded_eigenvalues_are_ignored():
    problem = lc.LeastSquares(lc.Spectrum([1, 0, -1e-17], [1, 5, 7]))
    np.testing.assert_allclose(lc.predict(problem, lc.SGD(0.1), 40).test_loss, 0.83**40, rtol=1e-5)


def test_zero_eigenvalues_change_nothing_under_features():
    steps = lc.log_steps(1e12)
    padded, unpadded = (
        lc.predict(lc.LeastSquares(spectrum, width=2), lc.SGD(0.1), steps).test_loss
        for spectrum in (
            lc.Spectrum([1, 0.5, 0.2, 0, -1e-17], [1] * 5),
            lc.Spectrum([1, 0.5, 0.2], [1] * 3),
        )
    )
    np.testing.assert_allclose(padded, unpadded, rtol=1e-4)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("scale", [1e12, 1e-12])
def test_the_loss_is_scale_invariant(scale, momentum):
    power_law, steps = lc.power_law(0.7, 0.7, 200), lc.log_steps(1e9)

    def compute_loss(scale):
        spectrum = lc.Spectrum(scale * power_law.eigenvalues, power_law.target / scale**0.5)
        optimizer = lc.SGD(0.02 / scale, momentum)
        return lc.predict(lc.LeastSquares(spectrum, width=50), optimizer, steps).test_loss

    np.testing.assert_allclose(compute_loss(scale), compute_loss(1.0), rtol=1e-6)


def test_steps_of_any_type_shape_and_order():
    expected = lc.predict(PROBLEM, lc.SGD(0.2), np.array([0.0, 7.0, 1e3, 2.0**31 + 1])).test_loss
    mixed = lc.predict(PROBLEM, lc.SGD(0.2), [[2**31 + 1, 7], [0, 7], [1000, 0]]).test_loss
    np.testing.assert_array_equal(mixed, expected[np.array([[3, 1], [0, 1], [2, 0]])])
    for step in (2**31 + 1, np.int64(2**31 + 1), jnp.asarray(2**31 + 1)):
        assert lc.predict(PROBLEM, lc.SGD(0.2), step).test_loss == expected[3]
    assert lc.predict(PROBLEM, lc.SGD(0.2), 0).test_loss == pytest.approx(
        float(expected[0]), rel=1e-7
    )
    assert lc.predict(ONE_MODE, lc.SGD(0.1), 0.5).test_loss == pytest.approx((1 + 0.83) / 2)


def test_new_values_reuse_the_compiled_code(caplog):
    steps = lc.log_steps(1e6)
    lc.predict(PROBLEM, lc.SGD(0.1), steps)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for i, lr in enumerate(np.linspace(0.01, 0.3, 20).tolist()):
            problem = lc.LeastSquares(lc.power_law(0.7, 1, 1e4), width=100 + i, noise_variance=0.1)
            lc.predict(problem, lc.SGD(lr), steps * (i + 1), batch=i + 1)
        assert "Compiling" not in caplog.text
        lc.predict(PROBLEM, lc.SGD(0.1), np.arange(13))
    assert "jit(_read_curve)" in caplog.text
    assert "jit(_integrate_moments)" not in caplog.text


@settings(max_examples=20)
@given(
    alpha=st.floats(0.1, 2),
    beta=st.floats(-0.3, 2),
    dim=st.sampled_from([1, 7, 191, 192, 193, 400, 3000]),
    lr_fraction=st.floats(0.01, 0.95),
)
def test_a_compressed_power_law_matches_explicit_eigenvalues(alpha, beta, dim, lr_fraction):
    spectrum, steps = lc.power_law(alpha, beta, dim), lc.log_steps(3000, 20)
    optimizer = lc.SGD(lr_fraction * lc.max_stable_lr(lc.LeastSquares(spectrum), batch=4))
    padded = [np.pad(values, (0, 3000 - dim)) for values in (spectrum.eigenvalues, spectrum.target)]
    expected = compute_reference_losses(make_explicit_modes(*padded), optimizer, steps, batch=4)[1]
    actual = lc.predict(lc.LeastSquares(spectrum), optimizer, steps, batch=4).test_loss
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-13 * expected[0])


def test_a_large_explicit_spectrum_matches_the_power_law():
    power_law, steps = lc.power_law(0.6, 0.4, 20_000), lc.log_steps(1e12)
    for width in (None, 3000):
        explicit, compressed = (
            lc.predict(lc.LeastSquares(spectrum, width=width), lc.SGD(0.1), steps).test_loss
            for spectrum in (power_law.listed(), power_law)
        )
        np.testing.assert_allclose(explicit, compressed, rtol=1e-4, atol=1e-13)


def test_an_infinite_power_law_starts_at_the_zeta_function_and_is_the_limit():
    steps = lc.log_steps(1e12)
    infinite, finite = (
        lc.predict(lc.LeastSquares(lc.power_law(0.75, 0.25, dim), width=1e4), lc.SGD(0.1), steps)
        for dim in (math.inf, 1e25)
    )
    assert infinite.test_loss[0] == pytest.approx(math.pi**2 / 6, rel=1e-7)
    np.testing.assert_allclose(infinite.test_loss, finite.test_loss, rtol=1e-6)


def test_isotropic_features_follow_marchenko_pastur():
    dim, width, time = 300.0, 900.0, np.array([0.1, 1.0, 5.0, 30.0])
    low, top = (1 - (dim / width) ** 0.5) ** 2, (1 + (dim / width) ** 0.5) ** 2
    angle = (np.arange(2000) + 0.5) * np.pi / 2000
    z = low + (top - low) * (1 - np.cos(angle)) / 2
    weights = np.sin(angle) ** 2 / z
    expected = np.exp(-2 * np.outer(time, z)) @ weights / weights.sum()
    curve = lc.predict(lc.LeastSquares(lc.isotropic(dim), width=width), lc.GradientFlow(), time)
    np.testing.assert_allclose(curve.test_loss, expected, rtol=1e-4)


@pytest.mark.parametrize("batch", [1, 30, 1e6])
@pytest.mark.parametrize(("alpha", "width"), [(0.1, 1e9), (0.7, 1600), (2.0, 50)])
def test_max_stable_lr_separates_convergence_from_divergence(alpha, width, batch):
    problem = lc.LeastSquares(lc.power_law(alpha, 0.7, 4 * width), width=width)
    limit = lc.max_stable_lr(problem, batch=batch)
    assert lc.predict(problem, lc.SGD(0.98 * limit), 1e9, batch=batch).status == lc.Status.OK
    curve = lc.predict(problem, lc.SGD(1.02 * limit), [1, 1e9, 1e12], batch=batch)
    assert curve.status[0] == lc.Status.OK
    # A wide, flat spectrum has a tiny lr, and takes that much longer.
    assert curve.status[1 if alpha > 0.1 else 2] == lc.Status.DIVERGED


def test_a_diverging_loss_matches_its_closed_form_until_overflow():
    curve = lc.predict(ONE_MODE, lc.SGD(1.0), [19, 20, 100, 600, 1e4, 1e12])
    assert curve.status.tolist() == [lc.Status.OK] + 5 * [lc.Status.DIVERGED]
    np.testing.assert_allclose(curve.test_loss[:4], 2.0 ** curve.steps[:4], rtol=1e-3)
    assert np.isposinf(curve.test_loss[4:]).all()
    assert np.isposinf(lc.predict(PROBLEM, lc.SGD(1e30), [40, 1e9]).test_loss).all()


def test_zero_target_and_zero_lr_give_constant_losses():
    zero = lc.predict(lc.LeastSquares(lc.Spectrum([1.0], [0.0])), lc.SGD(0.1), [0, 1e9])
    assert zero.test_loss.tolist() == [0, 0]
    zero_lr_losses = lc.predict(PROBLEM, lc.SGD(0.0), [0, 1e12]).test_loss
    assert zero_lr_losses[1] == pytest.approx(float(zero_lr_losses[0]), rel=1e-9)


def test_best_picks_the_lowest_test_loss():
    curve = lc.predict(ONE_MODE, lc.SGD(lc.schedules.step_decay(0.1, 5, 10)), np.arange(9))
    assert (curve.best().steps, curve.best().test_loss) == (5, pytest.approx(0.83**5))


@settings(max_examples=50)
@given(last=st.floats(0, 1e20), num=st.integers(2, 300))
def test_log_steps_are_distinct_integers(last, num):
    steps = lc.log_steps(last, num)
    assert len(steps) == min(num, round(last) + 1)
    assert (steps[0], steps[-1]) == (0, round(last))
    assert (steps == np.round(steps)).all()
    assert (np.diff(steps) > 0).all()


def predict_power_law(
    alpha=0.7, dim=6400, width=1600, noise_variance=0, lr=0.1, steps=10, **options
):
    spectrum = lc.power_law(alpha, 0.7, dim)
    problem = lc.LeastSquares(spectrum, width=width, noise_variance=noise_variance)
    return lc.predict(problem, lc.SGD(lr), steps, **options)


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        {"alpha": -1},
        {"alpha": math.nan},
        {"dim": 0},
        {"dim": math.inf, "alpha": 0.4},
        {"width": 0},
        {"width": math.inf},
        {"noise_variance": -1},
        {"lr": -0.1},
        {"lr": math.nan},
        {"steps": [3, -1]},
        {"steps": [3, math.nan]},
        {"steps": 1e40},
        {"batch": 0},
    ],
    ids=str,
)
def test_an_invalid_value_raises_or_has_status_invalid(invalid_arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(invalid_arguments))}`"):
        predict_power_law(**invalid_arguments)
    curve = predict_power_law(**invalid_arguments, throw=False)
    assert (curve.status == lc.Status.INVALID).all()
    assert np.isnan(curve.test_loss).all()


@pytest.mark.parametrize(
    "invalid_arguments",
    [{"lr": [0.1, 0.2]}, {"lr": "fast"}, {"steps": []}, {"batch_fraction": 0.5}, {"solver": 1e-6}],
    ids=str,
)
def test_invalid_shape_or_type_raises_an_error_that_names_the_argument(invalid_arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(invalid_arguments))}`"):
        predict_power_law(**invalid_arguments, throw=False)


def test_the_error_for_an_optax_optimizer_suggests_simulate():
    with pytest.raises(ValueError, match="simulate"):
        lc.predict(PROBLEM, optax.adam(1e-3), 10)


def test_exhausted_segments_raise_or_have_status_unresolved():
    solver = lc.Volterra(segments=16)
    with pytest.raises(ValueError, match="segments="):
        predict_power_law(steps=[10, 1e12], solver=solver)
    curve = predict_power_law(steps=[10, 1e12], solver=solver, throw=False)
    assert curve.status.tolist() == [lc.Status.OK, lc.Status.UNRESOLVED]
    assert np.isnan(curve.test_loss[1])


def test_import_loads_no_optional_dependency_and_float32_raises():
    program = """
import sys, jax, losscast as lc
assert not jax.config.jax_enable_x64
assert not {"optax", "optimistix", "matplotlib", "pandas", "typer", "xarray"} & set(sys.modules)
try:
    lc.predict(lc.LeastSquares(lc.isotropic(3)), lc.SGD(0.1), 1)
except ValueError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert 'jax.config.update("jax_enable_x64", True)' in output

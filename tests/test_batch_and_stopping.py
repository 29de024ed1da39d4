import jax
import numpy as np
import pytest
from approximation import approx

import losscast as lc

PROBLEM = lc.LeastSquares(lc.power_law(0.3, 0.7, dim=4000), width=1000)


def test_steps_trade_against_samples():
    result = lc.critical_batch(PROBLEM, 0.2)
    assert (np.diff(result.steps) < 0).all() and (np.diff(result.samples) > 0).all()
    assert result.steps[1] == approx(result.steps[0] / 2, rel=0.05)
    assert result.steps[-1] == approx(result.min_steps, rel=0.05)
    assert result.batch == approx(result.samples[0] / result.min_steps)
    for batch, lr, steps in zip(result.batches[:6], result.lr, result.steps, strict=False):
        losses = [
            lc.predict(PROBLEM, lc.SGD(factor * lr), steps, batch=batch).test_loss
            for factor in (1, 0.95, 1.05)
        ]
        assert losses[0] == approx(0.2, rel=2e-4) and min(losses[1:]) > losses[0]
    assert "Critical batch" in str(result) and result.plot().get_xscale() == "log"


def test_unreachable_target_loss_raises():
    floor = lc.ridge_risk(PROBLEM).test_loss
    with pytest.raises(ValueError, match=f"under the floor.*{floor:.4g}"):
        lc.critical_batch(PROBLEM, 0.99 * floor)
    assert np.isfinite(lc.critical_batch(PROBLEM, 1.01 * floor).steps).all()
    assert np.isinf(lc.critical_batch(PROBLEM, 0.99 * floor, throw=False).steps).all()
    with pytest.raises(ValueError, match="initial loss"):
        lc.critical_batch(PROBLEM, 100.0)


def make_noisy_problem(noise_variance):
    return lc.LeastSquares(lc.isotropic(100), samples=120, noise_variance=noise_variance)


def test_best_stop_matches_exhaustive_search():
    best = lc.best_stop(make_noisy_problem(0.5), lc.SGD(1e-4), 1e9, batch_fraction=1)
    exhaustive = lc.predict(
        make_noisy_problem(0.5), lc.SGD(1e-4), np.arange(30_000), batch_fraction=1
    ).best()
    assert best.loss == approx(exhaustive.test_loss, rel=1e-5)
    assert best.steps == approx(exhaustive.steps, rel=5e-3)
    assert "Stop at" in str(best) and best.plot().get_xscale() == "log"


def test_the_best_ridge_is_the_noise_to_signal_ratio():
    best = lc.best_ridge(make_noisy_problem(0.3))
    assert best.ridge == approx(0.3 * 100 / 120, rel=1e-5)
    assert lc.best_ridge(make_noisy_problem(0.0)).ridge < 1e-6
    gradient = jax.grad(lambda noise: lc.best_ridge(make_noisy_problem(noise)).loss)(0.3)
    perturbed_losses = [lc.best_ridge(make_noisy_problem(noise)).loss for noise in (0.299, 0.301)]
    assert gradient == approx((perturbed_losses[1] - perturbed_losses[0]) / 0.002, rel=1e-4)
    assert np.isnan(jax.grad(lambda noise: lc.best_ridge(make_noisy_problem(noise)).ridge)(0.3))

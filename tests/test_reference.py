"""Stored solutions of the equations, with default settings."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import losscast as lc

REFERENCE = json.loads((Path(__file__).parent / "reference" / "least_squares.json").read_text())


def make_problem(case, **options):
    spectrum = lc.power_law(case["alpha"], case.get("beta", 0.7), case["dim"])
    return lc.LeastSquares(spectrum, width=case["width"], **options)


def assert_matches_reference(curve, case):
    assert (curve.status == lc.Status.OK).all()
    np.testing.assert_allclose(curve.test_loss, case["test_loss"], rtol=1e-4)
    np.testing.assert_allclose(curve.train_loss, case.get("train_loss", case["test_loss"]), 1e-4)
    # The stored values are accurate to about 1e-6.
    error = np.abs(curve.test_loss - np.array(case["test_loss"]))
    assert (error <= curve.uncertainty + 1e-6 * curve.test_loss).all()


@pytest.mark.parametrize("case", REFERENCE["one_pass"])
def test_one_pass(case):
    curve = lc.predict(make_problem(case), lc.SGD(case["lr"]), case["steps"], batch=case["batch"])
    assert_matches_reference(curve, case)


@jax.jit
@jax.grad
def compute_log_loss_gradient(values, dim, step):
    problem = make_problem({**values, "dim": dim})
    return jnp.log(lc.predict(problem, lc.SGD(values["lr"]), step, batch=values["batch"]).test_loss)


@pytest.mark.parametrize("case", REFERENCE["one_pass"])
def test_one_pass_gradients(case):
    values = {name: float(case[name]) for name in case["log_loss_gradient"]}
    gradient = compute_log_loss_gradient(values, float(case["dim"]), case["gradient_step"])
    assert gradient == pytest.approx(case["log_loss_gradient"], rel=1e-3, abs=0)


@pytest.mark.parametrize("case", REFERENCE["stability"])
def test_stability(case):
    limit = lc.max_stable_lr(make_problem(case), batch=case["batch"])
    assert limit == pytest.approx(case["max_stable_lr"], rel=1e-6)


@pytest.mark.parametrize("case", REFERENCE["optimizers"])
def test_optimizers(case):
    settings = case["optimizer"]
    lr = settings["lr"]
    if "schedule" in settings:
        lengths = [settings[name] for name in ("warmup", "decay", "total") if name in settings]
        lr = getattr(lc.schedules, settings["schedule"])(lr, *lengths)
    optimizer = lc.SGD(lr, settings.get("momentum", 0))
    if "dana" in settings:
        scale, exponent, delta = settings["dana"]
        decay = lc.schedules.power_decay
        optimizer = lc.Dana(lr, decay(scale, exponent), decay(1, 1, timescale=delta))
    assert_matches_reference(
        lc.predict(make_problem(case), optimizer, case["steps"], batch=case["batch"]), case
    )


def test_dana_from_arbitrary_callables():
    case = REFERENCE["optimizers"][3]
    scale, exponent, delta = case["optimizer"]["dana"]
    optimizer = lc.Dana(0.2, lambda t: scale * (1 + t) ** -exponent, lambda t: delta / (delta + t))
    assert_matches_reference(lc.predict(make_problem(case), optimizer, case["steps"]), case)


@pytest.mark.parametrize("case", REFERENCE["finite_data"])
def test_finite_data(case):
    power = case["test_eigenvalue_power"]
    problem = make_problem(
        case,
        samples=case["samples"],
        noise_variance=case["noise_variance"],
        test_covariance=None if power == 1 else lambda eigenvalues: eigenvalues**power,
    )
    batch = {"batch": case["batch"]} if case["batch"] else {"batch_fraction": 1}
    assert_matches_reference(lc.predict(problem, lc.SGD(case["lr"]), case["steps"], **batch), case)

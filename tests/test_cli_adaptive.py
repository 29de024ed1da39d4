"""The commands with `--optimizer adam`, `sign-sgd` and `lion`, against the library's calls."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from approximation import approx
from commands import run

import losscast as lc

POWER_LAW = "--alpha 0.7 --beta 0.7"
OPTIONS = f"{POWER_LAW} --width 400 --noise-variance 0.01 --steps 2000 --batch 4"
PROBLEM = lc.LeastSquares(lc.power_law(0.7, 0.7, 1600.0), width=400.0, noise_variance=0.01)
SWEEP_CONFIG = "points = 12\n[fixed]\nalpha = 0.7\nbeta = 0.7\nwidth = 400\nnoise-variance = 0.01\n"
SWEEP_CONFIG += "steps = 2000\nbatch = 4\n"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_and_read(command):
    result = run(f"{command} --out out.csv")
    assert result.exit_code == 0, result.stderr
    return result, pd.read_csv("out.csv")


def predict_loss(optimizer, steps=2000.0):
    return lc.predict(PROBLEM, optimizer, steps, batch=4.0, throw=False).test_loss


def test_predict_passes_every_hyperparameter():
    options = "--optimizer adam --lr 2e-3 --b1 0.5 --b2 0.9 --eps 1e-3 --weight-decay 0.2"
    result, table = run_and_read(f"predict {OPTIONS} {options}")
    assert "optimizer adam, b1 0.5, b2 0.9, eps 0.001, weight decay 0.2, lr 0.002" in result.stdout
    expected = predict_loss(lc.Adam(2e-3, 0.5, 0.9, 1e-3, 0.2), table.steps.values)
    np.testing.assert_allclose(table.test_loss, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "rule"), [("adam", lc.Adam), ("sign-sgd", lc.SignSGD), ("lion", lc.Lion)]
)
def test_the_default_lr_is_within_half_of_the_best_loss(name, rule):
    _, table = run_and_read(f"predict {OPTIONS} --optimizer {name}")
    min_loss = np.nanmin([predict_loss(rule(lr)) for lr in np.geomspace(1e-5, 1e-2, 10)])
    assert table.test_loss.iloc[-1] < 1.5 * min_loss


@pytest.fixture
def _make_late_steps_unsupported(monkeypatch):
    solve = lc.MomentClosure.solve

    def solve_early_steps(self, spec, steps, *, throw):
        assert not throw
        curve = solve(self, spec, steps, throw=False)
        is_late = curve.steps >= 1000
        status = jnp.where(is_late, lc.Status.UNSUPPORTED, curve.status)
        loss = jnp.where(is_late, jnp.nan, curve.test_loss)
        return dataclasses.replace(curve, test_loss=loss, status=status)

    monkeypatch.setattr(lc.MomentClosure, "solve", solve_early_steps)


@pytest.mark.usefixtures("_make_late_steps_unsupported")
def test_predict_prints_unsupported_steps_with_a_note():
    command = f"predict {OPTIONS} --optimizer sign-sgd --lr 1e-3"
    result, _ = run_and_read(command)
    assert result.stdout.splitlines()[-1].endswith("UNSUPPORTED")
    assert "The closure does not support" in result.stderr and "Add --simulate" in result.stderr
    result, table = run_and_read(f"{command} --simulate --plot curve.png")
    assert "Use the simulated columns" in result.stderr and Path("curve.png").exists()
    assert np.isnan(table.test_loss.iloc[-1]) and table.simulated_test_loss.iloc[-1] < 0.02


@pytest.mark.usefixtures("_make_late_steps_unsupported")
def test_sensitivities_match_finite_differences_before_unsupported_steps():
    result, table = run_and_read(f"sensitivities {OPTIONS} --optimizer sign-sgd --lr 1e-3")
    assert "The closure does not support" in result.stderr and np.isnan(table.lr.iloc[-1])
    low, high = (predict_loss(lc.SignSGD(1e-3 * np.exp(x)), 100.0) for x in (-0.01, 0.01))
    assert table.set_index("steps").lr[100] == pytest.approx(np.log(high / low) / 0.02, rel=1e-2)


def test_tune_finds_the_minimum_in_the_lr():
    result, table = run_and_read(f"tune {OPTIONS} --optimizer adam --b2 0.99")
    assert "optimizer adam, b1 0.9, b2 0.99" in result.stdout
    losses = [predict_loss(lc.Adam(x * table.lr[0], b2=0.99)) for x in (0.8, 1, 1.25)]
    assert np.argmin(losses) == 1 and table.loss[0] == approx(losses[1], rel=1e-3)


def test_scaling_reports_the_tuned_lr():
    result, table = run_and_read(f"scaling {POWER_LAW} --optimizer sign-sgd --flops 1e8 --points 1")
    assert "lr share" not in result.stdout
    width, steps, lr, loss = table.loc[0, ["width", "steps", "lr", "loss"]]
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 4 * width), width=width)
    losses = [lc.predict(problem, lc.SignSGD(x * lr), steps).test_loss for x in (0.8, 1, 1.25)]
    assert np.argmin(losses) == 1 and loss == approx(losses[1], rel=1e-3)


def test_a_sweep_gives_each_optimizer_only_its_own_options():
    grid = 'lr-share = 0.1\n[grid]\noptimizer = ["sgd", "lion"]\nb2 = [0.9, 0.95]'
    Path("runs.toml").write_text(SWEEP_CONFIG + grid)
    assert run("sweep runs.toml").stdout.startswith("4 points: ")
    runs = xr.open_zarr("runs.zarr").load()
    sgd, lion = (runs.sel(optimizer=name, b2=0.95) for name in ("sgd", "lion"))
    assert sgd.lr == pytest.approx(0.1 * float(lc.max_stable_lr(PROBLEM, batch=4.0)))
    expected = predict_loss(lc.SGD(sgd.lr.item())), predict_loss(lc.Lion(lion.lr.item(), b2=0.95))
    np.testing.assert_allclose([sgd.final_test_loss, lion.final_test_loss], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('optimizer = "adamw"', '`optimizer` must be one of "sgd", "adam", "sign-sgd", "lion"'),
        ('optimizer = "adam"\nlr_share = 0.1', "`lr_share` needs the `optimizer` sgd"),
        ('optimizer = "adam"\nmomentum = 0.5', "`momentum` and `nesterov` need"),
        ('optimizer = "adam"\nb2 = 1', "`b2` must be"),
        ("b2 = 0.9", "`b2` needs `optimizer` adam or lion"),
    ],
)
def test_an_invalid_sweep_names_the_key(text, message):
    Path("runs.toml").write_text(f"{SWEEP_CONFIG}{text}\n[grid]\nridge = [0.1]")
    result = run("sweep runs.toml")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("command", ["predict", "sensitivities", "tune", "scaling"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--b1 0.5", "--b1 needs --optimizer adam or lion"),
        ("--optimizer lion --eps 1e-6", "--eps needs --optimizer adam."),
        ("--optimizer adam --momentum 0.9", "need --optimizer sgd"),
        ("--optimizer adam --b2 1", "--b2 must be"),
        ("--optimizer adam --eps -1", "--eps must be"),
        ("--optimizer lion --weight-decay nan", "--weight-decay must be"),
    ],
)
def test_an_invalid_option_is_named(command, options, message):
    result = run(f"{command} {POWER_LAW} {options}")
    assert result.exit_code == 2 and message in result.stderr and not result.stdout

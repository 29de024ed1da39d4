"""The two simulators of a TeacherStudent, and its command."""

import csv

import jax
import numpy as np
import pytest
from commands import run
from numpy.testing import assert_allclose
from teacher_student_cases import CASES, build

import losscast as lc

KEY = jax.random.key(0)


@pytest.mark.parametrize("case", [CASES[4], CASES[5], CASES[6]])
def test_conditioning_reproduces_the_reference(case):
    run = *build(case, dim=20_000), case["steps"][:4]
    simulated = lc.simulate(*run, batch_fraction=case["batch_fraction"], key=KEY, runs=8)
    error = np.hypot(simulated.cosine_uncertainty, case["cosine_error"])
    assert (abs(simulated.cosine - np.array(case["cosine"][:4])) < 4 * error).all()
    assert_allclose(simulated.train_loss, case["train_loss"][:4], atol=5e-3)


def test_conditioning_matches_literal_with_more_products_than_dimensions():
    spectrum = lc.power_law(0.3, 0.5, 6)
    settings = {"loss": "logistic", "noise_variance": 0.1, "hidden": 2, "activation": jax.nn.tanh}
    run = lc.TeacherStudent(spectrum, samples=9, **settings), lc.SGD(1.0), [1, 3, 10]
    literal, fast = (
        lc.simulate(*run, batch=4, key=KEY, runs=3000, method=name) for name in ("literal", "fast")
    )
    error = np.hypot(literal.cosine_uncertainty, fast.cosine_uncertainty)
    assert (abs(literal.cosine - fast.cosine) < 4 * error).all()
    assert_allclose(literal.train_loss, fast.train_loss, atol=0.01)


def test_simulation_gradient_is_correct_or_nan():
    def compute_cosine(point):
        lr, noise, fraction = point
        problem = lc.TeacherStudent(
            lc.isotropic(20), samples=40, loss="logistic", noise_variance=noise
        )
        options = {"batch_fraction": fraction, "key": KEY, "runs": 2, "method": "literal"}
        return lc.simulate(problem, lc.SGD(lr), 5, **options).cosine

    point, shift = np.array([0.5, 0.1, 0.5]), np.array([1e-6, 0, 0])
    gradient = jax.grad(compute_cosine)(point)
    assert_allclose(
        gradient[0],
        (compute_cosine(point + shift) - compute_cosine(point - shift)) / 2e-6,
        rtol=1e-5,
    )
    assert np.isnan(gradient[1:]).all()


def test_an_unstable_run_diverges():
    problem = lc.TeacherStudent(lc.isotropic(20), samples=40, loss="square")
    curve = lc.simulate(problem, lc.SGD(5.0), [1, 20, 500], key=KEY, runs=2)
    assert curve.status.tolist() == [lc.Status.OK, lc.Status.DIVERGED, lc.Status.DIVERGED]


@pytest.fixture
def run_dmft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: run(f"dmft {line}")


def test_the_command_prints_saves_and_shows_progress(run_dmft, tmp_path):
    result = run_dmft(
        "--dim 300 --ridge 0.3333 --lr 0.12 --batch-fraction 0.2 --steps 30 --particles 4096 "
        "--simulate --out curve.csv --plot curve.png --plot-kernels kernels.png"
    )
    assert result.exit_code == 0, result.output
    assert "cosine" in result.stdout and "Solving" in result.stderr
    with open("curve.csv") as file:
        last = list(csv.DictReader(file))[-1]
    assert float(last["cosine"]) == pytest.approx(CASES[0]["cosine"][3], abs=5e-3)
    assert float(last["simulated_cosine"]) == pytest.approx(CASES[0]["cosine"][3], abs=0.04)
    assert (tmp_path / "curve.png").exists() and (tmp_path / "kernels.png").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--steps 1e9", "--steps up to"),
        ("--batch-fraction 1.5", "--batch-fraction"),
        ("--alpha 0.5", "--beta"),
        ("--adam --lr -1", "--lr"),
        ("--plot-kernels kernels.txt", "--plot-kernels"),
    ],
)
def test_the_command_rejects_invalid_options(run_dmft, line, message):
    result = run_dmft(line)
    assert result.exit_code == 2 and message in result.stderr

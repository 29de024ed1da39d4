import csv
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from commands import run

import losscast as lc
from losscast.cli.compilation import cache_on_disk
from losscast.cli.schedule import Shape, build_schedule
from losscast.cli.training import make_step_grid

POWER_LAW = "--alpha 0.7 --beta 0.7"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_predict(arguments):
    return run(f"predict {arguments}")


def test_table_and_files_match_predict(tmp_path):
    result = run_predict(f"{POWER_LAW} --width 1600 --steps 1e9 --out curve.csv")
    assert result.exit_code == 0
    title, _, *rows = result.stdout.splitlines()
    assert "dim 6400" in title and "lr 0.12" in title
    assert len(rows) == 11 and rows[-1].split()[0] == "1e9"
    saved = np.genfromtxt("curve.csv", delimiter=",", names=True)
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 6400), width=1600)
    for name, column in lc.predict(problem, lc.SGD(0.12), saved["steps"]).columns().items():
        np.testing.assert_allclose(saved[name], column)

    result = run_predict(f"{POWER_LAW} --width 1600 --lr 5 --out curve.json")
    assert result.exit_code == 0 and "diverged" in result.stderr
    saved = json.loads((tmp_path / "curve.json").read_text())
    assert saved["test_loss"][-1] is None and saved["status"][-1] == lc.Status.DIVERGED


def test_a_long_simulation_of_data_stops_early_with_a_message(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 4))
    x[0] *= 10
    np.savez("data.npz", X_train=x[:30], y_train=x[:30, 0], X_test=x[30:], y_test=x[30:, 0])
    result = run_predict("--data data.npz --lr 0.1 --steps 1e9 --simulate --plot a.png --out a.csv")
    assert result.exit_code == 0 and "stopped at step 1e6" in result.stderr
    assert "The loss has diverged" in result.stderr
    assert (tmp_path / "a.png").stat().st_size > 0
    first, *_, last = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert float(first["simulated_test_loss"]) == pytest.approx(np.mean(x[30:, 0] ** 2))
    assert last["simulated_test_loss"] == ""


@pytest.mark.parametrize(
    ("shape", "options", "rates"),
    [
        ("constant", {"warmup_steps": 20}, [0, 1, 1, 1]),
        ("cosine", {"final_lr": 0.5}, [1, 0.75, 0.5122359, 0.5]),
        ("linear", {}, [1, 0.5, 0.1, 0]),
        ("wsd", {"warmup_steps": 10}, [0, 1, 0.5, 0]),
        ("step", {"drop_at": 60}, [1, 1, 0.1, 0.1]),
    ],
)
def test_schedules(shape, options, rates):
    lr = build_schedule(Shape(shape), 1.0, 100.0, **options)
    np.testing.assert_allclose(lr(np.array([0, 50, 90, 100])), rates, atol=1e-7)

    def evaluate_schedule(parameters):
        peak, steps, options = parameters
        return build_schedule(Shape(shape), peak, steps, **options)(np.array([0, 50, 90, 100]))

    np.testing.assert_allclose(jax.jit(evaluate_schedule)((1.0, 100.0, options)), rates, atol=1e-7)


@pytest.mark.parametrize("last", [1, 7, 100, 1001, 1e9, 1e28])
def test_the_printed_steps_are_on_the_curve(last):
    grid, printed = make_step_grid(last, 100, decays=True)
    assert set(printed) <= set(grid) and grid[-1] == last and len(printed) <= 14


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--alpha"),
        (f"{POWER_LAW} --width -3", "--width"),
        (f"{POWER_LAW} --steps 2.5", "--steps"),
        (f"{POWER_LAW} --batch 2 --batch-fraction 0.1", "--batch or --batch-fraction"),
        (f"{POWER_LAW} --lr 0.1 --decay-steps 5", "--schedule wsd"),
        (f"{POWER_LAW} --nesterov", "--momentum"),
        (f"{POWER_LAW} --out curve.txt", ".csv"),
        (f"{POWER_LAW} --plot nowhere/curve.png", "no directory"),
        (f"{POWER_LAW} --data good.npz", "--alpha"),
        ("--data missing.npz", "no file"),
        ("--data text.npz", "np.savez"),
        ("--data unnamed.npz", "arr_0"),
        ("--data objects.npz", "not an array of numbers"),
        ("--data nan.npz", "`x` must be finite"),
    ],
)
def test_invalid_options_give_one_error_message(arguments, message, tmp_path):
    (tmp_path / "text.npz").write_text("1,2,3")
    np.savez("good.npz", x=np.eye(2), y=np.ones(2))
    np.savez("unnamed.npz", np.eye(2), np.ones(2))
    np.savez("objects.npz", x=np.array([[None]]), y=np.ones(1))
    np.savez("nan.npz", x=np.full((2, 2), np.nan), y=np.ones(2))
    result = run_predict(arguments)
    assert result.exit_code == 2 and not result.stdout
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_importing_the_library_loads_no_optional_dependency():
    lazy_modules = {"optax", "matplotlib", "pandas", "xarray", "typer", "tqdm"}
    lazy_modules |= {"scipy.stats", "scipy.optimize"}
    script = f"import gc, sys, losscast; assert not {lazy_modules} & set(sys.modules); "
    script += "assert gc.isenabled() and not gc.get_freeze_count()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("--out curve.txt", 2)])
def test_the_module_runs_as_a_command(arguments, status):
    command = [sys.executable, "-m", "losscast", "predict", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and "--out" in result.stdout + result.stderr


def test_a_command_without_xla_optimization_gives_the_same_loss():
    command = [sys.executable, "-m", "losscast", "predict", *f"{POWER_LAW} --width 1600".split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1].split()[:2] == ["1e6", "2.5499e-04"]


def test_values_are_cached_on_disk_unless_their_file_is_truncated(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        assert [cache_on_disk("a", lambda: 0.25), cache_on_disk("a", lambda: 1.0)] == [0.25, 0.25]
        next(tmp_path.iterdir()).write_text("[0.2")
        assert [cache_on_disk("a", lambda: 1.0), cache_on_disk("b", lambda: 2.0)] == [1.0, 2.0]
    finally:
        jax.config.update("jax_compilation_cache_dir", before)

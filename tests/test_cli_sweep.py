"""`losscast sweep`: its results against eager calls, and its messages."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from commands import run

import losscast as lc
from losscast.cli.sweep_config import read_config

FIXED = "[fixed]\nbeta = 0.7\nwidth = 50\nsteps = 1000\n"
CONFIG = f"""out = "runs.csv"
points = 12
{FIXED}final-lr = 0.01

[grid]
alpha = {{ from = 0.6, to = 1.0, count = 3 }}
batch = {{ from = 1, to = 64, count = 3, log = true }}
schedule = ["constant", "cosine"]
"""


@pytest.fixture
def run_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plans").mkdir()

    def run_text(text, options=""):
        Path("plans/runs.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return run(f"sweep plans/runs.toml {options}")

    return run_text


def make_problem(alpha):
    return lc.LeastSquares(lc.power_law(alpha, 0.7, dim=200), width=50)


def test_the_store_and_the_table_match_eager_calls(run_sweep):
    result = run_sweep(CONFIG)
    assert result.stdout.startswith("18 points: 18 OK.")
    point = xr.open_zarr("plans/runs.zarr").sel(alpha=0.8, batch=8, schedule="cosine").load()
    lr = lc.max_stable_lr(make_problem(0.8), batch=8) / 4
    optimizer = lc.SGD(lc.schedules.warmup_cosine(lr, 0, 1000, 0.01))
    expected = lc.predict(make_problem(0.8), optimizer, point.steps.values, batch=8).test_loss
    np.testing.assert_allclose(point.test_loss, expected, rtol=1e-9)
    np.testing.assert_allclose([point.lr, point.final_test_loss], [lr, expected[-1]], rtol=1e-9)
    rows = pd.read_csv("plans/runs.csv").query("alpha == 0.8 & batch == 8 & schedule == 'cosine'")
    np.testing.assert_allclose(rows.test_loss, expected, rtol=1e-9)
    assert rows.steps.tolist() == point.steps.values.tolist()

    # With CRLF line endings and a byte order mark, it is the same sweep.
    assert run_sweep(CONFIG.replace("\n", "\r\n").encode("utf-8-sig")).stdout == result.stdout
    changed = run_sweep(CONFIG.replace("beta = 0.7", "beta = 0.8"))
    assert changed.exit_code == 2
    assert "another `function`" in changed.stderr


def test_a_dataset_sweep_with_simulation_continues_after_an_invalid_point(run_sweep):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 5))
    np.savez("plans/data.npz", x=x, y=x.sum(1))
    text = "simulate = true\nruns = 2\nout = 'runs.csv'\n[fixed]\ndata = 'data.npz'\nlr = 0.02\n"
    result = run_sweep(text + "[grid]\nridge = [-1, 0, 0.5]\nsteps = [20, 30]")
    assert result.stdout.startswith("6 points: 4 OK, 2 INVALID.")
    assert "`ridge`" in result.stderr
    last = pd.read_csv("plans/runs.csv").query("ridge == 0.5 & steps == 20 & step == 20")
    arguments = lc.Dataset(x, x.sum(1), ridge=0.5), lc.SGD(0.02), 20
    simulated = lc.simulate(*arguments, key=jax.random.key(0), runs=2)
    np.testing.assert_allclose(last.test_loss.item(), lc.predict(*arguments).test_loss, rtol=1e-9)
    np.testing.assert_allclose(last.simulated_test_loss.item(), simulated.test_loss, rtol=1e-9)


def test_two_tasks_of_srun_fill_one_store(tmp_path):
    file = tmp_path / "runs.toml"
    file.write_text(f"{FIXED}lr = 0.1\n[grid]\nalpha = [0.6, 0.8, 1.0]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    slurm |= {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    slurm |= {"JAX_PLATFORMS": "cpu", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "losscast", "sweep", file, "--slurm"],
            env=os.environ | slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [task.communicate(timeout=900)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0]
    assert ["3 points: 3 OK." in text for text in printed] == [True, False]
    expected = [
        lc.predict(make_problem(alpha), lc.SGD(0.1), 1000).test_loss for alpha in (0.6, 0.8, 1.0)
    ]
    stored = xr.open_zarr(tmp_path / "runs.zarr").final_test_loss
    np.testing.assert_allclose(stored, expected, rtol=1e-9)


GRID = "[grid]\nalpha = [0.7]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIXED + "[grid]\nalpah = [0.7]", "no key `alpah` in [grid]. Did you mean `alpha`?"),
        (FIXED + "noise = 1\n" + GRID, "no key `noise` in [fixed]"),
        (FIXED + "[gird]\nalpha = [0.7]", "Did you mean `grid`?"),
        ("beta = 0.7\n" + GRID, "no key `beta` at the top. Move it under"),
        (FIXED + GRID + "store = 'a'", "no key `store` in [grid]. Move it to the top"),
        (FIXED + GRID + "lr = { from = 1, to = 2, cuont = 3 }", "`cuont`"),
        (FIXED + GRID + "lr = { from = 1, to = 2 }", "`lr` needs `count`"),
        (FIXED + GRID + "lr = { from = 0, to = 2, count = 3, log = true }", "above 0"),
        (FIXED + GRID + "lr = { from = 1, to = 2, count = 1e12 }", "`lr.count`"),
        (FIXED + GRID + "lr = 0.1", "`lr` in [grid] must be a list"),
        (FIXED + GRID + "lr = []", "`lr` in [grid] must be a list"),
        (FIXED + GRID + "lr = ['0.1']", "`lr` must be a number"),
        (FIXED + GRID + "lr = [nan]", "`lr` must be a number"),
        (FIXED + GRID + "schedule = ['cos']", '`schedule` must be one of "constant"'),
        (FIXED + GRID + "beta = [0.5]", "`beta` is in both"),
        (FIXED + GRID + "seed = [1, 2]", "`seed` needs simulate = true"),
        (FIXED + "lr = [0.1, 0.2]\n" + GRID, "in [grid]"),
        (FIXED + "lr = 1\nlr_share = 1\n" + GRID, "not both"),
        (FIXED + "lr = -1\n" + GRID, "`lr` must be"),
        (FIXED + "lr_share = -1\n" + GRID, "`lr_share` must be"),
        (FIXED + "batch = -1\n" + GRID, "`batch` must be"),
        ("[fixed]\ndata = 'no.npz'\n[grid]\nlr = [0.1]", "no file"),
        ("out = 'runs.txt'\n" + FIXED + GRID, "`out` must end in .csv"),
        ("points = 0\n" + FIXED + GRID, "`points`"),
        ("chunk = 0\n" + FIXED + GRID, "`chunk`"),
        ("simulate = true\ndtype = 'half'\n" + FIXED + GRID, "`dtype`"),
        ("grid = 3", "table of keys in [grid]"),
        (GRID, "Give `alpha` and `beta`"),
        ("", "nothing to sweep"),
        (FIXED + "[grid]\nalpha = [.7]", "line 6"),
        ((FIXED + GRID).encode("utf-16"), "not TOML in UTF-8"),
    ],
)
def test_an_invalid_config_is_reported_and_creates_no_store(run_sweep, text, message):
    result = run_sweep(text)
    assert result.exit_code == 2
    assert message in result.stderr
    assert os.listdir("plans") == ["runs.toml"]


def test_range_values_are_rounded_and_sizes_are_integers(tmp_path):
    file = tmp_path / "runs.toml"
    log_range = "{ from = 1, to = 10, count = 3, log = true }"
    file.write_text(f"[grid]\nwidth = {log_range}\nbeta = {{ from = 0.1, to = 0.5, count = 5 }}")
    assert read_config(file).grid == {"width": [1, 3, 10], "beta": [0.1, 0.2, 0.3, 0.4, 0.5]}


def test_a_missing_file_and_a_missing_srun_are_named(run_sweep, monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    assert "--slurm needs srun" in run_sweep(FIXED + GRID, "--slurm").stderr
    assert "'absent.toml' cannot be read" in run("sweep absent.toml").stderr

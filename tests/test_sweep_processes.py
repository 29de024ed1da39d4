"""Sweeps in real processes: on many devices and hosts, killed, and racing for one store."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import uuid

import jax
import numpy as np
import pytest
import sweep_process
import xarray as xr

import losscast as lc


@pytest.fixture(scope="module")
def reference():
    return lc.sweep(sweep_process.predict_curve, sweep_process.GRID)


@pytest.fixture
def run_processes(tmp_path):
    """Return a function that runs one process per dict of options, concurrently, for its report."""

    def run_all(*process_options, status=0):
        cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
        output_paths = [tmp_path / uuid.uuid4().hex for _ in process_options]
        processes = [
            subprocess.Popen(
                [sys.executable, sweep_process.__file__, json.dumps(options | {"out": str(out)})],
                env=os.environ | cache | {"JAX_PLATFORMS": "cpu"},
            )
            for options, out in zip(process_options, output_paths, strict=True)
        ]
        try:
            assert [process.wait(900) for process in processes] == [status] * len(process_options)
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(out.read_bytes()) for out in output_paths]

    return run_all


def assert_results_match(actual, expected):
    # An error estimate is a difference of nearly equal numbers, so it amplifies rounding.
    xr.testing.assert_allclose(actual.uncertainty, expected.uncertainty, rtol=1e-3)
    names = ["train_loss", "test_loss", "status"]
    xr.testing.assert_allclose(actual[names], expected[names], rtol=1e-10, atol=0)


def test_four_devices_match_one_device(run_processes, reference):
    (report,) = run_processes({"devices": 4})
    assert report["devices"] == 4
    assert_results_match(report["dataset"], reference)
    assert set(np.unique(reference.status)) == {lc.Status.OK, lc.Status.DIVERGED}


def test_two_hosts_share_the_points_and_each_gets_all_results(run_processes, reference, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"port": listener.getsockname()[1], "store": str(tmp_path / "runs.zarr")}
    first, second = run_processes(options | {"rank": 0}, options | {"rank": 1})
    assert first["points"]
    assert second["points"]
    assert sorted(first["points"] + second["points"]) == list(range(21))
    for dataset in (first["dataset"], second["dataset"], xr.open_zarr(options["store"])):
        assert_results_match(dataset, reference)


def test_a_killed_sweep_resumes_on_other_devices_with_only_missing_points(
    run_processes, reference, tmp_path
):
    store = str(tmp_path / "runs.zarr")
    run_processes({"store": store, "chunk": 4, "kill_at_write": 4}, status=-signal.SIGKILL)
    partial = xr.open_zarr(store).load()
    # The chunks hold 4, 3 and 4 points, and the fourth was half written.
    assert partial.done.values.ravel().tolist() == [True] * 11 + [False] * 10
    assert (partial.status.isel(alpha=2) == -1).all()
    assert partial.test_loss.isel(alpha=2).isnull().all()

    (resumed,) = run_processes({"store": store, "devices": 2})
    assert sorted(resumed["points"]) == list(range(11, 21))
    assert_results_match(resumed["dataset"], reference)
    xr.testing.assert_equal(xr.open_zarr(store).drop_vars("done"), resumed["dataset"])


def test_two_concurrent_sweeps_leave_one_consistent_store(run_processes, reference, tmp_path):
    store = tmp_path / "stores" / "runs.zarr"
    for report in run_processes(
        {"store": str(store), "chunk": 4}, {"store": str(store), "chunk": 7}
    ):
        assert_results_match(report["dataset"], reference)
    assert list(store.parent.iterdir()) == [store]
    assert xr.open_zarr(store).done.all()
    assert_results_match(xr.open_zarr(store), reference)

"""What a store holds, what a rerun computes, and what is rejected."""

import errno
import importlib.metadata
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import released_sweeps
import xarray as xr
import zarr

import losscast as lc
from losscast.sweeps.devices import BatchRunner
from losscast.sweeps.grid import Grid

GRID = {"name": ["up", "down"], "x": np.linspace(0, 1, 6)}
WEIGHTS = np.arange(2000.0)


def compute_line(name, x):
    return {"y": jnp.arange(3) * (x if name == "up" else -x), "count": jnp.asarray(7)}


def make_weighted_sum(weights, power=2.0):
    # Inside a jit of its own, the array is a constant of an inner jaxpr.
    inner = jax.jit(lambda x: (weights * x).sum() ** power)
    return lambda name, x: inner(x)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.zarr"


@pytest.fixture
def computed_points(monkeypatch):
    points, submit = [], BatchRunner.submit

    def record_and_submit(self, pool, batch):
        points.extend(batch.tolist())
        return submit(self, pool, batch)

    monkeypatch.setattr(BatchRunner, "submit", record_and_submit)
    return points


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("grid", [GRID, [{"name": "ü=1,2", "x": 1}, {"name": "up", "x": 2}]])
def test_xarray_opens_the_result_with_its_grid_and_versions(store, grid):
    runs = lc.sweep(compute_line, grid, store=store)
    for opened in (xr.open_zarr(store), xr.open_dataset(store)):
        xr.testing.assert_equal(opened.drop_vars("done"), runs)
        assert opened["count"].dtype == runs["count"].dtype == np.int64
        assert opened.done.all()
        assert (opened.format, opened.format_version) == ("losscast-sweep", 1)
        assert opened.losscast_version == importlib.metadata.version("losscast")


def test_a_finished_store_is_read_and_not_written(store, computed_points):
    first = lc.sweep(compute_line, GRID, store=store)
    before = read_files(store)
    computed_points.clear()
    jax.clear_caches()
    xr.testing.assert_identical(lc.sweep(compute_line, GRID, store=store, chunk=5), first)
    assert computed_points == []
    assert read_files(store) == before


def copy_reference(name, store):
    shutil.copytree(Path(__file__).parent / "reference" / f"{name}.zarr", store)
    return xr.open_zarr(store).load()


def test_a_complete_store_of_format_version_1_is_not_recomputed(store, computed_points):
    stored = copy_reference("sweep-v1", store)
    xr.testing.assert_equal(stored.drop_vars("done"), lc.sweep(compute_line, GRID, store=store))
    assert computed_points == []
    assert stored.grid_digest == Grid(GRID).compute_digest()


def test_a_partial_store_of_the_first_release_resumes(store, computed_points):
    stored = copy_reference("sweep-v1-partial", store)
    assert stored.done.values.tolist() == [True] * 4 + [False] * 4
    resumed = lc.sweep(released_sweeps.predict_power_law, released_sweeps.GRID, store=store)
    assert computed_points == [4, 5, 6, 7]
    xr.testing.assert_equal(resumed.test_loss[:4], stored.test_loss[:4])
    for lr in released_sweeps.GRID["lr"]:
        expected = released_sweeps.predict_power_law(lr).test_loss
        np.testing.assert_allclose(resumed.test_loss.sel(lr=lr), expected, rtol=1e-4)
    assert xr.open_zarr(store).done.all()


def test_a_store_with_values_that_were_corrected_opens_but_does_not_resume(store):
    stored = copy_reference("sweep-v1-outdated", store)
    assert np.isfinite(stored.value[:4]).all()
    before = read_files(store)
    with pytest.raises(ValueError, match=r"at lr=0.01 it has value = .* outdated.*nonlinear"):
        lc.sweep(released_sweeps.simulate_sign, released_sweeps.GRID, store=store)
    assert read_files(store) == before


def test_another_trace_of_the_same_function_resumes(store, computed_points):
    first = lc.sweep(lambda name, x: jnp.sin(2 * x), GRID, store=store)
    computed_points.clear()
    second = lc.sweep(lambda name, x: 2 * jnp.sin(x) * jnp.cos(x), GRID, store=store)
    xr.testing.assert_identical(first, second)
    assert computed_points == []


def test_a_chaotic_function_resumes_although_its_rounding_differs(store):
    def iterate_logistic_map(x, rounding):
        return jax.lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), x * (1 + rounding))

    grid = {"x": np.linspace(0.1, 0.4, 8)}
    first = lc.sweep(lambda x: iterate_logistic_map(x, 0.0), grid, store=store)
    assert abs(iterate_logistic_map(0.1, 1e-15) - first.value[0].item()) > 1e-2
    xr.testing.assert_identical(
        lc.sweep(lambda x: iterate_logistic_map(x, 1e-15), grid, store=store), first
    )


def test_a_change_in_one_branch_or_behind_one_label_is_detected(store):
    def scale_branch(name, x, changed="none"):
        return x * (2 if name == changed else 1)

    grid = {"name": list("abcdefghijkl"), "x": {f"x{i}": i + 0.5 for i in range(50)}}
    lc.sweep(lambda name, x: scale_branch(name, x), grid, store=store, chunk=50)
    with pytest.raises(ValueError, match="another `function`: at name=g"):
        lc.sweep(lambda name, x: scale_branch(name, x, "g"), grid, store=store)
    with pytest.raises(ValueError, match=r"x=x17 it has value = 17\.5, and `function` gives 3"):
        lc.sweep(lambda name, x: x, grid | {"x": grid["x"] | {"x17": 3.0}}, store=store)


def test_a_concurrent_sweep_of_another_function_is_rejected(store, monkeypatch):
    submit = BatchRunner.submit

    def submit_after_another_sweep(self, pool, batch):
        monkeypatch.setattr(BatchRunner, "submit", submit)
        lc.sweep(lambda x: -x, {"x": [1.0, 2.0]}, store=store)
        return submit(self, pool, batch)

    monkeypatch.setattr(BatchRunner, "submit", submit_after_another_sweep)
    with pytest.raises(ValueError, match="another `function`"):
        lc.sweep(lambda x: x, {"x": [1.0, 2.0]}, store=store)
    assert xr.open_zarr(store).value.values.tolist() == [-1, -2]


@pytest.mark.parametrize("as_working_directory", [False, True])
def test_an_existing_empty_directory_is_kept(store, monkeypatch, as_working_directory):
    store.mkdir()
    store.chmod(0o2775)
    before = store.stat()
    if as_working_directory:
        monkeypatch.chdir(store)
    runs = lc.sweep(compute_line, GRID, store="." if as_working_directory else store)
    assert (store.stat().st_ino, store.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(os.listdir(store)) == ["count", "done", "name", "x", "y", "zarr.json"]
    xr.testing.assert_equal(xr.open_zarr(store).drop_vars("done"), runs)


def test_an_interrupted_creation_is_completed(store, monkeypatch):
    rename = Path.rename

    def interrupt_at_y(self, target):
        if target == store / "y":
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", interrupt_at_y)
        with pytest.raises(KeyboardInterrupt):
            lc.sweep(compute_line, GRID, store=store)
    runs = lc.sweep(compute_line, GRID, store=store)
    xr.testing.assert_equal(xr.open_zarr(store).drop_vars("done"), runs)


@pytest.mark.parametrize(
    ("function", "grid", "cause"),
    [
        (make_weighted_sum(WEIGHTS), GRID | {"x": np.linspace(0, 2, 6)}, "`grid`"),
        (make_weighted_sum(WEIGHTS), GRID | {"name": ["down", "up"]}, "`grid`"),
        (make_weighted_sum(WEIGHTS), dict(reversed(GRID.items())), "`grid`"),
        (make_weighted_sum(WEIGHTS, power=2.0001), GRID, "`function`"),
        (make_weighted_sum(np.where(WEIGHTS == 1000, 0, WEIGHTS)), GRID, "`function`"),
        (compute_line, GRID, "`function`"),
    ],
)
def test_another_grid_or_function_is_rejected(store, function, grid, cause):
    first = lc.sweep(make_weighted_sum(WEIGHTS), GRID, store=store)
    before = read_files(store)
    with pytest.raises(ValueError, match=f"another {cause}"):
        lc.sweep(function, grid, store=store)
    assert read_files(store) == before
    xr.testing.assert_identical(
        lc.sweep(make_weighted_sum(WEIGHTS.copy()), GRID, store=store), first
    )


def test_a_newer_format_is_rejected(store):
    lc.sweep(compute_line, GRID, store=store)
    zarr.open_group(store).attrs["format_version"] = 2
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        lc.sweep(compute_line, GRID, store=store)


@pytest.mark.parametrize("kind", ["file", "directory", "zarr"])
def test_a_path_that_is_not_a_store_is_left_unchanged(store, kind):
    if kind == "zarr":
        xr.Dataset({"mine": ("i", [1, 2])}).to_zarr(store, consolidated=False)
    else:
        user_file = store if kind == "file" else store / "notes.txt"
        user_file.parent.mkdir(exist_ok=True)
        user_file.write_text("mine")
    before = read_files(store.parent)
    with pytest.raises(ValueError, match="is not a sweep's"):
        lc.sweep(compute_line, GRID, store=store)
    assert read_files(store.parent) == before


def test_finished_chunks_are_kept_after_a_failed_write(store, computed_points, monkeypatch):
    replace = Path.replace

    def replace_on_full_disk(self, target):
        if Path(target) == store / "y" / "c" / "1" / "0" / "0":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_on_full_disk)
        with pytest.raises(OSError, match=r"No space left on device\. Finished chunks are kept"):
            lc.sweep(compute_line, GRID, store=store, chunk=3)
    partial = xr.open_zarr(store).load()
    assert partial.done.values.tolist() == [[True] * 6, [False] * 6]
    computed_points.clear()
    resumed = lc.sweep(compute_line, GRID, store=store)
    assert computed_points == list(range(6, 12))
    xr.testing.assert_identical(resumed, lc.sweep(compute_line, GRID))
    xr.testing.assert_equal(partial.y.sel(name="up"), resumed.y.sel(name="up"))


@pytest.mark.parametrize("damage", ["lost", "emptied", "cut", "flipped"])
def test_a_corrupted_chunk_is_recomputed(store, computed_points, damage):
    first = lc.sweep(compute_line, GRID, store=store, chunk=3)
    file = store / "y" / "c" / "0" / "1" / "0"
    data = file.read_bytes()
    file.unlink()
    flipped = data[:-8] + bytes([data[-8] ^ 1]) + data[-7:]
    if damage != "lost":
        file.write_bytes({"emptied": b"", "cut": data[:-5], "flipped": flipped}[damage])
    computed_points.clear()
    xr.testing.assert_identical(lc.sweep(compute_line, GRID, store=store), first)
    assert computed_points == [3, 4, 5]
    assert file.read_bytes() == data

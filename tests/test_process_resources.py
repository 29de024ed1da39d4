"""Memory limits, the compilation cache, progress bars, and the exit and log output of a command."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import losscast as lc
from losscast._core import compilation_cache, progress
from losscast._core.memory import get_available_memory

V1_MOUNT, V2_MOUNT = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
V1_JOB = {
    "memory.limit_in_bytes": 9000,
    "memory.usage_in_bytes": 5000,
    "memory.stat": "inactive_file 1\ntotal_inactive_file 300\ntotal_active_file 200\n",
}
V2_JOB = {
    "memory.max": 9000,
    "memory.current": 5000,
    "memory.stat": "anon 4500\ninactive_file 300\nactive_file 200\n",
}
V1_TASK = {"memory.limit_in_bytes": 2**63 - 4096, "memory.usage_in_bytes": 100}
V2_TASK = {"memory.max": "max", "memory.current": 100}


@pytest.mark.parametrize(
    ("membership", "root", "mount", "cgroups"),
    [
        (
            "4:memory:/slurm/job/task",
            "/",
            V1_MOUNT,
            {"slurm/job": V1_JOB, "slurm/job/task": V1_TASK},
        ),
        (
            "0::/slurm/job/step/task",
            "/",
            V2_MOUNT,
            {"slurm/job": V2_JOB, "slurm/job/step": V2_TASK},
        ),
        ("4:memory:/docker/id\n3:cpu:/other\n0::/", "/docker/id", V1_MOUNT, {"": V1_JOB}),
        ("0::/", "/", V2_MOUNT, {"": V2_JOB}),
    ],
)
def test_available_memory_respects_every_enclosing_cgroup(
    tmp_path, membership, root, mount, cgroups
):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/fs rw shared:1 - {mount}\n")
    for path, files in cgroups.items():
        (tmp_path / "fs" / path).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / "fs" / path / name).write_text(f"{content}".strip() + "\n")
    assert get_available_memory(tmp_path) == 9000 - 5000 + 500


def test_without_cgroups_the_hosts_memory_is_available(tmp_path):
    assert get_available_memory(tmp_path) > 10**8


def test_sweeps_and_mean_field_theory_use_the_limit(monkeypatch):
    monkeypatch.setattr("losscast._core.memory._find_cgroups", lambda _: [(None, "cgroup2")])
    monkeypatch.setattr("losscast._core.memory._read_available_bytes", lambda *_: 10**6)
    with pytest.raises(ValueError, match="would take"):
        lc.sweep(lambda x: x * jnp.ones(10**5), {"x": [1.0, 2.0]})
    if jax.default_backend() == "cpu":
        student = lc.TeacherStudent(lc.isotropic(100), samples=300, loss="square")
        with pytest.raises(ValueError, match="GB of `memory`"):
            lc.predict(student, lc.SGD(0.1), 100)


@pytest.fixture
def restore_cache_settings():
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    settings = {name: getattr(jax.config, name) for name in names}
    yield
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def run_new_function():
    return jax.jit(lambda x: 3 * x + 1)(2.0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [0, 2, 100, -1])
def test_a_truncated_cache_entry_is_replaced(tmp_path, restore_cache_settings, length):
    (tmp_path / "my-cache").write_text("not an entry")
    lc.enable_compilation_cache(tmp_path)
    run_new_function()
    (entry,) = tmp_path.glob("jit_*-cache")
    lc.enable_compilation_cache(tmp_path)
    truncated = entry.read_bytes()[:length]
    entry.write_bytes(truncated)
    for _ in range(2):
        lc.enable_compilation_cache(tmp_path)
        assert run_new_function() == 7
    assert len(entry.read_bytes()) > 100
    assert entry.read_bytes() != truncated
    assert (tmp_path / "my-cache").exists()


def test_the_default_cache_directory_has_a_size_limit(
    tmp_path, restore_cache_settings, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lc.enable_compilation_cache()
    run_new_function()
    (newer,) = (tmp_path / "losscast").glob("jit_*-cache")
    older = newer.with_name("older" + newer.name)
    older.write_bytes(newer.read_bytes())
    os.utime(older, (0, 0))
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", newer.stat().st_size)
    lc.enable_compilation_cache()
    assert newer.exists()
    assert not older.exists()


def test_an_invalid_cache_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    for directory in (3, "", tmp_path / "file"):
        with pytest.raises(ValueError, match="`directory`"):
            lc.enable_compilation_cache(directory)


def test_a_command_exits_normally_and_writes_no_bar_to_a_log():
    script = "import atexit; atexit.register(print, 'exited'); import losscast.cli as c; c.main()"
    command_line = "predict --alpha 0.7 --beta 0.7 --dim 20 --lr 0.1 --steps 100 --simulate"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    result = subprocess.run(
        [sys.executable, "-c", script, *command_line.split()],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert (result.returncode, result.stderr) == (0, "Simulating...\n")
    assert result.stdout.endswith("exited\n")


def test_a_terminal_gets_a_bar_without_a_semaphore(monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr("multiprocessing.RLock", lambda: pytest.fail("A semaphore was allocated."))
    for fraction in (0.0, 0.5, 1.0):
        progress.report_progress(jnp.asarray(fraction), "Testing")
    jax.effects_barrier()
    assert "Testing   0%|" in capsys.readouterr().err

"""The memory that this process can still allocate, on the host and on a device."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax

# By file system type: the files of the limit and of the usage, and the prefix in memory.stat.
_CGROUP_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}


def get_available_memory(process_directory: Path = Path("/proc/self")) -> int:
    """Return the available host memory in bytes, within the limit of every enclosing cgroup.

    Slurm sets the limit on a job's cgroup, and runs each task in an unlimited descendant of it.
    """
    import psutil

    available = [psutil.virtual_memory().available]
    # Only Linux has cgroups.
    with contextlib.suppress(OSError):
        for directory, file_system in _find_cgroups(process_directory):
            # A cgroup without a limit has no such file, or has "max" in it.
            with contextlib.suppress(OSError, ValueError):
                available.append(_read_available_bytes(directory, *_CGROUP_FILES[file_system]))
    return max(min(available), 0)


def get_device_memory(device: Any = None) -> int:
    """Return the available bytes of `device`, by default the first. A CPU uses the host's."""
    statistics = (device or jax.local_devices()[0]).memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return get_available_memory()


def _find_cgroups(process_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield the directory and the file system type of each memory cgroup and of its ancestors."""
    paths = {}
    for line in (process_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        root, mount_point, file_system, options = fields[3], fields[4], fields[-3], fields[-1]
        if file_system in paths and (file_system == "cgroup2" or "memory" in options.split(",")):
            # A container mounts only its own subtree, `root`, of the hierarchy.
            path = paths[file_system]
            relative = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            for ancestor in (relative, *relative.parents):
                yield Path(mount_point, ancestor), file_system


def _read_available_bytes(directory: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    available = int((directory / limit_file).read_text())
    with contextlib.suppress(OSError):
        available -= int((directory / usage_file).read_text())
        # The usage includes the page cache, which the kernel reclaims before the limit is reached.
        lines = (directory / "memory.stat").read_text().splitlines()
        cache_keys = f"{prefix}active_file", f"{prefix}inactive_file"
        available += sum(int(size) for key, size in map(str.split, lines) if key in cache_keys)
    return available

"""JAX's persistent compilation cache, with removal of corrupt entries."""

import contextlib
import json
import os
import re
import zlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

# The oldest entries of the default directory are evicted above this size.
MAX_CACHE_BYTES = 2**31
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{64}-cache")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# The size and modification time of every verified entry, so that each is decompressed only once.
_MANIFEST_NAME = "losscast-verified.json"


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled code on disk, so that later processes do not compile it again.

    This sets JAX's persistent compilation cache for the whole process. It also deletes truncated
    entries, which a killed process or a full disk leaves, and which JAX never overwrites.

    Arguments:
        directory: created if it does not exist. The default is `JAX_COMPILATION_CACHE_DIR` if that
            is set, and otherwise `losscast` in `XDG_CACHE_HOME` or `~/.cache`, which is limited to
            2 GiB. JAX executes the entries, so no other user should be able to write there.

    >>> lc.enable_compilation_cache()  # doctest: +SKIP
    """
    if directory is not None and not (isinstance(directory, str | os.PathLike) and str(directory)):
        raise ValueError(f"`directory` must be a path or None, not {directory!r:.60}.")
    location = os.environ.get("JAX_COMPILATION_CACHE_DIR") if directory is None else directory
    # An empty variable disables the cache in JAX.
    if location == "":
        return
    if "://" not in str(location):
        location = _prepare_directory(location)
    # Most of a first run is compilation, much of it in programs under JAX's default threshold.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", str(location))
    # JAX reads the directory only once, at its first compilation.
    reset_cache()


def _prepare_directory(directory: str | os.PathLike[str] | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "losscast")
    path = Path(directory or default)
    try:
        path = path.expanduser().resolve()
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError("permission denied")
    except (OSError, RuntimeError) as error:  # fmt: skip
        raise ValueError(
            f"The compilation cache cannot be written in '{path}': {error}. Pass a writable "
            "`directory`."
        ) from error
    _remove_stale_entries(path, MAX_CACHE_BYTES if directory is None else float("inf"))
    return path


def _remove_stale_entries(directory: Path, max_bytes: float) -> None:
    """Delete the corrupt entries, and the oldest ones beyond `max_bytes`."""
    manifest, verified, entries = directory / _MANIFEST_NAME, {}, {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        verified = dict(json.loads(manifest.read_text()))
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(directory)):
        # Another process may delete an entry at any time.
        with contextlib.suppress(OSError):
            file_stat = (directory / name).stat()
            entries[name] = [file_stat.st_mtime_ns, file_stat.st_size]
    retained, total_bytes = {}, 0
    for name in sorted(entries, key=entries.__getitem__, reverse=True):
        total_bytes += entries[name][1]
        with contextlib.suppress(OSError):
            is_verified = verified.get(name) == entries[name]
            if total_bytes <= max_bytes and (is_verified or _is_intact(directory / name)):
                retained[name] = entries[name]
            else:
                (directory / name).unlink()
    if retained != verified:
        with contextlib.suppress(OSError):
            manifest.write_text(json.dumps(retained))


def _is_intact(entry: Path) -> bool:
    """Return whether `entry` decompresses. JAX uses Zstandard where Python has it, else zlib."""
    data = entry.read_bytes()
    try:
        if data.startswith(_ZSTD_MAGIC):
            from compression import zstd

            with contextlib.suppress(zstd.ZstdError):
                return bool(zstd.decompress(data))
            return False
        return bool(zlib.decompress(data))
    except (zlib.error, ImportError):  # fmt: skip
        return False

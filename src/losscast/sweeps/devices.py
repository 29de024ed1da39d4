"""Run a program at many points on the local devices, in batches that fit their memory."""

import functools
import math
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._core.memory import get_device_memory
from .._core.parallel import count_usable_cores
from .axis import Indices
from .chunks import split_evenly
from .grid import Grid
from .groups import TracedGroup
from .outputs import Arrays
from .program import Program

# A lane is one of the points that a device evaluates in one `vmap`.
_INITIAL_LANES = 4
_MAX_LANES = 2**14
# A CPU is fastest when a batch stays in its cache. An accelerator is fastest when it is full.
_CACHE_BYTES = 2**22
# CPU batches are kept small enough to be saved as they finish, and to balance the cores' load.
_MIN_CPU_BATCHES = 16
_SHARDED, _REPLICATED = PartitionSpec("points"), PartitionSpec()


def get_initial_batch_size() -> int:
    """Return the batch size for which every program is compiled first."""
    return _INITIAL_LANES * jax.local_device_count()


def get_concurrent_batch_count() -> int:
    """Return the number of batches that run concurrently: on a CPU, one per core."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        # One runs while the other is copied and saved.
        return 2
    return max(count_usable_cores() // len(devices), 1)


class BatchRunner:
    """A group's program, compiled for batches of `size` points, out of `count` points in total."""

    def __init__(self, grid: Grid, group: TracedGroup, count: int, max_points: int | None) -> None:
        self._grid, self._group = grid, group
        devices = jax.local_devices()[: min(count, max_points or count)]
        self._mesh = Mesh(np.array(devices), ("points",))
        self._constants = jax.device_put(group.constants, NamedSharding(self._mesh, _REPLICATED))
        points_per_device = math.ceil(count / len(devices))
        if max_points is not None:
            points_per_device = min(points_per_device, max_points // len(devices))

        lanes = min(_INITIAL_LANES, points_per_device)
        memory_limit = _get_memory_limit(devices[0])
        used_bytes = self._compile(lanes)
        lane_bytes = used_bytes / lanes
        if devices[0].platform == "cpu":
            target_lanes = min(
                _CACHE_BYTES / lane_bytes,
                points_per_device / (_MIN_CPU_BATCHES * get_concurrent_batch_count()),
            )
        else:
            target_lanes = min(memory_limit / lane_bytes, points_per_device)
        # Recompiling takes seconds, so it is worthwhile only for a much larger batch.
        if target_lanes >= 4 * lanes:
            lanes = split_evenly(points_per_device, min(target_lanes, _MAX_LANES))
            used_bytes = self._compile(lanes)
        while used_bytes > memory_limit and lanes > 1:
            lanes = split_evenly(points_per_device, 0.9 * lanes * memory_limit / used_bytes)
            used_bytes = self._compile(lanes)

    def submit(self, pool: Executor, points: Indices) -> "Future[Arrays]":
        """Submit a batch of up to `size` points to `pool`."""
        parameters = jax.device_put(
            self._stack_parameters(points), NamedSharding(self._mesh, _SHARDED)
        )
        return pool.submit(self._execute, self._constants, parameters, points.size)

    def run(self, points: Indices, perturbation: float) -> Arrays:
        """Return the outputs at up to `size` points, for inputs scaled by 1 + `perturbation`."""
        inputs = self._group.constants, self._stack_parameters(points)
        inputs = jax.tree.map(lambda x: _perturb_floats(x, perturbation), inputs)
        shardings = NamedSharding(self._mesh, _REPLICATED), NamedSharding(self._mesh, _SHARDED)
        constants, parameters = jax.device_put(inputs, shardings)
        return self._execute(constants, parameters, points.size)

    def _execute(self, constants: list[Any], parameters: list[Any], count: int) -> Arrays:
        outputs = jax.device_get(self._compiled(constants, parameters))
        return {name: x[:count] for name, x in zip(self._group.variables, outputs, strict=True)}

    def _stack_parameters(self, points: Indices) -> list[Any]:
        padded = np.pad(points, (0, self.size - points.size), mode="edge")
        return jax.tree.leaves(self._grid.get_parameters(padded, self._group.axes))

    def _compile(self, lanes: int) -> int:
        """Compile for `lanes`, and return the bytes that one device then needs."""
        self.size = lanes * self._mesh.size
        mapped = _map_program(self._group.program, self._mesh, lanes)
        self._compiled = mapped.lower(
            self._constants, self._stack_parameters(self._group.points[:1])
        ).compile()
        memory = self._compiled.memory_analysis()
        return 1 if memory is None else memory.temp_size_in_bytes + memory.output_size_in_bytes


@functools.lru_cache(maxsize=16)
def _map_program(program: Program, mesh: Mesh, lanes: int) -> Any:
    # With shard_map, each device exits its adaptive loops without synchronizing with the others.
    batched = jax.vmap(program, in_axes=(None, 0), axis_size=lanes)
    specs = _REPLICATED, _SHARDED
    return jax.jit(
        jax.shard_map(batched, mesh=mesh, in_specs=specs, out_specs=_SHARDED, check_vma=False),
        in_shardings=tuple(NamedSharding(mesh, spec) for spec in specs),
    )


def _perturb_floats(value: Any, perturbation: float) -> Any:
    """Scale the non-integer entries of a float array: integers may be sizes or steps."""
    if not perturbation or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    return jnp.where(value == jnp.round(value), value, value * (1 + perturbation))


def _get_memory_limit(device: Any) -> float:
    """Return the bytes that one batch may use on `device`. CPU devices share the host's memory."""
    device_count = jax.local_device_count() if device.platform == "cpu" else 1
    return get_device_memory(device) / (2 * get_concurrent_batch_count() * device_count)

"""Where the passes of a fit run, and how its programs are compiled for that place."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from qmix.special.sums import cpu_tuning

_AXIS = "rows"
_ACCELERATOR_WIDTH = 256
"""Batches side by side: with 2,048 walks in each, enough to fill a GPU."""
_ACCELERATOR_ENTRIES = 2**28
"""About the most numbers that the batches side by side may hold at once."""


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Placement:
    """This process's devices.

    Attributes:
        widest: The most batches that a device takes side by side. A CPU takes one, which fits
            its cache.
        has_float64: Whether float64 may be used there, where it matters.
        hosts: How many processes share the fit.
    """

    devices: tuple[Any, ...]
    widest: int = 1
    has_float64: bool = True
    hosts: int = 1
    is_default_cpu: bool = False

    @property
    def is_cpu(self) -> bool:
        return all(device.platform == "cpu" for device in self.devices)

    def width(self, batches: int, entries_each: int) -> int:
        needed = 1 << (-(-max(batches, 1) // len(self.devices)) - 1).bit_length()
        return max(min(needed, self.widest, _ACCELERATOR_ENTRIES // entries_each), 1)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_AXIS,), axis_types=(AxisType.Auto,))

    def put(self, tree: Any) -> Any:
        """Splits the first axis over the devices."""
        if self.is_default_cpu:
            return tree  # it reads NumPy's memory
        if len(self.devices) == 1:
            return jax.device_put(tree, self.devices[0])
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec(_AXIS)))

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """In order, reading only a few items ahead, and with the results computed.

        XLA gains nothing from cores on these small kernels, so a CPU gets a thread for each.
        Collectives must start in one order, so a mesh gets one thread.
        """

        def run(item: Any) -> Any:
            with jax.enable_x64(True):
                return jax.block_until_ready(function(item))

        threads = 1 if len(self.devices) > 1 else core_count() if self.widest == 1 else 2
        if threads == 1 or (isinstance(items, list) and len(items) < 2):
            yield from map(run, items)
            return
        pool, pending = ThreadPoolExecutor(threads), collections.deque()
        try:
            for item in items:
                pending.append(pool.submit(run, item))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def placement_for(mesh: Mesh | None) -> Placement:
    """On this process's part of a mesh, or on the default device."""
    devices: tuple[Any, ...]
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    if mesh is None:
        is_device = chosen is not None and not isinstance(chosen, str)
        devices, hosts = (chosen if is_device else jax.local_devices(backend=chosen)[0],), 1
    elif not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    else:
        devices = tuple(mesh.local_devices)
        hosts = len({device.process_index for device in mesh.devices.flat})
        if not devices or hosts not in (1, jax.process_count()):
            raise ValueError("The mesh must hold devices of this process alone, or of every one.")
    platform = devices[0].platform
    widest = 1 if platform == "cpu" else _ACCELERATOR_WIDTH
    is_default_cpu = platform == "cpu" and mesh is None and chosen is None
    return Placement(devices, widest, platform in ("cpu", "gpu"), hosts, is_default_cpu)


@functools.cache
def program(
    function: Callable, options: Any, placement: Placement, *, summed: bool
) -> Callable[[Any, Any], Any]:
    """Compiles `function(shared, own, options)` for many `own`, stacked along a first axis.

    The results are stacked alike, or `summed`: over a mesh, by one `psum`.
    """

    def on_one_device(shared: Any, stack: Any) -> Any:
        def one(own: Any) -> Any:
            return function(shared, own, options)

        if len(jax.tree.leaves(stack)[0]) == 1:
            only = one(jax.tree.map(lambda leaf: leaf[0], stack))
            results = jax.tree.map(lambda leaf: leaf[None], only)
        else:
            results = jax.vmap(one)(stack) if placement.widest > 1 else lax.map(one, stack)
        return jax.tree.map(lambda leaf: leaf.sum(0), results) if summed else results

    def on_mesh(shared: Any, stack: Any) -> Any:
        results = on_one_device(shared, stack)
        return lax.psum(results, _AXIS) if summed else results

    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    run = on_one_device
    if len(placement.devices) > 1:
        specs = {"in_specs": (whole, split), "out_specs": whole if summed else split}
        run = jax.shard_map(on_mesh, mesh=placement.mesh, check_vma=False, **specs)
    # `Placement.map` fills the cores. XLA splitting each small loop too would cost a third more.
    tuning = cpu_tuning() | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(run, compiler_options=tuning if placement.is_cpu else None)

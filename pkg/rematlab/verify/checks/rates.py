"""Measures how fast the device multiplies, and how fast bytes move in it and to it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rematlab.turns import Run, in_turns
from rematlab.verify.checks.entry import Measured, entry_for, entry_text
from rematlab.verify.items import Record, Workspace, judged
from rematlab.verify.sizes import Device

# So many kernels are queued before one wait, whose delay then hardly counts.
QUEUED = 8
MIN_TURNS, MAX_TURNS = 3, 10_000
# A card lowers its clock under a lasting load, so the matmuls run for longer than the copies.
MATMUL_S, COPY_S = 2.0, 0.3


def _seconds(run: Run, least_s: float) -> float:
    in_turns([run], 1)
    return float(np.median(in_turns([run], MIN_TURNS, least_s, MAX_TURNS)))


def matmul_flops(side: int, dtype: str, least_s: float) -> float:
    """On random numbers, which draw more power than zeros, and so run slower."""
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((side, side), np.float32), dtype)
    matmul = jax.jit(jnp.matmul)

    def run() -> list[jax.Array]:
        return [matmul(x, x) for _ in range(QUEUED)]

    return 2 * side**3 * QUEUED / _seconds(run, least_s)


def memory_bandwidth(size_bytes: int) -> float:
    """Of a kernel that reads an array and writes it back."""
    x = jnp.arange(size_bytes // 4, dtype=jnp.float32)
    negate = jax.jit(lambda x: -x, donate_argnums=0)

    def run() -> jax.Array:
        nonlocal x
        for _ in range(QUEUED):
            x = negate(x)
        return x

    return 2 * size_bytes * QUEUED / _seconds(run, COPY_S)


def host_bandwidth(size_bytes: int) -> float:
    """Of a copy to pinned host memory and one back, one after the other."""
    x = jnp.arange(size_bytes // 4, dtype=jnp.float32)
    on_host, on_device = map(x.sharding.with_memory_kind, ("pinned_host", "device"))

    def run() -> jax.Array:
        return jax.device_put(jax.device_put(x, on_host).block_until_ready(), on_device)

    return 2 * size_bytes / _seconds(run, COPY_S)


def link_bandwidth(size_bytes: int) -> float:
    """What each device receives in a second, while all of the host's gather an array."""
    mesh = Mesh(np.array(jax.local_devices()), ("device",))
    split, whole = NamedSharding(mesh, jax.P("device")), NamedSharding(mesh, jax.P())
    x = jnp.ones((mesh.size, size_bytes // 4096 // mesh.size, 1024), jnp.float32, device=split)
    gather = jax.jit(lambda x: x, out_shardings=whole)

    def run() -> list[jax.Array]:
        return [gather(x) for _ in range(QUEUED)]

    return x.nbytes * (1 - 1 / mesh.size) * QUEUED / _seconds(run, COPY_S)


def measured_on(device: Device) -> Measured:
    """Arrays are far larger than any cache, and a small share of the device's memory."""
    if device.is_cpu:
        return Measured(matmul_flops(512, device.dtype, COPY_S), memory_bandwidth(2**27))
    size_bytes = min(2**30, 2 ** int(math.log2(device.capacity_bytes / 16)))
    return Measured(
        matmul_flops(8192 if size_bytes >= 2**28 else 4096, device.dtype, MATMUL_S),
        memory_bandwidth(size_bytes),
        host_bandwidth(size_bytes // 2),
        link_bandwidth(size_bytes // 2) if device.devices > 1 else None,
    )


def measure(workspace: Workspace) -> Record:
    """The rates, and the entry of a config that has them."""
    device = workspace.needed_device()
    measured = measured_on(device)
    parts = [f"{device.dtype} matmul {measured.matmul_flops / 1e12:.3g} TFLOP/s"]
    parts += [
        f"{name.removesuffix('_bandwidth')} {rate / 1e9:,.1f} GB/s"
        for name, rate in measured._asdict().items()
        if name.endswith("_bandwidth") and rate
    ]
    entry = entry_text(entry_for(device, measured))
    return judged(True, ", ".join(parts), target_entry=entry, **measured._asdict())

"""Devices that are not here, which the real compiler can still compile for."""

import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding, make_single_device_sharding

from rematlab.ir.jaxprs import equations
from rematlab.runtime import host
from rematlab.spec.chips import Gpu, Tpu
from rematlab.spec.errors import InputError, Unsupported
from rematlab.spec.target import Target, resolve_target
from rematlab.workload import Tree

# For each of our extras, the packages of which any one gives its compiler.
_COMPILERS = {
    "cuda": ("jax-cuda13-plugin", "jax-cuda12-plugin"),
    "cuda12": ("jax-cuda12-plugin",),
    "tpu": ("libtpu",),
}
_OLDEST_CAPABILITY_OF_CUDA_13 = (7, 5)
_NO_COMPILER_NEEDED = "`rematlab estimate` and `compile: false` need none"
# XLA's codes for these element types.
_F16, _F32, _BF16 = 10, 11, 16


def _text_proto(fields: Any) -> str:
    pairs = fields.items() if isinstance(fields, dict) else fields
    return " ".join(
        f"{key} {{ {_text_proto(value)} }}" if isinstance(value, dict | list) else f"{key}: {value}"
        for key, value in pairs
    )


def _gpu_description(target: Target, gpu: Gpu) -> str:
    """The card as XLA's GpuTargetConfigProto, in text."""
    major, minor = gpu.capability

    def rates(clock_ghz: float, units: int, ops_16_bit: int) -> list[Any]:
        common = {"clock_rate_ghz": clock_ghz, "units_per_core": units}
        ops = {_F16: ops_16_bit, _BF16: ops_16_bit, _F32: ops_16_bit // 2}
        if not target.chip.has_bfloat16:
            # XLA has its own rates for the types that are left out.
            ops = {_F16: ops_16_bit}
        return [
            ("rate_infos", {"key": k, "value": common | {"ops_per_clock": n}})
            for k, n in ops.items()
        ]

    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    # From Ampere on, CUDA keeps some shared memory of each block for itself.
    reserved_bytes = 1024 if major >= 8 else 0
    info = {
        **{"threads_per_block_limit": 1024, "threads_per_warp": 32},
        "threads_per_core_limit": gpu.threads_per_core,
        **{"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535},
        **{"registers_per_core_limit": 65536, "registers_per_block_limit": 65536},
        "shared_memory_per_block": 49152,
        "shared_memory_per_block_optin": gpu.shared_bytes_per_core - reserved_bytes,
        "shared_memory_per_core": gpu.shared_bytes_per_core,
        "core_count": gpu.cores,
        "fpus_per_core": gpu.fpus_per_core,
        "clock_rate_ghz": gpu.clock_ghz,
        "l2_cache_size": gpu.l2_bytes,
        "memory_bandwidth": target.memory_bandwidth,
        "device_memory_size": target.memory,
        "cuda_compute_capability": {"major": major, "minor": minor, "feature_extension": features},
        "scalar_unit_description": rates(gpu.clock_ghz, gpu.fpus_per_core, 2),
        "matrix_unit_description": rates(gpu.matrix_clock_ghz, 4, gpu.matrix_ops_per_clock),
        **{"driver_version": '"13.0.0"', "runtime_version": '"13.0.0"', "dnn_version": '"9.10.0"'},
    }
    names = {"platform_name": '"CUDA"', "device_description_str": f'"{target.device_kind}"'}
    return _text_proto({"gpu_device_info": info} | names)


def _extra_for(target: Target) -> str:
    """Which of our extras installs the target's compiler."""
    design = target.chip.design
    if isinstance(design, Tpu):
        return "tpu"
    return "cuda12" if design.capability < _OLDEST_CAPABILITY_OF_CUDA_13 else "cuda"


def require_compiler(target: Target) -> None:
    """Raise Unsupported, with the remedy, if the target's compiler is missing."""
    if sys.platform != "linux":
        raise Unsupported(
            f"target: the compiler for {target.name} runs only on Linux. {_NO_COMPILER_NEEDED}"
        )
    extra = _extra_for(target)
    if any(next(iter(metadata.distributions(name=name)), None) for name in _COMPILERS[extra]):
        return
    need = "its compiler. Run"
    if extra == "cuda12":
        need = "CUDA 12's compiler, since CUDA 13 dropped this card. In a new environment run"
    raise Unsupported(
        f"target: {target.name} needs {need} `pip install 'rematlab[{extra}]'`, or in a checkout "
        f"`.venv/bin/pip install -c constraints.txt -e '.[{extra}]'`. {_NO_COMPILER_NEEDED}"
    )


def _gpus(target: Target, options: dict[str, Any]) -> tuple[Any, ...]:
    # Without a GPU, the CUDA plugin loads only if JAX is told to run on the CPU.
    if not jax.config.jax_platforms and (only_cpu := host.jax_defaults().get("JAX_PLATFORMS")):
        jax.config.update("jax_platforms", only_cpu)
    try:
        return tuple(topologies.get_topology_desc(target.base, "cuda", **options).devices)
    except NotImplementedError as error:
        raise Unsupported(
            f"target: JAX started without its CUDA plugin, which {target.name} needs. On a machine "
            "without a GPU, set JAX_PLATFORMS=cpu before Python starts"
        ) from error


@functools.cache
def devices_of(target: Target, count: int, per_host: int | None = None) -> tuple[Any, ...]:
    """So many of a target's devices, in the order of their hosts."""
    topology = target.topology(count, per_host)
    require_compiler(target)
    design = target.chip.design
    options: dict[str, Any]
    if isinstance(design, Gpu):
        options = {"target_config": _gpu_description(target, design), "topology": topology}
        return _gpus(target, options)
    options = {"chip_config_name": "megacore"} if design.megacore else {}
    if count == design.devices_per_chip:
        options["chips_per_host_bounds"] = [1, 1, 1]
    return tuple(topologies.get_topology_desc(topology, "tpu", **options).devices)


def target_devices(target: str | dict[str, Any], count: int = 1) -> list[Any]:
    """Devices for a mesh that can be compiled for, but not run on. `target` is as in a config."""
    resolved = resolve_target(target)
    if resolved is None:
        raise InputError("target: local devices are present. Use jax.devices()")
    return list(devices_of(resolved, count))


def _is_array(leaf: Tree) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_on_host(leaf: Tree) -> bool:
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host"


def _meshes_of(leaves: Iterable[Tree]) -> list[Mesh | AbstractMesh]:
    shardings = (getattr(leaf, "sharding", None) for leaf in leaves)
    return [one.mesh for one in shardings if isinstance(one, NamedSharding)]


def shape_of(array: Tree, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    """An array, a ref or a shape, as a shape of the same type with this sharding."""
    return jax.ShapeDtypeStruct(
        array.shape,
        array.dtype,
        sharding=sharding,
        weak_type=getattr(array, "weak_type", False),
        is_ref=isinstance(array, jax.Ref) or getattr(array, "is_ref", False),
    )


def on_target(arguments: Tree, target: Target) -> Tree:
    """The arguments' shapes on the target, with their meshes and kinds of memory.

    Only an argument can tell JAX which devices to compile for. So unless one has a mesh, those
    without a sharding are given one, which `yielding_to_step` takes back where it is in the way.
    """
    arrays = list(filter(_is_array, jax.tree.leaves(arguments)))
    on_device, meshes = [one for one in arrays if not _is_on_host(one)], _meshes_of(arrays)
    if arrays and not on_device:
        raise Unsupported(
            "target: every argument is in pinned_host, and JAX takes the target's devices from "
            "one in device memory. Pass the batch, or any other array, in device memory"
        )
    count = max((mesh.size for mesh in meshes), default=1)
    design = target.chip.design
    if count == 1 and isinstance(design, Tpu):
        # The smallest slice may have several devices, of which one is used then.
        count = 4 if design.megacore else design.devices_per_chip
    devices = devices_of(target, count)

    def moved(mesh: Mesh | AbstractMesh) -> Mesh:
        if isinstance(mesh, Mesh) and set(mesh.devices.flat) <= set(devices):
            return mesh
        grid = np.array(devices[: mesh.size]).reshape(mesh.axis_sizes)
        return Mesh(grid, mesh.axis_names, mesh.axis_types)

    def sharding_of(leaf: Tree) -> Sharding | None:
        old = getattr(leaf, "sharding", None)
        if _is_on_host(leaf):
            # A sharding over absent devices would drop its kind of memory.
            whole = NamedSharding(Mesh(np.array(devices[:1]), ("device",)), jax.P())
            named = old if isinstance(old, NamedSharding) else whole
            return NamedSharding(named.mesh.abstract_mesh, named.spec, memory_kind="pinned_host")
        if isinstance(old, NamedSharding):
            return old.update(mesh=moved(old.mesh))
        if _meshes_of(on_device):
            return None
        if meshes:
            return NamedSharding(moved(meshes[0]), jax.P())
        return make_single_device_sharding(devices[0])

    return jax.tree.map(lambda x: shape_of(x, sharding_of(x)) if _is_array(x) else x, arguments)


def own_shardings(traced: jax.stages.Traced) -> list[NamedSharding]:
    """Those that a step's `jit` was given, with one for any mesh that was set around it."""
    params = traced._params
    given = [*params["in_shardings"], *params["out_shardings"]]
    around = [] if params["ctx_mesh"].empty else [NamedSharding(params["ctx_mesh"], jax.P())]
    return [one for one in given if isinstance(one, NamedSharding)] + around


def _is_compile_only(device: Any) -> bool:
    return device.client.runtime_type == "compile_only_runtime"


def _is_absent(mesh: object) -> bool:
    return isinstance(mesh, Mesh) and not mesh.empty and _is_compile_only(mesh.devices.flat[0])


def _names_absent_devices(traced: jax.stages.Traced) -> bool:
    settings = (value for one in equations(traced.jaxpr.jaxpr) for value in one.params.values())
    found = (each for value in settings for each in (value if type(value) is tuple else (value,)))
    named = itertools.chain(own_shardings(traced), found)
    return any(_is_absent(getattr(one, "mesh", one)) for one in named)


def yielding_to_step(traced: jax.stages.Traced) -> jax.stages.Traced:
    """The same, without the shardings that `on_target` made up, if the step names its own mesh.

    That mesh is known only once the step is traced, and JAX has no public way to read it.
    """

    def is_made_up(sharding: Sharding | None, own: object) -> bool:
        if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            return False
        is_overruled = isinstance(own, Sharding) and sharding.is_fully_replicated
        is_absent = any(map(_is_compile_only, sharding.device_set))
        return is_absent and (sharding.num_devices == 1 or is_overruled)

    types = traced._meta_tys_flat
    made_up = list(map(is_made_up, (one.sharding for one in types), traced._params["in_shardings"]))
    if not (any(made_up) and _names_absent_devices(traced)):
        return traced
    freed = copy.copy(traced)
    freed._lojax = None
    freed._meta_tys_flat = [
        dataclasses.replace(one, sharding=None) if is_dropped else one
        for one, is_dropped in zip(types, made_up, strict=True)
    ]
    return freed

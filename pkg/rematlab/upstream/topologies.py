"""Describes absent GPUs and TPUs to XLA, which then gives devices that can only be compiled for.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

from typing import Any

import jax
from jax.experimental import topologies

from rematlab.runtime import host
from rematlab.spec.chips import Gpu
from rematlab.spec.errors import Unsupported
from rematlab.spec.target import Target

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


def compile_only_devices(target: Target, topology: str, count: int) -> tuple[Any, ...]:
    """The `count` devices of one of a target's topologies, in the order of their hosts."""
    design = target.chip.design
    options: dict[str, Any]
    if isinstance(design, Gpu):
        options = {"target_config": _gpu_description(target, design), "topology": topology}
        return _gpus(target, options)
    options = {"chip_config_name": "megacore"} if design.megacore else {}
    if count == design.devices_per_chip:
        options["chips_per_host_bounds"] = [1, 1, 1]
    return tuple(topologies.get_topology_desc(topology, "tpu", **options).devices)


def is_compile_only(device: Any) -> bool:
    """Whether a device is one of `compile_only_devices`."""
    return device.client.runtime_type == "compile_only_runtime"

"""What a machine has, found out without JAX."""

import os
import platform
from importlib import metadata
from pathlib import Path

import psutil

from rematlab.runtime import accelerators

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_PLUGINS = (
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "libtpu",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)
_FLAG_PREFIXES = ("JAX_", "XLA_", "LIBTPU_", "NCCL_", "TF_GPU_ALLOCATOR", "NVIDIA_TF32_OVERRIDE")
# XLA pins at most so many GiB of the host's memory for a GPU, unless this variable says otherwise.
PINNED_VARIABLE, DEFAULT_PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_NOT_FLAGS = (
    "JAX_COMPILATION_CACHE_DIR",
    "JAX_TRACEBACK_FILTERING",
    "JAX_NUM_CPU_DEVICES",
    PINNED_VARIABLE,
)
# A pool of host memory may grow to so many times what a step keeps in it.
POOL_GROWTH = 4
# Set for a small job that judges whether a cell would fit the node.
WHOLE_NODE = "REMATLAB_WHOLE_NODE"


def versions() -> str:
    """Python, and the installed libraries that can change a result."""
    found = [f"python {platform.python_version()}"]
    for name in (*_LIBRARIES, *_PLUGINS):
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)


def flags() -> str:
    """The environment variables that steer JAX, XLA, their allocators and their libraries."""
    return " ".join(
        f"{key}={value}"
        for key, value in sorted(os.environ.items())
        if value and key.startswith(_FLAG_PREFIXES) and key not in _NOT_FLAGS
    )


def cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def processor() -> str:
    """The CPU's model name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def memory_bytes() -> int:
    """The memory that a cell is held against: this job's, or under WHOLE_NODE the host's."""
    return psutil.virtual_memory().total if WHOLE_NODE in os.environ else job_memory_bytes()


def job_memory_bytes() -> int:
    """The host's memory, or less if a control group allows less."""
    limits = [psutil.virtual_memory().total]
    root, groups = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for path in (
                root / group / "memory.max",
                root / "memory" / group / "memory.limit_in_bytes",
            ):
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
                    limits.append(int(text))
    return min(limits)


def _platforms() -> list[str]:
    """Those that the user told JAX to use. It computes on the first."""
    return list(filter(None, os.environ.get("JAX_PLATFORMS", "").lower().split(",")))


def has_nvidia_gpu() -> bool:
    """Whether JAX is meant to use an NVIDIA GPU: one that the user names, or has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return _platforms()[0] in ("cuda", "gpu") if _platforms() else accelerators.is_gpu_attached()


def visible_gpus() -> list[str]:
    """The names that CUDA_VISIBLE_DEVICES has, or could have, for the GPUs that JAX may use."""
    if not has_nvidia_gpu():
        return []
    if inherited := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in inherited.split(",") if name.strip()]
    return [str(index) for index, _ in enumerate(accelerators.gpu_files())]


def has_tpu() -> bool:
    """Whether a TPU is attached. Its library alone may be there just to compile."""
    is_allowed = not _platforms() or "tpu" in _platforms()
    return is_allowed and accelerators.tpu_chips() > 0


def tpu_defaults(compile_only: bool = False) -> dict[str, str]:
    """Without these, libtpu would ask a cloud's metadata server, and lock out a second process."""
    wants_tpu = has_tpu() or "tpu" in _platforms()
    if not compile_only and (wants_tpu or "libtpu" not in versions()):
        return {}
    quiet = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_WORKER_HOSTNAMES": "localhost"}
    return quiet | {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}


def jax_defaults(compile_only: bool = False) -> dict[str, str]:
    """Variables that keep installed compilers from looking for hardware that is not here."""
    has_plugin = any(name in versions() for name in ("libtpu", "jax-cuda"))
    only_cpu = compile_only or (has_plugin and not _platforms() and not has_accelerator())
    return tpu_defaults(compile_only) | ({"JAX_PLATFORMS": "cpu"} if only_cpu else {})


def pinned_defaults() -> dict[str, str]:
    """Lets XLA pin all of this host's memory for a GPU. It takes only what a program asks for."""
    takes_all = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() in ("1", "true")
    if PINNED_VARIABLE in os.environ or takes_all or not has_nvidia_gpu():
        return {}
    return {PINNED_VARIABLE: str(max(memory_bytes() // 2**30, DEFAULT_PINNED_GIB))}


def unused_accelerator() -> str | None:
    """For a process in which JAX took the CPU: a warning, if this host has something better."""
    if not has_accelerator():
        return None
    kind, extra = (
        ("NVIDIA GPU", accelerators.extra() or "cuda") if has_nvidia_gpu() else ("TPU", "tpu")
    )
    return f"JAX cannot use this host's {kind} and ran on the CPU; install rematlab[{extra}]"


def has_accelerator() -> bool:
    """Whether jobs would open a device that only one of them should have at a time."""
    return has_nvidia_gpu() or has_tpu()


def accelerator_count() -> int | None:
    """How many GPUs or TPU chips JAX may use. None on a CPU, whose devices are virtual."""
    if has_nvidia_gpu():
        # WSL has no file for each GPU.
        return len(visible_gpus()) or 1
    return accelerators.tpu_chips() if has_tpu() else None

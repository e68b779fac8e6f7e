"""The accelerators of this machine, from its own files and from `nvidia-smi`.

`make` runs this file before anything is installed, so it imports only the standard library. It then
prints the extra of this package that holds the right build of JAX, or nothing for a CPU.
"""

import shutil
import subprocess
from pathlib import Path

ROOT = Path("/")
# CUDA 13 needs this driver, and a card from Turing on.
_CUDA13_DRIVER, _CUDA13_CAPABILITY = 580, 7.5
# PCI codes. Google's network and disk controllers are of other classes, as is a TPU v2 or v3.
_GOOGLE, _ACCELERATOR_CLASSES, _EARLY_TPU = "0x1ae0", ("0x12", "0xff"), "0x0027"
_WSL_SMI = "usr/lib/wsl/lib/nvidia-smi"
_SMI_TIMEOUT_S = 60


def _nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which(str(ROOT / _WSL_SMI))


def _gpu_fields(*fields: str) -> list[list[str]]:
    """These fields for each GPU. Empty without a working driver, or if it lacks one of them."""
    if not (program := _nvidia_smi()):
        return []
    query = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([value.strip() for value in line.split(",")] for line in done.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def _versions(field: str) -> list[float]:
    """For each GPU that has it, a dotted field's first two parts as one number."""
    parts = (value.split(".")[:2] for (value,) in _gpu_fields(field))
    return [float(".".join(two)) for two in parts if all(map(str.isdecimal, two))]


def gpu_files() -> list[Path]:
    """A device file for each NVIDIA GPU. WSL has none."""
    return sorted((ROOT / "dev").glob("nvidia[0-9]*"))


def is_gpu_attached() -> bool:
    """Whether this machine, or this container, has an NVIDIA GPU."""
    # WSL has the one file for a GPU of any make, and NVIDIA's program only beside one of theirs.
    return bool(gpu_files() or ((ROOT / "dev/dxg").exists() and _nvidia_smi()))


def gpu_memory_bytes(name: str) -> int | None:
    """All the memory of the smallest GPU of this name; None if the driver does not tell."""
    rows = _gpu_fields("name", "memory.total")
    sizes = [int(mib) * 2**20 for own, mib in rows if own == name and mib.isdecimal()]
    return min(sizes, default=None)


def tpu_chips() -> int:
    """How many TPUs are on the PCI bus."""

    def is_tpu(folder: Path) -> bool:
        vendor, kind, device = ((folder / n).read_text() for n in ("vendor", "class", "device"))
        is_accelerator = kind.startswith(_ACCELERATOR_CLASSES) or device.startswith(_EARLY_TPU)
        return vendor.startswith(_GOOGLE) and is_accelerator

    return sum(map(is_tpu, (ROOT / "sys/bus/pci/devices").glob("*")))


def extra() -> str:
    """`cuda`, `cuda12` or `tpu`, whichever can use this machine's accelerators; or else empty."""
    if drivers := _versions("driver_version"):
        has_old_card = any(one < _CUDA13_CAPABILITY for one in _versions("compute_cap"))
        return "cuda12" if has_old_card or min(drivers) < _CUDA13_DRIVER else "cuda"
    return "tpu" if tpu_chips() else ""


if __name__ == "__main__":
    print(extra())

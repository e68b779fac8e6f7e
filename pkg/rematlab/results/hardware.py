"""Published peak rates, for model FLOPs utilisation."""

from rematlab.spec.target import CHIPS

# Dense 16-bit TFLOP/s, by the `device_kind` that JAX reports.
PEAK_TFLOPS = {chip.kind: chip.tflops for chip in CHIPS.values()} | {
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "TPU v5p": 459,
}


def peak_flops(device_kind: str, dtype: str) -> float | None:
    """One device's peak FLOP/s, or None where no figure applies."""
    if dtype not in ("bfloat16", "float16") or device_kind not in PEAK_TFLOPS:
        return None
    return PEAK_TFLOPS[device_kind] * 1e12

"""Published peak rates, for model FLOPs utilisation."""

# Dense 16-bit TFLOP/s, by the `device_kind` that JAX reports.
PEAK_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}


def peak_flops(device_kind: str, dtype: str) -> float | None:
    """One device's peak FLOP/s, or None where no figure applies."""
    if dtype == "float32" or device_kind not in PEAK_TFLOPS:
        return None
    return PEAK_TFLOPS[device_kind] * 1e12

"""The tensors in a Hugging Face model's safetensors files."""

import json
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rematlab.spec.errors import InputError
from rematlab.spec.hub import model_file, read_json

_PREFIX = re.compile(r"^((model|transformer|bert|vit|language_model)\.)+")
# The 16 values of a float with two bits of exponent and one of mantissa, by their bits.
_FP4 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_EXPONENT_BIAS = 127
_FP8_BLOCK = 128


def _from_mxfp4(blocks: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """gpt-oss's experts: `[experts, outputs, blocks, 16]` bytes, and a power of two a block."""
    values = _FP4[np.stack([blocks & 15, blocks >> 4], -1).reshape(*exponents.shape, -1)]
    values = np.ldexp(values, exponents.astype(np.int32)[..., None] - _EXPONENT_BIAS)
    return values.reshape(*exponents.shape[:2], -1).swapaxes(1, 2)


def _from_fp8(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """DeepSeek-V3's matrices, which have a scale for each square block."""
    rows, columns = (np.arange(size) // _FP8_BLOCK for size in values.shape)
    return values.astype(np.float32) * scales[np.ix_(rows, columns)]


def _fp8_tensor(path: Path, key: str) -> np.ndarray:
    """The safetensors library reads no 8-bit floats into NumPy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start, stop = entry["data_offsets"]
        values = np.fromfile(file, np.uint8, stop - start, offset=start)
    return values.view(jnp.float8_e4m3fn).reshape(entry["shape"])


class Tensors:
    """Reads each when it is asked for, by its name without the model's prefix.

    Attributes:
        unread: The names of those that were not asked for so far.
    """

    def __init__(self, reference: str, folder: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self._reference = reference
        try:
            shards = read_json(model_file(reference, folder, "model.safetensors.index.json"))
            names = sorted(set(shards["weight_map"].values()))
        except InputError:
            names = ["model.safetensors"]
        self._places: dict[str, tuple[Path, Any, str]] = {}
        for path in (model_file(reference, folder, Path(name).name) for name in names):
            try:
                file: Any = safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path}: cannot read it: {error}. Download it again") from None
            for key in file.keys():  # noqa: SIM118
                name = _PREFIX.sub("", key).replace("LayerNorm.gamma", "LayerNorm.weight")
                self._places[name.replace("LayerNorm.beta", "LayerNorm.bias")] = path, file, key
        self.unread = set(self._places)

    def _stored(self, name: str) -> np.ndarray:
        if name not in self._places:
            raise InputError(f"{self._reference}: has no tensor {name}. Use the model's own config")
        self.unread.discard(name)
        path, file, key = self._places[name]
        is_fp8 = file.get_slice(key).get_dtype() == "F8_E4M3"
        return _fp8_tensor(path, key) if is_fp8 else file.get_tensor(key)

    def __getitem__(self, name: str) -> np.ndarray:
        if f"{name}_blocks" in self._places:
            return _from_mxfp4(self._stored(f"{name}_blocks"), self._stored(f"{name}_scales"))
        if f"{name}_scale_inv" in self._places:
            return _from_fp8(self._stored(name), self._stored(f"{name}_scale_inv"))
        return self._stored(name)

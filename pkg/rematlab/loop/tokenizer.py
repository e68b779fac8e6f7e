"""Text to tokens and back: as bytes, or through a Hugging Face tokenizer."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rematlab.spec.errors import InputError, quote
from rematlab.spec.hub import is_hub_model, model_file, read_json
from rematlab.spec.training import BYTES

_END_WORDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "[SEP]")


class Tokenizer:
    """`end` parts documents, and starts and ends a target. For bytes it is 256.

    Attributes:
        saved: What `Tokenizer(**saved)` needs to make this one again.
    """

    def __init__(self, definition: str | None = None, end: int = 256) -> None:
        self.saved, self.end = {"definition": definition, "end": end}, end
        self._inner: Any = None
        if definition:
            import tokenizers

            self._inner = tokenizers.Tokenizer.from_str(definition)
            self._inner.no_truncation()
            self._inner.no_padding()
        self.size = self._inner.get_vocab_size() if definition else end + 1
        self.mask = (definition and self._inner.token_to_id("[MASK]")) or end

    @classmethod
    def named(cls, name: str, folder: Path) -> "Tokenizer":
        """`bytes`, or `hf:NAME`."""
        if name.strip().lower() == BYTES:
            return cls()
        if not is_hub_model(name):
            raise InputError(f"{quote(name)} is no tokenizer. Write bytes or hf:NAME")
        path = model_file(name, folder, "tokenizer.json")
        try:
            made = cls(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path}: not a tokenizer: {error}") from None
        ends = [made._inner.token_to_id(word) for word in _END_WORDS]
        with contextlib.suppress(InputError):
            stated = read_json(model_file(name, folder, "config.json")).get("eos_token_id")
            ends = [*(stated if isinstance(stated, list) else [stated]), *ends]
        if (end := next((token for token in ends if isinstance(token, int)), None)) is None:
            raise InputError(
                f"{path}: has no end token. Put eos_token_id in a config.json beside it"
            )
        return cls(made.saved["definition"], end)  # type: ignore[arg-type]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens, with no special ones added."""
        if self._inner is None:
            return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens."""
        if self._inner is None:
            return bytes(token for token in tokens if token < 256).decode(errors="replace")
        return self._inner.decode(list(tokens), skip_special_tokens=False)

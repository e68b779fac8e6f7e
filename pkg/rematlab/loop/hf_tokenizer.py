"""Reads a Hugging Face tokenizer and its special tokens, as `transformers` 5 does."""

from pathlib import Path
from typing import Any

import pydantic
import tokenizers

from rematlab.loop.tokenizer import VERSION, Tokenizer
from rematlab.spec.errors import InputError, quote
from rematlab.spec.hub import TOKENIZER_SETTINGS, is_hub_model, model_file, optional_json
from rematlab.spec.training import BYTES

# For a tokenizer whose files name no end token. In Gemma's, `</s>` is an HTML tag.
_END_WORDS = ("<eos>", "<|endoftext|>", "<|end_of_text|>", "</s>", "[SEP]")
_VERSION_1_END_WORDS = _END_WORDS[1:]


def _ids_among(*values: object) -> list[int]:
    """The token ids among values that may each be one id, a list of them, or null."""
    flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(one for one in flat if isinstance(one, int) and one >= 0))


def _stated_ends(name: str, holder: object) -> int | list[int] | None:
    """The `eos_token_id` in a part of a config, if there is that part."""
    stated = holder.get("eos_token_id") if isinstance(holder, dict) else None
    try:
        return pydantic.TypeAdapter(int | list[int] | None).validate_python(stated)
    except pydantic.ValidationError:
        raise InputError(
            f"{name}: eos_token_id: {quote(stated)} is no id. Write a number or a list of them"
        ) from None


def _named_id(inner: tokenizers.Tokenizer, settings: dict[str, Any], key: str) -> int | None:
    """The id of a token that tokenizer_config.json names, as text or as an object."""
    word = settings.get(key)
    word = word.get("content") if isinstance(word, dict) else word
    return inner.token_to_id(word) if isinstance(word, str) else None


def _added_around(inner: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and after it.

    Beside a tokenizer.json, `transformers` ignores `add_bos_token` and `add_eos_token`.
    """
    text = inner.encode("", add_special_tokens=False)
    placeholder = inner.get_vocab_size() + 2**24
    text.pad(1, pad_id=placeholder)
    ids = inner.post_process(text).ids
    return ids[: ids.index(placeholder)], ids[ids.index(placeholder) + 1 :]


def _pre_tokenizer_of_class(
    inner: tokenizers.Tokenizer, settings: dict[str, Any]
) -> tokenizers.pre_tokenizers.PreTokenizer | None:
    """What the `tokenizer_class` of a Llama puts in place of the file's way to split a text.

    For Llama 2 the two differ after a special token and in a leading space, and for SmolLM2 in
    spaces before a digit.
    """
    kind = str(settings.get("tokenizer_class")).strip().lower().removesuffix("fast")
    has_space, splits = settings.get("add_prefix_space"), tokenizers.pre_tokenizers
    if kind == "gpt2tokenizer":
        return splits.ByteLevel(add_prefix_space=bool(has_space))
    # A vocabulary of bytes has no such token, and `transformers` then keeps the file's way.
    if kind == "llamatokenizer" and inner.token_to_id("▁") is not None:
        scheme = "never" if has_space is False else "always" if settings.get("legacy") else "first"
        return splits.Metaspace(prepend_scheme=scheme, split=False)
    return None


def _first_end(path: Path, ends: list[int]) -> int:
    if not ends:
        raise InputError(f"{path}: has no end token. Put eos_token_id in a config.json beside it")
    return ends[0]


def tokenizer_named(name: str, folder: Path, version: int = VERSION) -> Tokenizer:
    """`bytes`, `hf:NAME` or `hf:NAME@REVISION`, under a version of `Tokenizer`'s conventions."""
    if name.strip().lower() == BYTES:
        return Tokenizer()
    if not is_hub_model(name):
        raise InputError(f"{quote(name)} is no tokenizer. Write bytes or hf:NAME")
    path = model_file(name, folder, "tokenizer.json")
    try:
        definition = path.read_text(encoding="utf-8-sig")
        inner = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path}: not a tokenizer: {error}") from None
    # The name may be that of a config with another file name, or of the tokenizer.json itself.
    config, beside = (
        optional_json(one, folder, "config.json")
        for one in (name, f"hf:{path.absolute().with_name('config.json')}")
    )
    if version == 1:
        guesses = map(inner.token_to_id, _VERSION_1_END_WORDS)
        ends = _ids_among(config.get("eos_token_id"), *guesses, beside.get("eos_token_id"))
        return Tokenizer(definition, _first_end(path, ends))

    config = beside | config
    settings, generation = (optional_json(name, folder, file) for file in TOKENIZER_SETTINGS)
    inner.no_truncation()
    inner.no_padding()
    start, after = _added_around(inner)
    holders = (config, config.get("text_config"), generation)
    stated = (_stated_ends(name, holder) for holder in holders)
    ends = _ids_among(_named_id(inner, settings, "eos_token"), *stated)
    ends = ends or after[-1:] or _ids_among(*map(inner.token_to_id, _END_WORDS))[:1]
    # Other families name those classes too, and `transformers` then takes their file as it is.
    is_llama = config.get("model_type", "llama") == "llama"
    if is_llama and (splitting := _pre_tokenizer_of_class(inner, settings)):
        inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Sequence([]), splitting
        definition = inner.to_str()
    mask = _named_id(inner, settings, "mask_token")
    return Tokenizer(definition, _first_end(path, ends), VERSION, start, ends[1:], mask)

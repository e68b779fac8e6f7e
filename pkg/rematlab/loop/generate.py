"""Samples text from a run's checkpoint."""

import functools
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.loop import checkpoints
from rematlab.loop.data import source_of
from rematlab.loop.tokenizer import Tokenizer
from rematlab.loop.trained import TrainedModel
from rematlab.models.decoding import Decoder
from rematlab.results import files
from rematlab.spec.errors import InputError
from rematlab.spec.model import ModelSpec
from rematlab.workload import Tree

MAX_TOKENS = 2**16


def sample(
    decoder: Decoder,
    params: Tree,
    prompt: list[int],
    count: int,
    tokenizer: Tokenizer,
    temperature: float = 0,
    seed: int = 0,
    source: Tree = None,
) -> list[int]:
    """Up to `count` tokens after the prompt, ending before any end token."""

    @functools.partial(jax.jit, donate_argnums=1)
    def advance(params: Tree, cache: Any, tokens: jax.Array) -> Any:
        logits, cache = decoder.extend(params, cache, tokens)
        # A model's vocabulary may be padded beyond its tokenizer's.
        last = logits[:, -1, : tokenizer.size].astype(jnp.float32)
        key = jax.random.fold_in(jax.random.key(seed), cache.tokens)
        chosen = jax.random.categorical(key, last / temperature) if temperature else last.argmax(-1)
        return chosen[:, None], cache

    cache = jax.jit(decoder.start, static_argnums=(1, 2))(params, 1, len(prompt) + count, source)
    tokens = jnp.array([prompt], jnp.int32)
    made: list[int] = []
    while len(made) < count:
        tokens, cache = advance(params, cache, tokens)
        if (token := int(tokens[0, 0])) in tokenizer.stops:
            break
        made.append(token)
    return made


def generate(
    run: str | os.PathLike[str],
    prompt: str,
    *,
    max_tokens: int = 200,
    temperature: float = 1.0,
    seed: int = 0,
    ema: bool = False,
) -> str:
    """The text that follows a prompt; for an encoder-decoder, the prompt's target.

    Args:
        run: A run's folder, or one of its checkpoints.
        prompt: May be empty for a language model.
        max_tokens: It also stops at an end token, and at the model's last position.
        temperature: 0 is greedy.
        seed: Of the sampling.
        ema: Whether to use the averaged weights.
    """
    if not (math.isfinite(temperature) and temperature >= 0):
        raise InputError(f"temperature: {temperature} must be 0 or more")
    if not 1 <= max_tokens <= MAX_TOKENS or not 0 <= seed < 2**31:
        raise InputError(f"max_tokens must be from 1 to {MAX_TOKENS:,}, and seed from 0 to 2^31")
    path = checkpoints.find(Path(run))
    trained = TrainedModel(path)
    cell = trained.cell
    if getattr(cell.model, "task", None) not in ("causal_lm", "seq2seq", "joined"):
        raise InputError(
            f"{path}: {cell.model.name} is not a built-in or Hugging Face model of text"
        )
    params = trained.params(ema)
    saved = json.loads((path.parents[1] / files.TOKENIZERS).read_text(encoding="utf-8"))
    tokenizer, source_tokenizer = (Tokenizer(**one) for one in saved)
    spec, source = cell.model, None
    assert isinstance(spec, ModelSpec) and cell.seq_len
    (own,) = (source_tokenizer if spec.has_encoder else tokenizer).encode([prompt])
    tokens = own if spec.has_encoder else tokenizer.started(own)
    limit = cell.seq_len if spec.has_encoder else spec.position_limit or MAX_TOKENS
    if len(tokens) >= limit:
        raise InputError(
            f"prompt: has {len(tokens)} tokens, and the model takes {limit - 1}. Shorten it"
        )
    if spec.has_encoder:
        source = jax.tree.map(lambda x: x[None], source_of(tokens, limit, source_tokenizer.end))
        own = tokens = np.array([], int)
    start = tokens.tolist() or [tokenizer.end]
    count = min(max_tokens, limit + 1 - len(start))
    decoder = Decoder(spec, cell.dtype, cell.param_dtype)
    made = sample(decoder, params, start, count, tokenizer, temperature, seed, source)
    return tokenizer.decode(made, after=own.tolist())

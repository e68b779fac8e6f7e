import json
import random

import numpy as np
import pytest
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Library

from rematlab.loop import pieces
from rematlab.loop.tokenizer import Tokenizer
from tests.loop.formats import load, prose

OPTIONS = {"vocab_size": 400, "special_tokens": ["</s>", "[UNK]"], "show_progress": False}
SPLITS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+")


def trained(kind):
    """A small tokenizer that is built as those of a family are."""
    if kind == "wordpiece":
        made, trainer = Library(models.WordPiece()), trainers.WordPieceTrainer(**OPTIONS)
        made.normalizer = normalizers.BertNormalizer()
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        made = Library(models.Unigram())
        trainer = trainers.UnigramTrainer(**OPTIONS, unk_token="[UNK]")
        made.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        made, trainer = Library(models.BPE()), trainers.BpeTrainer(**OPTIONS)
    if kind == "gpt2":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if kind == "llama3":
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(SPLITS, "isolated"), as_bytes]
        )
    if kind == "llama2":  # The whole text is one word, and tokens cross spaces.
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    made.train_from_iterator(
        [prose(50, seed) for seed in range(30)] + ["a" * 64, "1" * 64], trainer
    )
    return made


def awkward(seed):
    rng = random.Random(seed)
    runs = ["a", "1", " ", "\n", "the ", "記憶", "</s>", "e\u0301", "a a", ". "]
    parts = (prose(200, rng.random()) + rng.choice(runs) * rng.randint(1, 700) for _ in range(8))
    return "".join(parts)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "unigram", "wordpiece"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch, kind):
    monkeypatch.setattr(pieces, "PIECE", 301)
    monkeypatch.setattr(pieces, "OVERLAP", 128)
    definition = trained(kind).to_str()
    library = Library.from_str(definition)
    tokenizer, texts = Tokenizer(definition, 0), ["short", *map(awkward, range(4)), ""]
    found = [list(parts) for parts in tokenizer.stream(texts)]
    assert [np.concatenate(parts).tolist() for parts in found] == [
        library.encode(text).ids for text in texts
    ]
    assert sum(map(len, found)) > 3 * len(texts)


def test_a_large_file_reaches_the_tokenizer_in_small_pieces(tmp_path, monkeypatch):
    library, text, lengths, ids = trained("gpt2"), prose(150_000), [], Tokenizer._ids
    library.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")

    def counted(self, texts):
        lengths.append(sum(map(len, texts)))
        return ids(self, texts)

    monkeypatch.setattr(Tokenizer, "_ids", counted)
    data = load(tmp_path, "a.txt", tokenizer="hf:tokenizer.json", seq_len=2**19)
    (row,) = data.train_rows(0, range(1))
    assert [row["tokens"][0], *row["targets"][row["weights"]]] == [*library.encode(text).ids, 0]
    assert max(lengths) < 300_000 < len(text) / 2


def test_half_a_surrogate_pair_is_a_question_mark(tmp_path):
    trained("gpt2").save(str(tmp_path / "tokenizer.json"))
    for name, text in (("a.jsonl", "the \ud83d a"), ("b.jsonl", "the ? a")):
        (tmp_path / name).write_text(json.dumps({"text": text}))
    half, mark = (load(tmp_path, n, tokenizer="hf:tokenizer.json") for n in ("a.jsonl", "b.jsonl"))
    assert half.digest == mark.digest

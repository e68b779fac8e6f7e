"""A model's start and end tokens, judged by the `tokenizers` library."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import rematlab
from rematlab.loop import checkpoints
from rematlab.loop.hf_tokenizer import tokenizer_named
from tests.loop.hub_models import (
    END,
    SPECIAL,
    START,
    TURN,
    VOCAB,
    WIDTH,
    WORDS,
    save_json,
    save_llama,
    save_records,
    save_tokenizer,
)
from tests.loop.test_data import data_of

PAIRS = {"files": "a.jsonl", "prompt": "q", "answer": "a"}


def examples_of(folder, records, data, seq_len, **more):
    """All examples in the files' order."""
    save_records(folder / "a.jsonl", records)
    save_records(folder / "b.jsonl", records)
    more = {
        "tokenizer": "hf:m",
        "eval_data": data | {"files": "b.jsonl"},
        "seq_len": seq_len,
    } | more
    examples = data_of(folder, data, held_out=0, **more).eval_sets["eval_0"]
    return [examples.make(index, 0) for index in examples.indices]


def ids_of(example):
    """The tokens up to the last target."""
    targets = example["targets"][: np.flatnonzero(example["weights"])[-1] + 1].tolist()
    assert example["tokens"][1 : len(targets)].tolist() == targets[:-1]
    return [example["tokens"][0], *targets]


@pytest.mark.parametrize("kind", SPECIAL)
def test_a_pair_has_the_tokens_of_its_whole_text_wherever_it_is_split(tmp_path, kind):
    library, draw = save_tokenizer(tmp_path / "m", kind), random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=5)) + "\n\nyes" for _ in range(200)]
    cuts = [draw.randrange(10, len(text)) for text in texts]
    records = [{"q": text[:cut], "a": text[cut:]} for text, cut in zip(texts, cuts, strict=True)]
    for text, record, example in zip(
        texts, records, examples_of(tmp_path, records, PAIRS, 32), strict=True
    ):
        ids = ids_of(example)
        assert ids == [*library.encode(text).ids, END]
        # What is not trained on is as much of the prompt as whole tokens can be.
        first = np.flatnonzero(example["weights"])[0] + 1
        assert example["weights"].sum() == len(ids) - first
        assert record["q"].startswith(library.decode(ids[:first]))
        assert not record["q"].startswith(library.decode(ids[: first + 1]))


def test_special_tokens_that_a_text_has_are_not_doubled(tmp_path):
    expected = [*save_tokenizer(tmp_path / "m", "gemma").encode("say: yes").ids, END]
    splits = [("<bos>say:", " yes<eos>"), ("", "<bos>say: yes"), ("", "say: yes")]
    pairs = examples_of(tmp_path, [{"q": q, "a": a} for q, a in splits], PAIRS, 16)
    texts = examples_of(tmp_path, [{"text": "<bos>say: yes<eos>"}], {"files": "a.jsonl"}, 16)
    assert list(map(ids_of, pairs + texts)) == [expected] * 4


@pytest.mark.parametrize("seq_len", [1, 4, 7])
@pytest.mark.parametrize("kind", SPECIAL)
def test_documents_are_packed_and_every_piece_has_the_start_token(tmp_path, kind, seq_len):
    library, draw = save_tokenizer(tmp_path / "m", kind), random.Random(1)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(1, 12))) for _ in range(30)]
    packed = [token for text in texts for token in (*library.encode(text).ids, END)]
    examples = examples_of(
        tmp_path, [{"text": text} for text in texts], {"files": "a.jsonl"}, seq_len
    )
    pieces = [ids_of(one) for one in examples if one["weights"].any()]
    assert pieces[0] == packed[: seq_len + 1]
    targets = [token for piece in pieces for token in piece[1:] if token != START]
    assert targets == [token for token in packed[1:] if token != START]
    assert all(piece[0] == START != piece[1] for piece in pieces) == (kind != "gpt2")


def test_a_masked_model_reads_cls_first_and_never_has_it_masked(tmp_path):
    library = Tokenizer(models.WordLevel({"a": 0, "[SEP]": 1, "[CLS]": 2, "<mask>": 3}, "a"))
    library.pre_tokenizer = pre_tokenizers.Whitespace()
    library.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 2))
    (tmp_path / "m").mkdir()
    library.save(str(tmp_path / "m/tokenizer.json"))
    save_json(tmp_path / "m", tokenizer_config={"mask_token": "<mask>"})
    model = {"name": "byte_lm", "task": "masked_lm", "mask": "none"}
    records = [{"text": "a a a"}] * 50
    examples = examples_of(tmp_path, records, {"files": "a.jsonl"}, 5, model=model)
    assert examples[0]["targets"].tolist() == library.encode("a a a").ids
    assert {one["tokens"][0] for one in examples} == {2}
    hidden = {
        (t, x)
        for one in examples
        for t, x in zip(one["targets"][one["weights"]], one["tokens"][one["weights"]], strict=True)
    }
    assert hidden == {(0, 3)}


@pytest.mark.parametrize(
    ("files", "end", "stops"),
    [
        ({"config": {"eos_token_id": [TURN, END]}}, TURN, {TURN, END}),
        ({"config": {"text_config": {"eos_token_id": TURN}}}, TURN, {TURN}),
        (
            {"config": {"eos_token_id": END}, "generation_config": {"eos_token_id": [9, END]}},
            END,
            {END, 9},
        ),
        (
            {
                "config": {"eos_token_id": END},
                "tokenizer_config": {"eos_token": {"content": "<end_of_turn>"}},
            },
            TURN,
            {TURN, END},
        ),
        ({"generation_config": {"eos_token_id": [str(TURN), 9.0]}}, TURN, {TURN, 9}),
        ({"config": {"eos_token_id": None}}, END, {END}),
    ],
)
def test_end_tokens_are_those_that_the_models_files_name(tmp_path, files, end, stops):
    library = save_tokenizer(tmp_path, "gemma")
    library.add_tokens(["</s>"])
    library.save(str(tmp_path / "tokenizer.json"))
    save_json(tmp_path, **files)
    tokenizer = tokenizer_named(f"hf:{tmp_path}", tmp_path)
    assert (tokenizer.end, tokenizer.stops) == (end, stops)


def test_an_end_token_that_is_no_id_is_refused(tmp_path):
    save_tokenizer(tmp_path, "gemma")
    save_json(tmp_path, generation_config={"eos_token_id": "<eos>"})
    with pytest.raises(rematlab.InputError, match='eos_token_id: "<eos>" is no id'):
        tokenizer_named(f"hf:{tmp_path}", tmp_path)


def test_sampling_starts_with_the_start_token_keeps_its_space_and_stops_at_any_end(tmp_path):
    library = save_tokenizer(tmp_path / "m", "llama2")
    (yes,), (no,) = (library.encode(word, add_special_tokens=False).ids for word in ("yes", "no"))

    def bigrams(tensors):
        """The layer does nothing, and the head says yes after <s>, no after yes, then <turn>."""
        table, head = np.zeros((2, VOCAB, WIDTH), "f")
        for axis, (token, following) in enumerate({START: yes, yes: no, no: TURN}.items()):
            table[token, axis] = head[following, axis] = 1
        own = {"model.embed_tokens.weight": table, "lm_head.weight": head}
        return (
            {k: 0 * x for k, x in tensors.items()}
            | own
            | {"model.norm.weight": np.ones(WIDTH, "f")}
        )

    name = save_llama(tmp_path / "m", bigrams, tie_word_embeddings=False)
    save_json(tmp_path / "m", generation_config={"eos_token_id": [END, TURN]})
    config = {"model": name, "init": name, "data": "synthetic", "steps": 1, "seq_len": 4}
    rematlab.fit(
        config | {"learning_rate": 1e-9, "batch_size": 1}, tmp_path / "run", progress=False
    )
    written = [rematlab.generate(tmp_path / "run", text, temperature=0) for text in ("", "yes")]
    assert written == ["yes no", " no"]
    # A release that knows no start token must refuse this run.
    assert checkpoints.read_notes(checkpoints.find(tmp_path / "run"))["version"] == 4


def test_a_run_does_not_go_on_with_another_end_token(tmp_path):
    save_tokenizer(tmp_path / "m", "gemma")
    name = save_llama(tmp_path / "m")
    files = save_records(tmp_path / "a.jsonl", [{"q": "say:", "a": " yes"}])
    config = {
        "model": name,
        "data": PAIRS | {"files": files},
        "seq_len": 4,
        "batch_size": 1,
        "held_out": 0,
    }
    for steps in (1, 2):
        assert (
            rematlab.fit(config | {"steps": steps}, tmp_path / "run", progress=False).step == steps
        )
    (tmp_path / "m/tokenizer_config.json").write_text(json.dumps({"eos_token": "<end_of_turn>"}))
    with pytest.raises(rematlab.InputError, match=r"start and end tokens: is \[\[2, 3\]"):
        rematlab.fit(config | {"steps": 3}, tmp_path / "run", progress=False)

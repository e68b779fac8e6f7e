"""No stored weight goes unused in silence."""

import jax
import numpy as np
import pytest

import rematlab
from rematlab import InputError
from rematlab.models.hf_weights import load_weights
from tests.loop.hub_models import VOCAB, WIDTH, save_llama

HEAD, ONES = np.ones((VOCAB, WIDTH), "f"), np.ones(WIDTH, "f")
SYNTHETIC = {"data": "synthetic", "tokenizer": "bytes", "steps": 1, "seq_len": 4, "batch_size": 1}


def load(name, **changes):
    """The parameters, and what was said."""
    workload, said = rematlab.make_workload({"name": "m", "base": name} | changes), []
    shapes = jax.eval_shape(workload.init, jax.random.key(0))
    return load_weights(name, shapes, say=said.append), said


def test_a_tied_model_with_a_head_of_its_own_is_refused_and_the_remedy_uses_it(tmp_path):
    name = save_llama(tmp_path, lambda _: {"lm_head.weight": HEAD})
    with pytest.raises(InputError, match=r"lm_head\.weight that differs .* tied: false"):
        load(name)
    params, said = load(name, tied=False)
    assert np.array_equal(params["outer"]["unembedding"], HEAD) and not said


def test_a_copy_of_the_embedding_and_a_table_of_frequencies_are_no_loss(tmp_path):
    def more(tensors):
        copy = {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}
        return copy | {"model.layers.0.self_attn.rotary_emb.inv_freq": ONES}

    assert load(save_llama(tmp_path, more))[1] == []


@pytest.mark.parametrize(
    "stray",
    [
        "layers.0.self_attn.q_proj.bias",
        "layers.0.self_attn.q_norm.weight",
        "norm.bias",
        "lm_head.bias",
    ],
)
def test_a_weight_inside_a_part_that_we_load_is_refused(tmp_path, stray):
    with pytest.raises(InputError, match=f"stores {stray}, which the model has no place for"):
        load(save_llama(tmp_path, lambda _: {stray: ONES}))


def test_whole_parts_that_the_model_lacks_are_named(tmp_path):
    (line,) = load(save_llama(tmp_path, lambda _: {"score.weight": ONES}, layers=2))[1]
    assert "left out 10 tensors" in line and "layers.1." in line and "score.weight" in line


def test_frozen_weights_are_held_to_the_same(tmp_path):
    name = save_llama(tmp_path / "m", lambda _: {"lm_head.weight": HEAD})
    with pytest.raises(InputError, match="tied: false"):
        rematlab.fit(SYNTHETIC | {"model": name, "init": name, "lora_rank": 1}, tmp_path / "run")


@pytest.mark.slow
def test_the_weights_of_a_run_that_init_leaves_out_are_named(tmp_path, capsys):
    model = {"name": "m", "base": save_llama(tmp_path / "m")}
    rematlab.fit(SYNTHETIC | {"model": model | {"tied": False}}, tmp_path / "untied")
    for rank in (None, 1):
        config = SYNTHETIC | {"model": model, "init": str(tmp_path / "untied"), "lora_rank": rank}
        rematlab.fit(config, tmp_path / str(rank))
        said = capsys.readouterr().err
        assert "left out 1 tensor of" in said and "params:outer:unembedding." in said

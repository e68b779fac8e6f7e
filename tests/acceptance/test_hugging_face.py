"""Our models against those of `transformers`, with the same weights."""

import jax
import numpy as np
import pytest

from rematlab import Context, apply_stack, make_workload
from rematlab.models.ends import Ends
from rematlab.models.hf_weights import load_weights
from rematlab.spec.catalog import resolve_model
from tests.helpers import distance

pytestmark = pytest.mark.acceptance
torch = pytest.importorskip("torch", reason="needs the extra `torch`")
transformers = pytest.importorskip("transformers", reason="needs the extra `torch`")
NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "embedding_dropout": 0}
AUTO = {"causal_lm": "CausalLM", "masked_lm": "MaskedLM", "classification": "ImageClassification"}


def compare(name, kernels="tuned"):
    model = {"name": "m", "base": f"hf:{name}"} | NO_DROPOUT
    spec, workload = resolve_model(model), make_workload(model, seq_len=24, kernels=kernels)
    params = load_weights(f"hf:{name}", jax.eval_shape(workload.init, jax.random.key(0)))
    batch = workload.sample_batch(jax.random.key(0), 2)
    x, _ = workload.embed(params["outer"], batch, Context())
    x = apply_stack(workload.stacks[0], params["stacks"][0], x, "none")
    ours = Ends(spec, "float32", "float32").apply({"params": params["outer"]}, x, method="logits")

    auto = getattr(transformers, f"AutoModelFor{AUTO[spec.task]}")
    theirs = auto.from_pretrained(name, dtype=torch.float32).eval()
    inputs = batch["tokens"] if "tokens" in batch else batch["images"].transpose(0, 3, 1, 2)
    with torch.no_grad():
        error = distance(ours, theirs(torch.tensor(np.array(inputs))).logits.numpy())
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"\n{name}: {count:,} parameters, logits off by {error:.1e}")
    assert error < 1e-4
    assert count == theirs.num_parameters()


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
    ],
)
def test_real_weights_give_the_same_logits(name):
    compare(name)


LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_random_weights_of_each_family_do_too(tmp_path, kind, options, kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(tmp_path)
    compare(str(tmp_path), kernels)

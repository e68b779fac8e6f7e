"""Our models against those of `transformers`, with the same weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import rematlab
from rematlab import Plan, make_workload
from rematlab.cells.state_sizes import parameter_counts
from rematlab.loop.evaluation import final_stream
from rematlab.models.decoding import Decoder
from rematlab.models.hf_files import Tensors
from rematlab.models.hf_weights import load_weights
from rematlab.remat.trees import floats, with_floats
from rematlab.spec.catalog import resolve_model
from rematlab.train.passes import first_context, loss_and_weight
from tests.helpers import distance
from tests.loop import hub_models
from tests.loop.test_special_tokens import examples_of, ids_of

pytestmark = pytest.mark.acceptance
torch = pytest.importorskip("torch", reason="needs the extra `torch`")
transformers = pytest.importorskip("transformers", reason="needs the extra `torch`")
NO_DROPOUT = {"dropout": 0, "attention_dropout": 0, "embedding_dropout": 0}
AUTO = {"causal_lm": "CausalLM", "masked_lm": "MaskedLM", "classification": "ImageClassification"}


def our_logits(workload, params, batch):
    x, ctx = final_stream(workload, params, batch)
    return workload.logits(params["outer"], x, batch, ctx)


def compare(name):
    model = {"name": "m", "base": f"hf:{name}"} | NO_DROPOUT
    spec, workload = resolve_model(model), make_workload(model, seq_len=24)
    params = load_weights(f"hf:{name}", jax.eval_shape(workload.init, jax.random.key(0)))
    batch = workload.sample_batch(jax.random.key(0), 2)
    ours = our_logits(workload, params, batch)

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


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
YARN |= {"rope_theta": 100.0, "beta_fast": 4.0}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
GEMMA = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 7}
TWO_BASES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
}
GEMMA3 = GEMMA | {"num_hidden_layers": 8, "rope_parameters": TWO_BASES}
DEEPSEEK = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "v_head_dim": 6}
DEEPSEEK |= {"qk_nope_head_dim": 4, "n_routed_experts": 8, "num_experts_per_tok": 3}
DEEPSEEK |= {"moe_intermediate_size": 12, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7}}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5}
    | {"max_window_layers": 2},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 10},
    "gpt_oss": {"head_dim": 16, "sliding_window": 5, "num_local_experts": 5, "swiglu_limit": 0.5}
    | {"num_experts_per_tok": 2, "rope_parameters": YARN | {"truncate": False}},
    "phi3": {"sliding_window": 5},
    "smollm3": {"num_hidden_layers": 5},
}


def saved_model(folder, kind, **options):
    """One of theirs, with weights large enough for every part to matter."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for weight in model.state_dict().values():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


def as_ours(model, values, folder, shapes):
    """`values(weight)` for each of their weights, as our parameters."""
    state = {name: values(weight) for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        weight.data = state[name]
    model.save_pretrained(folder)
    return floats(load_weights(f"hf:{folder}", shapes))


def loss_and_gradient(workload, params, batch):
    def loss(trained):
        ctx = first_context(0, 0, jnp.arange(len(batch["tokens"])))
        totals = loss_and_weight(workload, Plan(), with_floats(params, trained), batch, ctx)
        return totals[0] / totals[1]

    return jax.jit(jax.value_and_grad(loss))(floats(params))


def check_family(folder, kind, kernels, examples=2, **options):
    theirs, name = saved_model(folder, kind, **options), f"hf:{folder}"
    workload = make_workload(name, seq_len=12, kernels=kernels)
    shapes = jax.eval_shape(workload.init, jax.random.key(0))
    params, tokens = (
        load_weights(name, shapes),
        np.random.default_rng(0).integers(0, 50, (examples, 12)),
    )
    weights = np.broadcast_to(np.arange(12) < 11 + bool(options), tokens.shape).astype("float32")
    batch = {"tokens": tokens, "targets": np.roll(tokens, -1, 1), "weights": weights}
    labels = torch.tensor(np.where(weights > 0, batch["targets"], -100))
    out = theirs(torch.tensor(tokens), labels=labels, shift_labels=labels)
    out.loss.backward()
    assert parameter_counts(resolve_model(name), params)["params"] == theirs.num_parameters()

    # Reading may add a constant to a weight, which the second term takes away again.
    gradient = as_ours(theirs, lambda weight: weight.grad, folder / "gradient", shapes)
    zeros = as_ours(theirs, torch.zeros_like, folder / "zeros", shapes)
    expected = jax.tree.map(np.subtract, gradient, zeros)
    loss, actual = loss_and_gradient(workload, params, batch)
    logits = jax.jit(lambda params: our_logits(workload, params, batch))(params)
    errors = distance(logits, out.logits.detach()), distance(actual, expected)
    print(f"\n{kind}, {kernels}: logits off by {errors[0]:.1e}, gradients by {errors[1]:.1e}")
    assert max(errors) < 1e-4 and float(loss) == pytest.approx(out.loss.item(), rel=1e-5)
    return params, tokens, logits


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_random_weights_give_the_same_logits_loss_and_gradients(tmp_path, kind, kernels):
    params, tokens, logits = check_family(tmp_path, kind, kernels)
    if kernels == "tuned":
        decoder = Decoder(resolve_model(f"hf:{tmp_path}"), "float32", "float32")
        extend, cache, parts = jax.jit(decoder.extend), decoder.start(params, 2, 12), []
        for some in np.split(tokens, 6, axis=1):
            part, cache = extend(params, cache, some)
            parts.append(part)
        assert distance(np.concatenate(parts, 1), logits) < 1e-4


def test_the_balance_loss_is_theirs_for_one_layer_and_one_sequence(tmp_path):
    options = {"num_hidden_layers": 1, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    check_family(tmp_path, "mixtral", "tuned", examples=1, **options)


def test_the_text_of_a_gemma_with_images(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    vision |= {"num_attention_heads": 1, "patch_size": 4}
    text = SIZES | GEMMA3
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    theirs.save_pretrained(tmp_path)
    workload, tokens = make_workload(f"hf:{tmp_path}"), np.arange(1, 13)[None]
    params = load_weights(f"hf:{tmp_path}", jax.eval_shape(workload.init, jax.random.key(0)))
    ours = our_logits(workload, params, {"tokens": tokens})
    assert distance(ours, theirs(torch.tensor(tokens)).logits.detach()) < 1e-4


def test_mxfp4_is_widened_as_they_do(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    draw = np.random.default_rng(0)
    blocks = draw.integers(0, 256, (2, 6, 3, 16), np.uint8)
    scales = draw.integers(120, 130, (2, 6, 3), np.uint8)
    save_file({"w_blocks": blocks, "w_scales": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    theirs = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    assert np.array_equal(Tensors(f"hf:{tmp_path}", tmp_path)["w"], theirs.float().numpy())


def test_fp8_is_scaled_by_blocks(tmp_path):
    from safetensors.torch import save_file

    values, scales = torch.randn(130, 200).to(torch.float8_e4m3fn), torch.rand(2, 2)
    save_file({"w": values, "w_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    expected = values.float() * torch.kron(scales, torch.ones(128, 128))[:130, :200]
    assert np.array_equal(Tensors(f"hf:{tmp_path}", tmp_path)["w"], expected.numpy())


def peft_error(theirs, run, folder, tokens):
    """How far PEFT's logits are from ours with the run's adapters, and from those without."""
    from rematlab.loop.checkpoints import find
    from rematlab.loop.trained import TrainedModel
    from rematlab.models.build import workload_of

    peft = pytest.importorskip("peft", reason="needs the extra `torch`")
    rematlab.export_adapter(run, folder)
    trained = TrainedModel(find(run))
    is_image = tokens.ndim == 4
    batch = {"images": tokens.transpose(0, 2, 3, 1)} if is_image else {"tokens": tokens}
    ours = our_logits(workload_of(trained.cell, False), trained.params(), batch)
    with torch.no_grad():
        before = theirs(torch.tensor(tokens)).logits
        after = peft.PeftModel.from_pretrained(theirs, folder)(torch.tensor(tokens)).logits
    return distance(ours, after), distance(before, after)


def saved_encoder_or_gemma(folder, kind):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 8}
    vision |= {"num_attention_heads": 1, "patch_size": 4}
    auto, options = {
        "vit": ("ImageClassification", vision),
        "bert": ("MaskedLM", SIZES),
        "gemma3": (
            "CausalLM",
            {"text_config": SIZES | GEMMA3, "vision_config": vision, "mm_tokens_per_image": 4},
        ),
    }[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "matrices"),
    [
        *(("phi3", "query,value,mlp_in"), ("deepseek_v3", "query_up,kv_down,out")),
        *(
            (kind, "")
            for kind in (
                "gpt2",
                "vit",
                "bert",
                "gemma3",
                "mixtral",
                "qwen3_moe",
                "deepseek_v2",
                "gpt_oss",
            )
        ),
    ],
)
def test_peft_loads_an_adapter_and_gives_the_same_logits(tmp_path, kind, matrices):
    save = saved_encoder_or_gemma if kind in ("vit", "bert", "gemma3") else saved_model
    theirs, name = save(tmp_path / "base", kind), f"hf:{tmp_path / 'base'}"
    lora = {"lora_rank": 2, "lora_alpha": 3, "lora_matrices": matrices, "learning_rate": 0.05}
    config = {"model": name, "init": name, "data": "synthetic", "tokenizer": "bytes", "steps": 3}
    config |= {"optimizer": "adamw", "batch_size": 2} | ({} if kind == "vit" else {"seq_len": 8})
    rematlab.fit(config | lora, tmp_path / "run", progress=False)
    image = np.random.default_rng(0).normal(size=(1, 3, 8, 8)).astype("float32")
    inputs = image if kind == "vit" else np.arange(8)[None]
    error, change = peft_error(theirs, tmp_path / "run", tmp_path / "peft", inputs)
    print(f"\n{kind}: PEFT off by {error:.1e}, and by {change:.1e} without the adapter")
    assert error < 1e-4 and change > 0.01


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_2 = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
GEMMAS = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
TOKENIZERS = {
    "gemma": ("gemma3_text", "gemma", GEMMAS | {"add_bos_token": True}),
    "llama2": ("llama", "llama2", LLAMA_2 | {"add_bos_token": True, "legacy": False}),
    "llama2, legacy": ("llama", "llama2", LLAMA_2 | {"legacy": True}),
    "llama2, no space": ("llama", "llama2", LLAMA_2 | {"add_prefix_space": False}),
    "llama2, add_bos_token off": ("llama", "llama2", LLAMA_2 | {"add_bos_token": False}),
    "mistral": ("mistral", "llama2", LLAMA_2),
    "mixtral": ("mixtral", "llama2", LLAMA_2),
    "phi3": ("phi3", "llama2", LLAMA_2),
    "byte level, add_bos_token on": (
        "llama",
        "gpt2",
        LLAMA_2
        | {
            "bos_token": "<unused>",
            "eos_token": "<turn>",
            "unk_token": None,
            "add_bos_token": True,
        },
    ),
}


def hub_model(folder, case):
    """A name that both libraries load."""
    if case == SMOLLM2:
        return case
    family, kind, settings = TOKENIZERS[case]
    size = hub_models.save_tokenizer(folder, kind).get_vocab_size()
    saved_model(folder, family, vocab_size=size)
    hub_models.save_json(folder, tokenizer_config=settings)
    return str(folder)


@pytest.mark.parametrize("case", [SMOLLM2, *TOKENIZERS])
def test_the_ids_that_we_train_on_are_theirs(tmp_path, case):
    name, draw = hub_model(tmp_path / "m", case), np.random.default_rng(0)
    words = transformers.AutoTokenizer.from_pretrained(name)
    parts = [*hub_models.WORDS, " ", " ", " ", words.eos_token, *["42", "7.5"] * (case == SMOLLM2)]
    texts = ["".join(draw.choice(parts, 8)) + "it" for _ in range(300)]
    records = [{"q": text[:4], "a": text[4:]} for text in texts]
    data = {"files": "a.jsonl", "prompt": "q", "answer": "a"}
    model = {"name": "byte_lm", "vocab": len(words) + 1}
    examples = examples_of(tmp_path, records, data, 64, tokenizer=f"hf:{name}", model=model)
    expected = [[*ids, words.eos_token_id] for ids in words(texts)["input_ids"]]
    wrong = [
        text for text, one, ids in zip(texts, examples, expected, strict=True) if ids_of(one) != ids
    ]
    assert not wrong


@pytest.mark.parametrize("form", ["pairs", "text"])
@pytest.mark.parametrize("case", [SMOLLM2, "gemma", "llama2"])
def test_the_first_loss_and_the_greedy_text_are_theirs(tmp_path, case, form):
    name = hub_model(tmp_path / "m", case)
    words = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt, answer = "keep the tensor or recompute it", " say: yes"
    ids = torch.tensor([[*words(prompt + answer)["input_ids"], words.eos_token_id]])
    asked, labels = words(prompt, return_tensors="pt"), ids.clone()
    record = {"q": prompt, "a": answer, "text": prompt + answer}
    data = {"files": hub_models.save_records(tmp_path / "a.jsonl", [record])}
    if form == "pairs":
        data |= {"prompt": "q", "answer": "a"}
        labels[:, : asked["input_ids"].shape[1]] = -100
    config = {"model": f"hf:{name}", "init": f"hf:{name}", "data": data, "held_out": 0, "steps": 1}
    config |= {"seq_len": 24, "batch_size": 1, "lora_rank": 1, "learning_rate": 1e-12}
    ours = rematlab.fit(config, tmp_path / "run", progress=False).metrics["train/loss"]
    with torch.no_grad():
        loss = theirs(ids, labels=labels).loss.item()
    print(f"\n{case}, {form}: the first loss is {ours:.6f}, and theirs {loss:.6f}")
    assert ours == pytest.approx(loss, rel=1e-5)
    if form == "pairs":
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": words.eos_token_id}
        (whole,) = theirs.generate(**asked, **options).tolist()
        whole = [one for one in whole if one != words.eos_token_id][
            ids[0, 0] == words.bos_token_id :
        ]
        written = rematlab.generate(tmp_path / "run", prompt, temperature=0, max_tokens=6)
        assert prompt + written == words.decode(whole)


def test_smollm2_is_fine_tuned_to_a_lower_held_out_loss(tmp_path):
    name, draw = SMOLLM2, np.random.default_rng(0)
    pairs = [
        {"question": f"Order {n} to {city}?", "reply": f" ship({n}, '{city.upper()}')"}
        for n in draw.permutation(900)[:50] + 100
        for city in ("Oslo", "Lima", "Rome", "Bern")
    ]
    (tmp_path / "orders.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    data = {"files": str(tmp_path / "orders.jsonl"), "prompt": "question", "answer": "reply"}
    config = {"model": f"hf:{name}", "init": f"hf:{name}", "lora_rank": 8, "data": data}
    config |= {"optimizer": "adamw", "learning_rate": 2e-3, "seq_len": 24, "batch_size": 4}
    config |= {"policy": "none", "held_out": 0.1}
    losses = [
        rematlab.fit(config | {"steps": steps}, tmp_path / "run", progress=False).metrics[
            "held_out/loss"
        ]
        for steps in (1, 20)
    ]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = draw.integers(0, 40_000, (1, 16))
    error, change = peft_error(theirs, tmp_path / "run", tmp_path / "peft", tokens)
    written = rematlab.generate(tmp_path / "run", "Order 7 to Rome?", temperature=0, max_tokens=12)
    print(f"\nheld-out loss {losses}; PEFT off by {error:.1e}, {change:.1e} without; {written!r}")
    assert losses[1] < losses[0] / 2 and error < 1e-4 and change > 0.01

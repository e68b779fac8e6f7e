"""A plan, and the cell that it is for, as flags of MaxText's trainer.

The keys and their meaning are those of MaxText 0.2.7.
"""

import contextlib
import math
import shlex

import jax

from rematlab.remat.policy import KEEP_ALL
from rematlab.spec.cell import Cell
from rematlab.spec.errors import Unsupported
from rematlab.spec.layout import DATA, TENSOR
from rematlab.spec.model import ModelSpec, RopeScaling
from rematlab.spec.plan import BLOCK_INPUT, Plan

Settings = dict[str, object]

_PLAN_FIELDS = ("name", "layout", "save", "offload", "unroll", "microbatches", "loss_chunks")
_TENSORS = {
    BLOCK_INPUT: ("decoder_layer_input",),
    "qkv": ("query_proj", "key_proj", "value_proj"),
    "context": ("context",),
    "attn_out": ("out_proj",),
    # The stream after attention has the projection's size, and spares the same matmul.
    "mid_attention": ("out_proj",),
    "mlp_in": ("mlpwi_0", "mlpwi_1"),
    "mlp_out": ("mlpwo",),
}
# Splash attention works in blocks of a multiple of so many tokens.
_SPLASH_TOKENS = 128
# What all of MaxText's dense decoders have in common.
_FIXED_FIELDS = {
    "family": "transformer",
    "task": "causal_lm",
    "mask": "causal",
    "residual": "plain",
    "positions": "rope",
    "norm": "rms",
    "gated": True,
    "activation": "silu",
    "out_bias": False,
    "mlp_bias": False,
    "dropout": 0,
}
# Fields that become a flag, are checked apart, or mean nothing to such a decoder. Any other must
# be at its default.
_FREE_FIELDS = (
    *("name", "layers", "width", "mlp", "heads", "kv_heads", "head_dim", "vocab", "tied"),
    *("norm_eps", "rope_theta", "rope_scaling", "window", "qk_norm", "qkv_bias", "max_positions"),
)
# MaxText has these four numbers in its code.
_LLAMA_3_1_ROPE = RopeScaling(factor=8, original_positions=8192)


def _platform(cell: Cell) -> str:
    return cell.target.platform if cell.target else jax.default_backend()


def _attention(cell: Cell) -> Settings:
    """MaxText's kernel that is nearest to the cell's. Its default on a GPU tags no `context`."""
    platform, is_fused = _platform(cell), cell.kernels in ("tuned", "fused_attention")
    if is_fused and platform == "tpu" and (cell.seq_len or 0) % _SPLASH_TOKENS == 0:
        return {"attention": "flash"}
    has_cudnn = cell.target is None or cell.target.chip.has_cudnn_attention
    if is_fused and platform == "gpu" and has_cudnn and cell.dtype != "float32":
        # It packs sequences by default, and this kernel then needs a bound. Its GPU configs use 32.
        return {"attention": "cudnn_flash_te", "max_segments_per_seq": 32}
    return {"attention": "dot_product"}


def _remat_settings(plan: Plan, cell: Cell) -> Settings:
    if set(KEEP_ALL.save) <= set(plan.save):
        return {"remat_policy": "none"}
    places = dict.fromkeys(plan.save, "device") | dict.fromkeys(plan.offload, "offload")
    settings: Settings = {"remat_policy": "custom" if places else "full"}
    tensors = _TENSORS
    if "context" in places:
        settings |= _attention(cell)
        if settings["attention"] == "dot_product":
            tensors = _TENSORS | {"context": ("attention_out",)}
    for name, place in places.items():
        if name not in tensors:
            raise Unsupported(f"it has no tensor like {name}")
        for key in tensors[name]:
            if settings.setdefault(key, place) != place:
                raise Unsupported(f"it cannot both keep and offload {key}")
    return settings


def plan_settings(plan: Plan, cell: Cell) -> Settings:
    """The settings for a plan alone. Raises Unsupported if MaxText cannot run it."""
    if others := [key for key in plan.model_dump(exclude_defaults=True) if key not in _PLAN_FIELDS]:
        raise Unsupported(f"it has nothing for these fields of the plan: {', '.join(others)}")
    # MaxText's batch is that of one microbatch, and a fraction if devices share an example.
    per_device = cell.batch_size / int(plan.microbatches) / cell.devices
    if per_device * (cell.seq_len or 1) % plan.loss_chunks:
        raise Unsupported(f"its {plan.loss_chunks} loss chunks must divide a device's tokens")
    counts = {
        "gradient_accumulation_steps": plan.microbatches,
        "num_vocab_tiling": plan.loss_chunks,
    }
    return (
        _remat_settings(plan, cell)
        | {"per_device_batch_size": per_device}
        | {key: count for key, count in counts.items() if count != 1}
        | ({"scan_layers": False} if plan.unroll else {})
    )


def _decoder(cell: Cell) -> ModelSpec:
    """The cell's model, if one of MaxText's dense decoders has the same architecture."""
    model = cell.model
    if not isinstance(model, ModelSpec):
        raise Unsupported("it cannot run a model of your own")
    usual = {key: field.default for key, field in ModelSpec.model_fields.items()} | _FIXED_FIELDS
    wrong = [key for key, value in model if key not in _FREE_FIELDS and value != usual[key]]
    conflicts = {
        "window": model.window and model.window < (cell.seq_len or 0),
        "qkv_bias": model.qkv_bias and model.qk_norm,
        "rope_theta": model.rope_theta % 1,
        "rope_scaling": model.rope_scaling not in (None, _LLAMA_3_1_ROPE)
        and model.rope_scaling.original_positions,  # type: ignore[union-attr]
    }
    if wrong := wrong + [key for key, holds in conflicts.items() if holds]:
        raise Unsupported(
            f"its Llama and Qwen decoders differ from {model.name} in {', '.join(wrong)}"
        )
    return model


def _model_settings(model: ModelSpec) -> Settings:
    settings: Settings = {"decoder_block": "llama2"}
    if model.qk_norm:
        settings = {"decoder_block": "qwen3", "use_qk_norm": True}
    elif model.qkv_bias:
        settings = {"decoder_block": "qwen2", "attention_bias": True}
    heads, kv_heads = model.head_counts
    settings |= {
        "base_num_decoder_layers": model.layers,
        "base_emb_dim": model.width,
        "base_mlp_dim": model.mlp,
        "base_num_query_heads": heads,
        "base_num_kv_heads": kv_heads,
        "head_dim": model.key_width,
        "vocab_size": model.vocab,
        "normalization_layer_epsilon": model.norm_eps,
        "rope_max_timescale": model.rope_theta,
    }
    if model.rope_scaling == _LLAMA_3_1_ROPE:
        settings["rope_type"] = "llama3.1"
    elif model.rope_scaling:
        settings["rope_linear_scaling_factor"] = model.rope_scaling.factor
    if model.tied:
        settings |= {"logits_via_embedding": True, "normalize_embedding_logits": False}
    return settings


def _sharding_settings(cell: Cell) -> Settings:
    """Each axis within a slice (ici) and across slices (dcn). Each host of GPUs is a slice."""
    layout, shape = cell.layout, cell.layout.mesh_shape()
    fsdp = shape[DATA] if layout.preset.is_fsdp else 1
    context = {"context": layout.context_parallel} if layout.context_parallel > 1 else {}
    sizes = {"tensor": shape[TENSOR], **context, "fsdp": fsdp, "data": layout.batch_shards // fsdp}
    per_slice = cell.per_host if _platform(cell) == "gpu" else cell.devices
    inside, left = {}, per_slice
    for axis, size in sizes.items():
        inside[axis] = math.gcd(size, left)
        left //= inside[axis]
    settings: Settings = {f"ici_{axis}_parallelism": size for axis, size in inside.items()}
    if per_slice < cell.devices:
        settings |= {f"dcn_{axis}_parallelism": sizes[axis] // inside[axis] for axis in sizes}
    return settings


def _context_settings(cell: Cell) -> Settings:
    """What MaxText needs to split sequences as our layout does."""
    parts = cell.layout.context_parallel
    if parts == 1:
        return {}
    # To balance the causal work, it gives each of an even number of devices two pieces.
    can_balance = parts % 2 == 0 and (cell.seq_len or 0) % (2 * parts) == 0
    settings: Settings = {} if can_balance else {"context_parallel_load_balance": False}
    if _attention(cell)["attention"] == "cudnn_flash_te":
        # By default every device gathers all keys, and packed sequences are then refused.
        settings |= {"context_parallel_strategy": "ring", "packing": False}
    return settings


def checked_model(cell: Cell) -> ModelSpec:
    """The cell's model. Raises Unsupported if MaxText has no such model or optimizer."""
    model = _decoder(cell)
    if cell.optimizer not in ("adamw", "sgd"):
        raise Unsupported(f"it has no optimizer {cell.optimizer}")
    return model


def cell_settings(cell: Cell) -> Settings:
    """The model's shape, the number formats and the sharding. Raises Unsupported if it has none."""
    model = checked_model(cell)
    settings: Settings = {
        "max_target_length": cell.seq_len,
        "dtype": cell.dtype,
        "weight_dtype": cell.param_dtype,
        "opt_type": cell.optimizer,
        "hardware": _platform(cell),
    }
    settings |= _attention(cell) | _sharding_settings(cell) | _context_settings(cell)
    return _model_settings(model) | settings


def as_flags(settings: Settings) -> str:
    """As they are written on MaxText's command line."""

    def text(value: object) -> str:
        is_whole = isinstance(value, float) and value.is_integer()
        return str(int(value) if is_whole else value).lower()  # type: ignore[call-overload]

    return shlex.join(f"{key}={text(value)}" for key, value in settings.items())


def flags_if_any(cell: Cell) -> str | None:
    """All flags for a cell on a target; None without one, or if MaxText cannot run it."""
    with contextlib.suppress(Unsupported):
        if cell.target:
            return as_flags(cell_settings(cell) | plan_settings(cell.plan, cell))
    return None

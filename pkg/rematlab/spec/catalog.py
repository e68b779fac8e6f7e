"""The built-in models and policies, and how a config's entries resolve to values."""

from pathlib import Path
from typing import Any

from rematlab.spec.errors import InputError, located, quote, unknown
from rematlab.spec.model import ModelSpec
from rematlab.spec.plan import Plan


def _transformer(layers: int, width: int, mlp: int, heads: int, dropout: float) -> dict[str, Any]:
    sizes = {"layers": layers, "width": width, "mlp": mlp, "heads": heads, "dropout": dropout}
    return {"family": "transformer", "mask": "causal", "residual": "plain"} | sizes


MODELS: dict[str, dict[str, Any]] = {
    "dummy": _transformer(1, 256, 256, 2, 0.1),
    "vanilla": _transformer(4, 256, 1024, 8, 0.1),
    "vit_t": _transformer(12, 192, 768, 3, 0),
    "vit_s": _transformer(12, 384, 1536, 6, 0),
    "vit_b": _transformer(12, 768, 3072, 12, 0),
    "vit_l": _transformer(24, 1024, 4096, 16, 0.1),
    "vit_h": _transformer(32, 1280, 5120, 16, 0.1),
    "mlp": {"family": "mlp", "layers": 4, "width": 256, "dropout": 0.1},
    "matmul_chain": {"family": "matmul_chain", "layers": 5, "width": 500},
}

_MINIMAL = ["qkv", "attn_out", "mlp_in", "mlp_out"]

POLICIES: dict[str, dict[str, Any]] = {
    "none": {"save": ["everything"]},
    "full": {},
    "dots_with_no_batch_dims": {"save": ["dots_with_no_batch_dims"]},
    "mid_attention": {"save": ["mid_attention"]},
    "dots": {"save": ["dots"]},
    "selective": {"save": ["all_but_scores"]},
    "save_out_proj": {"save": ["attn_out"]},
    "save_qkv_proj": {"save": ["qkv"]},
    "save_dot_except_mlp": {"save": ["qkv", "attn_out"]},
    "save_dot_except_mlpwi": {"save": ["qkv", "attn_out", "mlp_out"]},
    "minimal": {"save": _MINIMAL},
    "minimal_with_context": {"save": [*_MINIMAL, "context"]},
    "qkv_proj_offloaded": {"offload": ["qkv"]},
    "minimal_offloaded": {"offload": _MINIMAL},
    "sqrt": {"schedule": "sqrt"},
    "binomial": {"schedule": "binomial", "snapshots": 4},
    "reversible": {"schedule": "reversible"},
    "fused_update": {"fused_update": True},
    "streamed": {"streamed": True},
    "minimum_memory": {
        "schedule": "binomial",
        "snapshots": 3,
        "microbatches": "max",
        "fused_update": True,
    },
}


def _look_up(kind: str, table: dict[str, dict[str, Any]], name: Any) -> dict[str, Any]:
    key = str(name).strip().lower()
    if key not in table:
        raise unknown(kind, name, table)
    return {"name": key} | table[key]


def named_policy(name: str) -> Plan:
    """A built-in policy."""
    return Plan.parse(_look_up("policy", POLICIES, name))


def resolve_model(entry: Any) -> ModelSpec:
    """A built-in name, or `{name, base, ...}` with the fields that differ from the base."""
    if not isinstance(entry, dict):
        return ModelSpec.parse(_look_up("model", MODELS, entry))
    fields = dict(entry)
    if "name" not in fields:
        raise InputError(f"{quote(entry)} has no name. Write {{name: deep, base: vit_t, ...}}")
    with located("base"):
        base = _look_up("model", MODELS, fields.pop("base", fields["name"]))
    return ModelSpec.parse(base | fields)


def plan_path(entry: Any, folder: Path) -> Path | None:
    """The file that an entry of `policies` names, if it names one."""
    if isinstance(entry, str) and entry.strip().lower().endswith((".yaml", ".yml", ".json")):
        return folder / Path(entry.strip()).expanduser()
    return None


def resolve_policy(entry: Any, folder: Path) -> Plan:
    """A built-in name, a plan file relative to `folder`, or a plan with an optional `base`."""
    if path := plan_path(entry, folder):
        return Plan.read(path)
    if not isinstance(entry, dict):
        return named_policy("null" if entry is None else entry)
    fields = dict(entry)
    if "name" not in fields:
        raise InputError(f"{quote(entry)} has no name. Write {{name: mine, save: [qkv]}}")
    # A built-in's name with no base would otherwise label some other plan with that name.
    base = fields.pop("base", fields["name"] if str(fields["name"]).lower() in POLICIES else "full")
    with located("base"):
        inherited = _look_up("policy", POLICIES, base)
    return Plan.from_dict(inherited | fields)

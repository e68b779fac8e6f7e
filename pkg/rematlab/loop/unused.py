"""Finds the keys of a training config that have no effect on its run."""

from rematlab.models.user import ignored_settings
from rematlab.spec.cell import Cell
from rematlab.spec.training import TrainConfig, Training

_SCHEDULE = ("optimizer", "learning_rate", "warmup_steps", "decay", "decay_steps", "weight_decay")
_EVALUATION = ("eval_every", "eval_batches", "metrics")


def unused_keys(config: TrainConfig, has_own_optimizer: bool) -> dict[str, str]:
    """Each key that is not at its default and has no effect, with the reason."""
    cell, training = config.cell, config.training
    reasons: dict[str, str] = {}
    if training.decay != "cosine":
        reasons["decay_steps"] = "only `decay: cosine` uses it"
    if has_own_optimizer:
        reasons |= dict.fromkeys(_SCHEDULE, "the workload has its own optimizer")
    if training.is_synthetic:
        reasons |= dict.fromkeys(("held_out", *_EVALUATION), "`synthetic` is not evaluated")
    elif not training.held_out and not training.eval_data:
        reasons |= dict.fromkeys(_EVALUATION, "there is no held-out part and no eval_data")
    if not getattr(cell.model, "has_encoder", False):
        reasons["source_tokenizer"] = "the model has no encoder"
    for key in ignored_settings(cell):
        if key != "seq_len":  # It also cuts the text.
            reasons[key] = "the workload's function has no argument of that name"

    values, fields = dict(cell) | dict(training), Cell.model_fields | Training.model_fields
    unused = {key: reason for key, reason in reasons.items() if values[key] != fields[key].default}
    for key in ("save_at", "keep_at"):
        for index, step in enumerate(values[key]):
            if step > training.steps:
                unused[f"{key}[{index}]"] = f"the run ends at step {training.steps}"
    for index, data in enumerate(training.eval_data):
        if data.weight != 1:
            unused[f"eval_data[{index}].weight"] = "each set is evaluated on its own"
    return unused

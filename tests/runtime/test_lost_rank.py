"""Which errors mean that another rank is gone."""

import jax
import pytest

from rematlab import InputError
from rematlab.measure import outcome, run_stage
from rematlab.measure.stage_table import COMPILE
from tests.helpers import cell

Xla = jax.errors.JaxRuntimeError
# The first three are what JAX 0.12 raised after the other of two processes had ended.
LOST = [
    ValueError("UNKNOWN: Gloo AllGather failed: [pair.cc:547] Connection closed by peer"),
    Xla("DEADLINE_EXCEEDED: Barrier timed out. Id: b::0.\nRPC: /CoordinationService/Barrier"),
    Xla("DEADLINE_EXCEEDED: GetKeyValue() timed out with key: k and duration: 500ms"),
    Xla("INTERNAL: NCCL operation failed: remote process exited or there was a network error"),
]
OTHERS = [
    (ValueError("the tokenizer is unavailable"), "bug"),
    (NotImplementedError("no batching rule for optimization_barrier"), "bug"),
    (Xla("INTERNAL: opt-barrier has an operand of another shape"), "bug"),
    (Xla("UNAVAILABLE: No PTX compilation provider is available"), "bug"),
    (Xla("INTERNAL: NCCL operation failed: invalid usage"), "bug"),
    (InputError("data: the file on gloo failed, or is unavailable"), "bad_model"),
]


@pytest.mark.parametrize(("error", "kind"), [*((error, None) for error in LOST), *OTHERS])
def test_on_several_hosts_only_a_lost_peer_is_not_reported(monkeypatch, tmp_path, error, kind):
    def fail(*_):
        raise error

    folder = tmp_path / "cell"
    folder.mkdir()
    (folder / "cell.json").write_text(cell(devices=2, devices_per_host=1).to_json())
    monkeypatch.setattr(run_stage, "_make_records", fail)
    monkeypatch.setattr("sys.meta_path", list(run_stage.sys.meta_path))
    monkeypatch.delenv("XLA_FLAGS", raising=False)

    code = run_stage.run_stage(COMPILE, [folder / "compile.parquet"], tmp_path, tmp_path)

    assert code == (1 if kind else outcome.RANK_LOST)
    assert list(outcome.reported(tmp_path)) == ([kind] if kind else [])

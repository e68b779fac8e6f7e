import pytest

from rematlab.analysis.compiler import peak_bytes
from rematlab.cells.workload_step import WorkloadStep
from rematlab.loop.evaluation import Evaluation
from rematlab.models.build import workload_of
from tests.helpers import TINY_LLAMA, cell

MODEL = TINY_LLAMA | {"layers": 1, "vocab": 4096}
CHUNKED = {"name": "chunked", "loss_chunks": 8, "mlp_chunks": 2}


def evaluation(policy, metrics):
    program = WorkloadStep(cell(MODEL, policy, batch_size=2, seq_len=67))
    plain = workload_of(program.cell, training=False)
    return program, Evaluation(program, plain, metrics, has_ema=False)


def test_a_plan_with_chunks_evaluates_to_the_same_figures_within_its_steps_memory():
    (program, chunked), (_, whole) = evaluation(CHUNKED, {}), evaluation("full", {})
    state, batch = program.inputs()
    assert chunked(state, [batch]) == pytest.approx(whole(state, [batch]), rel=1e-5)
    peaks = [
        peak_bytes(lowered.compile().memory_analysis())
        for lowered in (
            chunked._sums.lower(state, batch),
            program.traced.lower(),
            whole._sums.lower(state, batch),
        )
    ]
    assert peaks[0] < peaks[1] < peaks[2]


def test_a_users_metric_sees_whole_sequences_under_chunks():
    program, chunked = evaluation(CHUNKED, {"length": lambda z, b: 0 * b["targets"] + z.shape[1]})
    state, batch = program.inputs()
    assert chunked(state, [batch])["length"] == 67

"""Expected values follow from Amdahl's law and from the definition of throughput."""

import numpy as np
import pytest

from rematlab.results.scaling import ONLY_MEMORY_SCALES, scaling_remarks, sweeps
from rematlab.results.scenarios import scenario_places
from tests.helpers import cell, frame, made_up_row


def estimated(seconds, model="dummy", policy="full", **settings):
    """A row for each count in `seconds`. A negative time is that of a cell that does not fit."""
    return [
        made_up_row(cell(model, policy, devices=count, **settings), 10, None)
        | {"estimated_step_s": abs(time), "status": "estimated" if time > 0 else "oom"}
        for count, time in seconds.items()
    ]


@pytest.mark.parametrize("seed", range(3))
def test_strong_scaling_follows_amdahls_law(seed):
    random, counts = np.random.default_rng(seed), np.array([1, 2, 4, 8])
    serial = random.uniform(0.01, 0.5)
    seconds = {int(n): serial + (1 - serial) / n for n in random.permutation(counts)}
    (sweep,) = sweeps(frame(estimated(seconds, batch_size=8, seq_len=16)))
    assert (sweep.kind, sweep.unit, sweep.source) == ("strong scaling", "tokens", "estimated")
    assert sweep.rows["throughput"].iloc[0] == pytest.approx(128)
    assert list(sweep.rows["efficiency"]) == pytest.approx(1 / (serial * counts + 1 - serial))


def test_weak_scaling_without_a_sequence_counts_examples_from_the_first_count_that_fits():
    rows = [
        row
        for batch in (2, 4)
        for row in estimated({1: -1, 2: 2, 4: 2.5}, "mlp", per_device_batch_size=batch)
    ]
    small, large = sweeps(frame(rows))
    assert (large.title, large.kind) == ("mlp, per_device_batch_size 4", "weak scaling")
    assert small.unit == "examples"
    assert list(small.rows["throughput"]) == pytest.approx([np.nan, 2, 3.2], nan_ok=True)
    assert list(small.rows["efficiency"]) == pytest.approx([np.nan, 1, 0.8], nan_ok=True)


@pytest.mark.parametrize("larger", [6, 8])
def test_batches_that_do_not_divide_among_the_devices_stay_apart(larger):
    layout = {"context_parallel": 8, "sharding": "fsdp"}
    rows = estimated({8: 2, 16: 2}, batch_size=2, **layout)
    rows += estimated({8: 6, 16: 3}, batch_size=larger, **layout)
    small, large = sweeps(frame(rows))
    assert (small.title, small.kind) == ("dummy, batch_size 2", "strong scaling")
    assert [*small.rows["efficiency"], *large.rows["efficiency"]] == [1, 0.5, 1, 1]
    assert len(scenario_places(frame(rows))) == 4


def test_a_policy_that_fits_only_on_many_devices_is_held_to_the_same_baseline():
    rows = estimated({1: 8, 2: 5}) + estimated({1: -4, 2: 3.2}, policy="none")
    (sweep,) = sweeps(frame(rows))
    assert list(sweep.rows["efficiency"].dropna()) == pytest.approx([1, 0.8, 1.25])


def test_the_layout_that_the_planner_chose_does_not_break_a_sweep():
    one, two = (row | {"chosen": "sharding"} for row in estimated({1: 2, 2: 1}))
    (sweep,) = sweeps(frame([one, two | {"sharding": "fsdp_tp", "tensor_parallel": 2}]))
    assert list(sweep.rows["efficiency"]) == [1, 1]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ({1: 8, 2: 4, 4: 4, 8: 4}, "stops paying beyond 2 devices: 4 devices give 2.0 times"),
        ({1: -8, 2: 4, 8: 1.25}, "3.2 times the throughput of 2, a parallel efficiency of 80%"),
        ({1: -8, 2: 4}, "fits only on 2 devices"),
        ({1: -8, 2: -4}, "fits on no count"),
    ],
)
def test_the_remark_says_where_scaling_stops_paying(seconds, words):
    (remark,) = scaling_remarks(frame(estimated(seconds)))
    assert words in remark


def test_measured_times_claim_no_more_than_they_show():
    def remarks(medians, counts=(1, 2), **more):
        rows = [made_up_row(cell(devices=n), 10, medians, **more) for n in counts]
        return scaling_remarks(frame(rows))

    assert "stops paying beyond 1 device" in remarks([1.0, 1.001, 1.002])[0]
    assert "too noisy" in remarks([1.0, 2.0])[0]
    assert "unknown" in remarks([1.0])[0]
    assert remarks([1.0, 1.0], device_kind="cpu (virtual)") == [ONLY_MEMORY_SCALES]
    assert remarks([1.0, 1.0], counts=[2]) == []

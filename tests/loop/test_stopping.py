"""Ctrl-C, and a memory limit."""

import json
import os
import signal
import subprocess
import sys

import pytest

import rematlab
from rematlab.loop import checkpoints
from tests.folders import contents
from tests.helpers import cell, compiled_memory
from tests.helpers import rematlab as command
from tests.loop.runs import wait_for
from tests.loop.test_checkpoints import flip
from tests.loop.test_fit import metric

MLP = {"name": "m", "base": "mlp", "width": 8, "layers": 1}
ENDLESS = {"model": MLP, "data": "synthetic", "steps": 10**7, "save_every": None, "save_at": 1}
TWO_HOSTS = {"devices": 2, "devices_per_host": 1, "sharding": "fsdp"}


@pytest.fixture
def usual_ctrl_c():
    """A shell has its background jobs ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("presses", "saved"), [(1, [2]), (2, [])])
def test_fit_saves_on_the_first_ctrl_c_and_not_on_a_second(tmp_path, usual_ctrl_c, presses, saved):
    def press(now):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rematlab.fit(ENDLESS | {"save_at": [], "log_every": 2}, tmp_path, callbacks=[press])
    assert checkpoints.steps_of(tmp_path) == saved
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def in_a_terminal(folder, config):
    """Starts training as a process group, which is what Ctrl-C reaches, and awaits its step 1."""
    (folder / "run.yaml").write_text(json.dumps(config))
    args = [sys.executable, "-m", "rematlab", "train", "run.yaml", "-o", "run"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(args, cwd=folder, stdout=log, stderr=log, process_group=0)
    wait_for(process, lambda: checkpoints.steps_of(folder / "run"))
    return process


@pytest.mark.parametrize(
    "hosts", [pytest.param({}), pytest.param(TWO_HOSTS, marks=pytest.mark.acceptance)]
)
def test_ctrl_c_saves_and_says_so(tmp_path, hosts):
    process = in_a_terminal(tmp_path, ENDLESS | hosts)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 130, (tmp_path / "log").read_text()
    step, log = metric(tmp_path / "run", "train/loss").index[-1], (tmp_path / "log").read_text()
    assert checkpoints.steps_of(tmp_path / "run")[-1] == step
    assert log.count("saving a checkpoint first") == 1
    assert f"Stopped at step {step}" in log and "That step is saved" in log


@pytest.mark.acceptance
def test_a_second_ctrl_c_ends_several_hosts_at_once(tmp_path):
    never = {"log_every": 10**7, "eval_every": 10**7}
    process = in_a_terminal(tmp_path, ENDLESS | TWO_HOSTS | never | {"save_at": [1]})
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(2)
    os.killpg(process.pid, signal.SIGINT)
    wait_for(process, lambda: "saving a checkpoint first" in (tmp_path / "log").read_text())
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(5) == 130
    assert "without saving" in (tmp_path / "log").read_text()
    assert checkpoints.steps_of(tmp_path / "run") == [1]


@pytest.mark.acceptance
def test_a_flipped_bit_in_the_second_hosts_shard_is_refused(tmp_path):
    args, wide = ["train", "run.yaml", "-o", "run"], {"model": MLP | {"width": 64}}
    (tmp_path / "run.yaml").write_text(json.dumps(ENDLESS | TWO_HOSTS | wide | {"steps": 2}))
    command(*args, cwd=tmp_path)
    shards = checkpoints.path_of(tmp_path / "run", 2).glob("ocdbt.process_1/d/*")
    largest = max(shards, key=lambda path: path.stat().st_size)
    flip(largest, 4 * largest.stat().st_size)
    done = command(*args, cwd=tmp_path, check=False)
    assert done.returncode == 2 and largest.name in done.stderr, done.stderr
    flip(largest, 4 * largest.stat().st_size)
    assert "Resuming from step 2" in command(*args, cwd=tmp_path).stderr


def test_a_step_that_needs_more_than_memory_limit_is_not_run(tmp_path):
    # The weights and the batch alone take this much.
    inputs = compiled_memory(cell(MLP)).argument_size_in_bytes
    with pytest.raises(rematlab.NothingFits, match=r"memory_limit is .* `policy: auto`") as caught:
        rematlab.fit(ENDLESS | {"memory_limit": inputs, "steps": 1}, tmp_path)
    assert contents(tmp_path) == {}
    enough = {"memory_limit": caught.value.peak_bytes, "steps": 1}
    assert rematlab.fit(ENDLESS | enough, tmp_path).step == 1

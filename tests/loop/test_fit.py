import jax
import numpy as np
import optax
import pandas as pd
import pytest

import rematlab
from rematlab.loop import checkpoints
from rematlab.loop.optimizer import averaged_params, schedule
from rematlab.spec.training import Training
from tests.helpers import distance, flat
from tests.loop.runs import config_of, kill_and_resume, saved_bytes, start, wait_for


def metric(run, name):
    rows = pd.read_parquet(run / "metrics.parquet")
    return rows[rows["metric"] == name].set_index("step")["value"]


@pytest.mark.slow
def test_a_run_logs_keeps_the_right_checkpoints_and_resumes_under_another_plan(tmp_path):
    keeping = {"save_every": 1, "keep_at": 2, "keep_highest": "held_out/loss", "eval_every": 1}
    config = config_of(tmp_path, ema=0.5, log_every=1, tensorboard=True, **keeping)
    history, own = [], {"zero": lambda logits, batch: 0 * batch["targets"]}
    whole = rematlab.fit(
        config,
        tmp_path / "a",
        metrics=own,
        callbacks=[lambda now: history.append(flat(now.state.params))],
    )
    assert checkpoints.steps_of(tmp_path / "a") == [1, 2, 5, 6]
    assert whole.metrics["held_out/zero"] == 0 < whole.metrics["held_out/accuracy"]
    assert whole.metrics["train/weight_norm"] == pytest.approx(np.linalg.norm(history[-1]))
    average = flat(averaged_params(whole.state.params, whole.state.opt_state))
    weighted = sum(0.5 ** (6 - i) * weights for i, weights in enumerate(history)) + history[0] / 64
    assert distance(average, weighted) < 2e-3 < distance(average, history[-1])
    assert "tanh" in (tmp_path / "a/hlo.txt").read_text() and any(
        (tmp_path / "a/tensorboard").iterdir()
    )

    assert rematlab.fit(config, tmp_path / "b", callbacks=[lambda now: now.step == 3]).step == 3
    with pytest.raises(rematlab.InputError, match=r"learning_rate: is 0\.5, and was 0\.01"):
        rematlab.fit(config | {"learning_rate": 0.5}, tmp_path / "b")
    rematlab.fit(config | {"policy": "streamed", "devices": 2, "sharding": "fsdp"}, tmp_path / "b")
    for name in ("train/loss", "train/gradient_norm", "held_out/ema_loss"):
        np.testing.assert_allclose(*(metric(tmp_path / run, name) for run in "ab"), rtol=1e-3)

    texts = [
        rematlab.generate(tmp_path / "a", "keep", max_tokens=9, temperature=t, seed=seed, ema=True)
        for t, seed in ((0, 0), (0, 1), (2, 0))
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits_in_bfloat16(tmp_path):
    config = config_of(tmp_path, param_dtype="bfloat16", clip_norm=1, save_every=2)
    whole = start(tmp_path, config, "whole")
    assert kill_and_resume(tmp_path, config, kills=1) == 1
    assert whole.wait() == 0
    assert saved_bytes(tmp_path / "killed") == saved_bytes(tmp_path / "whole")
    assert list(metric(tmp_path / "killed", "train/loss").index) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_sigterm_saves_first_on_two_hosts(tmp_path):
    config = config_of(
        tmp_path,
        steps=10**6,
        save_every=None,
        save_at=1,
        devices=2,
        devices_per_host=1,
        sharding="fsdp",
    )
    process = start(tmp_path, config, "run")
    wait_for(process, lambda: checkpoints.steps_of(tmp_path / "run"))
    process.terminate()
    assert process.wait() == 143, (tmp_path / "run.log").read_text()
    assert (
        checkpoints.steps_of(tmp_path / "run")[-1]
        == metric(tmp_path / "run", "train/loss").index[-1]
    )


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    model = {"name": "mlp", "width": 8, "layers": 1}
    config = {
        "model": model,
        "data": "synthetic",
        "steps": 50,
        "learning_rate": 30,
        "save_every": 1,
    }
    with pytest.raises(rematlab.Diverged, match=r"checkpoint of step \d+ is kept"):
        rematlab.fit(config, tmp_path)
    assert all(
        np.isfinite(np.frombuffer(data, "float32")).all() for data in saved_bytes(tmp_path).values()
    )


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("constant", [0.25, 1, 1, 1]),
        ("inverse_sqrt", [0.25, 1, 2 / 3, 0.5]),
        ("cosine", [0.25, 1, 0.75, 0.017]),
    ],
)
def test_schedules(decay, expected):
    rate = schedule(Training(steps=16, data="x", learning_rate=1, warmup_steps=4, decay=decay))
    assert [rate(count) for count in (0, 3, 8, 15)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("policy", ["full", "fused_update"])
def test_adasum_averages_equal_gradients_and_adds_orthogonal_ones(policy):
    workload = rematlab.Workload(
        init=lambda key: {"outer": {}, "stacks": (jax.numpy.zeros((2, 4)),)},
        embed=lambda outer, batch, ctx: (0 * batch[:, 0, 0], batch),
        stacks=(rematlab.Stack(lambda w, x, batch, ctx: x + batch[:, ctx.layer] @ w, 2),),
        head=lambda outer, x, batch, ctx: (x.sum(), x.size),
    )
    # Each device's gradient is its own unit vector in layer 0, and all ones in layer 1.
    batch = np.stack([np.eye(4), np.ones((4, 4))], 1).astype("float32")
    step = rematlab.make_step(
        workload, rematlab.adasum(optax.sgd(1.0)), policy, sharding="shard_map"
    )
    np.testing.assert_allclose(step(step.init(), batch)[0].params["stacks"][0], -1)
    with pytest.raises(rematlab.Unsupported, match="shard_map"):
        rematlab.make_step(workload, rematlab.adasum(optax.sgd(1.0)), policy)

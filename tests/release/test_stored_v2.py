"""What users stored with the second release still opens. The expected values are its own."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from huggingface_hub import constants

import rematlab
from tests.helpers import distance, python
from tests.helpers import rematlab as command
from tests.release.make_fixtures import OWN_GRID, RESUMED_STEPS, SAMPLE
from tests.release.v2 import own

V2 = Path(__file__).parent / "v2"
EXPECTED = json.loads((V2 / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "v2/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(V2, tmp_path / "v2")


@pytest.mark.parametrize("folder", ["results", "own_results"])
def test_results_open_whole(folder):
    written = pd.read_parquet(V2 / folder / "summary.parquet")
    summary = rematlab.read_summary(V2 / folder)
    pd.testing.assert_frame_equal(summary[written.columns], written)
    added = summary.drop(columns=written.columns)
    assert added.filter(regex="^(?!best_)").isna().all(axis=None)
    assert added["best_peak_bytes"].notna().all()
    pd.testing.assert_series_equal(added["best_step_s"], written["step_s"], check_names=False)


@pytest.mark.slow
def test_results_are_reported_from_their_records(stored):
    written = pd.read_parquet(stored / "results/summary.parquet")
    (stored / "results/summary.parquet").unlink()
    command("report", "results", "-o", "again", cwd=stored)
    pd.testing.assert_frame_equal(rematlab.read_summary(stored / "again")[written.columns], written)


@pytest.mark.slow
def test_a_cell_file_opens(stored):
    assert json.loads((stored / "cell.json").read_text())["version"] == 2
    python("-m", "rematlab.measure", "cell.json", "-o", "out", "--compile-only", cwd=stored)
    now, then = (
        rematlab.read_summary(stored / name).set_index("policy").loc["mine"]
        for name in ("out", "results")
    )
    same = ["plan", "model_spec", "context_parallel", "params", "executed_flops"]
    assert list(now[same]) == list(then[same])


@pytest.mark.parametrize(("name", "version"), [("plan", 1), ("segments", 2), ("layout", 3)])
def test_a_plan_of_each_version_is_written_as_it_was_read(name, version):
    written = yaml.safe_load((V2 / f"{name}.yaml").read_text())
    assert written["version"] == version
    assert rematlab.Plan.read(V2 / f"{name}.yaml").to_dict() == written


def test_a_searched_plan_recomputes_what_it_did():
    import jax

    args = own.make_args(jax.random.key(0), OWN_GRID["batch_size"])
    step = jax.jit(jax.value_and_grad(rematlab.checkpoint(own.loss, V2 / "segments.yaml")))
    then = rematlab.read_summary(V2 / "own_results").set_index("policy")
    assert rematlab.inspect(step, *args).flops == then.loc["auto", "executed_flops"]
    assert then.loc["auto", "executed_flops"] > then.loc["none", "executed_flops"]
    assert distance(step(*args), jax.value_and_grad(own.loss)(*args)) < 1e-5


@pytest.mark.slow
def test_json_output_keeps_its_keys():
    printed = command("estimate", "mlp", "--batch-size", "1", "--json", "--target", "h100").stdout
    assert set(EXPECTED["json keys"]["estimate"]) <= set(json.loads(printed))


def sample(run):
    prompt, temperature, count = SAMPLE[1::2]
    options = {"temperature": float(temperature), "max_tokens": int(count)}
    return rematlab.generate(run, prompt, **options) + "\n"


def resumed_losses(stored, name, **changes):
    config = stored / f"{name}.yaml"
    longer = yaml.safe_load(config.read_text()) | {"steps": RESUMED_STEPS} | changes
    config.write_text(yaml.safe_dump(longer))
    rematlab.fit(config, stored / name)
    rows = pd.read_parquet(stored / name / "metrics.parquet")
    return rows[rows["metric"] == "train/loss"]["value"].tolist()


@pytest.mark.parametrize("name", ["lm", "lora", "whole"])
def test_a_run_samples_and_goes_on_as_it_would_have_under_the_release(stored, name):
    """The pretrained model's two runs were trained without its start token."""
    assert sample(stored / name) == EXPECTED["samples"][name]
    assert resumed_losses(stored, name) == pytest.approx(EXPECTED["losses"][name], rel=1e-5)
    assert sample(stored / name) == EXPECTED["resumed samples"][name]


def test_a_run_with_a_fused_update_in_float16_goes_on_under_another_policy(stored):
    losses = resumed_losses(stored, "half", policy="full")
    assert losses == pytest.approx(EXPECTED["losses"]["half"], rel=2e-3)

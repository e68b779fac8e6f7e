"""What users stored with the first release still opens. The expected values are its own."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

import rematlab
from rematlab.loop import checkpoints, upgrade
from tests.helpers import python
from tests.helpers import rematlab as command

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


def test_results_open_whole():
    written = pd.read_parquet(V1 / "results/summary.parquet")
    summary = rematlab.read_summary(V1 / "results")
    pd.testing.assert_frame_equal(summary[written.columns], written)
    added = summary.drop(columns=written.columns)
    assert added.filter(regex="^(?!best_)").isna().all(axis=None)
    assert added["best_peak_bytes"].notna().all()
    pd.testing.assert_series_equal(added["best_step_s"], written["step_s"], check_names=False)


@pytest.mark.parametrize("source", ["summary.parquet", "cells"])
def test_results_are_reported_from_their_tables_or_their_records(stored, source):
    written = pd.read_parquet(stored / "results/summary.parquet")
    if source == "cells":
        (stored / "results/summary.parquet").unlink()
    else:
        shutil.rmtree(stored / "results/cells")
    command("report", "results", "-o", "again", cwd=stored)
    again = rematlab.read_summary(stored / "again")
    pd.testing.assert_frame_equal(again[written.columns], written)
    assert "small, 1 device" in (stored / "again/report.html").read_text()


def test_a_plan_file_and_a_cell_file_open(stored):
    rule = {"start": -1, "save": ["everything"]}
    plan = rematlab.Plan(name="mine", save=["qkv"], layers=[rule], microbatches=2)
    assert rematlab.Plan.read(stored / "plan.yaml") == plan
    python("-m", "rematlab.measure", "cell.json", "-o", "out", "--compile-only", cwd=stored)
    now, then = (
        rematlab.read_summary(stored / name).set_index("policy").loc["mine"]
        for name in ("out", "results")
    )
    same = ["plan", "model_spec", "params", "executed_flops"]
    assert list(now[same]) == list(then[same])


@pytest.mark.slow
def test_json_output_keeps_its_keys():
    one = ["mlp", "--batch-size", "1", "--json"]
    both = [V1 / "results", V1 / "results", "--json"]
    for name, args in {"inspect": one, "plan": one, "compare": both}.items():
        assert set(EXPECTED["json keys"][name]) <= set(json.loads(command(name, *args).stdout))


def resumed_losses(stored, name):
    config = stored / f"{name}.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"steps": 6}))
    rematlab.fit(config, stored / name)
    rows = pd.read_parquet(stored / name / "metrics.parquet")
    return rows[rows["metric"] == "train/loss"]["value"].tolist()


@pytest.mark.parametrize("name", ["lm", "half", "plain", "lora"])
def test_a_run_goes_on_as_it_would_have_under_the_release(stored, name):
    tolerance = 2e-3 if name == "half" else 1e-5
    assert resumed_losses(stored, name) == pytest.approx(EXPECTED["losses"][name], rel=tolerance)


@pytest.mark.parametrize("which", ["weights", "ema"])
def test_a_checkpoint_writes_the_same_text(which):
    options = {"temperature": 0.2, "max_tokens": 40, "ema": which == "ema"}
    assert rematlab.generate(V1 / "lm", "keep", **options) + "\n" == EXPECTED["samples"][which]


def test_a_run_with_an_untied_weight_goes_on_from_its_first_copy_and_its_moments(stored, capsys):
    saved, config = checkpoints.read_all(checkpoints.find(V1 / "tied")), stored / "tied.yaml"
    state = rematlab.fit(config, stored / "tied").state
    assert "The first stands for params:outer:table:embedding:value" in capsys.readouterr().err
    assert list(state.params["outer"]) == ["readout/embedding/value"]
    now = checkpoints.flat(state)
    for key in ("params:outer:readout:embedding:value", "params:stacks:0:mix:kernel:value"):
        assert (now[key] == saved[key]).all()
    moments = saved["opt_state:stacks:0:1:1:0:nu:mix:kernel:value"]
    assert (now["opt_state:1:1:0:nu:stacks:0:1:mix:kernel:value"] == moments[1]).all()
    assert now["opt_state:1:1:0:count"] == 3
    losses = resumed_losses(stored, "tied")
    assert losses[:3] == EXPECTED["losses"]["tied"][:3] and len(losses) == 6


def test_moments_by_layer_are_stacked_for_a_model_that_stacks_its_layers(stored):
    with (stored / "own.py").open("a") as file:
        file.write(
            "listed = init\n"
            "def init(key):\n"
            "    model = listed(key)\n"
            "    layers = jax.tree.map(lambda *x: jnp.stack(x), *model['layers'])\n"
            "    return model | {'layers': layers}\n"
        )
    assert resumed_losses(stored, "plain") == pytest.approx(EXPECTED["losses"]["plain"], rel=1e-5)


@pytest.mark.parametrize(("word", "now", "same"), [("yes", "true", True), ("no", "false", False)])
def test_an_argument_that_was_text_matches_the_truth_that_it_had(word, now, same):
    notes = {"version": 1, "identity": {"model.args": f'{{"bias": "{word}"}}'}}
    today = {"model.args": f'{{"bias": {now}}}'}
    assert (upgrade.identity(notes, today) == today) == same

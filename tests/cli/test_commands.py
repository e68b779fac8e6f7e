import json

import pytest

from rematlab import InputError, read_summary
from rematlab.cli.report import select
from rematlab.results import schema
from rematlab.results.store import write_rows
from tests.helpers import frame, made_up_grid, python, rematlab


def test_inspect_gives_its_settings_and_what_is_saved_and_recomputed():
    model = "{name: small, base: vit_t, layers: 2}"
    flags = ["--policy", "save_qkv_proj", "--seq-len", 16, "--devices", 2, "--json", "--jaxpr"]
    facts = json.loads(rematlab("inspect", model, *flags).stdout)
    assert (facts["optimizer"], facts["devices"], facts["layers"]) == ("sgd", 2, 2)
    assert {t["name"] for t in facts["saved"] if t["part"] == "stack 0"} >= {"block_input", "qkv"}
    assert {t["name"] for t in facts["recomputed"]} >= {"context", "mid_attention", "mlp_in"}
    assert "prevent_cse" in facts["jaxpr"]
    assert "prevent_cse" not in facts["jaxpr_without_recomputation"]


def test_inspect_prints_what_it_assumed():
    assert "optimizer sgd" in rematlab("inspect", "mlp").stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "vit_t", "--policy", "ful"], 'Did you mean "full"?'),
        (["inspect", "mlp", "--devices", "3"], "64 does not divide among 3"),
        (["run", "missing.yaml"], "missing.yaml: cannot read it"),
        (["report", "."], "summary.parquet: not found"),
        (["report", ".", "--format", "gif"], 'no format "gif"'),
    ],
)
def test_bad_input_exits_2_with_one_line(tmp_path, args, message):
    done = rematlab(*args, cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "where",
    ["model == vit_t", "devices >", "devices", "devices > 9", "model.str.len() > 1", "model > 1"],
)
def test_a_bad_selection_is_refused(where):
    with pytest.raises(InputError):
        select(frame(made_up_grid()), where)


def test_a_report_needs_only_the_summary_and_no_jax(tmp_path):
    write_rows(tmp_path / "summary.parquet", made_up_grid(), schema.SUMMARY)
    (tmp_path / "figures").mkdir()
    for name in ("growth_dtype.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    without_jax = "import sys; sys.modules['jax'] = None; from rematlab.cli.app import main; main()"
    done = python(
        "-c", without_jax, "report", tmp_path, "--format", "PDF", "--where", "model == 'vit_t'"
    )
    assert "vit_t" in done.stdout
    assert "vanilla" not in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figures/pareto.pdf").read_bytes().startswith(b"%PDF")
    assert [(tmp_path / "figures" / n).exists() for n in ("growth_dtype.png", "mine.png")] == [
        False,
        True,
    ]


def test_runs_are_merged_and_never_compared_with_each_other(tmp_path):
    for name, policy in (("a/out", "none"), ("b/out", "full")):
        write_rows(
            tmp_path / name / "summary.parquet",
            made_up_grid(models="mlp", policies=policy),
            schema.SUMMARY,
        )
    done = rematlab("report", "a/out", "b/out", "-o", "both", cwd=tmp_path)
    assert list(read_summary(tmp_path / "both")["run"]) == ["a/out", "b/out"]
    assert "In every scenario, no other policy has a result to compare." in done.stdout
    assert "best policy changes" not in done.stdout

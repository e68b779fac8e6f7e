import shutil

import jax
import jax.numpy as jnp
import pytest

import rematlab
from rematlab.cells.residuals import Parts
from rematlab.cells.workload_step import WorkloadStep
from rematlab.measure.gradients import check_gradients
from tests.helpers import ROOT, analysis, cell, distance
from tests.helpers import rematlab as command

EXAMPLES = ROOT / "examples" / "models"
PLENTY = 2**34


def example(name, policy="full", **settings):
    return cell(f"{EXAMPLES / name}.py:workload", policy, seq_len=8, **settings)


@pytest.mark.parametrize(
    ("name", "plan", "settings", "has_dropout"),
    [
        ("in_jax", {"schedule": "sqrt", "save": "dot_0"}, {"sharding": "fsdp"}, False),
        ("in_linen", {"schedule": "binomial", "snapshots": 2}, {}, True),
        ("in_nnx", {"fused_update": True}, {"sharding": "fsdp"}, True),
        (
            "in_equinox",
            {"mlp_chunks": 2, "loss_chunks": 2, "microbatches": 2},
            {"sharding": "shard_map"},
            False,
        ),
    ],
)
def test_each_framework_gets_the_plain_steps_gradient(name, plan, settings, has_dropout):
    row = check_gradients(
        example(name, {"name": "a"} | plan, devices=2, **settings), PLENTY, PLENTY
    )
    assert row["grad_error"] < 1e-5
    assert ("own dropout off" in row["grad_check"]) == has_dropout


def test_the_workload_is_the_users_own_function():
    program = WorkloadStep(example("in_jax"))
    state, batch = program.inputs()
    table, layers = state.params["outer"]["table"], state.params["stacks"][0]
    x = table[batch["tokens"]]
    for up, down in zip(layers["up"], layers["down"], strict=True):
        x += jax.nn.gelu(x @ up) @ down
    chances = jnp.take_along_axis(jax.nn.log_softmax(x @ table.T), batch["targets"][..., None], -1)
    assert distance(program.train_step(state, batch)[1]["loss"], -chances.mean()) < 1e-5


def test_frozen_parameters_have_no_gradient_and_no_optimizer_state():
    row = analysis(example("in_nnx", optimizer="adamw")).row
    adapters = 4 * 4 * (64 + 256)
    assert row["gradient_bytes"] == 4 * adapters < row["param_bytes"] / 20
    assert row["optimizer_bytes"] == pytest.approx(8 * adapters, abs=100)
    assert row["ignored"] == "dtype, param_dtype, kernels"


def test_matmuls_without_names_are_chosen_by_number():
    program = WorkloadStep(example("in_jax", {"name": "a", "save": "dot_0"}))
    parts = Parts(program)
    assert parts.names() == ["dot_0", "dot_1"]
    saved = {r["name"]: r["shape"] for r in parts.saved(program.cell.plan) if "stack" in r["part"]}
    assert saved == {"dot_0": "[8, 8, 256]", "block_input": "[8, 8, 64]"}


def test_editing_an_imported_module_makes_a_new_cell(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "my models")
    cells = [cell(f"{folder}/in_jax.py")]
    for edited in ("in_nnx.py", "next_token.py"):
        with (folder / edited).open("a") as file:
            file.write("# edited\n")
        cells.append(cell(f"{folder}/in_jax.py"))
    assert cells[0] == cells[1] != cells[2]


@pytest.mark.slow
def test_an_error_in_the_model_is_shown_with_its_own_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("def helper():\n    1 / 0\ndef workload():\n    helper()\n")
    (tmp_path / "grid.yaml").write_text("models: mine.py:workload\npolicies: full\n")
    for args in (["inspect", "mine.py:workload"], ["run", "grid.yaml"]):
        done = command(*args, cwd=tmp_path, check=False)
        assert done.returncode
        assert 'mine.py", line 2, in helper' in done.stderr
        assert "user_workload" not in done.stderr


def test_unlike_layers_are_refused():
    with pytest.raises(rematlab.InputError, match="layer 1 differs"):
        rematlab.from_model(
            init=lambda key: [jnp.ones(2), jnp.ones(3)],
            layers=list,
            embed=None,
            block=None,
            head=None,
        )


def test_inspect_finds_what_any_function_saves_and_where():
    def loss(w, x):
        hidden = jnp.sin(x @ w)
        return jnp.sum(hidden @ w.T)

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 512), (100, 8))]
    found = rematlab.inspect(jax.value_and_grad(loss), *shapes)
    assert found.flops == 5 * 2 * 100 * 8 * 512
    assert found.peak_bytes > found.temp_bytes >= 4 * 100 * 512
    line = f"test_user_models.py:{loss.__code__.co_firstlineno + 1}:"
    assert [(t["bytes"], t["source"].startswith(line)) for t in found.saved[:2]] == [
        (204_800, True)
    ] * 2

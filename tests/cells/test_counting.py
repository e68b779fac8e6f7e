import jax
import jax.numpy as jnp
import pytest

from rematlab import Unsupported
from rematlab.cells.residuals import Parts
from rematlab.cells.workload_step import WorkloadStep
from rematlab.ir.flops import matmul_flops
from rematlab.ir.pruning import live
from tests.helpers import TINY, analysis, cell

B, S, D, F, L = 8, 256, 192, 768, 12
PROJECTION, DENSE, SCORES = 2 * B * S * D * D, 2 * B * S * D * F, 2 * B * S * S * D
STREAM = 4 * B * S * D


def flops(policy, kernels, **settings):
    return matmul_flops(
        live(WorkloadStep(cell("vit_t", policy, kernels=kernels, **settings)).traced.jaxpr)
    )


@pytest.mark.parametrize(
    ("policy", "again", "settings"),
    [
        ("none", 0, {}),
        ("none", 0, {"devices": 4, "sharding": "shard_map"}),
        ({"name": "none", "microbatches": 2}, 0, {"devices": 2}),
        # Nothing needs the block's last matmul a second time.
        ("full", 4 * PROJECTION + DENSE + 2 * SCORES, {}),
        ("mid_attention", 3 * PROJECTION + DENSE + 2 * SCORES, {}),
        ("dots_with_no_batch_dims", 2 * SCORES, {}),
        ("dots", 0, {}),
        ("selective", SCORES, {}),
    ],
)
def test_reference_flops_match_the_closed_form(policy, again, settings):
    forward = 4 * PROJECTION + 2 * DENSE + 2 * SCORES
    assert flops(policy, "reference", **settings) == pytest.approx(L * (3 * forward + again))


@pytest.mark.parametrize(
    ("policy", "again"),
    [
        ("none", 0),
        ("minimal_with_context", 0),
        ({"name": "minimal_with_context", "mlp_chunks": 2}, 0),
        ("minimal", 2 * 0.75 * SCORES),
        ("full", 4 * PROJECTION + DENSE + 2 * 0.75 * SCORES),
        ({"name": "full", "mlp_chunks": 2}, 4 * PROJECTION + DENSE + 2 * 0.75 * SCORES),
    ],
)
def test_tuned_flops_match_the_closed_form(policy, again):
    # Two strips see 1/2 and 2/2 of the keys. The kernel has two matmuls forward and five backward.
    plain = 3 * (4 * PROJECTION + 2 * DENSE) + 7 * 0.75 * SCORES
    assert flops(policy, "tuned") == pytest.approx(L * (plain + again))


def test_a_loop_of_unknown_length_is_not_guessed():
    jaxpr = jax.make_jaxpr(lambda n: jax.lax.fori_loop(0, n, lambda _, x: x @ x, jnp.eye(2)))(3)
    with pytest.raises(ValueError, match="no declared trip count"):
        matmul_flops(jaxpr.jaxpr)


def saved(policy, **settings):
    one = cell({"name": "vit_t", "dropout": 0.1}, policy, **settings)
    totals = {}
    for row in Parts(WorkloadStep(one)).saved(one.plan):
        if row["part"] == "stack 0" and row["bytes"] >= STREAM / 4:
            key = row["name"] + ("@host" if row["memory"] == "host" else "")
            totals[key] = totals.get(key, 0) + row["bytes"] / STREAM
    return totals


@pytest.mark.parametrize(
    ("policy", "settings", "streams"),
    [
        ("full", {"devices": 2}, {"block_input": 6}),
        ("mid_attention", {"kernels": "reference"}, {"block_input": 12, "mid_attention": 12}),
        (
            "none",
            {},
            {"block_input": 12, "qkv": 36, "context": 12, "mid_attention": 12, "mlp_in": 48},
        ),
        (
            {"name": "a", "offload": ["qkv", "block_input"]},
            {},
            {"block_input@host": 12, "qkv@host": 36},
        ),
        ({"name": "a", "layers": {"every": 4, "save": "qkv"}}, {}, {"block_input": 12, "qkv": 9}),
        ({"name": "a", "microbatches": 4}, {}, {"block_input": 3}),
        ("sqrt", {}, {"block_input": 2 + 4}),
    ],
)
def test_saved_tensors_in_units_of_the_residual_stream(policy, settings, streams):
    assert saved(policy, **settings) == streams


def test_selective_keeps_no_score_matrix_and_none_does():
    def shapes(policy):
        one = cell(TINY, policy, kernels="reference", seq_len=24)
        return {row["shape"] for row in Parts(WorkloadStep(one)).saved(one.plan)}

    assert "[8, 2, 24, 24]" in shapes("none") - shapes("selective")
    assert "[8, 24, 32]" in shapes("selective")


def test_matmul_chain_meets_its_bounds_or_warns():
    plain, full = (analysis(cell("matmul_chain", policy)).row for policy in ("none", "full"))
    # The matrix's own gradient is a temporary too, since the step updates in place.
    matrices = [round(row["temp_bytes"] / (4 * 500**2)) - 1 for row in (plain, full)]
    assert 24 <= matrices[0] <= 26
    assert plain["model_flops"] == pytest.approx(3 * 25 * 2 * 500**3)
    assert (matrices[1] <= 10) != ("the compiler undid this policy" in (full["warnings"] or ""))


def test_a_scanned_chain_is_never_undone():
    row = analysis(cell("matmul_chain", {"name": "full", "unroll": False})).row
    assert round(row["temp_bytes"] / (4 * 500**2)) <= 12 + 1
    assert row["warnings"] is None


def test_names_and_rules_that_match_nothing_are_warned_of():
    row = analysis(cell("mlp", {"name": "a", "save": "qkv", "layers": {"start": 9}})).row
    assert '"qkv" matched nothing' in row["warnings"]
    assert "layers[0] matched none of the 4 layers" in row["warnings"]


def test_host_memory_on_a_cpu_is_flagged():
    row = analysis(cell("mlp", "streamed", devices=2)).row
    assert (row["comparable"], row["device_kind"]) == (False, "cpu (virtual)")
    assert "saves nothing on a CPU" in row["warnings"]


def test_an_unusable_gpu_is_warned_of(monkeypatch):
    monkeypatch.setattr("rematlab.runtime.host.has_nvidia_gpu", lambda: True)
    assert "cannot use this host's NVIDIA GPU" in analysis.__wrapped__(cell("mlp")).row["warnings"]


def test_a_cell_over_its_limit_is_oom_and_keeps_its_bytes():
    row = analysis(cell("mlp", memory_limit="1MiB")).row
    assert row["status"] == "oom"
    assert row["peak_bytes"] > row["param_bytes"] + row["gradient_bytes"] > 2**20


def test_a_ragged_matmul_counts_each_row_against_one_group():
    rows, groups = jnp.ones((10, 3)), jnp.ones((4, 3, 7))
    loss = jax.value_and_grad(lambda *x: jax.lax.ragged_dot(*x, jnp.arange(1, 5)).sum(), (0, 1))
    assert matmul_flops(live(jax.make_jaxpr(loss)(rows, groups))) == 3 * 2 * 10 * 3 * 7


def test_a_name_that_keeps_nothing_gives_a_warning():
    def warnings(policy):
        return analysis(cell(TINY | {"layers": 1}, policy, seq_len=2)).row["warnings"] or ""

    said = warnings({"name": "a", "save": ["mlp_in", "qkv"], "offload": "mlp_out", "mlp_chunks": 2})
    assert said.count("keeps nothing") == 1 and '"mlp_out" keeps nothing' in said


def test_sizes_that_would_overflow_the_compiler_are_refused():
    with pytest.raises(Unsupported, match="over the limit of 8,192 TiB"):
        WorkloadStep(cell(TINY | {"width": 2**20}, batch_size=2**24))

import pytest

from rematlab.cells.caveats import target_warnings
from rematlab.cells.estimate.row import estimated_row
from tests.helpers import cell

OWN_STEP = """
import jax, jax.numpy as jnp, rematlab

def make_args(key, batch_size):
    return jnp.ones((8192, 8192), "{dtype}"), jnp.ones((batch_size, 8192), "{dtype}")

def step(w, x):
    return w - jax.grad(rematlab.checkpoint(lambda w: jnp.tanh(x @ w).sum()))(w)

model = rematlab.from_step(jax.jit(step, donate_argnums=0), make_args)
"""


@pytest.mark.parametrize(("dtype", "tflops"), [("float16", 65), ("bfloat16", 65 / 8)])
def test_a_step_of_your_own_is_timed_in_the_dtype_that_it_has(tmp_path, dtype, tflops):
    (tmp_path / "own.py").write_text(OWN_STEP.format(dtype=dtype))
    row = estimated_row(cell(f"{tmp_path}/own.py:model", "none", target="t4", batch_size=8192))
    at_peak_s = 2 * 2 * 8192**3 / (tflops * 1e12)
    assert at_peak_s < row["estimated_step_s"] < 1.5 * at_peak_s
    assert row["estimated_mfu"] == pytest.approx(at_peak_s / row["estimated_step_s"], rel=0.03)
    assert ("lacks bfloat16" in row["warnings"]) == (dtype == "bfloat16")


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("llama3_8b", {"target": "h100", "memory_limit": "200GiB"}, "more than the 79.1 GiB"),
        ("mixtral_8x7b", {"target": "h100"}, "our loop"),
        ("mixtral_8x7b", {"target": "tpu-v6e"}, "less certain"),
    ],
)
def test_a_figure_that_may_mislead_is_warned_of(model, settings, words):
    (warning,) = target_warnings(cell(model, **settings))
    assert words in warning


def test_a_mistyped_tensor_is_warned_of():
    plan = {"name": "mine", "save": ["qkv", "contxt"]}
    warnings = estimated_row(cell("dummy", plan, target="h100"))["warnings"]
    assert '"contxt" matched nothing' in warnings and '"qkv" matched' not in warnings

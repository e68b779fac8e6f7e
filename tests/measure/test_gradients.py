import jax
import numpy as np
import pytest

from rematlab.kernels import lean
from rematlab.measure.gradients import TOLERANCE, check_gradients, fault_in
from rematlab.measure.references.check import Errors
from rematlab.measure.references.leaves import by_layer, differences
from tests.helpers import TINY, cell

PLENTY = 2**34


@pytest.mark.parametrize(
    ("dtype", "floor"),
    [("bfloat16", 1e-4), pytest.param("float16", 1e-5, marks=pytest.mark.acceptance)],
)
def test_low_precision_passes_within_its_own_tolerance(dtype, floor):
    # Without rotary positions, the true gradient of the key's bias is zero.
    row = check_gradients(cell(TINY, "binomial", dtype=dtype, seq_len=8), PLENTY, PLENTY)
    assert "status" not in row
    assert floor < row["grad_error"] < 500 * floor


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_one_small_layer_may_not_be_wrong_but_noise_may_differ(dtype, size):
    rng = np.random.default_rng(0)

    def gradient(second_bias):
        noise = float(jax.numpy.finfo(dtype).eps) / 2 * rng.normal(size=(2, 4))
        bias = size * np.array([[1.0] * 4, [second_bias] * 4])
        stack = {"kernel": np.ones((2, 64, 64)), "bias": bias, "key_bias": noise}
        return by_layer({"outer": {}, "stacks": (stack,)})

    def fault(second_bias):
        leaves = differences(gradient(second_bias), gradient(1))
        return fault_in(Errors(0, 0), [("gradient", leaves)], dtype)

    assert fault(1) is None
    assert "gradient of stacks/0/bias/1 is off the plain step's by 2;" in fault(-1)


def test_a_small_leaf_that_is_wholly_wrong_is_caught(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import jax, jax.numpy as jnp, rematlab\n"
        "workload = rematlab.Workload(\n"
        "    init=lambda key: {'outer': jnp.ones(()), 'stacks': (jnp.ones((1, 4096)),)},\n"
        "    embed=lambda outer, batch, ctx: (batch, None),\n"
        "    stacks=(rematlab.Stack(lambda w, x, shared, ctx: w * x, 1),),\n"
        "    head=lambda outer, x, batch, ctx: (x.sum() + 1e-3 * outer, 1),\n"
        "    sample_batch=lambda key, size: jnp.ones((size, 4096)),\n"
        ")"
    )

    def without_outer(self, sums, stacked):
        return sums | {"outer": 0 * sums["outer"]}

    monkeypatch.setattr("rematlab.train.update.Update._combined", without_outer)
    row = check_gradients(cell(str(tmp_path / "mine.py"), batch_size=1), PLENTY, PLENTY)
    assert row["grad_error"] == pytest.approx(1e-3 / 64, rel=0.01)
    assert row["grad_error"] < TOLERANCE["float32"]
    assert row["status"] == "wrong" and "gradient of outer is off" in row["reason"]


def test_a_kernel_with_a_wrong_backward_pass_is_caught(monkeypatch):
    monkeypatch.setattr(lean, "GELU_CUBIC", 0.0)
    row = check_gradients(cell(TINY, seq_len=8), PLENTY, PLENTY)
    assert row["status"] == "wrong"
    assert "its gradient is off" in row["reason"]


def test_a_reference_that_does_not_fit_shrinks_the_check_and_says_so():
    row = check_gradients(cell("mlp", batch_size=4096), 40 * 2**20, PLENTY)
    assert row["grad_check"] == "reduced shape: batch_size 1024, layers 4"
    assert row["grad_error"] < 1e-5


def test_no_fitting_shape_gives_no_number():
    assert "grad_error" not in check_gradients(cell("mlp", batch_size=1), 1000, 1000)


@pytest.mark.slow
def test_a_reversed_language_model_has_the_plain_gradient_in_every_leaf():
    model = {"name": "r", "base": "byte_lm", "layers": 24, "width": 16, "mlp": 16, "heads": 1}
    one = cell(model | {"residual": "reversible"}, "reversible", seq_len=8)
    row = check_gradients(one, PLENTY, PLENTY)
    assert "status" not in row
    assert row["grad_error"] < 1e-5 and row["reconstruction_error"] < 1e-6

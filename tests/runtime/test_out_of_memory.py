"""Stand-ins for an accelerator's compiler and allocator, which fail in XLA's words."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import rematlab
from rematlab.analysis.compiler import compile_traced
from rematlab.measure import gradients, memory
from rematlab.measure.references import stock_layers
from rematlab.measure.run_stage import _as_result
from rematlab.planner.timing import block_run
from rematlab.runtime.exhaustion import is_out_of_memory
from rematlab.turns import Runnable
from tests.cells.test_targets import need
from tests.helpers import cell

XlaError = jax.errors.JaxRuntimeError
PLENTY = 2**34
ALLOCATOR = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16.98GiB."
TUNER = (
    "INTERNAL: Failed to get configs for: 2 out of 73 instructions. See logs for all failures. "
    f"Example failure: \nAutotuning failed for HLO: %fusion = {'f32[8,8]{1,0} ' * 40}with error: "
)
TUNER_RAN_OUT = f"{TUNER}Failed to profile configs: {ALLOCATOR.partition(' ')[2]}"
ONE_TENSOR = (
    "RESOURCE_EXHAUSTED: Allocation (size=107374182400) would exceed memory (size=17179869184) :: "
    "#allocation7 [shape = 'u8[327680,327680]', space=hbm]"
)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (XlaError(TUNER_RAN_OUT), "allocate 16.98GiB"),
        (ValueError(ALLOCATOR), "allocate 16.98GiB"),
        (XlaError("INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"), "CUBIN"),
        (
            XlaError("UNKNOWN: No algorithm for:\n%conv\nFailed to allocate request for 1GiB"),
            "1GiB",
        ),
        (MemoryError(), "host memory"),
    ],
)
def test_running_out_is_a_row_whose_reason_says_so(error, words):
    row = _as_result(error)
    assert row["status"] == "oom"
    assert words in row["reason"]


@pytest.mark.parametrize(
    "error", [XlaError(f"{TUNER}No valid config found!"), ValueError("my data is out of memory")]
)
def test_other_errors_stay_errors(error):
    assert not is_out_of_memory(error)
    assert _as_result(error) is None


def product(side=64):
    return jax.jit(lambda x: x @ x).trace(jax.ShapeDtypeStruct((side, side), "float32"))


@pytest.fixture
def refusing(monkeypatch):
    """Has the compiler fail on programs whose text holds a shape, unless it need not tune them."""

    def refuse(platform, message, shape=""):
        real = jax.stages.Lowered.compile

        def compile_(lowered, options=None):
            is_tuned = (options or {}).get("xla_gpu_autotune_level") != 0
            if shape in lowered.as_text() and (is_tuned or platform == "tpu"):
                raise XlaError(message)
            return real(lowered, options)

        monkeypatch.setattr(jax.stages.Lowered, "compile", compile_)
        monkeypatch.setattr(jax, "default_backend", lambda: platform)

    return refuse


def test_a_step_that_the_autotuner_cannot_hold_has_its_size_and_does_not_fit(refusing):
    refusing("gpu", TUNER_RAN_OUT)
    compiled = compile_traced(product())
    assert (compiled.peak_bytes, compiled.fits(PLENTY)) == (2 * 64 * 64 * 4, False)
    with pytest.raises(rematlab.NothingFits, match=r"allocate 16\.98GiB"):
        compiled.runnable()
    assert block_run(compiled, PLENTY) is None
    assert compiled.temp_bytes is None
    assert compile_traced(product(), run_once=True).runnable()(jnp.ones((64, 64)))[0, 0] == 64


def test_an_autotuner_that_fails_for_another_reason_is_not_hidden(refusing):
    refusing("gpu", f"{TUNER}No valid config found!")
    with pytest.raises(XlaError, match="No valid config"):
        compile_traced(product())


def test_one_tensor_beyond_a_tpu_is_a_result(refusing):
    refusing("tpu", ONE_TENSOR)
    compiled = compile_traced(product())
    assert (compiled.peak_bytes, compiled.fits(2**40)) == (100 * 2**30, False)


def test_the_gradient_check_shrinks_past_a_compiler_and_an_allocator_that_run_out(
    refusing, monkeypatch
):
    refusing("tpu", "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.", shape="<112x")
    real = stock_layers._gradient

    def gradient(step, *rest):
        if step.cell.batch_size > 7:
            raise ValueError(ALLOCATOR)
        return real(step, *rest)

    monkeypatch.setattr(stock_layers, "_gradient", gradient)
    one = cell({"name": "mlp", "width": 8, "layers": 1}, batch_size=112)
    row = gradients.check_gradients(one, PLENTY, PLENTY)
    assert row["grad_check"].startswith("reduced shape: batch_size 7")
    assert row["grad_error"] < 1e-5


@pytest.mark.parametrize(
    ("platform", "earlier", "in_step", "expected"),
    [
        ("tpu", (100, 0), (110, 500), 610),
        ("gpu", (100, 0), (610, 0), 610),
        ("gpu", (900, 0), (900, 0), None),
    ],
)
def test_the_measured_peak_is_the_steps_with_its_temporaries(
    monkeypatch, platform, earlier, in_step, expected
):
    stats = {}

    def reach(in_use, reserved):
        stats.update(peak_bytes_in_use=in_use, peak_bytes_reserved=reserved)
        return ()

    device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    ready = Runnable(lambda: reach(*in_step), lambda: reach(*earlier))
    assert memory.measured_peak_bytes(cell(), ready) == expected


@pytest.mark.parametrize(("rows", "recomputes"), [(2**10, False), (2**21, True)])
def test_inspect_says_when_xla_recomputes_by_itself(rows, recomputes):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    need("h100")
    w, x = (jax.ShapeDtypeStruct((n, 1024), "float32") for n in (1024, rows))
    found = rematlab.inspect(jax.grad(loss), [w] * 8, x, target="h100")
    # Without recomputing, the input and eight outputs are alive at once.
    assert (found.peak_bytes < 9 * 4 * x.size) == recomputes
    assert ("Warning: XLA recomputes" in str(found)) == recomputes

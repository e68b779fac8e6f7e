"""Holds the attention kernel against plain attention, and sees that it is the fused one."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rematlab.analysis.compiler import compile_traced
from rematlab.kernels.attention import attention
from rematlab.kernels.tiles import Pattern
from rematlab.measure.gradients import TOLERANCE
from rematlab.remat.trees import relative_error
from rematlab.verify.items import Record, Skip, Workspace, judged

BATCH, HEADS, KEY_HEADS = 2, 4, 2
Kernel = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
_FUSED_CALL = re.compile(r'custom_call_target="(?:__cudnn\$fmha\w*|tpu_custom_call)"')


class Problem(NamedTuple):
    """One call of attention."""

    length: int
    head_dim: int
    pattern: Pattern


# Every fused kernel must take the first two. The others are at the edges of what cuDNN takes.
PROBLEMS = {
    "causal": Problem(1024, 128, Pattern(causal=True)),
    "a window": Problem(1024, 128, Pattern(causal=True, window=200)),
    "197 positions": Problem(197, 64, Pattern()),
    "heads of 256": Problem(512, 256, Pattern(causal=True)),
}
ALWAYS_FUSED = ("causal", "a window")
ON_CPU = {"a window": Problem(128, 16, Pattern(causal=True, window=50))}


def fused_calls(hlo_text: str) -> int:
    """How many calls of cuDNN's attention, or of a TPU's own kernels, a compiled program has."""
    return len(_FUSED_CALL.findall(hlo_text))


def _plain(pattern: Pattern, *inputs: jax.Array) -> jax.Array:
    """In float32, with the whole matrix of scores."""
    q, k, v = (x.astype(jnp.float32) for x in inputs)
    k, v = (jnp.repeat(x, HEADS // KEY_HEADS, axis=2) for x in (k, v))
    scores_bhqk = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") / q.shape[3] ** 0.5
    if pattern.causal:
        ago_qk = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
        allowed_qk = (ago_qk >= 0) & (ago_qk < (pattern.window or q.shape[1]))
        scores_bhqk = jnp.where(allowed_qk, scores_bhqk, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores_bhqk), v, precision="highest")


def _inputs(problem: Problem, dtype: str) -> list[np.ndarray]:
    """Queries, keys, values, and the output's gradient."""
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=(BATCH, problem.length, heads, problem.head_dim)).astype(jnp.dtype(dtype))
        for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
    ]


def _both_passes(kernel: Kernel, inputs: list[np.ndarray]) -> jax.stages.Compiled:
    """The compiled function from `inputs` to the output and the three gradients."""

    def run(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> list[jax.Array]:
        out, pullback = jax.vjp(kernel, q, k, v)
        return [out, *pullback(d_out.astype(out.dtype))]

    return compile_traced(jax.jit(run).trace(*inputs), run_once=True).runnable()


def values(workspace: Workspace) -> Record:
    """The output and each gradient, from whichever kernel this device gets."""
    device = workspace.needed_device()
    errors, calls = {}, {}
    for name, problem in (ON_CPU if device.is_cpu else PROBLEMS).items():
        inputs = _inputs(problem, device.dtype)
        ours = _both_passes(functools.partial(attention, pattern=problem.pattern), inputs)
        plain = _both_passes(functools.partial(_plain, problem.pattern), inputs)
        # NumPy's maximum keeps a NaN.
        errors[name] = np.max(list(map(relative_error, ours(*inputs), plain(*inputs))))
        calls[name] = fused_calls(ours.as_text() or "")
    error, tolerance = float(np.max(list(errors.values()))), TOLERANCE[device.dtype]
    seen = ", ".join(
        f"{errors[name]:.1e} ({name}, {'fused' if calls[name] else 'blockwise'})" for name in errors
    )
    detail = f"off plain attention by {seen}; {tolerance:g} is allowed"
    return judged(error <= tolerance, detail, error=error, tolerance=tolerance, calls=calls)


def is_fused(workspace: Workspace) -> Record:
    """Whether both passes called the fused kernel, and saving `context` spares the forward one."""
    device = workspace.needed_device()
    if device.platform != "tpu" and device.capability < 8:
        raise Skip("cuDNN's attention needs an NVIDIA GPU from Ampere on, and splash a TPU")
    calls = workspace.needed("attention/values")["calls"]
    kernel = "splash" if device.platform == "tpu" else "cuDNN"
    if missing := [name for name in ALWAYS_FUSED if calls[name] < 2]:
        return judged(False, f"the compiled passes do not both call {kernel}: {', '.join(missing)}")
    problem = PROBLEMS["causal"]
    saving = jax.checkpoint(
        functools.partial(attention, pattern=problem.pattern),
        policy=jax.checkpoint_policies.save_only_these_names("context"),
    )
    saved = fused_calls(_both_passes(saving, _inputs(problem, device.dtype)).as_text() or "")
    detail = (
        f"the compiled passes call {kernel} {calls['causal']} times, and {saved} times under a "
        "checkpoint that saves context"
    )
    return judged(saved == calls["causal"], detail)

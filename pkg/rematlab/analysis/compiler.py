"""Compiles a traced program, and reads its memory even where that does not fit."""

import functools
import re
import time
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import jax
from jax.core import ShapedArray

from rematlab.analysis.absent import yielding_to_step
from rematlab.analysis.offloading import CANNOT_OFFLOAD
from rematlab.ir.jaxprs import array_bytes, closed_over_bytes, equations
from rematlab.runtime import host
from rematlab.runtime.exhaustion import is_out_of_memory, memory_reason
from rematlab.spec.errors import NothingFits, Unsupported
from rematlab.spec.units import format_bytes
from rematlab.upstream.xla_log import without_size_lines

_SIZE = r"([\d.]+)([KMGT]?)"
_NEEDED = re.compile(rf"(?:Used|HLO temporaries \(|Total hbm usage >=|Allocation \(size=) ?{_SIZE}")
# S(5) marks a buffer on the host. From JAX 0.12 on, XLA has words of its own for loops.
_HOST_IN_INNER_LOOP = re.compile(
    r"Expected instruction to have shape equal to .*S\(5\)|must stay in a consistent memory space",
    re.DOTALL,
)
# Only older versions of XLA have this option, and the quicker code generator that it turns to.
_OLD_EMITTERS = "xla_cpu_use_fusion_emitters"
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0, _OLD_EMITTERS: False}
# A GPU's compiler times kernels on operands of their real size, unless it is told not to.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}
_WITHOUT_REMATERIALIZATION: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}


class MemoryStats(Protocol):
    """XLA's account of a program's bytes on one device. Each also exists as `host_...`.

    The arrays that a program closes over are among its arguments.
    """

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int


@dataclass(frozen=True)
class Compiled:
    """A program as the compiler left it.

    Attributes:
        executable: None if the compiler ran out of the device's memory, and then so is `stats`.
        refusal: The compiler's own words in that case.
    """

    peak_bytes: int
    compile_s: float
    executable: jax.stages.Compiled | None = None
    stats: MemoryStats | None = None
    refusal: str | None = None

    def fits(self, budget_bytes: float) -> bool:
        """Whether the compiler accepted it, and it needs no more than this."""
        return self.executable is not None and self.peak_bytes <= budget_bytes

    @property
    def temp_bytes(self) -> int | None:
        """The temporaries on one device."""
        return self.stats.temp_size_in_bytes if self.stats else None

    @property
    def host_bytes(self) -> int | None:
        """The peak in host memory, for one device."""
        return peak_bytes(self.stats, "host_") if self.stats else None

    def hlo_text(self) -> str:
        """The program as the compiler left it."""
        return self.runnable().as_text() or ""

    def runnable(self) -> jax.stages.Compiled:
        """The executable. Raises NothingFits if the compiler refused it."""
        if self.executable is None:
            needed = format_bytes(self.peak_bytes)
            raise NothingFits(
                f"the step needs {needed}, and its compiler ran out of the device's memory "
                f"({self.refusal}). Use `policy: auto` or a smaller batch",
                None,
                self.peak_bytes,
            )
        return self.executable


def peak_bytes(stats: MemoryStats, memory: str = "") -> int:
    """Bytes on one device while the step runs; with `memory="host_"`, on its host."""
    # The compiler's own peak field leaves out temporaries on CPU.
    argument, output, alias, temp = (
        getattr(stats, f"{memory}{part}_size_in_bytes")
        for part in ("argument", "output", "alias", "temp")
    )
    return argument + output - alias + temp


def needed_bytes(message: str) -> int | None:
    """The device memory that an out-of-memory error of the TPU compiler asks for.

    If one tensor alone is too large, the compiler stops there, and this is that tensor's size.
    """
    match = _NEEDED.search(message)
    # Further lines list tensors, which may be in HBM though a kernel's on-chip memory ran out.
    if not match or "hbm" not in message.splitlines()[0].lower():
        return None
    return round(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@functools.cache
def _has_gpu_compiler() -> bool:
    return "jax-cuda" in host.versions()


def _compile(lowered: jax.stages.Lowered, options: dict[str, str | bool]) -> jax.stages.Compiled:
    with without_size_lines() if _has_gpu_compiler() else nullcontext():
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if _OLD_EMITTERS not in str(error):
                raise
        return lowered.compile({k: value for k, value in options.items() if k != _OLD_EMITTERS})


def embedded_bytes(traced: jax.stages.Traced) -> int:
    """Of the closed-over arrays that JAX puts into the program, where XLA's account omits them.

    From 0.12 on, JAX passes them as arguments by default, and from 0.12.2 on always.
    """
    are_arguments = jax.config.values.get("jax_use_simplified_jaxpr_constants", True)
    return 0 if are_arguments else closed_over_bytes(traced.jaxpr)


def _with_embedded(stats: MemoryStats, size: int) -> MemoryStats:
    sizes = {name: getattr(stats, name) for name in dir(stats) if name.endswith("_size_in_bytes")}
    sizes["argument_size_in_bytes"] += size
    return SimpleNamespace(**sizes)


def compile_traced(traced: jax.stages.Traced, **choices: bool) -> Compiled:
    """Lower, and then `compile_lowered`."""
    return compile_lowered(yielding_to_step(traced).lower(), embedded_bytes(traced), **choices)


def compile_lowered(
    lowered: jax.stages.Lowered,
    embedded: int = 0,
    *,
    run_once: bool = False,
    xla_recomputes: bool = True,
) -> Compiled:
    """Compile, timing the compiler.

    A program that is too large for its compiler is a result, which does not fit. A TPU's compiler
    names the size. A GPU's fails while it tunes kernels, so the size is that of an untuned program.

    Args:
        embedded: The program's `embedded_bytes`.
        run_once: The program will not be timed, and its memory is no result. A CPU's compiler then
            leaves its machine code unoptimized, which is several times quicker. A GPU's untuned
            program is good enough to run.
        xla_recomputes: Whether XLA may recompute by itself, as it does near the device's limit.
    """
    options = _QUICKLY if run_once and jax.default_backend() == "cpu" else {}
    always = {} if xla_recomputes else _WITHOUT_REMATERIALIZATION
    start = time.perf_counter()
    refusal = None
    try:
        executable = _compile(lowered, options | always)
    except jax.errors.JaxRuntimeError as error:
        if _HOST_IN_INNER_LOOP.search(str(error)):
            raise Unsupported(CANNOT_OFFLOAD) from None
        refusal = memory_reason(error)
        if (needed := needed_bytes(str(error))) is not None:
            return Compiled(needed, time.perf_counter() - start, refusal=refusal)
        if not (is_out_of_memory(error) and jax.default_backend() == "gpu"):
            raise
        executable = _compile(lowered, _UNTUNED | always)
    seconds, stats = time.perf_counter() - start, executable.memory_analysis()
    assert stats is not None
    stats = _with_embedded(stats, embedded) if embedded else stats
    if refusal and not run_once:
        # Its time would not be the step's, and a plain `jax.jit` of the step would fail.
        return Compiled(peak_bytes(stats), seconds, refusal=refusal)
    return Compiled(peak_bytes(stats), seconds, executable, stats)


MAX_TENSOR_BYTES = 2**53


def check_sizes(traced: jax.stages.Traced) -> None:
    """Refuse a program whose sizes would overflow the compiler's 64-bit sums, and abort it."""
    jaxpr = traced.jaxpr.jaxpr
    made = (var for equation in equations(jaxpr) for var in equation.outvars)
    for tensor in (var.aval for var in (*jaxpr.invars, *made)):
        if isinstance(tensor, ShapedArray) and array_bytes(tensor) > MAX_TENSOR_BYTES:
            raise Unsupported(
                f"the step has a tensor of shape {list(tensor.shape)}, over the limit of "
                f"{format_bytes(MAX_TENSOR_BYTES)}. Lower batch_size, seq_len or the model's sizes"
            )


XLA_RECOMPUTES = "XLA recomputes more than the plan says, which FLOPs and estimates leave out"

"""All that can be known without running it of a cell whose model is a step of the user's own."""

import contextlib

from rematlab.analysis.compiler import XLA_RECOMPUTES, Compiled
from rematlab.analysis.modules import merged_rows
from rematlab.analysis.roofline import rates_of, resource_times
from rematlab.analysis.step_reading import StepReading
from rematlab.cells.analysis import Analysis, compiled_row, verdict
from rematlab.cells.caveats import as_computed, target_warnings
from rematlab.cells.environment import environment_warnings
from rematlab.cells.function_step import StepProgram
from rematlab.cells.steps import settings_not_taken
from rematlab.ir.flops import Uncountable
from rematlab.remat.cut.segments import unmatched_names


def analyse_step(program: StepProgram, compiled: Compiled) -> Analysis:
    """What `analyse` is for a Workload. Nothing tells which arguments are parameters."""
    cell, reading = program.cell, StepReading(program.traced)
    computed = as_computed(cell, reading.jaxpr)
    row, curve = compiled_row(cell, compiled)
    plain = program.without_recomputation()
    plain_reading = reading if plain is program else StepReading(plain.traced)
    row |= {
        "ignored": ", ".join(settings_not_taken(cell, program.scenario)),
        "executed_flops": reading.flops or None,
        **dict.fromkeys(("model_flops", "useful_flops"), plain_reading.flops or None),
    }
    if reading.substituted:
        row["substituted"] = reading.substituted
    residuals = merged_rows(reading.forward.saved(), "step" if cell.devices == 1 else "all devices")
    # Only the compiler knows each device's part of a tensor.
    if cell.devices == 1:
        row["gradient_bytes"] = reading.forward.gradient_bytes
        row["saved_bytes"] = sum(one["bytes"] for one in residuals if one["memory"] == "device")
        if cell.target:
            with contextlib.suppress(Uncountable):
                seconds = resource_times(reading.jaxpr, rates_of(cell.target, computed.dtype))
                row["estimated_step_s"] = seconds.step_s
    warnings = environment_warnings(cell) + unmatched_names(cell.plan, program.attempt.graphs)
    warnings += target_warnings(computed) + reading.donation_warnings()
    if reading.flops is None:
        warnings.append("FLOPs are unknown: the step has a while loop or an opaque kernel")
    if row.get("xla_rematerialized"):
        warnings.append(XLA_RECOMPUTES)
    row["warnings"] = " | ".join(warnings) or None
    return Analysis(row | verdict(row, compiled), residuals, curve, reading.jaxpr)

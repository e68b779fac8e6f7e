"""Memory over the course of a step: the tensors alive at each instruction of the compiled program.

A loop's body appears once, since every trip holds the same. Padding and fragmentation are left
out, so the top of this curve is near the compiler's peak but not equal to it.
"""

from dataclasses import dataclass
from itertools import accumulate

from rematlab.analysis.hlo import Instruction, Module
from rematlab.ir.scopes import BACKWARD_SCOPE, STATE_SCOPE
from rematlab.spec.values import Row

MAX_ROWS = 200
# Their result is their operands' memory.
_VIEWS = ("tuple", "bitcast", "opt-barrier", "while", "add-dependency")


@dataclass(eq=False)
class _Buffer:
    size: int
    first: int
    last: int


def _phase(instruction: Instruction) -> str | None:
    scope = instruction.scope
    if "transpose(" in scope or f"/{BACKWARD_SCOPE}/" in scope:
        return "backward"
    return "update" if STATE_SCOPE in scope else "forward" if "/" in scope else None


def _buffers(module: Module, computation: str) -> tuple[list[_Buffer], list[_Buffer]]:
    """The buffers that a computation makes, and those among them that it returns."""
    instructions = module.computations[computation]
    held: dict[str, list[list[_Buffer]]] = {}
    made: list[_Buffer] = []
    ends = {one.operands[0]: one for one in instructions if one.opcode.endswith("-done")}
    for place, one in enumerate(instructions):
        operands = [held.get(name, [[]]) for name in one.operands]
        flat = [[buffer for part in operand for buffer in part] for operand in operands]
        if one.opcode == "get-tuple-element":
            index = int(one.attributes.removeprefix("index=").partition(",")[0])
            held[one.name] = operands[0][index : index + 1] or [[]]
            continue
        for buffer in (buffer for operand in flat for buffer in operand):
            buffer.last = place
        if one.opcode in _VIEWS:
            held[one.name] = flat if one.opcode == "tuple" else operands[0]
        elif one.opcode.endswith("-done"):
            held[one.name] = operands[0]
        elif one.opcode in ("parameter", "constant"):
            held[one.name] = [[]]
        else:
            # An asynchronous start lists its operands in its result, and its end does not.
            sizes = ends.get(one.name, one).sizes(main_memory_only=True)
            held[one.name] = [[_Buffer(size, place, place)] for size in sizes]
            made += [part[0] for part in held[one.name]]
    returned = [buffer for part in held[module.roots[computation].name] for buffer in part]
    return made, returned


def _curve(module: Module, computation: str) -> list[tuple[int, str | None]]:
    """For each instruction that a computation runs, the live bytes and the phase of the step."""
    instructions = module.computations[computation]
    made, returned = _buffers(module, computation)
    changes = [0] * (len(instructions) + 1)
    # What is returned takes the place of a donated argument, or of what a loop carries.
    for buffer in set(made) - set(returned):
        changes[buffer.first] += buffer.size
        # A result may be written over an operand that is not needed again.
        changes[max(buffer.last, buffer.first + 1)] -= buffer.size
    curve = []
    for place, (one, alive) in enumerate(zip(instructions, accumulate(changes), strict=False)):
        if one.opcode in ("while", "call", "conditional"):
            alive += sum(b.size for b in set(made) - set(returned) if b.first < place == b.last)
            inner = max((_curve(module, called) for called in one.called), key=len)
            curve += [(alive + size, phase) for size, phase in inner]
        elif one.opcode not in (*_VIEWS, "get-tuple-element", "parameter", "constant"):
            curve.append((alive, _phase(one)))
    return curve


def timeline(module: Module, argument_bytes: int) -> list[Row]:
    """The live bytes over a step, as at most MAX_ROWS rows: each the top of its stretch."""
    curve = _curve(module, module.entry)
    count = min(len(curve), MAX_ROWS)
    rows: list[Row] = []
    for index in range(count):
        stretch = curve[index * len(curve) // count : (index + 1) * len(curve) // count]
        phases = [phase for _, phase in stretch if phase]
        before = rows[-1]["phase"] if rows else "forward"
        rows.append(
            {
                "position": index / max(count - 1, 1),
                "phase": max(phases, key=phases.count) if phases else before,
                "live_bytes": argument_bytes + max(size for size, _ in stretch),
            }
        )
    return rows

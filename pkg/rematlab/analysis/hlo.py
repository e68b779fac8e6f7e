"""Reads the text of a compiled program: its instructions in order, and their shapes."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from rematlab.ir.flop_rules import TRIPS

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,<=]*)\](\{[^}]*\})?")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%([\w.-]+)")


class Instruction(NamedTuple):
    """One instruction of a compiled program, which is one line of its text."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def sizes(self, main_memory_only: bool = False) -> list[int]:
        """The bytes of each array in the result."""
        return [
            0
            if kind == "token" or (main_memory_only and "S(" in layout)
            else math.prod(int(n.lstrip("<=")) for n in dims.split(",") if n) * int(bits or 8) // 8
            for kind, bits, dims, layout in _ARRAY.findall(self.shape)
        ]

    @property
    def scope(self) -> str:
        """JAX's name for the operation that this came from."""
        match = re.search(r'op_name="([^"]*)"', self.attributes)
        return match[1] if match else ""

    @property
    def called(self) -> list[str]:
        """The computations that it runs, without a loop's condition."""
        branches = re.search(r"branch_computations=\{([^}]*)\}", self.attributes)
        return (
            re.findall(r"%([\w.-]+)", branches[1]) if branches else _CALLED.findall(self.attributes)
        )


class Module:
    """A compiled program. Each computation lists its instructions in the order that they run."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        self.roots: dict[str, Instruction] = {}
        self.entry = name = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                name = header[2]
                self.computations[name] = []
                self.entry = name if header[1] else self.entry
            elif name and (match := _INSTRUCTION.match(line)):
                literal = match[3] in ("constant", "parameter")
                operands = [] if literal else re.findall(r"%([\w.-]+)", match[4])
                attributes = match[4] if literal else match[5] or ""
                instruction = Instruction(match[1], match[2], match[3], operands, attributes)
                self.computations[name].append(instruction)
                if line.lstrip().startswith("ROOT"):
                    self.roots[name] = instruction

    @cached_property
    def rematerialized(self) -> bool:
        """Whether XLA's own pass recomputes something to lower the peak."""
        names = (one.name for instructions in self.computations.values() for one in instructions)
        return any(re.search(r"\.remat(\d|\.|_|$)", name) for name in names)

    def trips(self, loop: Instruction) -> float | None:
        """How often a `while` runs its body, if the program tells."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        declared = list(TRIPS.finditer(loop.scope))
        if declared and loop.scope[declared[-1].end() :].count("while") == 1:
            return int(declared[-1][1]) / int(declared[-1][2])
        # A TPU's loops count from 0 to a constant.
        condition = re.search(r"condition=%([\w.-]+)", loop.attributes)
        instructions = self.computations[condition[1]] if condition else []
        bounds = [one.attributes for one in instructions if one.opcode == "constant"]
        return int(bounds[0]) if len(bounds) == 1 and bounds[0].isdecimal() else None

    def executions(
        self, computation: str = "", times: float | None = 1
    ) -> Iterator[tuple[Instruction, float | None, str]]:
        """Every instruction, how often it runs if that is known, and its computation's name."""
        computation = computation or self.entry
        for instruction in self.computations[computation]:
            yield instruction, times, computation
            trips = self.trips(instruction) if instruction.opcode == "while" else 1
            for called in instruction.called:
                inner = None if times is None or trips is None else times * trips
                yield from self.executions(called, inner)

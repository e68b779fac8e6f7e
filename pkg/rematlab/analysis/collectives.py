"""The bytes that each device sends to others in a compiled step."""

import math
import re
from typing import NamedTuple

import numpy as np

from rematlab.analysis.hlo import Module

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Transfer(NamedTuple):
    """One collective of the program, over all the times that it runs in a step."""

    kind: str
    bytes: float
    group: tuple[int, ...]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str, count: int) -> np.ndarray:
    """Device ids written as `[4,2]T(1,0)`."""
    match = re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text)
    if not match:
        return np.arange(count)
    ids = np.arange(count).reshape(_numbers(match[1]))
    return ids.transpose(_numbers(match[2])) if match[2] else ids


def first_group(attributes: str, devices: int) -> tuple[int, ...]:
    """The devices of a collective's first group, from any of XLA's three notations."""
    if match := re.search(r"(?:replica_groups|source_target_pairs)=\{\{([\d,]+)", attributes):
        return tuple(_numbers(match[1]))
    if match := re.search(r"replica_groups=\[(\d+),(\d+)\]<=(\S+)", attributes):
        return tuple(
            _iota(match[3], int(match[1]) * int(match[2])).ravel()[: int(match[2])].tolist()
        )
    if match := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", match[1])}
        ids = _iota(match[2], math.prod(sizes.values())).reshape(list(sizes.values()))
        index: dict[str, list[int]] = {name: [0] for name in sizes}
        # `'x':(2)4` is the part of axis x that has size 4, and parts of size 2 in all before it.
        for name, before, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", match[3]):
            count = int(size or sizes[name])
            stride = sizes[name] // int(before or 1) // count
            index[name] = [start + stride * i for start in index[name] for i in range(count)]
        return tuple(ids[np.ix_(*index.values())].ravel().tolist())
    return tuple(range(devices))


def _sent(kind: str, operand_bytes: int, members: int) -> float:
    """The bytes that each member sends for one collective, by the ring algorithm."""
    if kind == "all-gather":
        return operand_bytes * (members - 1)
    if kind == "collective-permute":
        return operand_bytes
    return operand_bytes * (members - 1) / members * (2 if kind == "all-reduce" else 1)


def transfers(module: Module, devices: int) -> list[Transfer] | None:
    """Every collective, or None if one is in a loop of unknown length."""
    found: dict[str, Transfer] = {}
    for instruction, times, computation in module.executions():
        kind = instruction.opcode.removesuffix("-start")
        if kind not in _KINDS:
            continue
        if times is None:
            return None
        # The TPU compiler writes a reduce-scatter as a fusion of this name.
        kind = "reduce-scatter" if computation.startswith("all-reduce-scatter") else kind
        operands = [
            one for one in module.computations[computation] if one.name in instruction.operands
        ]
        size = sum(sum(operand.sizes()) for operand in operands)
        group = first_group(instruction.attributes, devices)
        # It also spreads one collective over a chain of fusions, each with a copy of it.
        chain = re.search(r'chain_id="(\d+)"', instruction.attributes)
        key = chain[1] if chain else f"{len(found)} {instruction.name}"
        found[key] = Transfer(kind, times * _sent(kind, size, len(group)), group)
    return list(found.values())

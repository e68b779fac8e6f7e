"""Finds numbers such as `1,024` inside YAML's brackets, where the comma would part two values."""

import itertools
import re

import yaml

from rematlab.spec.errors import InputError


def _is_usual_size(left: str, right: str) -> bool:
    """Whether the two make a size such as 16,384 or 1,536, and not a pair such as 64,512."""
    if not right.isdecimal():
        return False
    joined = int(left + right)
    return joined.bit_count() == 1 or (joined % 512 == 0 and int(right).bit_count() > 1)


def _is_split_number(left: str, right: str, others_have_spaces: bool) -> bool:
    """Whether `left,right` may well be one number. `[64,128,256]` is plainly a list."""
    if not re.fullmatch(r"[+-]?\d{1,3}", left):
        return False
    if re.fullmatch(r"\d+ ?[kmgt]i?b?", right, re.IGNORECASE):
        return True
    if not re.fullmatch(r"\d{3}(\.\d+)?", right):
        return False
    return others_have_spaces or right.startswith("0") or _is_usual_size(left, right)


def check_commas(node: yaml.CollectionNode) -> None:
    """Refuse a list or mapping in which a comma may belong to a number."""
    if not node.flow_style:
        return
    is_mapping = isinstance(node, yaml.MappingNode)
    items = list(itertools.chain(*node.value)) if is_mapping else node.value
    neighbours = [
        (left, right, right.start_mark.index - left.end_mark.index)
        for left, right in itertools.pairwise(items)
        if left.end_mark.line == right.start_mark.line
    ]
    has_spaces = any(gap > 1 for _, _, gap in neighbours)
    for left, right, gap in neighbours:
        is_plain = all(isinstance(n, yaml.ScalarNode) and not n.style for n in (left, right))
        if gap == 1 and is_plain and _is_split_number(left.value, right.value, has_spaces):
            raise InputError(
                f"line {left.start_mark.line + 1}: {left.value},{right.value} is ambiguous. Write "
                "one number without the comma, or two with a space after it"
            )

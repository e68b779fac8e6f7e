"""Holds the data's largest token id against the tables of a user's model.

JAX clamps or fills an index that is out of bounds, and a one-hot of it is all zeros, so such an id
raises nothing. A workload declares no vocabulary either. The step's jaxpr is therefore read as if
every token were the largest, to see which tables that id indexes, and which ranges it is compared
with. A model that folds ids on purpose, with `%` or a clip, has no limit.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from rematlab.ir.interpret import interpret
from rematlab.ir.jaxprs import Atom, bodies, called_body, type_of
from rematlab.ir.primitives import Kind, kind_of
from rematlab.spec.errors import InputError

ID_KEYS = ("tokens", "targets")
_ARITHMETIC: dict[str, Callable[..., int]] = {
    **{
        name: getattr(operator, name) for name in ("add", "sub", "lt", "le", "gt", "ge", "eq", "ne")
    },
    **{"and": operator.and_, "or": operator.or_, "not": operator.not_},
}


@dataclass(frozen=True)
class _Filled:
    """An array with one value throughout. `key` names the batch's entry, if the value is an id."""

    value: int
    key: str | None = None


@dataclass(frozen=True)
class _Range:
    """The numbers from 0 to `size`, along one axis."""

    size: int


@dataclass(frozen=True)
class _Columns:
    """Arrays joined along the last axis, as are the indices into several axes of a table."""

    parts: tuple["_Known", ...]


_Known = _Filled | _Range | _Columns | None


@dataclass(frozen=True)
class _Lookup:
    """A use of an id of the batch's entry `key`, as `index` among `size` entries."""

    key: str
    index: int
    size: int


def _largest_id(values: Sequence[_Known]) -> _Filled | None:
    flat = [one for v in values for one in (v.parts if isinstance(v, _Columns) else [v])]
    ids = [value for value in flat if isinstance(value, _Filled) and value.key]
    return max(ids, key=lambda one: one.value, default=None)


def _lookups_of(eqn: JaxprEqn, inputs: list[_Known]) -> list[_Lookup]:
    """The uses that one equation makes of an id."""
    uses: list[tuple[_Known, int]] = []
    if eqn.primitive.name == "gather":
        shape = type_of(eqn.invars[0]).shape
        sizes = [shape[axis] for axis in eqn.params["dimension_numbers"].start_index_map]
        if len(sizes) == 1:
            uses = [(_largest_id(inputs[1:]), sizes[0])]
        elif isinstance(inputs[1], _Columns):
            uses = list(zip(inputs[1].parts, sizes, strict=False))
    elif eqn.primitive.name == "eq":
        uses = [(_largest_id(inputs), one.size) for one in inputs if isinstance(one, _Range)]
    return [
        _Lookup(index.key, index.value, size)
        for index, size in uses
        if isinstance(index, _Filled) and index.key
    ]


def _result_of(eqn: JaxprEqn, inputs: list[_Known]) -> _Known:
    """What is known of the outputs of an equation that calls no other jaxpr."""
    name, filled = eqn.primitive.name, [one for one in inputs if isinstance(one, _Filled)]
    if name == "convert_element_type" and eqn.params["new_dtype"] == np.bool_:
        return _Filled(int(bool(filled[0].value))) if filled else None
    if name == "convert_element_type" or kind_of(eqn) in (Kind.VIEW, Kind.COPY, Kind.GATHER):
        return inputs[0]
    if name == "iota":
        return _Range(eqn.params["shape"][eqn.params["dimension"]])
    if name == "concatenate":
        shape = type_of(eqn.outvars[0]).shape
        is_columns = eqn.params["dimension"] == len(shape) - 1 and shape[-1] == len(inputs)
        return _Columns(tuple(inputs)) if is_columns else _largest_id(inputs)
    if name == "select_n":
        which, *cases = inputs
        if isinstance(which, _Filled) and which.value in range(len(cases)):
            return cases[which.value]
        return _largest_id(cases)
    if name in _ARITHMETIC and len(filled) == len(inputs):
        keys = [one.key for one in filled if one.key and name in ("add", "sub")]
        value = int(_ARITHMETIC[name](*(one.value for one in filled)))
        return _Filled(value, keys[0] if keys else None)
    return None


def _of_constant(atom: Atom) -> _Known:
    if not isinstance(atom, Literal):
        return None
    value = np.asarray(atom.val)
    return _Filled(int(value)) if value.ndim == 0 and value.dtype.kind in "biu" else None


def _follow(jaxpr: Jaxpr, arguments: Sequence[_Known], found: list[_Lookup]) -> list[_Known]:
    """What is known of the outputs, given the last arguments. Adds each lookup to `found`."""

    def rule(eqn: JaxprEqn, inputs: list[_Known]) -> list[_Known]:
        found.extend(_lookups_of(eqn, inputs))
        if kind_of(eqn) is Kind.IDENTITY:
            return inputs
        if body := called_body(eqn):
            return _follow(body, inputs, found)
        if kind_of(eqn) is not Kind.CONTROL_FLOW:
            return [_result_of(eqn, inputs)] * len(eqn.outvars)
        # A counter changes from one turn of a loop to the next, so only ids go in and come out.
        ids = [_largest_id([one]) for one in inputs]
        called = [eqn.params["body_jaxpr"]] if "body_jaxpr" in eqn.params else bodies(eqn)
        results = [_follow(one.jaxpr, ids, found) for one in called]
        return [_largest_id(outputs) for outputs in zip(*results, strict=True)]

    return interpret(jaxpr, arguments, rule, _of_constant)


def check_vocabulary(
    step: Jaxpr, batch: Mapping[str, jax.ShapeDtypeStruct], largest_id: int
) -> None:
    """Refuse an id that is beyond the model's tables.

    Args:
        step: A jaxpr whose last arguments are the batch's entries, in the order of their keys.
        batch: The shapes and dtypes of those entries.
        largest_id: Of the data.
    """
    lookups: list[_Lookup] = []
    ids = [_Filled(largest_id, key) if key in ID_KEYS else None for key in sorted(batch)]
    _follow(step, ids, lookups)
    for key in (key for key in ID_KEYS if key in batch):
        dtype = batch[key].dtype
        if np.array(largest_id).astype(dtype) != largest_id:
            raise InputError(
                f"data: has the token id {largest_id}, which the model's `{key}` cannot hold as "
                f"{dtype}. Have sample_batch give int32"
            )
        # A vocabulary may be divided among several tables, of which one has to hold the id.
        own = [one for one in lookups if one.key == key]
        if own and all(one.index >= one.size for one in own):
            size = max(largest_id - one.index + one.size for one in own)
            raise InputError(
                f"data: has the token id {largest_id}, and the model's vocabulary for `{key}` has "
                f"{size} entries. Raise it to {largest_id + 1} or more, or use another tokenizer"
            )

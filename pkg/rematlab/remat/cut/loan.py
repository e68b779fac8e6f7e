"""Lends NNX objects to a trace as copies, and then does to them what the trace did to those."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from rematlab.remat.cut.objects import NnxObjects, with_static, without_static
from rematlab.spec.errors import Unsupported
from rematlab.workload import Tree, is_nnx

_TAG = "rematlab.checkpoint"


def _same(arrays: Tree) -> Tree:
    return arrays


def _unless_plain(copy: Tree, original: Tree) -> Tree:
    return copy if NnxObjects(original).objects else original


def _contents(tree: Tree) -> object:
    """Equal as long as no container outside an NNX object is changed."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_nnx)
    return structure, list(map(id, leaves))


class Loan:
    """For arguments without NNX objects, which need no copies.

    Attributes:
        originals: Each lent object, and each one inside it, by the `id` of its copy.
    """

    def __init__(self, arguments: Tree) -> None:
        self._arguments = arguments
        self.originals: dict[int, Tree] = {}

    def copies(self, through: Callable[[Tree], Tree] = _same) -> Tree:
        """Within the trace: the arguments, which it may change, their arrays passed `through`."""
        return through(self._arguments)

    def changes(self) -> Tree:
        """At the trace's end: what became of the copies, as a tree that it can return."""

    def settle(self, changes: Tree) -> None:
        """After the trace: make those changes."""


class _Reshaped(NamedTuple):
    """The objects as a whole, after an attribute was set, added or removed."""

    graph: Tree
    state: Tree


class _NnxLoan(Loan):
    """If only values change, it sets only those: the others may belong to an outer trace."""

    def __init__(self, given: NnxObjects) -> None:
        from flax import nnx

        self._nnx, self._given = nnx, given
        with nnx.split_context(_TAG) as context:
            self._graph, self._state = context.split(given.objects)

    def copies(self, through: Callable[[Tree], Tree] = _same) -> Tree:
        self._state, others = through((self._state, self._given.others))
        with self._nnx.merge_context(_TAG, True) as context:
            self._copies = context.merge(self._graph, self._state)
        lent, own = (dict(self._nnx.iter_graph(x)) for x in (self._copies, self._given.objects))
        # Holding the copies keeps their ids from being used again.
        self._lent = {path: node for path, node in lent.items() if is_nnx(node)}
        self.originals = {id(node): own[path] for path, node in self._lent.items()}
        self._form = self._nnx.graphdef(self._copies)
        args, kwargs = self._given.joined(self._copies, others)
        if through is _same:
            # An argument without NNX objects is passed as it is, so that it can be changed.
            old_args, old_kwargs = self._given.tree
            args = tuple(map(_unless_plain, args, old_args))
            kwargs = {name: _unless_plain(kwargs[name], old) for name, old in old_kwargs.items()}
        self._mixed = [one for one in (*args, *kwargs.values()) if NnxObjects(one).objects]
        self._contents = _contents(self._mixed)
        return args, kwargs

    def changes(self) -> Tree:
        nnx = self._nnx
        if _contents(self._mixed) != self._contents:
            raise Unsupported(
                "rematlab.checkpoint: the function changes a dict or list that also holds an NNX "
                "object, and the change would be lost. Pass that object as an argument of its own"
            )
        if nnx.graphdef(self._copies) != self._form:
            with nnx.split_context(_TAG) as context:
                return _Reshaped(*context.split(self._copies))

        def arrays(variable: Tree) -> list[int]:
            return list(map(id, jax.tree.leaves(variable)))

        old = dict(nnx.to_flat_state(self._state))
        return [
            (with_static(path, arrays_only=True), variable)
            for path, variable in nnx.to_flat_state(nnx.state(self._copies))
            if arrays(old[path]) != arrays(variable)
        ]

    def settle(self, changes: Tree) -> None:
        nnx = self._nnx
        if isinstance(changes, _Reshaped):
            with nnx.merge_context(_TAG, False) as context:
                context.merge(*changes)
        elif changes:
            variables = {without_static(path): variable for path, variable in changes}
            nnx.update(self._given.objects, nnx.from_flat_state(variables))


@contextlib.contextmanager
def loan_of(arguments: Tree) -> Iterator[Loan]:
    """Trace and settle within this."""
    given = NnxObjects(arguments)
    if not given.objects:
        yield Loan(arguments)
        return
    from flax import nnx

    with nnx.update_context(_TAG):
        yield _NnxLoan(given)

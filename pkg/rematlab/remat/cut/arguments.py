"""Gives a trace copies of the NNX objects among its arguments, and writes their changes back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from rematlab.remat.cut.objects import NnxObjects, with_static, without_static
from rematlab.spec.errors import Unsupported
from rematlab.upstream import nnx_updates
from rematlab.workload import Tree, is_nnx


def _same(arrays: Tree) -> Tree:
    return arrays


def _unless_plain(copy: Tree, original: Tree) -> Tree:
    return copy if NnxObjects(original).objects else original


def _contents(tree: Tree) -> object:
    """A snapshot of a tree, which changes when a container outside its NNX objects does."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_nnx)
    return structure, list(map(id, leaves))


class TraceArguments:
    """The arguments of a traced function. This class is for plain ones, which need no copies.

    Attributes:
        originals: Each copied object, and each one inside it, by the `id` of its copy.
    """

    def __init__(self, arguments: Tree) -> None:
        self._arguments = arguments
        self.originals: dict[int, Tree] = {}

    def copies(self, through: Callable[[Tree], Tree] = _same) -> Tree:
        """Return arguments that the running trace may change, with `through` applied to arrays."""
        return through(self._arguments)

    def changes(self) -> Tree:
        """Return what the trace did to the copies, as a tree that it can return."""

    def write_back(self, changes: Tree) -> None:
        """Make those changes to the original objects, after the trace."""


class _Restructured(NamedTuple):
    """The objects as a whole, after an attribute was set, added or removed."""

    graph: Tree
    state: Tree


class _NnxArguments(TraceArguments):
    """Arguments with NNX objects.

    If only values change, it writes back only those: the others may belong to an outer trace.
    """

    def __init__(self, given: NnxObjects) -> None:
        from flax import nnx

        self._nnx, self._given = nnx, given
        self._graph, self._state = nnx_updates.split(given.objects)

    def copies(self, through: Callable[[Tree], Tree] = _same) -> Tree:
        self._state, others = through((self._state, self._given.others))
        self._copies = nnx_updates.merge(self._graph, self._state, in_trace=True)
        copied, own = (dict(self._nnx.iter_graph(x)) for x in (self._copies, self._given.objects))
        # Holding the copies keeps their ids from being used again.
        self._copied = {path: node for path, node in copied.items() if is_nnx(node)}
        self.originals = {id(node): own[path] for path, node in self._copied.items()}
        self._graphdef = self._nnx.graphdef(self._copies)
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
        if nnx.graphdef(self._copies) != self._graphdef:
            return _Restructured(*nnx_updates.split(self._copies))

        def arrays(variable: Tree) -> list[int]:
            return list(map(id, jax.tree.leaves(variable)))

        old = dict(nnx.to_flat_state(self._state))
        return [
            (with_static(path, arrays_only=True), variable)
            for path, variable in nnx.to_flat_state(nnx.state(self._copies))
            if arrays(old[path]) != arrays(variable)
        ]

    def write_back(self, changes: Tree) -> None:
        nnx = self._nnx
        if isinstance(changes, _Restructured):
            nnx_updates.merge(*changes, in_trace=False)
        elif changes:
            variables = {without_static(path): variable for path, variable in changes}
            nnx.update(self._given.objects, nnx.from_flat_state(variables))


@contextlib.contextmanager
def trace_arguments(arguments: Tree) -> Iterator[TraceArguments]:
    """Wrap `(args, kwargs)`. Trace the function and write its changes back within this context."""
    given = NnxObjects(arguments)
    if not given.objects:
        yield TraceArguments(arguments)
        return
    with nnx_updates.update_context():
        yield _NnxArguments(given)

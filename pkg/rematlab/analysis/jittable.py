"""A user's function and how it is to be jitted, whichever library's `jit` they wrote."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax

from rematlab.remat.cut.objects import with_static
from rematlab.upstream.jitted import donated_by_equinox, trace_settings
from rematlab.workload import Tree


class Arguments(NamedTuple):
    """The positional and keyword arguments of one call."""

    args: tuple[Tree, ...]
    kwargs: dict[str, Tree]


def _as_set(value: int | str | Iterable[int | str] | None) -> set[int | str]:
    return {value} if isinstance(value, int | str) else set(value or ())


def _static_places(function: Callable[..., Tree], options: dict[str, Any]) -> set[int | str]:
    """The numbers and names of static arguments. As in `jax.jit`, one follows from the other."""
    numbers, names = (options.get(key) for key in ("static_argnums", "static_argnames"))
    places = _as_set(numbers) | _as_set(names)
    if places and (numbers is None or names is None):
        for number, one in enumerate(inspect.signature(function).parameters.values()):
            if one.kind is one.POSITIONAL_OR_KEYWORD and places & {number, one.name}:
                places |= {number, one.name}
    return places


def _type_of(leaf: Tree) -> Hashable:
    """A leaf's part of the cache key: its JAX type, and any sharding over several devices."""
    sharding = getattr(leaf, "sharding", None)
    return jax.typeof(leaf), sharding if sharding is not None and sharding.num_devices > 1 else None


class Jittable:
    """A function with the options of `jax.jit` for it.

    Attributes:
        options: None if the function is jitted already.
    """

    def __init__(
        self,
        function: Callable[..., Tree],
        options: dict[str, Any] | None,
        *,
        arrays_only: bool = False,
    ) -> None:
        self.function, self.options, self._arrays_only = function, options, arrays_only
        self._static = _static_places(function, options or {})

    def prepared(self, args: Tree, kwargs: Tree) -> tuple[Arguments, Hashable]:
        """Return the arguments as JAX takes them, and the cache key of their compiled program."""
        if self.options is None:
            return Arguments(args, kwargs), None
        static, traced = {}, {}
        for place, value in (*enumerate(args), *kwargs.items()):
            is_static = place in self._static or (
                isinstance(place, int) and place - len(args) in self._static
            )
            if is_static:
                static[place] = value
            else:
                traced[place] = with_static(value, arrays_only=self._arrays_only)
        leaves, structure = jax.tree.flatten(list(traced.values()))
        types = tuple(map(_type_of, leaves))
        statics = tuple((place, type(value), value) for place, value in static.items())
        key: tuple[Any, ...] = structure, tuple(traced), statics, types, trace_settings()
        every = static | traced
        positional = tuple(every[index] for index in range(len(args)))
        return Arguments(positional, {name: every[name] for name in kwargs}), key


def as_jittable(function: Any, argument_count: int) -> Jittable:
    """Wrap a plain function, or one from `jax.jit`, `nnx.jit`, `eqx.filter_jit` or our `jit`."""
    if isinstance(function, Jittable):
        return function
    if (donated := donated_by_equinox(function, argument_count)) is not None:
        # Equinox's wrapper gives no jaxpr, so its function is jitted anew in the same way.
        return Jittable(function.__wrapped__, {"donate_argnums": donated}, arrays_only=True)
    return Jittable(function, None if hasattr(function, "trace") else {})

"""What the table says of a primitive's axes holds when JAX runs it on pieces."""

import functools
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive, primitives

from rematlab.ir.axis_rules import AxisMap, Combine, with_length
from rematlab.ir.flop_rules import Uncountable
from rematlab.ir.flops import equation_flops
from rematlab.ir.interpret import evaluate
from rematlab.ir.jaxprs import bodies, equations
from rematlab.ir.primitives import TABLE, Kind, axis_maps, kind_of, traits_of
from rematlab.upstream.jaxprs import bind
from tests.ir.primitive_examples import EXAMPLES
from tests.kernels.test_cudnn import use_card

COMBINED = {
    Combine.SUM: jnp.add,
    Combine.PRODUCT: jnp.multiply,
    Combine.MAX: jnp.maximum,
    Combine.MIN: jnp.minimum,
    Combine.AND: jnp.bitwise_and,
    Combine.OR: jnp.bitwise_or,
    Combine.XOR: jnp.bitwise_xor,
    Combine.IN_TURN: lambda _, last: last,
    None: lambda first, _: first,
}


@pytest.fixture(autouse=True)
def plain_attention_for_cudnn(monkeypatch):
    use_card(monkeypatch)


@functools.cache
def traced(example):
    """Its jaxpr, and a seeded input from which it takes all its arrays."""

    def run(numbers):
        starts = itertools.count(step=7)
        example(lambda *shape: numbers[next(starts) :][: np.prod(shape)].reshape(shape))

    numbers = np.random.default_rng(0).uniform(0.1, 0.9, 512).astype("float32")
    return jax.make_jaxpr(run)(numbers), numbers


def in_halves(equation, operands, one):
    """The equation's results, as the map says to get them from two pieces."""
    if one.length_at:
        equation = with_length(equation, one.length_at, lambda length: length // 2)
    halves = []
    for half in range(2):
        pairs = zip(operands, one.operands, strict=True)
        own = [x if axis is None else jnp.split(x, 2, axis)[half] for x, axis in pairs]
        if half and one.combine is Combine.IN_TURN:
            own[0] = halves[0][0]
        halves.append(bind(equation, own))
    return [
        COMBINED[one.combine](*pair) if axis is None else jnp.concatenate(pair, axis)
        for axis, *pair in zip(one.results, *halves, strict=True)
    ]


def is_even(equation, one):
    axes = zip((*equation.invars, *equation.outvars), one.operands + one.results, strict=True)
    return all(axis is None or atom.aval.shape[axis] % 2 == 0 for atom, axis in axes)


def assert_axes_hold(closed, *inputs):
    """Run every equation whole, and in halves along each of its axes that has an even length."""
    found = {}

    def rule(equation, operands):
        if kind_of(equation) is Kind.CALL:
            return evaluate(bodies(equation)[0], operands, rule)
        whole = bind(equation, operands)
        for one in (one for one in axis_maps(equation) if is_even(equation, one)):
            shapes = [atom.aval.str_short() for atom in equation.invars]
            label = f"{equation.primitive} of {shapes} in {one} by {equation.params}"
            if label not in found:
                found[label] = whole, in_halves(equation, operands, one)
        return whole

    def as_numbers(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    def run(*inputs):
        evaluate(closed, inputs, rule)
        return jax.tree.map(as_numbers, found)

    compared = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(*inputs)
    assert compared
    for label, both in compared.items():
        for whole, joined in zip(*both, strict=True):
            assert whole.shape == joined.shape, label
            assert np.allclose(whole * 1.0, joined * 1.0, rtol=1e-5, atol=1e-6), label


@pytest.mark.parametrize("example", EXAMPLES)
def test_running_on_pieces_of_a_mapped_axis_gives_the_whole_result(example):
    assert_axes_hold(*traced(example))


def test_every_primitive_with_an_axis_rule_has_an_example():
    every = (one for example in EXAMPLES for one in equations(traced(example)[0].jaxpr))
    shown = {x.primitive.name for x in every if any(is_even(x, one) for one in axis_maps(x))}
    in_this_jax = {one.name for one in gc.get_objects() if issubclass(type(one), Primitive)}
    # These two are what the kernels' wrappers run.
    shown |= {"dot_product_attention_fwd", "dot_product_attention_bwd"}
    assert {name for name in in_this_jax & set(TABLE) if TABLE[name].axes} == shown


def test_a_matmul_maps_its_batch_rows_and_columns_and_sums_its_depth():
    (matmul,) = jax.make_jaxpr(jax.vmap(jnp.dot))(np.ones((2, 3, 4)), np.ones((2, 4, 5))).eqns
    assert axis_maps(matmul) == [
        AxisMap((0, 0), (0,)),
        AxisMap((1, None), (1,)),
        AxisMap((None, 2), (2,)),
        AxisMap((2, 1), (None,), Combine.SUM),
    ]


def test_every_primitive_that_jax_exports_has_a_row():
    exported = {one.name for one in vars(primitives).values() if isinstance(one, Primitive)}
    assert exported - set(TABLE) == set()


def test_a_primitive_without_a_row_is_opaque():
    unknown = Primitive("reduce_somehow")
    unknown.def_abstract_eval(lambda x: x)
    (equation,) = jax.make_jaxpr(unknown.bind)(np.ones(4)).eqns
    assert traits_of(equation).kind is Kind.OPAQUE and not axis_maps(equation)
    with pytest.raises(Uncountable, match="reduce_somehow"):
        equation_flops(equation)

import jax
import jax.numpy as jnp
import pytest

from rematlab import Context, Unsupported, make_workload
from tests.helpers import TINY


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("dummy", 396_288),
        ("vanilla", 3_159_552),
        ("vit_t", 5_338_752),
        ("vit_s", 21_294_336),
        ("vit_b", 85_056_000),
        ("vit_l", 302_311_424),
        ("vit_h", 629_680_640),
        ("mlp", 4 * 3 * 256**2 + 256**2 + 256),
        ("matmul_chain", 500**2),
    ],
)
def test_parameter_counts_and_axes(name, count):
    workload = make_workload(name)
    params = jax.eval_shape(workload.init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    ranks = jax.tree.map(lambda leaf, axes: leaf.ndim == len(axes), params, workload.param_axes)
    assert jax.tree.all(ranks)


def test_no_position_depends_on_a_later_one():
    workload = make_workload(TINY, seq_len=9)
    params = jax.tree.map(lambda x: x[0], workload.init(jax.random.key(0))["stacks"][0])
    x = jax.random.normal(jax.random.key(1), (1, 9, 16))
    at_4 = jax.jit(
        jax.grad(lambda x: workload.stacks[0].block(params, x, None, Context())[0, 4].sum())
    )
    assert jnp.abs(at_4(x)[0]).sum(-1).astype(bool).tolist() == [True] * 5 + [False] * 4


def test_a_chain_that_would_overflow_is_refused():
    with pytest.raises(Unsupported, match="too large for this dtype"):
        make_workload("matmul_chain", dtype="float16")

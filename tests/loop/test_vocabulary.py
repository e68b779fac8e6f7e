import jax
import jax.numpy as jnp
import optax
import pytest

from rematlab import InputError
from rematlab.cells.workload_step import WorkloadStep
from rematlab.loop.feed import Feed
from rematlab.loop.vocabulary import check_vocabulary
from rematlab.spec.config import Source, load_config
from tests.helpers import ROOT
from tests.loop.formats import load

IDS = jax.ShapeDtypeStruct((2, 6), jnp.int32)


def logits(table):
    return jnp.ones((*IDS.shape, 3)) @ table.T


def check(use, key, largest):
    step = jax.jit(jax.value_and_grad(lambda table, batch: use(table, batch[key]).sum()))
    batch = {"targets": IDS, "tokens": IDS, "weights": IDS}
    check_vocabulary(step.trace(jnp.ones((40, 3)), batch).jaxpr.jaxpr, batch, largest)


USES = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, 0, mode="clip"),
    "vmap": lambda table, ids: jax.vmap(jax.vmap(lambda one: table[one]))(ids),
    "one_hot": lambda table, ids: jax.nn.one_hot(ids, len(table)) @ table,
    "optax": lambda t, ids: optax.softmax_cross_entropy_with_integer_labels(logits(t), ids),
    "rows": lambda table, ids: logits(table).reshape(12, -1)[jnp.arange(12), ids.ravel()],
    "shifted": lambda table, ids: table[jnp.concatenate([ids[:, :1] * 0, ids[:, :-1]], 1)],
    "masked": lambda table, ids: table[jnp.where(ids == -100, 0, ids)],
    "scan": lambda table, ids: jax.lax.map(jax.checkpoint(lambda row: table[row]), ids),
    "divided": lambda t, ids: jnp.where((ids < 10)[..., None], t[:10][ids], t[10:][ids - 10]),
    "positions": lambda table, ids: table[ids] + table[:7][jnp.cumsum(ids.astype(bool), 1)],
}


@pytest.mark.parametrize("key", ["tokens", "targets"])
@pytest.mark.parametrize("name", USES)
def test_the_last_id_of_a_table_passes_and_the_next_is_refused(name, key):
    check(USES[name], key, 39)
    with pytest.raises(InputError, match=f"id 40, .* `{key}` has 40 entries. Raise it to 41"):
        check(USES[name], key, 40)


@pytest.mark.parametrize("fold", [lambda ids: ids % 40, lambda ids: jnp.where(ids < 40, ids, 0)])
def test_ids_that_the_model_folds_have_no_limit(fold):
    check(lambda table, ids: table[fold(ids)], "tokens", 1000)


def test_a_dtype_that_would_wrap_an_id_is_refused():
    batch = {"tokens": jax.ShapeDtypeStruct((2, 6), jnp.uint8)}
    with pytest.raises(InputError, match="cannot hold as uint8"):
        check_vocabulary(jax.make_jaxpr(lambda batch: 0)(batch).jaxpr, batch, 256)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("jax", {"devices": 2, "sharding": "shard_map"}),
        ("linen", {}),
        ("nnx", {"devices": 2, "sharding": "fsdp"}),
        ("equinox", {"policies": {"name": "parts", "microbatches": 2, "loss_chunks": 2}}),
    ],
)
def test_the_examples_take_bytes_and_no_id_beyond_their_tables(tmp_path, name, settings):
    (tmp_path / "a.txt").write_text("some text")
    values = {"models": f"in_{name}.py", "policies": "full", "seq_len": 4} | settings
    program = WorkloadStep(load_config([Source("test", values, ROOT / "examples/models")]).cells[0])
    data = load(tmp_path, "a.txt", seq_len=4)
    assert data.largest_id == 256
    Feed(program, data, 0)
    data.largest_id = 320
    with pytest.raises(InputError, match=r"has the token id 320, .* has 320 entries"):
        Feed(program, data, 0)

import json
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rematlab
from rematlab.loop import checkpoints, checksums
from tests.folders import V1, contents, put, released

NOTES = {"identity": {}, "seconds": 1.5}
# Random bits do not compress, so that most of a file is the values themselves.
WEIGHTS = np.random.default_rng(0).normal(size=(64, 32)).astype("float32")


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def shapes(dtype="float32"):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return {"w": jax.ShapeDtypeStruct(WEIGHTS.shape, dtype, sharding=sharding)}


@pytest.fixture
def saved(tmp_path):
    split = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
    path = checkpoints.path_of(tmp_path, 1)
    checkpoints.save(path, {"w": jax.device_put(WEIGHTS, split), "other": jnp.ones(3)}, NOTES)
    return path


def test_a_whole_checkpoint_restores_in_another_sharding_and_dtype(saved):
    restored = checkpoints.restore(saved, shapes("bfloat16"))["w"]
    np.testing.assert_array_equal(restored, WEIGHTS.astype(jnp.bfloat16))
    assert checkpoints.read_notes(saved)["version"] == 2


def test_a_flipped_bit_in_any_file_or_a_lost_file_is_refused(saved):
    rng, paths = random.Random(0), sorted(path for path in saved.rglob("*") if path.is_file())
    assert len(paths) > 5
    for path in paths:
        whole = path.read_bytes()
        for bit in [*rng.sample(range(8 * len(whole)), 4), None]:
            path.unlink() if bit is None else flip(path, bit)
            with pytest.raises(rematlab.InputError, match=r"damaged|unreadable"):
                checkpoints.restore(saved, shapes())
            path.write_bytes(whole)


def test_a_version_that_was_flipped_to_an_earlier_one_does_not_skip_the_check(saved):
    notes = saved / "_CHECKPOINT_METADATA"
    notes.write_text(notes.read_text().replace('"version": 2', '"version": 1'))
    with pytest.raises(rematlab.InputError, match="damaged"):
        checkpoints.read_notes(saved)


def damage(checkpoint):
    """Flip a bit amid the arrays. Returns what the refusal must say."""
    largest = max(checkpoint.rglob("d/*"), key=lambda path: path.stat().st_size)
    flip(largest, 4 * largest.stat().st_size)
    return f"{checkpoint.name}: damaged: .*{largest.name}"


def test_resuming_and_init_refuse_a_flipped_bit(tmp_path):
    config = {"model": {"name": "mlp", "width": 8, "layers": 1}, "data": "synthetic", "steps": 1}
    rematlab.fit(config, tmp_path / "run")
    message = damage(checkpoints.path_of(tmp_path / "run", 1))
    with pytest.raises(rematlab.InputError, match=message):
        rematlab.fit(config | {"steps": 2}, tmp_path / "run")
    with pytest.raises(rematlab.InputError, match=message):
        rematlab.fit(config | {"init": str(tmp_path / "run")}, tmp_path / "new")


def test_generate_refuses_a_flipped_bit(tmp_path):
    checkpoint = checkpoints.find(released("lm", tmp_path))
    checksums.write(checkpoint)
    with pytest.raises(rematlab.InputError, match=damage(checkpoint)):
        rematlab.generate(tmp_path / "lm", "keep")


def test_pruning_deletes_our_checkpoints_and_leftovers_and_nothing_else(saved, tmp_path):
    folder, old = saved.parent, V1 / "plain/checkpoints/step-00000003"
    ours = ["2", "3.deleted", "4.orbax-checkpoint-tmp", "5.rematlab-tmp.orbax-checkpoint-tmp"]
    for name in (*ours, "6", "7", "2.best"):
        shutil.copytree(old, folder / f"step-0000000{name}")
    shutil.copytree(saved, folder / "step-00000008")
    put(folder, "step-00000006/model.safetensors", "step-00000008/d/notes.txt", "step-00000009")
    (folder / "step-00000007/_CHECKPOINT_METADATA").write_text(json.dumps({"custom_metadata": {}}))
    (folder / "step-00000010").symlink_to(folder / "step-00000002.best")
    gone = tuple(f"step-0000000{name}/" for name in ("1", *ours))
    kept = {name: data for name, data in contents(folder).items() if not name.startswith(gone)}
    checkpoints.prune(tmp_path, keep=())
    assert contents(folder) == kept
    assert checkpoints.find(folder / "step-00000002.best").name == "step-00000002.best"

import jax
import pytest

import rematlab
from benchmarks.splits import modules_of
from tests.examples import check_example, numbers
from tests.helpers import distance

SMALL_TRANSFORMER = {"LAYERS": 3, "WIDTH": 16, "VOCAB": 16, "LENGTH": 32}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param("nnx_transformer", SMALL_TRANSFORMER, marks=pytest.mark.slow),
        pytest.param("scanned_fsdp", SMALL_TRANSFORMER, marks=pytest.mark.slow),
        ("unet", {"WIDTHS": (8, 8), "IMAGE": 16}),
        ("recurrent", {"STEPS": 100, "WIDTH": 16}),
    ],
)
def test_a_small_version_differs_in_two_lines_and_trains_as_the_plain_one(name, sizes):
    assert check_example(name, 0.75, **sizes) < 1e-4


LONG = {"LAYERS": 2, "WIDTH": 16, "HEADS": 2, "VOCAB": 64}
SMALL = {
    "long_sequence": (LONG, 128),
    "long_scanned": (LONG, 128),
    "conv_net": ({"WIDTHS": (4, 4), "IMAGE": 8}, 64),
    "contrastive": ({"PATCHES": 8, "WIDTHS": (4, 32, 4)}, 64),
    "laplacian": ({"WIDTHS": (2, 8, 8, 1)}, 256),
    "clipping": ({"WIDTHS": (16, 16, 4)}, 64),
    "graph_net": ({"LAYERS": 2, "WIDTH": 8}, 1024),
    "all_pairs": ({"DIMENSIONS": 4}, 256),
}
QUICK = ("all_pairs", "clipping")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.acceptance) for n in SMALL]
)
def test_a_split_example_and_its_rewrite_take_the_plain_step(name, monkeypatch):
    (sizes, batch), (example, rewrite) = SMALL[name], modules_of(name)
    for module in {example, *(modules_of("long_sequence")[:1] if sizes is LONG else ())}:
        for key in sizes.keys() & vars(module).keys():
            monkeypatch.setattr(module, key, sizes[key])
    monkeypatch.setattr("rematlab.search.loop.can_race", lambda *_: False)
    args = example.make_args(jax.random.key(0), batch)
    plain = rematlab.jit(example.train_step, plan="none")
    expected = plain(*args)
    fixed_bytes = 2 * sum(x.nbytes for x in numbers(args))
    ours = rematlab.jit(example.train_step, budget=(plain.planned.peak_bytes + fixed_bytes) // 3)
    # The state holds the moments, and so the gradients. Adam's first update is only their sign.
    assert distance(numbers(ours(*args)), numbers(expected)) < 1e-3
    assert ours.planned.plan.splits
    # The rewrite of conv_net draws other dropout masks.
    loss = jax.jit(rewrite.train_step)(*args)[1]
    assert float(loss) == pytest.approx(
        float(expected[1]), rel=0.01 if name == "conv_net" else 1e-4
    )

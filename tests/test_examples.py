import pytest

from tests.examples import check_example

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

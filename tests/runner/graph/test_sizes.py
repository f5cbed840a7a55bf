import itertools
import operator

import pytest
import torch

from runner.graph import edit
from runner.graph.nodes import shape
from runner.graph.passes.decompose import decompose
from runner.graph.sizes import at
from tests.support import Lambda


@pytest.fixture(scope="module")
def image():
    """Returns a graph's input of dynamic height and width, which are 5 and 7 in the example."""
    sides = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(Lambda(lambda _, x: -x), (torch.ones(5, 7),), dynamic_shapes=[(sides,)])
    return decompose(exported, is_training=False).graph.find_nodes(op="placeholder")[0]


@pytest.mark.parametrize("function", [operator.mod, operator.floordiv])
@pytest.mark.parametrize(
    "pixels",
    [
        lambda h, w: (2 * (h // 2) + 2) * (2 * (w // 2) + 2),
        lambda h, w: (4 * h + 8) * (2 * w + 2) * 3,
        lambda h, w: (2 * h + 2) * (2 * h + 2) + 6 * w,
        lambda h, w: (2 * h + 2) * (2 * w + 4) // 3 * 4,
    ],
)
def test_formulas_agree_with_integers(pixels, function, image):
    h, w = shape(image)
    for divisor in (2, 3, 4, 6, 10, 12, 14, 16):
        formula = function(pixels(h, w), divisor)
        for sizes in itertools.product(range(1, 7), repeat=2):
            assert at(dict(zip((h.text, w.text), sizes, strict=True)), formula) == function(pixels(*sizes), divisor)


def test_a_remainder_that_is_always_zero_is_a_number(image):
    h, w = shape(image)
    assert (2 * h + 2) * (8 * w + 8) % 16 == 0


def test_a_reshape_keeps_an_axis_that_is_1_only_in_the_example(image):
    blocks = (shape(image)[0] + 63) // 64
    with image.graph.inserting_before(image.graph.output_node()):
        x = edit.emit_beside(image, torch.ops.aten.full.default, [2, blocks, 3], 0.0)
        assert shape(edit.reshape(x, (2 * blocks, 3))) == (2 * blocks, 3)

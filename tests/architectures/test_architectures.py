import pytest
import torch

import runner
from runner.frontend.tracing import flatten_result
from tests.architectures.catalogue import ARCHITECTURES
from tests.support import thorough

USUAL = ("gpt2", "resnet", "vit")


@pytest.mark.parametrize("name", [*USUAL, *thorough(*(name for name in ARCHITECTURES if name not in USUAL))])
def test_it_agrees_with_eager_on_inputs_other_than_the_example(name):
    architecture = ARCHITECTURES[name]
    model = architecture.build()
    compiled = runner.compile(model, *architecture.call(seed=0))
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)

    args, kwargs = architecture.call(seed=1)
    expected = model(*args, **kwargs)
    actual = compiled(*args, **kwargs)
    assert type(actual) is type(expected)
    ours, theirs = (flatten_result(result, {})[1] for result in (actual, expected))
    assert list(ours) == list(theirs)
    for output, wanted in theirs.items():
        assert wanted.std() > 0.02, f"{output} is too flat to show a fault"
        torch.testing.assert_close(ours[output], wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())

import pytest
import torch

import runner
from runner.frontend.tracing import flatten_result
from tests.architectures.catalogue import ARCHITECTURES
from tests.support import thorough


@pytest.mark.parametrize(
    "name", ["llama", *thorough("swin", "transformer-encoder", "gpt2", "t5", "wav2vec2", "resnet", "clip")]
)
def test_one_build_on_our_kernels_serves_other_batches_and_lengths(name):
    architecture = ARCHITECTURES[name]
    model = architecture.build()
    compiled = runner.compile(model, *architecture.call(batch=1), dynamic=True)
    assert compiled.recipe.name == "fused"
    args, kwargs = architecture.call(batch=3, length=23, seed=1)
    ours, theirs = (flatten_result(run(*args, **kwargs), {})[1] for run in (compiled, model))
    for output, wanted in theirs.items():
        torch.testing.assert_close(ours[output], wanted, rtol=0, atol=1e-4 * float(wanted.detach().abs().max()))

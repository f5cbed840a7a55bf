"""Compares the distribution that tokens are drawn from with that of transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from runner.errors import ModelError
from runner.runtime.generation.sampling import Sampler
from runner.runtime.generation.settings import GenerationSettings

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
DRAWS = 4000


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.5},
        {"top_k": 4},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 0.6, "top_k": 9, "top_p": 0.9},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_in_transformers(options):
    logits = scores = torch.randn(1, 20)
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    expected, sampler = (
        scores.softmax(-1)[0].numpy(),
        Sampler(GenerationSettings(do_sample=True, seed=0, **options), 1, 9),
    )
    tokens = [sampler(logits[0].numpy().copy(), np.zeros(1, int), 0) for _ in range(DRAWS)]
    shares = np.bincount(tokens, minlength=20) / DRAWS
    assert ((shares > 0) == (expected > 0)).all()
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected / DRAWS)).all()


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        Sampler(GenerationSettings(), 1, 9)(np.array([1, np.nan, 2], "float32"), np.zeros(1, int), 0)

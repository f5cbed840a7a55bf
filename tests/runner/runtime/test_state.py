"""Tests models that change their buffers, which a compiled model keeps as state."""

import concurrent.futures
import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import runner
from tests import decoders
from tests.support import Lambda, assert_close


class Recurrent(nn.Module):
    """Changes its buffers in each of the ways that PyTorch allows."""

    def __init__(self):
        super().__init__()
        self.layer, self.history = nn.Linear(4, 4), torch.zeros(3, 4)
        for name, tensor in {"rows": torch.zeros(50, 4), "step": torch.zeros(1).long(), "last": torch.ones(4)}.items():
            self.register_buffer(name, tensor)
        self.eval()

    def forward(self, x):
        self.rows[self.step] = self.layer(x)
        self.history[1] = x
        before, self.last = self.last, x
        self.step += 1
        return self.rows[:5].sum(0) * before, self.history, before


def test_buffers_carry_over_from_call_to_call(tmp_path):
    model = Recurrent()
    fast = runner.compile(model, torch.randn(4))
    assert model.step.item() == 0 and not model.history.any() and fast.recipe.name == "fused"
    assert "state.rows" in fast.signature.in_place
    fast.save(tmp_path / "bundle")
    inputs, reused = torch.randn(4, 4), torch.empty(4)
    with torch.no_grad():
        expected = [copy.deepcopy(model(x)) for x in inputs]
    for own in (fast, runner.load(tmp_path / "bundle")):
        torch.testing.assert_close([own(reused.copy_(x)) for x in inputs], expected)
        np.testing.assert_allclose(own.state["rows"], model.rows, atol=1e-6)
    twin = copy.deepcopy(fast)
    fast.reset()
    torch.testing.assert_close(fast(inputs[0]), expected[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        [*pool.map(twin, [inputs[0]] * 46)]
    assert (fast.state["step"].item(), twin.state["step"].item()) == (1, 50)
    with pytest.raises(runner.RunnerError, match="holds the index 50"):
        twin(inputs[0])


def test_a_benchmark_leaves_the_originals_buffers_alone():
    model = Lambda(lambda m, x: x + m.calls.add_(1))
    model.register_buffer("calls", torch.zeros(()))
    result = runner.benchmark(model, torch.ones(3), num_iterations=3)
    assert [engine.correct for engine in result.engines] == [True, True] and model.calls == 0


@pytest.mark.thorough
def test_a_static_cache_of_transformers():
    model = decoders.make("llama")
    cache = transformers.StaticCache(model.config, max_cache_len=20)
    cache.early_initialization(1, 2, 12, torch.float32, "cpu")
    ids = decoders.prompts(6)["input_ids"]
    fast = runner.compile(Lambda(lambda m, token: m.model(token, cache=cache).logits, model=model), ids[:, :1])
    assert len(fast.signature.in_place) == 4 and cache.get_seq_length() == 0
    assert_close(torch.cat([fast(token) for token in ids.split(1, 1)], 1), model(ids).logits.detach())
    with pytest.raises(runner.RunnerError, match="wrap it in a module that holds a StaticCache"):
        runner.compile(model, ids, {"cache": cache})

"""Tests torch.compile on a `forward` inside transformers' `generate`, whose cache grows with each token."""

import pytest
import torch
import transformers

from runner.builder import pipeline

pytestmark = pytest.mark.thorough

SIZES = {"vocab_size": 60, "pad_token_id": 0, "eos_token_id": 1}


def t5():
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, **SIZES)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def llama():
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **shape, **SIZES))


@pytest.mark.parametrize("make", [t5, llama])
def test_one_dynamic_build_serves_every_later_token(make, monkeypatch):
    builds, new_build = [], pipeline._Build
    monkeypatch.setattr(pipeline, "_Build", lambda job: builds.append(job) or new_build(job))
    model, ids = make().eval(), torch.randint(2, 60, (1, 7))
    settings = {"min_new_tokens": 9, "max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="tankrun")
    torch.testing.assert_close(model.generate(ids, **settings).logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert len(builds) <= 3

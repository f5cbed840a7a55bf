"""Tests `runner.as_module`."""

import copy

import pytest
import torch
import transformers

import runner
from tests.support import assert_close
from tests.text_models import SENTENCES, saved


def test_a_compiled_model_stands_in_for_its_original():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        saved("bert", "BertForSequenceClassification")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    compiled, expected = runner.compile(model, kwargs=batch, dynamic=True), model(**batch).logits
    module = runner.as_module(compiled, model)
    assert module.config is model.config and (module.device, module.dtype) == (model.device, model.dtype)
    assert module.to("cpu").train() is module and not model.training and not hasattr(module, "generate")
    assert_close(
        module(**batch, return_dict=True, use_cache=False, output_attentions=None, labels=None).logits, expected
    )
    (logits,) = copy.deepcopy(module)(**batch, return_dict=False)
    assert_close(logits, expected)
    for keyword in ({"output_hidden_states": True}, {"labels": torch.zeros(6).long()}):
        with pytest.raises(runner.RunnerError, match=f"compiled without `{next(iter(keyword))}`"):
            module(**batch, **keyword)
    with pytest.raises(runner.RunnerError, match="cannot load weights"):
        module.load_state_dict(model.state_dict())

    results = transformers.pipeline("text-classification", module, tokenizer=tokenizer, device="cpu")(SENTENCES)
    assert_close(torch.tensor([item["score"] for item in results]), expected.softmax(1).amax(1))

    compiled.save("bundle")
    parent = torch.nn.ModuleDict({"encoder": runner.as_module(runner.load("bundle"))}).eval()
    assert_close(parent.encoder(**batch, return_dict=True).logits, expected)
    assert parent.encoder.device == model.device and not parent.state_dict()
    with pytest.raises(runner.RunnerError, match="takes a compiled model"):
        runner.as_module(model)

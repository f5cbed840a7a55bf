"""Compares `generate` with transformers' own."""

import concurrent.futures
import json

import numpy as np
import pytest
import torch
import transformers

import runner
from runner.api.generation.model import why_transformers
from runner.core.interface import tensorfile
from runner.graph.ops import cache as cache_ops
from runner.runtime.generation import decoder
from tests import decoders
from tests.decoders import prompts
from tests.support import assert_close, python, thorough


def assert_same(model, fast, inputs, **options):
    assert fast.generate(**inputs, **options).tolist() == model.generate(**inputs, **options).tolist()


@pytest.mark.parametrize("kind", ["llama", "mistral", "t5", *thorough("gemma2", "qwen3", "phi3", "gpt2", "bart")])
def test_greedy_tokens_equal_transformers_at_any_length_and_batch_size(kind, built):
    model, fast, _ = built(kind)
    for lengths in [(1,), (7,), (23, 1, 12), (2,) * 7]:
        assert_same(model, fast, prompts(*lengths), max_new_tokens=25, min_new_tokens=20)
    assert_same(model, fast, prompts(6, 4), max_new_tokens=9, num_beams=3, num_return_sequences=2)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prompt_of_several_chunks_and_a_cache_that_grows(kind, built):
    model, fast, _ = built(kind)
    assert_same(model, fast, prompts(decoder._CHUNK + 1, 40), max_new_tokens=3)
    count = decoder._HEADROOM + 10
    assert_same(model, fast, prompts(3), max_new_tokens=count, min_new_tokens=count)
    ids = prompts(decoder._CHUNK + 70)["input_ids"]
    assert_close(fast(ids).logits, model(ids).logits.detach())


def test_a_call_gives_every_positions_logits(built):
    model, fast, _ = built("t5")
    inputs = prompts(9, 9) | {"decoder_input_ids": prompts(5, 5)["input_ids"]}
    inputs["attention_mask"][1, 4:] = 0
    assert_close(fast(**inputs).logits, model(**inputs).logits.detach())


def test_options_mean_what_they_do_in_transformers(built):
    model, fast, _ = built("llama")
    inputs = prompts(8, 3)
    usual = model.generate(**inputs, max_new_tokens=12)[:, 8:]
    for options in [
        {"max_length": 15},
        {"max_new_tokens": 30, "repetition_penalty": 1.7},
        {"max_new_tokens": 30, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "eos_token_id": [int(usual[0, 2]), int(usual[1, 6])]},
        {"max_new_tokens": 12, "eos_token_id": int(usual[0, 2]), "min_new_tokens": 5},
        {"max_new_tokens": 12, "eos_token_id": int(usual[0, 2]), "min_length": 12},
        {"max_new_tokens": 6, "suppress_tokens": usual[0, :3].tolist(), "forced_eos_token_id": 7},
        {"max_new_tokens": 6, "begin_suppress_tokens": usual[:, 0].tolist()},
        {"max_new_tokens": 6, "do_sample": True, "top_k": 1},
    ]:
        assert why_transformers(fast._loaded, inputs, options) is None
        assert_same(model, fast, inputs, **options)
    with pytest.warns(UserWarning, match="max_length"):
        assert_same(model, fast, {"input_ids": inputs["input_ids"]})


def test_transformers_own_search_runs_over_the_steps(built):
    model, fast, _ = built("llama")
    inputs, processor = prompts(8), transformers.SequenceBiasLogitsProcessor([[[9], 4.0]])
    assert_same(model, fast, inputs, max_new_tokens=9, logits_processor=[processor])
    assert_same(model, fast, inputs, max_new_tokens=30, prompt_lookup_num_tokens=3)
    tokenizer = decoders.tokenizer()
    stop = tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -2:])
    assert_same(model, fast, inputs, max_new_tokens=9, stop_strings=[stop], tokenizer=tokenizer)
    assert fast.config.vocab_size == decoders.VOCABULARY and torch.device(fast.device) == model.device
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (own.generate(**inputs, **options) for own in (fast, model))
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    longer = torch.cat([ours.sequences, inputs["input_ids"]], 1)
    turn = {"input_ids": longer, "attention_mask": torch.ones_like(longer), "max_new_tokens": 5}
    assert torch.equal(fast.generate(**turn, cache=ours.cache), model.generate(**turn))


def test_sampling_is_repeatable_and_streams(built):
    _, fast, _ = built("llama")
    inputs, options = prompts(5), {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": True, "temperature": 2.0}
    first, again, other = (fast.generate(**inputs, **options, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other
    seeded = [(torch.manual_seed(seed), fast.generate(**inputs, **options).tolist())[1] for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert len({*map(tuple, fast.generate(**inputs, **options, num_return_sequences=3).tolist())}) == 3
    streamer = transformers.TextIteratorStreamer(tokenizer := decoders.tokenizer(), timeout=5)
    assert fast.generate(**inputs, **options, seed=1, streamer=streamer).tolist() == first
    assert "".join(streamer) == tokenizer.decode(first[0])


def test_threads_generate_at_once(built):
    model, fast, _ = built("llama")
    calls = [prompts(length) | {"max_new_tokens": 40} for length in range(3, 11)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda call: fast.generate(**call).tolist(), calls)]
    assert results == [model.generate(**call).tolist() for call in calls]


def test_a_bundle_generates_without_torch_or_transformers(built):
    model, _, path = built("t5")
    ids = prompts(6)["input_ids"]
    code = """
        import json, sys, numpy, runner
        ids = runner.load(sys.argv[1]).generate(numpy.array(json.loads(sys.argv[2]), "int32"), max_new_tokens=8)
        assert isinstance(ids, numpy.ndarray) and not {"torch", "transformers"} & sys.modules.keys()
        print(ids.tolist())
    """
    assert json.loads(python(code, path, ids.tolist())) == model.generate(ids, max_new_tokens=8).tolist()


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_functions_share_one_copy_of_the_weights_and_write_the_cache_in_place(kind, built):
    model, fast, path = built(kind)
    stored = sum(array.size for array in tensorfile.load(path / "weights.safetensors").values())
    # The last panel of the vocabulary is padded. A second copy of the embeddings would be three times this.
    assert stored - sum(weight.numel() for weight in model.parameters()) < 1000
    step = fast.signature.functions["decode"]
    assert len(step.in_place) == 4 and [spec.name for spec in step.returned] == ["logits"]


def test_speech_is_prompted_as_in_transformers(built):
    model, fast, _ = built("whisper")
    inputs = {"input_features": torch.randn(3, 8, 100) * 3}
    end = int(model.generate(**inputs, max_new_tokens=9)[0, 4])
    for options in [{}, {"language": "de"}, {"task": "translate"}, {"eos_token_id": end, "pad_token_id": end}]:
        assert why_transformers(fast._loaded, inputs, options) is None
        assert_same(model, fast, inputs, max_new_tokens=9, **options)
    assert_same(model, fast, inputs, max_new_tokens=5, language="french", num_beams=2)
    assert fast.max_length == 48


def test_what_cannot_be_done_is_an_error(built, monkeypatch):
    _, fast, _ = built("llama")
    ids = prompts(5)["input_ids"]
    calls = {
        "would have 1005 tokens.*max_length of 1000": lambda: fast.generate(ids, max_new_tokens=1000),
        "would have 1001 tokens": lambda: fast(ids[:, :1].repeat(1, 1001)),
        "compiled with a max_length": lambda: fast.generate(ids.repeat(1, 200), max_new_tokens=3, num_beams=2),
        "would have 2005 tokens": lambda: fast.generate(ids, max_new_tokens=2000, num_beams=2),
        "`put` and `end`": lambda: fast.generate(ids, streamer=print),
        "holds the index 97": lambda: fast.generate(torch.full_like(ids, 97)),
        "must hold integers": lambda: fast.generate(ids.float()),
        "not be empty": lambda: fast.generate(ids[:, :0]),
        "does not fit": lambda: fast.generate(ids, attention_mask=ids[:, :2]),
        "top_p": lambda: fast.generate(ids, do_sample=True, top_p=1.5),
        "temperature above 0": lambda: fast.generate(ids, do_sample=True, temperature=0),
        "max_new_token": lambda: fast.generate(ids, max_new_token=3),
        "output_attentions": lambda: fast.generate(ids, max_new_tokens=3, output_attentions=True),
        "cannot use this StaticCache": lambda: fast.generate(ids, max_new_tokens=3, cache_implementation="static"),
        "only to a speech model": lambda: fast.generate(ids, language="en"),
        "without `labels`": lambda: fast(ids, labels=ids),
        "keeps a LinearAttentionLayer": lambda: runner.compile(decoders.make("mamba"), task="generate"),
        "needs a transformers model": lambda: runner.compile(torch.nn.Linear(2, 2), task="generate"),
        "no int4 kernels for vulkan": lambda: runner.compile("gpt2", task="generate", dtype="int4", device="vulkan"),
        "only to generation": lambda: runner.compile("gpt2", max_length=9),
    }
    for message, call in calls.items():
        with pytest.raises(runner.RunnerError, match=message):
            call()
    with pytest.warns(runner.RunnerWarning, match="ends in padding"):
        fast.generate(ids, attention_mask=np.array([[1, 1, 1, 0, 0]]), max_new_tokens=1)
    monkeypatch.setattr("runner.core.toolchain.version", lambda name: None)
    with pytest.raises(runner.RunnerError, match="`num_beams` needs transformers"):
        fast.generate(ids, num_beams=2)


@pytest.mark.thorough
def test_verification_sees_a_cache_that_is_written_in_the_wrong_place(monkeypatch):
    """Plants a fault that shows only once the cache holds earlier tokens."""
    kind = cache_ops.CacheWrite
    monkeypatch.setattr(cache_ops, "CacheWrite", lambda source, shape, start: kind(source, shape, 0))
    result = runner.check(decoders.make("llama", num_hidden_layers=1), task="generate", bisect_timeout=0)
    assert result.verified is False and result.fault.kind == "mismatch"


@pytest.mark.parametrize(
    ("dtype", "most", "share"), [("int4", 0.25, 0.25), pytest.param("int8", 0.005, 0.4, marks=pytest.mark.thorough)]
)
def test_block_formats_report_their_divergence_and_store_a_tied_table_once(dtype, most, share, tmp_path):
    model = decoders.make("llama", hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.1).bfloat16()
    fast, ids = runner.compile(model, task="generate", dtype=dtype), prompts(40, 40)["input_ids"]
    ours, theirs = (own(ids).logits.detach().log_softmax(-1) for own in (fast, model.float()))
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    assert divergence / 2 < fast.verification.kl_divergence < min(most, 2 * divergence)
    fast.save(tmp_path / "bundle")
    size = (tmp_path / "bundle" / "weights.safetensors").stat().st_size
    assert size < share * 4 * sum(weight.numel() for weight in model.parameters())

"""Tests the commands, pipelines and catalogue with a model that generates."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

import runner
from runner.cli.main import main
from tests import decoders
from tests.support import tankrun


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch, request):
    if "streams" not in request.node.name:
        monkeypatch.setattr("runner.api.generation.text._memory_gb_per_s", lambda loaded: None)


def continuation(model, text, **options):
    tokenizer = decoders.tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, **options)[0, ids.shape[1] :], skip_special_tokens=True)


def test_the_command_streams_the_answer_to_a_chat_and_reports_its_speed(capfd):
    folder, model = decoders.saved("writer", num_hidden_layers=1), decoders.make("llama", num_hidden_layers=1)
    words = ["generate", "--ckpt", folder, "--prompt", "hi there", "--max-new-tokens", "12", "--max-length", "30"]
    capfd.readouterr()
    assert main(words) == 0
    out, err = capfd.readouterr()
    assert out == continuation(model, "uhi therea", max_new_tokens=12) + "\n"
    assert all(label in err for label in ("first token", "tokens a second", "memory limit"))
    status, result, err = tankrun(capfd, *words, "--no-chat", "--seed", 7)
    assert "Verifying" not in err
    assert (status, result["cache"], result["prompt_tokens"], result["verified"]) == (0, "hit", 8, True)
    assert result["text"] == continuation(model, "hi there", max_new_tokens=12)
    assert result["first_token_ms"] > 0 and result["memory_limit_tokens_per_s"] > result["tokens_per_s"] > 0
    status, _, err = tankrun(capfd, *words[:4], "x" * 20, *words[5:])
    assert status == 2 and "max_length of 30" in err


def test_sampling_flags_reach_a_bundle(built, capfd):
    model, _, path = built("llama")
    decoders.tokenizer().save_pretrained("words")

    def text(*flags):
        words = ["--ckpt", path, "--tokenizer", "words", "--prompt", "hello", "--max-new-tokens", 20, *flags]
        status, result, err = tankrun(capfd, "generate", *words)
        assert status == 0 and "warning" not in err, err
        return result["text"]

    greedy, hot = continuation(model, "uhelloa", max_new_tokens=20), ("--temperature", 3)
    assert text() == text("--temperature", 0) == text(*hot, "--top-k", 1) == text(*hot, "--top-p", 0.001) == greedy
    assert greedy != text(*hot, "--seed", 1) == text(*hot, "--seed", 1) != text(*hot, "--seed", 2)
    assert text(*hot) != text(*hot)
    penalized = continuation(model, "uhelloa", max_new_tokens=20, repetition_penalty=2.0)
    assert text("--repetition-penalty", 2) == penalized != greedy
    status, _, err = tankrun(capfd, "generate", "--ckpt", path, "--prompt", "hello", "--tokenizer", "nothing/../here")
    assert status == 2 and "--tokenizer" in err


def test_a_sound_file_is_transcribed(built, capfd):
    model, _, path = built("whisper")
    folder, sound = decoders.saved("listener", "whisper"), np.sin(np.arange(12_000) ** 1.3 / 99).astype("float32")
    soundfile.write("sound.wav", np.stack([sound, sound], 1), 16_000, "FLOAT")
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)(
        sound, sampling_rate=16_000, return_tensors="pt"
    )
    words = ["generate", "--ckpt", path, "--tokenizer", folder, "--max-new-tokens", 9]
    for language in ("en", "de"):
        expected = model.generate(**features, max_new_tokens=9, language=language)[0]
        status, result, err = tankrun(capfd, *words, "--audio", "sound.wav", "--language", language)
        assert (status, result.get("text")) == (0, decoders.tokenizer().decode(expected, skip_special_tokens=True)), err
    Path("notes.wav").write_text("This is no sound.")
    for flags, message in {
        ("--audio", "notes.wav"): "Cannot read the sound file 'notes.wav': ValueError: Format not recognised",
        ("--prompt", "hi"): "--audio",
    }.items():
        status, _, err = tankrun(capfd, *words, *flags)
        assert status == 2 and message in err


@pytest.mark.thorough
def test_a_pipeline_generates_what_the_original_does():
    pipeline = transformers.pipeline("text-generation", decoders.saved("writer", num_hidden_layers=1), device="cpu")
    fast, texts = runner.compile(pipeline), ["a cat", "the quick brown fox", "ok"]
    for options in ({"batch_size": 2}, {"num_beams": 2}):
        assert fast(texts, max_new_tokens=9, do_sample=False, **options) == pipeline(
            texts, max_new_tokens=9, do_sample=False, **options
        )
    chat = [{"role": "user", "content": "hello"}]
    ours, theirs = ((torch.manual_seed(1), own(chat, max_new_tokens=9, do_sample=True))[1] for own in (fast, pipeline))
    assert ours == theirs and type(fast) is type(pipeline) and fast.model.builds[0].verification.verified
    with pytest.raises(runner.RunnerError, match="already compiled"):
        runner.compile(fast)


def test_bench_profile_and_the_tank_take_the_task(capfd):
    Path("own.toml").write_text(f'[model.writer]\nsource = "./{decoders.saved("tiny", num_hidden_layers=1)}"\n')
    flags = ["--task", "generate", "--catalogue", "own.toml"]
    status, result, err = tankrun(capfd, "tank", "build", "writer", *flags)
    assert (status, result["verified"]) == (0, True) and result["kl_divergence"] < 1e-9, err
    timing = [*flags, "--num_iterations", 3, "--max-new-tokens", 5]
    status, result, err = tankrun(capfd, "bench", "writer", *timing, "--no-csv")
    assert (status, result["cache"]) == (0, "hit"), err
    assert [(row["name"], row["correct"]) for row in result["engines"]] == [("tankrun", True), ("eager", True)]
    assert all(row["first_token_ms"] > 0 and row["tokens_per_s"] > 0 for row in result["engines"])
    status, result, err = tankrun(capfd, "profile", "writer", *timing)
    assert status == 0 and "decode attention_mask: int64[1, 20]" in result["inputs"], err
    assert sum(row["calls"] for row in result["dispatches"] if "cache_write" in row["name"]) == 2
    assert tankrun(capfd, "tank", "push", "remote")[0] == 0
    pulled = ["--cache-dir", "other"]
    assert tankrun(capfd, "tank", "pull", "remote", "writer", "--trust_remote", *pulled)[0] == 0
    ids = torch.tensor([[5, 6, 7]])
    expected = decoders.make("llama", num_hidden_layers=1).generate(ids, max_new_tokens=5)
    assert torch.equal(runner.load("writer", cache_dir="other").generate(ids, max_new_tokens=5), expected)
    status, _, err = tankrun(capfd, "tune", "writer", *flags)
    assert status == 2 and "cannot be tuned" in err

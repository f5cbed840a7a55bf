"""Times generation beside llama.cpp and CTranslate2, and measures what each weight format costs in accuracy.

    .venv/bin/python scripts/generation.py [smollm2] [llama-1b] [t5] [whisper] --llama-cpp FOLDER

FOLDER has `llama-bench` and `llama-quantize`, built for this processor. Every engine makes 64 new tokens on all cores.
Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import collections
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import ctranslate2
import llama_cpp
import numpy as np
import torch
import transformers

import runner
from runner.core.targets import cpu
from runner.perf.bench import timer
from runner.perf.bench.generation import Stopwatch
from runner.perf.bench.results import OURS, Speedup, Timing
from runner.perf.dispatches import peaks
from runner.perf.report.text import table
from runner.runtime.cores import usable_cores
from runner.runtime.verify.compare import kl_divergence

SMOLLM2, T5, WHISPER = "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small", "openai/whisper-tiny"
PROMPT, NEW = 128, 64
TOPICS = ("objects", "execmodel", "naming", "import", "exceptions", "calls", "assignment", "comparisons")
PROMPT_TARGET, MEMORY_TARGET = 1.3, 0.7
TOKEN_TARGETS = {"float32": 1.0, "int8": 1.2, "int4": 1.2}
INT8_KL_TARGET = 0.005


def prose(name: str) -> torch.Tensor:
    """Returns the first tokens of some topics of Python's language reference, as the named tokenizer splits them."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), [" ".join(topics[x].split()) for x in TOPICS]
    ids: torch.Tensor = tokenizer(texts, truncation=True, max_length=PROMPT, return_tensors="pt").input_ids
    return ids


def llama_1b() -> Any:
    """Returns a model with the sizes of Llama 3.2 1B, and random weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def our_seconds(fast: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Returns the time to the first token, and that of the steps after it. Both include choosing the tokens."""
    (watch := Stopwatch()).start()
    fast.generate(ids.numpy(), max_new_tokens=NEW + 1, min_new_tokens=NEW + 1, do_sample=False, streamer=watch)
    start, _, first, *_, last = watch.runs[0]
    return first - start, last - first


def against_llama_cpp(fast: Any, ids: torch.Tensor, bench: llama_cpp.Bench, dtype: str, repetitions: int) -> bool:
    """Prints the speed of the prompt and of new tokens. The engines take turns with a test of the memory's speed."""
    prompt, short = ("-p", str(PROMPT), "-n", "0"), ("-p", "0", "-d", str(PROMPT), "-n", str(NEW // 4))
    works = (
        (*prompt, *bench.best_settings(prompt, repetitions)),
        (*short[:-1], str(NEW), *bench.best_settings(short, repetitions)),
    )
    ours, theirs = (collections.defaultdict[int, timer.Rounds](list) for _ in range(2))
    shares = []
    our_seconds(fast, ids)
    for _ in range(5):
        gb_per_s = peaks.measure(fast._loaded.settings, "float32").bandwidth_gb_per_s
        assert gb_per_s
        for part, samples in enumerate(zip(*(our_seconds(fast, ids) for _ in range(repetitions)), strict=True)):
            ours[part].append([*samples])
            theirs[part].append(bench.seconds(works[part], repetitions))
        shares.append(NEW * fast._loaded.description.step_bytes / statistics.median(ours[1][-1]) / 1e9 / gb_per_s)
    speedups, share = [Speedup.of(ours[part], theirs[part]) for part in ours], statistics.median(shares)
    rows = [(dtype, OURS, f"llama.cpp {llama_cpp.FORMATS[dtype]}", "speed-up", "its flags")]
    for part, (title, count) in enumerate({"prompt tokens/s": PROMPT, "new tokens/s": NEW}.items()):
        rates = [f"{1000 * count / Timing.of(own[part]).median_ms:.1f}" for own in (ours, theirs)]
        rows.append((title, rates[0], rates[1], str(speedups[part]), " ".join(works[part])))
    print(table(rows), f"Decoding reads the weights at {share:.0%} of the memory's rate.", sep="\n", flush=True)
    return speedups[0].ratio >= PROMPT_TARGET and speedups[1].ratio >= TOKEN_TARGETS[dtype] and share >= MEMORY_TARGET


def divergence(model: Any, fast: Any, ids: torch.Tensor, bench: llama_cpp.Bench, dtype: str) -> bool:
    """Prints the KL divergence from float32, beside that of llama.cpp's weights with no rounding of activations."""
    expected, *others = (x(ids).logits.numpy() for x in (model, fast, llama_cpp.with_weights_of(model, bench.file)))
    ours, theirs = (kl_divergence(expected, logits) for logits in others)
    print(f"The KL divergence is {ours:.2g}, and that of {llama_cpp.FORMATS[dtype]}'s weights is {theirs:.2g}.")
    return ours <= (INT8_KL_TARGET if dtype == "int8" else theirs)


def decoder(model: Any, tools: Path, folder: Path, *, is_trained: bool) -> Iterator[bool]:
    llama_cpp.write(model, file := folder / "model.gguf")
    ids = prose(SMOLLM2)
    for dtype in llama_cpp.FORMATS:
        fast = runner.compile(model, task="generate", dtype=dtype, max_length=2048)
        bench = llama_cpp.Bench.of(tools, file, dtype, usable_cores())
        print()
        yield against_llama_cpp(fast, ids[:1], bench, dtype, repetitions=3 if is_trained else 1)
        if is_trained and dtype != "float32":
            yield divergence(model, fast, ids, bench, dtype)


def translation(fast: Any, folder: str, dtype: str) -> dict[str, Callable[[], Any]]:
    ids, peer = prose(T5)[:1], ctranslate2.Translator(folder, compute_type=dtype, intra_threads=usable_cores())
    words = [transformers.AutoTokenizer.from_pretrained(T5).convert_ids_to_tokens(ids[0])]
    lengths = {"min_decoding_length": NEW, "max_decoding_length": NEW}
    return {
        OURS: lambda: fast.generate(ids.numpy(), max_new_tokens=NEW, min_new_tokens=NEW)[0, 1:],
        "CTranslate2": lambda: peer.translate_batch(words, beam_size=1, **lengths)[0].hypotheses[0],
    }


def transcription(fast: Any, folder: str, dtype: str) -> dict[str, Callable[[], Any]]:
    """The sound is 30 seconds of noise, which takes as long as speech because neither engine may end early."""
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    noise = np.random.default_rng(0).normal(0, 0.1, 30 * 16_000)
    features = processor(noise, sampling_rate=16_000, return_tensors="np").input_features
    peer = ctranslate2.models.Whisper(folder, compute_type=dtype, intra_threads=usable_cores())
    prompt = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]]
    # CTranslate2 makes at most half of max_length new tokens.
    settings = {"beam_size": 1, "max_length": 2 * NEW, "suppress_tokens": [-1, processor.tokenizer.eos_token_id]}
    transcribe = functools.partial(peer.generate, ctranslate2.StorageView.from_array(features), prompt, **settings)
    return {
        OURS: lambda: fast.generate(features, language="en", max_new_tokens=NEW, min_new_tokens=NEW)[0],
        "CTranslate2": lambda: transcribe()[0].sequences_ids[0],
    }


def encoder_decoder(name: str, calls_of: Callable[..., dict[str, Callable[[], Any]]], folder: Path) -> Iterator[bool]:
    converted = ctranslate2.converters.TransformersConverter(name).convert(str(folder / "converted"))
    for dtype in ("float32", "int8"):
        calls = calls_of(runner.compile(name, task="generate", dtype=dtype), converted, dtype)
        counts = {engine: len(call()) for engine, call in calls.items()}
        assert {*counts.values()} == {NEW}, counts
        ours, theirs = timer.time_interleaved(calls, timer.TimingPlan(warmup=1, iterations=9)).values()
        speedup, (our_ms, their_ms) = Speedup.of(ours, theirs), (Timing.of(own).median_ms for own in (ours, theirs))
        print(f"{dtype}: {our_ms:.0f} ms, against CTranslate2's {their_ms:.0f} ms: {speedup}", flush=True)
        yield speedup.ratio >= 1 or speedup.is_even


def run(part: str, tools: Path) -> list[bool]:
    print(f"\n{part}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        if part == "smollm2":
            model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            return [*decoder(model, tools, Path(name), is_trained=True)]
        if part == "llama-1b":
            return [*decoder(llama_1b(), tools, Path(name), is_trained=False)]
        return [*encoder_decoder(*{"t5": (T5, translation), "whisper": (WHISPER, transcription)}[part], Path(name))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["smollm2", "llama-1b", "t5", "whisper"])
    parser.add_argument("--llama-cpp", type=Path, default=Path("llama.cpp/build/bin"), metavar="FOLDER")
    args = parser.parse_args()
    print(f"{cpu.host_name()}, {usable_cores()} cores")
    with torch.no_grad():
        results = [met for part in args.parts for met in run(part, args.llama_cpp)]
    sys.exit(not all(results))

"""Times float32 models on all cores with default settings, each beside the peer that is fastest on it.

    .venv/bin/python scripts/speed.py [headline] [wider] [--only WORD] [--against eager,onnxruntime]

Text has 128 tokens and images 224 pixels. Exits 1 if a group misses its targets, or a model is 1e-4 from eager.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import runner
from runner.perf.report.text import table

MODELS = ("MiniLM-L6", "bert-base-uncased", "resnet-50", "vit-base", "distilgpt2")

_PEERS = "eager,inductor,onnxruntime,openvino"
# These are the sizes of SmolLM-135M.
_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_LLAMA |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_PROMPT, _CACHED = 32, 127

RunBenchmark = Callable[..., runner.Benchmark]


@dataclass(frozen=True)
class Group:
    workloads: Callable[[], Iterator[tuple[str, RunBenchmark]]]
    least_mean: float
    least: float


class OneToken(torch.nn.Module):
    """Runs one step of a decoder, with its key-value cache passed in and out as tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: torch.Tensor, past: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        cache = transformers.DynamicCache(past)
        logits = self.model(token, past_key_values=cache, use_cache=True).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


def headline() -> Iterator[tuple[str, RunBenchmark]]:
    for name in MODELS:
        yield name, functools.partial(runner.benchmark, name)


def wider() -> Iterator[tuple[str, RunBenchmark]]:
    for name in MODELS:
        yield f"{name}, batch 8", functools.partial(runner.benchmark, name, batch_size=8)
    yield "MobileNetV2", mobilenet
    yield "Whisper-tiny encoder", whisper_encoder
    yield f"Llama, {_PROMPT} tokens", functools.partial(llama, is_cached=False)
    yield f"Llama, one token after {_CACHED}", functools.partial(llama, is_cached=True)


def mobilenet(against: Sequence[str]) -> runner.Benchmark:
    """Benchmarks MobileNetV2 with random weights, and batch norms fitted so that no layer's values vanish."""
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config())
    x = torch.randn(8, 3, 224, 224)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([x], model)
    return runner.benchmark(model.eval(), x[:1], against=against)


def whisper_encoder(against: Sequence[str]) -> runner.Benchmark:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    return runner.benchmark(encoder, torch.randn(1, 80, 3000), against=against)


def llama(against: Sequence[str], *, is_cached: bool) -> runner.Benchmark:
    config = transformers.LlamaConfig(**_LLAMA, use_cache=False)
    model = transformers.LlamaForCausalLM(config).eval()
    if not is_cached:
        return runner.benchmark(model, torch.randint(config.vocab_size, (1, _PROMPT)), against=against)
    sizes = (1, config.num_key_value_heads, _CACHED, config.head_dim)
    past = [(torch.randn(sizes), torch.randn(sizes)) for _ in range(config.num_hidden_layers)]
    return runner.benchmark(OneToken(model).eval(), (torch.tensor([[7]]), past), against=against)


GROUPS = {"headline": Group(headline, 1.1, 0.97), "wider": Group(wider, 1.0, 0.9)}


def measure(group: Group, only: str, peers: Sequence[str]) -> bool:
    rows, speedups, is_right = [["model", "error", "tankrun ms", *peers, "over the fastest"]], [], True
    for name, workload in (item for item in group.workloads() if only.lower() in item[0].lower()):
        torch.manual_seed(0)
        result = workload(against=peers)
        ours, *others = result.engines
        best = min((peer.speedup for peer in others if peer.speedup and peer.correct), key=lambda gain: gain.ratio)
        assert ours.timing and ours.relative_error is not None
        cells = (f"{peer.speedup.ratio:.2f}x" if peer.speedup and peer.correct else "failed" for peer in others)
        rows.append([name, f"{ours.relative_error:.1e}", f"{ours.timing.median_ms:.1f}", *cells, str(best)])
        print(*rows[-1], *(f"{peer.name}: {peer.failure}" for peer in others if peer.failure), file=sys.stderr)
        speedups.append(best.ratio)
        is_right &= ours.relative_error < 1e-4
    if not speedups:
        return True
    mean = statistics.geometric_mean(speedups)
    print(f"{result.processor}, {result.threads} threads\n{table(rows)}\ngeometric mean: {mean:.2f}x\n", flush=True)
    return is_right and mean >= group.least_mean and min(speedups) >= group.least


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--only", default="", help="a word in the names of the models to time")
    parser.add_argument("--against", default=_PEERS)
    args = parser.parse_args()
    outcomes = [measure(GROUPS[name], args.only, args.against.split(",")) for name in args.groups]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())

"""Times the lower precisions on the CPU, beside our own float32 and beside the peers at the same precision.

    .venv/bin/python scripts/precisions.py [MODEL...] [--dtypes int8,bfloat16]

The inputs are passages of Python's manual and crops of scikit-image's photographs. Every engine that calibrates does so
on the same 16 of them, and errors are the mean over 8 others. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import skimage
import torch
import transformers

import runner
from runner.api.models import compile_or_load
from runner.core.targets import cpu
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.perf.bench import engines, peers, timer
from runner.perf.bench.results import Speedup
from runner.perf.report.text import table
from runner.runtime.model import unwrap

_TEXT = {
    "BERT-base": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
}
_IMAGES = {"ViT-B/16": "google/vit-base-patch16-224", "ResNet-50": "microsoft/resnet-50"}
_MODELS = ("BERT-base", "MiniLM-L6", "ViT-B/16", "ResNet-50", "MobileNetV2")
_CONVOLUTIONAL = ("ResNet-50", "MobileNetV2")
# Without the instructions, OpenVINO emulates bfloat16 and is many times slower, so it is no peer there.
_HAS_BFLOAT16 = cpu.host_features().get("avx512bf16", False)
_PEERS = {"int8": ("onnxruntime", "openvino"), "bfloat16": ("openvino",) * _HAS_BFLOAT16, "float16": (), "int16": ()}
_CALIBRATION, _HELD_OUT, _TOKENS, _PIXELS = 16, 8, 128, 224


@dataclass(frozen=True)
class Row:
    model: str
    dtype: str
    ms: float
    gain: Speedup
    """This is the speed-up over our own float32."""
    error: float
    peers: dict[str, tuple[Speedup, float]]
    """Each peer has our speed-up over it, and its own error."""

    @property
    def over_best_peer(self) -> float:
        return min(speedup.ratio for speedup, _ in self.peers.values())

    def cells(self) -> list[str]:
        others = (self.peers.get(name) for name in _PEERS["int8"])
        cells = [cell for peer in others for cell in ((str(peer[0]), f"{peer[1]:.1e}") if peer else ("", ""))]
        return [self.model, self.dtype, f"{self.ms:.1f}", str(self.gain), f"{self.error:.1e}", *cells]


class FirstOutput(torch.nn.Module):
    """Returns only the model's logits, or an encoder's hidden states."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def load(name: str, count: int = _CALIBRATION + _HELD_OUT) -> tuple[torch.nn.Module, np.ndarray]:
    """Returns a model and its samples. MobileNetV2 has random weights, with batch norms that fit the samples."""
    if name in _TEXT:
        source, kind = _TEXT[name]
        return FirstOutput(kind.from_pretrained(source, use_cache=False)).eval(), passages(source, count)
    if name in _IMAGES:
        model = transformers.AutoModelForImageClassification.from_pretrained(_IMAGES[name])
    else:
        torch.manual_seed(0)
        model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
        with torch.no_grad():
            torch.optim.swa_utils.update_bn([torch.from_numpy(photographs(count))], model)
    return FirstOutput(model).eval(), photographs(count)


def passages(source: str, count: int) -> np.ndarray:
    """Returns the beginning of each long topic, and then as many of their later parts as it takes."""
    topics, size = [text.split() for text in pydoc_data.topics.topics.values()], 2 * _TOKENS
    starts = range(0, max(map(len, topics)), _TOKENS)
    texts = [" ".join(words[n : n + size]) for n in starts for words in topics if len(words) > n + size]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return np.array(tokenizer([*dict.fromkeys(texts)][:count], truncation=True, max_length=_TOKENS)["input_ids"])


def photographs(count: int) -> np.ndarray:
    names = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "retina")
    images, generator, crops = [getattr(skimage.data, name)() for name in names], np.random.default_rng(0), []
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.shape[:2]) * generator.uniform(0.5, 1))
        top, left = (generator.integers(size - side + 1) for size in image.shape[:2])
        crops.append(skimage.transform.resize(image[top : top + side, left : left + side], (_PIXELS, _PIXELS)))
    normalized = (np.stack(crops) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def measure(name: str, dtypes: list[str], folder: Path) -> list[Row]:
    """Returns a row for each dtype. NNCF always calibrates, but tankrun and ONNX Runtime only for convolutions."""
    model, samples = load(name)
    np.save(file := folder / "calibration.npy", samples[:_CALIBRATION])
    held_out = samples[_CALIBRATION:, None]
    settings: dict[str, Any] = {"inputs": str(file), "batch_size": 1}
    with torch.no_grad():
        expected = [model(torch.from_numpy(sample)).numpy() for sample in held_out]
    baseline, rows = runner.compile(model, **settings), []
    for dtype in dtypes:
        ranges = {"activation_ranges": "calibrated" if name in _CONVOLUTIONAL else "dynamic"} if dtype == "int8" else {}
        built = compile_or_load(model, Arguments(), options_from_keywords({"dtype": dtype, **settings, **ranges}))
        assert built.job
        work = engines.Workload(built.model, built.job.trace_original(), [held_out[0].copy()], built.options, folder)
        calls = {"float32": engines.public_call(unwrap(baseline), work.inputs)}
        calls["ours"] = engines.public_call(built.model, work.inputs)
        outputs = {"ours": [built.model.run([sample])[0] for sample in held_out]}
        for peer in _PEERS[dtype]:
            ready = peers.PEERS[peer](work, engines.SetupMeter())
            assert ready.run
            calls[peer], outputs[peer] = ready.call, [ready.run([sample])[0] for sample in held_out]
        errors = {engine: statistics.mean(map(relative_error, own, expected)) for engine, own in outputs.items()}
        rounds = timer.time_interleaved(calls, timer.TimingPlan(5, 200, budget_s=20))
        gains = {engine: Speedup.of(rounds["ours"], own) for engine, own in rounds.items()}
        others = {peer: (gains[peer], errors[peer]) for peer in _PEERS[dtype]}
        median_ms = 1e3 * np.median(np.hstack(rounds["ours"]))
        rows.append(Row(name, dtype, median_ms, gains["float32"], errors["ours"], others))
        print(*rows[-1].cells(), sep="  ", file=sys.stderr)
    return rows


def misses(rows: list[Row]) -> list[str]:
    features = cpu.host_features()
    has_vnni = features.get("avx512vnni") or features.get("avxvnni")
    missed, int8 = [], [row for row in rows if row.dtype == "int8"]
    if int8 and statistics.geometric_mean(row.over_best_peer for row in int8) < 1.15:
        missed.append("int8 is under 1.15x the best peer in the geometric mean")
    for row in rows:
        is_transformer = row.model not in _CONVOLUTIONAL
        least_gain = {"int8": 2.8 if has_vnni else 1.6, "int16": 1.25}.get(row.dtype, 1) if is_transformer else 1
        least_over_peer = {"int8": 1, "bfloat16": 1.1 * _HAS_BFLOAT16}.get(row.dtype)
        if row.gain.ratio < least_gain and not (least_gain == 1 and row.gain.is_even):
            missed.append(f"{row.model} in {row.dtype} is under {least_gain}x float32")
        if least_over_peer and row.over_best_peer < least_over_peer:
            missed.append(f"{row.model} in {row.dtype} is under {least_over_peer}x the best peer")
        if row.dtype == "int8" and row.error > min(error for _, error in row.peers.values()):
            missed.append(f"{row.model} in int8 has more error than a peer")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=_MODELS, help=", ".join([*_TEXT, *_IMAGES, "MobileNetV2"]))
    parser.add_argument("--dtypes", default="int8,bfloat16")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in args.models for row in measure(name, args.dtypes.split(","), Path(folder))]
    head = ["model", "dtype", "ms", "over float32", "error"]
    head += ["over ONNX Runtime", "its error", "over OpenVINO", "its error"]
    print(f"{cpu.host_name()}\n{table([head, *(row.cells() for row in rows)])}")
    missed = misses(rows)
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

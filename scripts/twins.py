"""Times a dynamic build, an ONNX build and torch.compile beside the static PyTorch build of the same model.

    .venv/bin/python scripts/twins.py

The calls are interleaved, in float32 on all cores. Exits 1 if a dynamic build is over 15% slower, or ONNX over 10%.
"""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from zoo_models import MODELS

import runner
from runner.core.targets import cpu
from runner.frontend.tracing import quiet
from runner.perf.bench import timer
from runner.perf.bench.results import Speedup, Timing
from runner.perf.report.text import table

MINILM, BERT, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased", "microsoft/resnet-50"


@dataclass(frozen=True)
class Twins:
    name: str
    static: Callable[..., Any]
    other: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    limit: float | None


def tokens(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(1000, 20000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)


def dynamic() -> Iterator[Twins]:
    model = transformers.AutoModel.from_pretrained(BERT).eval()
    for_all = runner.compile(model, tokens(2, 16), dynamic=True)
    for shape in ((1, 128), (1, 19), (4, 77)):
        inputs, name = tokens(*shape), f"BERT-base, dynamic, at {shape[0]}x{shape[1]}"
        yield Twins(name, runner.compile(model, inputs), for_all, inputs, 1.15)
    model = transformers.AutoModel.from_pretrained(RESNET).eval()
    sides = ({0: "batch", 2: "height", 3: "width"},)
    for_all = runner.compile(model, (torch.randn(2, 3, 160, 192),), dynamic_shapes=sides)
    for height, width in ((224, 224), (330, 500)):
        inputs, name = (torch.randn(1, 3, height, width),), f"ResNet-50, dynamic sides, at {height}x{width}"
        yield Twins(name, runner.compile(model, inputs), for_all, inputs, 1.15)
    detector = MODELS["ppocr-detector"]
    path, inputs = detector.fetch(), tuple(map(torch.from_numpy, detector.inputs(*detector.sizes[0])))
    for_all = runner.compile(path, inputs, dynamic=True)
    yield Twins("ppocr-detector, dynamic sides, at 640x640", runner.compile(path, inputs), for_all, inputs, 1.15)


def other_sources(folder: Path) -> Iterator[Twins]:
    for name, inputs in ((MINILM, tokens(1, 128)), (RESNET, (torch.randn(1, 3, 224, 224),))):
        model, label = transformers.AutoModel.from_pretrained(name).eval(), name.partition("/")[2]
        static = runner.compile(model, inputs)
        with quiet():
            torch.onnx.export(model, inputs, folder / f"{label}.onnx", verbose=False)
        yield Twins(f"{label}, ONNX", static, runner.compile(folder / f"{label}.onnx", inputs), inputs, 1.1)
        for frozen in (False, True):
            traced = torch.compile(model, backend="tankrun", options={"frozen": frozen})
            yield Twins(f"{label}, torch.compile{', frozen' * frozen}", static, traced, inputs, None)
        if name == MINILM:
            published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
            inputs = (*inputs, torch.zeros_like(inputs[0]))  # noqa: PLW2901
            static = runner.compile(lambda *x, model=model: model(*x).last_hidden_state, inputs)
            yield Twins(f"{label}, Xenova's ONNX file", static, runner.compile(published, inputs), inputs, 1.1)


@torch.no_grad()
def main() -> int:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    rows, is_over = [["", "static ms", "ms", "time over static"]], False
    with tempfile.TemporaryDirectory() as folder:
        for twins in (twins for group in (dynamic(), other_sources(Path(folder))) for twins in group):
            calls = {kind: functools.partial(getattr(twins, kind), *twins.inputs) for kind in ("static", "other")}
            rounds = timer.time_interleaved(calls, timer.TimingPlan(warmup=5, iterations=100, budget_s=30))
            cost = Speedup.of(rounds["static"], rounds["other"])
            rows.append([twins.name, *(f"{Timing.of(own).median_ms:.1f}" for own in rounds.values()), str(cost)])
            is_over |= twins.limit is not None and cost.ratio > twins.limit
    print(f"{cpu.host_name()}\n{table(rows)}")
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())

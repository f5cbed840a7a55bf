"""Supplies real sentences, and the other engines that a text model is compared with, for the benchmark scripts."""

from __future__ import annotations

import copy
import os
import random
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from runner.core.interface.arrays import Array
from runner.perf.bench.peers import import_openvino

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

Encoder = Callable[[dict[str, Array]], Array]
"""An encoder maps a tokenizer's arrays to the last hidden state."""

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def sentences(count: int) -> list[str]:
    """Returns sentences from the prose of Python's language reference, in a random but fixed order."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = {item for text in paragraphs for item in re.split(r"(?<=[a-z)]\.) (?=[A-Z])", text)}
    return random.Random(0).sample(sorted(item for item in found if re.fullmatch(r"[A-Z][^|=+]* .*\.", item)), count)


def onnx_files(folder: Path) -> dict[str, str]:
    """Returns MiniLM as Optimum exports it, and after ONNX Runtime's own optimizer has fused its attention."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.transformers.optimizer import optimize_model

    exported, fused = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), str(folder / "fused.onnx")
    optimize_model(exported, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(fused)
    return {"as exported": exported, "fused": fused}


def onnx_runtime(path: str, threads: int, *, spins: bool = True) -> Encoder:
    """With `spins`, the workers keep spinning between calls, which is the default."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.force_spinning_stop", str(int(not spins)))
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def openvino(path: str, threads: int) -> Encoder:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def with_back_end(model: Any, encoder: Encoder) -> Any:
    """Copies a SentenceTransformer with another engine as its model, as the library's own back ends do."""
    inner = model[0].auto_model
    return copy.deepcopy(model, {id(inner): _BackEnd(encoder, inner.config)})


class _BackEnd(torch.nn.Module):
    def __init__(self, encoder: Encoder, config: Any) -> None:
        super().__init__()
        self.encoder, self.config, self.device = encoder, config, torch.device("cpu")

    def forward(self, **features: Any) -> Mapping[str, torch.Tensor]:
        return {"last_hidden_state": torch.from_numpy(self.encoder({name: features[name].numpy() for name in _INPUTS}))}

"""Writes a Llama model as llama.cpp's files, and times them with its `llama-bench`."""

from __future__ import annotations

import copy
import itertools
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch

FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
# Each of these flags of llama-bench is tried with each of its values, and the fastest combination is timed.
_CHOICES = {"--flash-attn": ("on", "off"), "--load-mode": ("mmap", "none")}


def write(model: Any, path: Path) -> None:
    """Writes the float32 file. It has no tokenizer, since `llama-bench` makes up its tokens."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_weights_of(model: Any, path: Path) -> Any:
    """Returns a copy of the model whose weights are those of a quantized file, and whose arithmetic is float32."""
    stored, rounded = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, copy.deepcopy(model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in rounded.named_parameters():
        tensor = stored[str(names.get_name(name, [".weight"]))]
        weight.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return rounded


@dataclass(frozen=True)
class Bench:
    tools: Path
    """This folder has `llama-bench` and `llama-quantize`."""
    file: Path
    threads: int

    @classmethod
    def of(cls, tools: Path, float32_file: Path, dtype: str, threads: int) -> Bench:
        file = float32_file if dtype == "float32" else float32_file.with_suffix(f".{dtype}.gguf")
        if not file.exists():
            command = [str(tools / "llama-quantize"), str(float32_file), str(file), FORMATS[dtype]]
            subprocess.run(command, check=True, capture_output=True)
        return cls(tools, file, threads)

    def seconds(self, work: tuple[str, ...], repetitions: int) -> list[float]:
        """Returns the time of each repetition of the work, after llama-bench's own warm-up."""
        command = [str(self.tools / "llama-bench"), "-m", str(self.file), "-t", str(self.threads), "-o", "json"]
        output = subprocess.run([*command, "-r", str(repetitions), *work], check=True, capture_output=True)
        return [nanoseconds / 1e9 for nanoseconds in json.loads(output.stdout)[0]["samples_ns"]]

    def best_settings(self, work: tuple[str, ...], repetitions: int) -> tuple[str, ...]:
        combinations = (zip(_CHOICES, values, strict=True) for values in itertools.product(*_CHOICES.values()))
        candidates = [tuple(itertools.chain(*pairs)) for pairs in combinations]
        return min(candidates, key=lambda settings: min(self.seconds((*work, *settings), repetitions)))

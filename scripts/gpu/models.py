"""Builds real architectures from their configurations with seeded weights, so that nothing is downloaded."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from tank import catalogue

# This is SmolLM-135M, with 8 of its 30 layers.
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 49152, "num_hidden_layers": 8}
_LLAMA |= {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}

_TINY = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 3}
_TINY |= {"vocab_size": 64, "image_size": 32}
_TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "image_size": 32}


def build(name: str, *, small: bool) -> Any:
    """Returns the model that `name` has in the catalogue. The name may also be `llama` or `tiny-vit`."""
    name, small = ("vit-base", True) if name == "tiny-vit" else (name, small)
    settings: dict[str, Any] = _LLAMA if name == "llama" else catalogue.read()[name].listing.configuration
    is_resnet = settings["model_type"] == "resnet"
    if small:
        settings = settings | (_TINY_RESNET if is_resnet else _TINY) | {"num_labels": 10}
    # With the default, smaller weights, attention is all but uniform, and a fault in it would hardly show.
    config = transformers.AutoConfig.for_model(**settings, initializer_range=0.04, use_cache=False)
    torch.manual_seed(0)
    model = getattr(transformers, config.architectures[0])(config)
    if is_resnet:
        _condition(model)
    return model.eval()


def example(model: Any, batch: int = 1, length: int | None = None) -> torch.Tensor:
    """Returns random images, or `length` random tokens. The default length is 128, or 16 for a tiny model."""
    config = model.config
    if model.main_input_name == "input_ids":
        length = length or (16 if config.hidden_size == _TINY["hidden_size"] else 128)
        return torch.randint(config.vocab_size, (batch, length))
    side = getattr(config, "image_size", 224)
    return torch.randn(batch, 3, side, side)


@torch.no_grad()
def _condition(resnet: Any) -> None:
    """Makes each residual branch small, and gives the batch norms their statistics, as training would.

    Otherwise every block magnifies the rounding before it, and the bound on the error would be too wide to tell much.
    """
    for stage in resnet.resnet.encoder.stages:
        for block in stage.layers:
            block.layer[-1].normalization.weight.fill_(0.2)
    torch.optim.swa_utils.update_bn([example(resnet, batch=4)], resnet)

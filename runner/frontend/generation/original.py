"""Runs the original model in PyTorch, with transformers' own key-value cache. Verification compares with this."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from runner.core.interface.arrays import Array, to_numpy, to_torch
from runner.runtime.generation.decoder import VERIFIED_STEPS, positions_of


class Original(torch.nn.Module):
    """Hides the ways in which transformers' models differ in what they call their arguments."""

    def __init__(self, model: Any, source_names: Sequence[str] = ()) -> None:
        """`source_names` are the inputs of the model's encoder, if it has one."""
        super().__init__()
        self.model, self.source_names, self.training = model, tuple(source_names), model.training
        self._takes = inspect.signature(model.forward).parameters.keys()
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"

    def encode(self, *inputs: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.model.get_encoder()(**dict(zip(self.source_names, inputs, strict=True)))[0]
        return hidden

    def step(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor | None,
        cache: Any,
        encoded: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, Any]:
        """Returns the logits for the new tokens, and the cache that includes them. With None, a new cache is made."""
        given: dict[str, Any] = {self._cache_name: cache, "use_cache": True, "return_dict": True}
        if encoded is None:
            given |= {"input_ids": ids, "attention_mask": mask}
            given |= {"position_ids": positions} if "position_ids" in self._takes else {}
        else:
            given |= {"decoder_input_ids": ids, "decoder_attention_mask": mask, "encoder_outputs": (encoded,)}
            given |= {} if source_mask is None else {"attention_mask": source_mask}
        result = self.model(**given)
        return result.logits, result.get(self._cache_name)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Computes what `decoder.score` does, from the same inputs."""
        if self.source_names:
            context, ids, mask = self._context(inputs[:-1]), inputs[-1], torch.ones_like(inputs[-1])
        else:
            context, (ids, mask) = {}, inputs
        positions, parts, cache, start = to_torch(positions_of(to_numpy(mask))), list[torch.Tensor](), None, 0
        for stop in range(max(1, ids.shape[1] - VERIFIED_STEPS), ids.shape[1] + 1):
            logits, cache = self.step(ids[:, start:stop], mask[:, :stop], positions[:, start:stop], cache, **context)
            parts, start = [*parts, logits], stop
        return torch.cat(parts, 1).masked_fill(mask[..., None] == 0, 0)

    @torch.no_grad()
    def sample(self, first: Array, length: int, seed: int, source: Sequence[Array] = ()) -> Array:
        """Continues each of the first tokens at random to this length, which gives text that suits the model."""
        ids, generator, cache = to_torch(first.copy()), torch.Generator().manual_seed(seed), None
        context = self._context([to_torch(array.copy()) for array in source]) if source else {}
        while ids.shape[1] < length:
            positions = torch.full((len(ids), 1), ids.shape[1] - 1)
            logits, cache = self.step(ids[:, -1:], torch.ones_like(ids), positions, cache, **context)
            chances = logits[:, -1].nan_to_num().softmax(-1)
            ids = torch.cat([ids, torch.multinomial(chances, 1, generator=generator)], 1)
        return to_numpy(ids)

    def _context(self, source: Sequence[torch.Tensor]) -> Mapping[str, Any]:
        mask = dict(zip(self.source_names, source, strict=True)).get("attention_mask")
        return {"encoded": self.encode(*source), "source_mask": mask}

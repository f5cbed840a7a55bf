"""Chooses each sequence's next token from its logits, by the rules of transformers and in the same order."""

from __future__ import annotations

import numpy as np

from runner.core.interface.arrays import Array
from runner.errors import ModelError
from runner.runtime.generation.settings import GenerationSettings, as_list


class Sampler:
    def __init__(self, settings: GenerationSettings, prompt_length: int, final_length: int) -> None:
        self._settings, self._final_length = settings, final_length
        self._generator = np.random.default_rng(settings.seed)
        has_minimum = settings.min_new_tokens is not None
        self._min_length = prompt_length + (settings.min_new_tokens or 0) if has_minimum else settings.min_length or 0
        self._first_free = prompt_length + (prompt_length == 1 and settings.forced_bos_token_id is not None)

    def __call__(self, logits: Array, tokens: Array, padding: int) -> int:
        """Chooses the token that follows `tokens`, of which the first `padding` are padding. It changes `logits`."""
        self._constrain(logits, tokens, padding)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            cause = "Every token is ruled out" if logits[best] < 0 else "The model's logits are not finite"
            raise ModelError(f"{cause} after {len(tokens)} tokens, so none can be chosen.")
        return self._draw(logits, logits[best]) if self._settings.do_sample else best

    def _constrain(self, logits: Array, tokens: Array, padding: int) -> None:
        settings, length = self._settings, len(tokens)

        def rule_out(banned: list[int] | Array | None) -> None:
            if banned is not None and len(banned):
                logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf

        def force(allowed: list[int]) -> None:
            if allowed:
                logits[:], logits[allowed] = -np.inf, 0

        if (penalty := settings.repetition_penalty or 1) != 1:
            seen = logits[tokens[padding:]]
            logits[tokens[padding:]] = np.where(seen < 0, seen * penalty, seen / penalty)
        if (size := settings.no_repeat_ngram_size) and length >= size:
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
            rule_out(ngrams[(ngrams[:, :-1] == tokens[length - size + 1 :]).all(1), -1])
        rule_out(settings.end_tokens if length < self._min_length else None)
        force(as_list(settings.forced_bos_token_id) if length == 1 else [])
        force(as_list(settings.forced_eos_token_id) if length == self._final_length - 1 else [])
        rule_out(settings.suppress_tokens)
        rule_out(settings.begin_suppress_tokens if length == self._first_free else None)

    def _draw(self, logits: Array, highest: float) -> int:
        settings = self._settings
        top_k = min(settings.top_k or len(logits), len(logits))
        candidates = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        weights = np.exp((logits[candidates] - highest).astype(np.float64) / (settings.temperature or 1))
        if settings.top_p is not None and settings.top_p < 1:
            falling = np.sort(weights)[::-1]
            last = np.searchsorted(np.cumsum(falling), settings.top_p * falling.sum())
            weights[weights < falling[min(int(last), len(falling) - 1)]] = 0
        weights[weights < (settings.min_p or 0)] = 0
        totals = np.cumsum(weights)
        return int(candidates[np.searchsorted(totals, self._generator.random() * totals[-1], side="right")])

"""Prompts a speech model whose generation config has tokens for languages and tasks, as Whisper's does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from runner.core.interface.arrays import Array
from runner.errors import UsageError
from runner.runtime.generation.settings import GenerationSettings


def language_token(settings: GenerationSettings) -> int | None:
    """Returns the token of a language that is given as a code, such as `en`. Only transformers knows full names."""
    tokens, language = settings.lang_to_id or {}, (settings.language or "").lower()
    return tokens.get(language, tokens.get(f"<|{language}|>"))


def prompt(settings: GenerationSettings, first: Array, logits_after: Callable[[Array], Array]) -> Array:
    """Returns the start token of each sequence followed by its language, the task and the token for no timestamps.

    If the language is not given, it is the one that the model finds likeliest after the start token.
    """
    tasks, is_chosen = settings.task_to_id or {}, bool(settings.language or settings.task)
    if is_chosen and (settings.is_multilingual is False or (settings.task or "transcribe") not in tasks):
        choices = f"The tasks are {' and '.join(tasks)}." if tasks else "It knows only English: leave both out."
        raise UsageError(f"The model cannot be given this `language` or `task`.\n{choices}")
    if is_chosen:
        tokens = [language_token(settings), tasks[settings.task or "transcribe"]]
    else:
        tokens = [token for _, token in settings.forced_decoder_ids or ()]
    columns = [np.full_like(first, token) for token in tokens if token is not None]
    if settings.lang_to_id and (not tokens or tokens[0] is None):
        languages = np.array(sorted(settings.lang_to_id.values()))
        columns.insert(0, languages[logits_after(first)[..., languages].argmax(-1)])
    if tokens[-1:] != [settings.no_timestamps_token_id]:
        columns.append(np.full_like(first, settings.no_timestamps_token_id))
    return np.concatenate([first, *columns], 1)


def transcripts(settings: GenerationSettings, new_tokens: Array) -> Array:
    """Replaces the end tokens with padding, and drops the columns that then hold nothing else."""
    has_ended = np.isin(new_tokens, settings.end_tokens).cumsum(1) > 0
    return np.where(has_ended, settings.padding_token, new_tokens)[:, : int((~has_ended).sum(1).max())]

"""Holds the options of `generate`, under transformers' names and with its defaults."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from runner.errors import UsageError
from runner.runtime.artifact import Checkpoint

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Factor = Annotated[float, msgspec.Meta(gt=0)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]

_USUAL_NEW_TOKENS = 20
# In a checkpoint's generation config, these describe the model, or matter only with options that are not handled here.
_DESCRIPTIVE = {"_from_model_config", "transformers_version", "cache_implementation", "alignment_heads"}
_DESCRIPTIVE |= {"max_initial_timestamp_index", "prev_sot_token_id", "length_penalty", "early_stopping", "use_cache"}
# With these values, an option asks for nothing.
_NEUTRAL = {"num_beams": 1, "use_cache": True, "typical_p": 1.0, "encoder_repetition_penalty": 1.0}
_SWITCHES = ("output_", "return_")


@dataclass(frozen=True)
class GenerationSettings:
    max_new_tokens: _Positive | None = None
    max_length: _Positive | None = None
    min_new_tokens: _Count | None = None
    min_length: _Count | None = None
    do_sample: bool | None = False
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: _Count | None = 50
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    seed: _Count | None = None
    num_return_sequences: _Positive | None = None
    repetition_penalty: _Factor | None = None
    no_repeat_ngram_size: _Count | None = None
    suppress_tokens: list[_Count] | None = None
    begin_suppress_tokens: list[_Count] | None = None
    bos_token_id: _Count | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: _Count | None = None
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: _Count | list[_Count] | None = None
    # The rest is for speech. See `speech.py`.
    language: str | None = None
    task: str | None = None
    is_multilingual: bool | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None

    @property
    def end_tokens(self) -> list[int]:
        return as_list(self.eos_token_id)

    @property
    def padding_token(self) -> int:
        """Returns the token that fills a sequence after its end."""
        return next(token for token in (self.pad_token_id, *self.end_tokens, 0) if token is not None and token >= 0)

    @property
    def is_for_speech(self) -> bool:
        return self.no_timestamps_token_id is not None


def as_list(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else tokens


def unhandled(checkpoint: Checkpoint, given: Mapping[str, Any]) -> list[str]:
    """Returns the options, of the call or of the checkpoint, that only transformers' own `generate` can heed."""
    merged, handled = _merged(checkpoint, given), {field.name for field in dataclasses.fields(GenerationSettings)}
    asked = {name: value for name, value in merged.items() if name not in handled and not _is_neutral(name, value)}
    return [name for name in asked if name in given or name not in _DESCRIPTIVE]


def settings_for(checkpoint: Checkpoint, given: Mapping[str, Any]) -> GenerationSettings:
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in _merged(checkpoint, given).items()}
    try:
        settings = msgspec.convert(plain, GenerationSettings)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option of generate is not valid: {str(error).replace('$.', '')}.") from None
    if settings.is_for_speech:  # Such a model samples if, and only if, the call gives a temperature.
        settings = dataclasses.replace(settings, do_sample=bool(given.get("temperature")))
    if settings.do_sample and settings.temperature == 0:
        raise UsageError("Sampling needs a temperature above 0.\nFor the likeliest tokens, pass do_sample=False.")
    if (settings.num_return_sequences or 1) > 1 and not settings.do_sample:
        raise UsageError("Without sampling, all sequences would be the same.\nPass do_sample=True, or num_beams.")
    return settings


def final_length(settings: GenerationSettings, given: Mapping[str, Any], prompt: int, limit: int) -> int:
    """Returns the length at which generation stops. Only a length that the call did not ask for is cut to the limit."""
    if settings.max_new_tokens:
        length, is_asked = prompt + settings.max_new_tokens, "max_new_tokens" in given
    elif settings.max_length:
        length, is_asked = settings.max_length + prompt * settings.is_for_speech, "max_length" in given
    else:
        length, is_asked = prompt + _USUAL_NEW_TOKENS, False
    if prompt >= limit or (is_asked and length > limit):
        raise too_long(max(length, prompt + 1), limit)
    if length <= prompt:
        raise UsageError(f"The prompt has {prompt} tokens, and max_length is {length}.\nPass max_new_tokens instead.")
    return min(length, limit)


def too_long(length: int, limit: int) -> UsageError:
    return UsageError(
        f"A sequence would have {length} tokens, and the model was compiled with a max_length of {limit}.\n"
        "Shorten the prompt, ask for fewer new tokens, or compile it with a larger max_length if the model allows one."
    )


def _merged(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    stored = json.loads(checkpoint.generation_config)
    return {name: value for name, value in stored.items() if value is not None} | dict(given)


def _is_neutral(name: str, value: Any) -> bool:
    if value is None or (value is False and name.startswith(_SWITCHES)):
        return True
    return isinstance(value, int | float) and value == _NEUTRAL.get(name)

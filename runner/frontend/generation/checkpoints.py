"""Reads from a transformers model what a bundle needs in order to generate without it."""

from __future__ import annotations

import json
from typing import Any

import transformers

from runner.core.options.table import Options
from runner.errors import UsageError
from runner.runtime.artifact import Checkpoint

_USUAL_LENGTH = 2048


def describe(model: Any, options: Options) -> Checkpoint:
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise UsageError(
            f"--task generate needs a transformers model that has `generate`, and this is a {type(model).__name__}.\n"
            "Load it with AutoModelForCausalLM or the like, or name such a class with --class-name."
        )
    owner = next(kind for kind in type(model).__mro__ if "generate" in vars(kind))
    return Checkpoint(
        name=model.name_or_path,
        class_name=next(kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers")),
        config=json.dumps(json.loads(model.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}),
        generation_config=model.generation_config.to_json_string(use_diff=True),
        max_length=_max_length(model.config.get_text_config(decoder=True), options.max_length),
        has_own_generate=owner.__name__ != "GenerationMixin",
    )


def _max_length(config: Any, wanted: int | None) -> int:
    """Returns the limit on a sequence's length. A table of learned positions ends, whereas rotary positions go on.

    Some rotary frequencies change once a sequence passes a length, which makes its cache stale. That length is a limit.
    """
    declared = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        declared = rotary["original_max_position_embeddings"]
    elif wanted and (rotary or not declared):
        return wanted
    return int(min(filter(None, (wanted, declared)), default=_USUAL_LENGTH))

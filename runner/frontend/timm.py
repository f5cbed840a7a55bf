"""Loads a timm model by its hub id or from a folder in the hub's layout."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.errors import UsageError, import_extra


def is_timm(configuration: Path) -> bool:
    """Returns whether a config.json is timm's. The model's name cannot tell, since anyone may publish one."""
    fields = json.loads(configuration.read_bytes())
    return "architecture" in fields and "model_type" not in fields


def load(name: str, configuration: Path, weights: Callable[[], Path] | None) -> Callable[..., Any]:
    """Builds the model, with random weights if `weights` is None. timm sees only local files, so --offline holds."""
    timm = import_extra("timm", "timm", f"Loading {name}")
    model = timm.create_model(f"local-dir:{configuration.parent}", pretrained=False)
    if weights:
        if (path := weights()).suffix != ".safetensors" or not os.path.isfile(path):
            raise UsageError(f"{name} has no model.safetensors.\nConvert its weights, or use --random-weights.")
        timm.models.load_checkpoint(model, str(path))
    result: Callable[..., Any] = model.eval()
    return result

"""A timm model, by its hub id or from a folder in the hub's layout."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.errors import UsageError, import_extra


def is_timm(configuration: Path) -> bool:
    """Any publisher may have saved the model, so its config.json decides and not its name."""
    fields = json.loads(configuration.read_bytes())
    return "architecture" in fields and "model_type" not in fields


def load(name: str, configuration: Path, weights: Callable[[], Path] | None) -> Callable[..., Any]:
    """Without `weights`, they are random. timm is given only local files, so that --offline holds."""
    timm = import_extra("timm", "timm", f"Loading {name}")
    model = timm.create_model(f"local-dir:{configuration.parent}", pretrained=False)
    if weights:
        if (path := weights()).suffix != ".safetensors" or not os.path.isfile(path):
            raise UsageError(f"{name} has no model.safetensors.\nConvert its weights, or use --random-weights.")
        timm.models.load_checkpoint(model, str(path))
    result: Callable[..., Any] = model.eval()
    return result

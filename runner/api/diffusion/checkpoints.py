"""Loads a pipeline for `generate`, at the precision that suits the device."""

from __future__ import annotations

import contextlib
import inspect
import os
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from runner.api.diffusion.stages import DENOISERS
from runner.codegen import iree_compile
from runner.core import spans, toolchain
from runner.core.options.table import QUANTIZED, Options
from runner.core.targets.cuda import CudaTarget
from runner.errors import UsageError, import_extra, summarize, warn
from runner.frontend.hub import HUB_ID, quiet
from runner.perf.bench import memory

_INDEX = "model_index.json"
_STORED_AS = {"BF16": "bfloat16", "F16": "float16"}
_HUB_TIMEOUT_S = 20


def with_default_precision(options: Options) -> Options:
    """Returns options that put the denoiser's GEMMs in float8 on a Hopper GPU, unless the user chose otherwise."""
    is_settled = options.dtype or options.disable_quant or options.compile_export_mode == "disabled"
    if is_settled or options.backend != "cuda" or not toolchain.version("triton"):
        return options
    target = iree_compile.target_for(options)
    return replace(options, dtype="float8") if isinstance(target, CudaTarget) and target.is_hopper else options


def load(options: Options) -> Any:
    diffusers, transformers = (import_extra(name, "diffusion", "generate") for name in ("diffusers", "transformers"))
    name = os.path.expanduser(options.ckpt)
    if not os.path.isdir(name) and not HUB_ID.fullmatch(name):
        raise UsageError(f"{name!r} is neither a folder nor a hub id.\nCheck --ckpt.")
    dtype, settings = _requested_precision(options), {"trust_remote_code": options.trust_remote_code}
    _check_memory(name, _stored_bytes(name, options) // (2 if dtype in _STORED_AS.values() else 1))
    try:
        with spans.step(f"Loading {name}"), quiet(diffusers), quiet(transformers):
            loader, is_offline = diffusers.DiffusionPipeline, options.offline
            folder = name if os.path.isdir(name) else loader.download(name, local_files_only=is_offline, **settings)
            precision = getattr(torch, dtype or _stored_precision(Path(folder)))
            pipeline = loader.from_pretrained(folder, dtype=precision, **settings)
    except Exception as error:
        raise UsageError(f"Cannot load the pipeline {name!r}: {summarize(error)}\n{_remedy_for(name)}") from error
    if "prompt" not in inspect.signature(pipeline.__call__).parameters:
        raise UsageError(f"{name} is a {type(pipeline).__name__}, which takes no prompt.\nGive a text-to-image one.")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _requested_precision(options: Options) -> str | None:
    if options.dtype and options.dtype not in QUANTIZED:
        return options.dtype
    return "float32" if options.disable_bf16 else "bfloat16" if options.backend == "cuda" else None


def _stored_precision(folder: Path) -> str:
    from safetensors import safe_open

    for path in sorted(path for name in DENOISERS for path in folder.glob(f"{name}/*") if _is_weights(path.name)):
        with safe_open(path, "numpy") as file:
            matrices = (tensor for tensor in map(file.get_slice, file.keys()) if len(tensor.get_shape()) > 1)
            return next((_STORED_AS.get(tensor.get_dtype(), "float32") for tensor in matrices), "float32")
    return "float32"


def _is_weights(name: str) -> bool:
    """Tells whether a file holds weights that are loaded. A variant such as `model.fp16.safetensors` is not."""
    return PurePosixPath(name).suffixes == [".safetensors"]


def _stored_bytes(name: str, options: Options) -> int:
    """Returns the size of the components' weights, or 0 if that cannot be known without downloading them."""
    if os.path.isdir(name):
        return sum(path.stat().st_size for path in Path(name).glob("*/*") if _is_weights(path.name) and path.exists())
    if options.offline:
        return 0
    import huggingface_hub

    with contextlib.suppress(Exception):  # The download will say what is wrong.
        files = huggingface_hub.model_info(name, files_metadata=True, timeout=_HUB_TIMEOUT_S).siblings
        return sum(file.size or 0 for file in files if "/" in file.rfilename and _is_weights(file.rfilename))
    return 0


def _check_memory(name: str, min_bytes: int) -> None:
    """Raises if the compiled weights cannot fit. If only the original's do not, it warns, as they can be paged out."""
    if (free := memory.available()) is None or 2 * min_bytes <= free:
        return
    facts = f"{name} has at least {min_bytes / 1e9:.1f} GB of weights, and {free / 1e9:.1f} GB of memory is free"
    if min_bytes > free:
        raise UsageError(f"{facts}.\nUse a machine with twice the weights' size, or a smaller --ckpt.")
    warn(f"{facts}. With their compiled copy, it may run out.")


def _remedy_for(name: str) -> str:
    if os.path.isdir(name):
        return f"The folder must hold {_INDEX} and a folder for each component, as save_pretrained writes them."
    return "Check the spelling of --ckpt, the network, and HF_TOKEN for a gated model."

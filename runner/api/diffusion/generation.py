"""Runs a text-to-image pipeline on a prompt, and saves the image."""

from __future__ import annotations

import inspect
import io
import logging
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.api.diffusion import checkpoints, stages
from runner.api.diffusion.results import AgainstEager, Generation, StageTime
from runner.api.diffusion.stages import Stage
from runner.api.measuring import benchmark_of
from runner.api.modes import AHEAD_OF_TIME
from runner.core import spans
from runner.core.interface import output_files
from runner.core.interface.arrays import Array
from runner.core.interface.dtypes import name_of
from runner.core.options.table import Options
from runner.errors import RunnerError, UsageError, import_extra, summarize
from runner.perf.bench import in_torch, timer, torch_gpu
from runner.perf.bench.results import Speedup, Timing
from runner.runtime.devices import UNKNOWN_WORK, DeviceSettings
from tank.errors import TankError

_log = logging.getLogger("tankrun")

_FLAG = "--output-file"
_SETTINGS = ("prompt", "num_inference_steps", "height", "width", "guidance_scale", "negative_prompt")
_BUDGET_S = 40.0
_MAX_ROUNDS = 20
_BAR_WIDTH = 30


def generate(options: Options, *, is_against_eager: bool) -> Generation:
    if not options.prompt:
        raise UsageError("There is no prompt.\nGive --prompt TEXT.")
    if options.ablate and options.compile_export_mode != AHEAD_OF_TIME:
        raise UsageError("--ablate varies builds that are made ahead of time.\nLeave out --compile_export_mode.")
    path = output_files.checked(options.output_file, _FLAG)
    image_format, options = _format_of(path), checkpoints.with_default_precision(options)
    original, settings = checkpoints.load(options), DeviceSettings.choose(options, UNKNOWN_WORK)
    gpu, is_eager = torch_gpu.device_of(settings), options.compile_export_mode == "disabled"
    pipeline, parts = stages.compiled(original.to(gpu) if gpu and is_eager else original, options)

    with in_torch.matching_settings(settings.threads, gpu, allows_tf32=options.enable_tf32):
        start = time.perf_counter()
        image = _run_pipeline(pipeline, options, shows_progress=True)
        spent_s = time.perf_counter() - start - sum(part.build_s for part in parts)
        _save(image, path, image_format)
        times = tuple(_time_of(part) for part in parts if part.calls_s)
        against = _vs_eager(pipeline, original, gpu, image, spent_s, options) if is_against_eager else None
    verified, reason = _verdict(parts, options)
    caches = {item.cache for item in times}
    return Generation(
        model=options.ckpt,
        pipeline=type(original).__name__,
        device=options.device if gpu or not is_eager else "cpu",
        compile_export_mode=options.compile_export_mode,
        output_file=options.output_file,
        width=image.shape[1],
        height=image.shape[0],
        total_ms=spent_s * 1e3,
        stages=times,
        against=against,
        verified=verified,
        reason=reason,
        cache=next((outcome for outcome in ("miss", "remote", "hit") if outcome in caches), None),
    )


def psnr_db(image: Array, other: Array) -> float | None:
    """Returns the peak signal-to-noise ratio of two images with values from 0 to 1, or None if they are equal."""
    error = float(np.mean(np.square(image.astype(np.float64) - other)))
    return -10 * math.log10(error) if error else None


def _run_pipeline(pipeline: Any, options: Options, *, shows_progress: bool = False) -> Array:
    """Makes one image. The noise comes from the CPU's generator, so that a seed means the same on every device."""
    parameters = inspect.signature(pipeline.__call__).parameters
    settings = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    if unknown := [name for name in settings if name not in parameters]:
        raise UsageError(f"A {type(pipeline).__name__} has no {unknown[0]}.\nLeave out --{unknown[0]}.")
    if shows_progress and "callback_on_step_end" in parameters:
        settings["callback_on_step_end"] = _show_step
    try:
        with spans.span("Generating"):
            result = pipeline(**settings, generator=torch.Generator().manual_seed(options.seed), output_type="np")
    except (RunnerError, TankError):
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The pipeline rejects its settings: {summarize(error)}") from error
    image: Array = result.images[0]
    if not np.isfinite(image).all():
        raise RunnerError("The image is not all finite.\nThe model may have overflowed: try another --dtype.")
    return image


def _show_step(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    total = max(step + 1, getattr(pipeline, "num_timesteps", 0))
    done = _BAR_WIDTH * (step + 1) // total
    _log.info("Step %d of %d%s", step + 1, total, f" {'█' * done}{'░' * (_BAR_WIDTH - done)}" * sys.stderr.isatty())
    return tensors


def _vs_eager(ours: Any, original: Any, gpu: str | None, image: Array, ours_s: float, options: Options) -> AgainstEager:
    """Times both pipelines alternately. Ours shares the original's modules, so a GPU needs a second eager copy."""
    eager = checkpoints.load(options).to(gpu) if gpu else original
    with spans.step("Timing beside PyTorch"):
        start, expected = time.perf_counter(), _run_pipeline(eager, options)
        affordable = int(_BUDGET_S / (ours_s + time.perf_counter() - start))
        count = options.num_iterations if "num_iterations" in options.given else max(1, min(_MAX_ROUNDS, affordable))
        calls = {"ours": lambda: _run_pipeline(ours, options), "eager": lambda: _run_pipeline(eager, options)}
        rounds = timer.time_interleaved(calls, timer.TimingPlan(0, count))
    medians = [Timing.of(item).median_ms for item in rounds.values()]
    return AgainstEager(gpu or "cpu", medians[0], medians[1], Speedup.of(*rounds.values()), psnr_db(image, expected))


def _time_of(stage: Stage) -> StageTime:
    build, dtype = next(iter(stage.builds), None), name_of(next(stage.component.parameters()).dtype)
    is_ablated = stage.options.ablate and stage.name in (*stages.DENOISERS, stages.DECODER)
    return StageTime(
        name=stage.name,
        dtype=build.model.description.dtype if build else dtype,
        calls=len(stage.calls_s),
        total_ms=sum(stage.calls_s) * 1e3,
        build_s=stage.build_s,
        cache=build.model.cache if build else None,
        verified=build.model.verification.verified if build else None,
        ablation=benchmark_of(build, ()) if build and is_ablated else None,
    )


def _verdict(parts: Sequence[Stage], options: Options) -> tuple[bool | None, str | None]:
    if options.compile_export_mode == "disabled":
        return None, "nothing was compiled"
    if not options.verify:
        return None, "verification was turned off"
    verifications = (build.model.verification for part in parts for build in part.builds)
    return next(((item.verified, item.reason) for item in verifications if not item.verified), (True, None))


def _format_of(path: Path) -> str:
    pillow = import_extra("PIL.Image", "diffusion", "generate")
    name: str | None = pillow.registered_extensions().get(path.suffix.lower())
    if not name or name not in pillow.SAVE:
        raise UsageError(f"{path.name} is not named as an image is.\nGive {_FLAG} a .png, .jpg or .webp file.")
    return name


def _save(image: Array, path: Path, image_format: str) -> None:
    from PIL import Image

    pixels, content = (image * 255).round().astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, image_format)
    output_files.write(path, content.getvalue(), _FLAG)

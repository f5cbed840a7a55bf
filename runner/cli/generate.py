"""Implements `tankrun generate`, which makes an image with a compiled diffusers pipeline."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from runner.cli.command import Command, Report
from runner.core.options.table import BUILD, FLAGS, GENERATE, RECORDS, RUN, VERIFY, Options
from runner.core.targets import backends
from runner.perf.report.text import table, verdict_of
from tank.options import TANK

if TYPE_CHECKING:
    from runner.api.diffusion.results import Generation


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", choices=["eager"], help="also give the speed-up and the PSNR against PyTorch")


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.api.diffusion import generation

    result = generation.generate(options, is_against_eager=bool(args.against))
    return Report(_as_text(result), result.to_json())


def _as_text(result: Generation) -> str:
    from runner.perf.report import timings
    from runner.perf.report.figures import number

    facts = [
        ("model", f"{result.model}, a {result.pipeline}"),
        ("device", result.device),
        ("verified", verdict_of(result.verified, result.reason, None)),
        ("image", f"{result.output_file}, {result.width}x{result.height}"),
    ]
    if against := result.against:
        times = f"{number(against.median_ms)} and {number(against.eager_median_ms)} ms"
        facts.append((f"over eager on {against.device}", f"{against.speedup}, at {times}"))
        facts.append(("PSNR", "the images are equal" if against.psnr_db is None else f"{against.psnr_db:.1f} dB"))
    rows = [("stage", "ms", "calls", "dtype", "build s", "cache")]
    rows += [
        (item.name, number(item.total_ms), str(item.calls), item.dtype, number(item.build_s), item.cache or "")
        for item in result.stages
    ]
    rest = result.total_ms - sum(item.total_ms for item in result.stages)
    parts = [table(facts), table([*rows, ("the rest", number(rest), ""), ("in all", number(result.total_ms), "")])]
    parts += [f"{item.name}\n{timings.ablation(item.ablation)}" for item in result.stages if item.ablation]
    return "\n\n".join(parts)


COMMAND = Command(
    summary="make an image from text, with a compiled diffusers pipeline",
    example='tankrun generate --ckpt stabilityai/sd-turbo --prompt "a lighthouse at dawn" --against eager',
    groups=(GENERATE, BUILD, RECORDS, VERIFY, RUN, TANK),
    add_arguments=_add_arguments,
    run=_run,
    operands="--prompt TEXT",
    also=("seed", "trust_remote_code", "ablate", "num_iterations"),
    default_device=lambda: "cpu" if backends.why_no_device("cuda", None) else "cuda",
    writes=lambda args: {"--output-file": getattr(args, "output_file", [FLAGS["output_file"].default])[-1]},
)

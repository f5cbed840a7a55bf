"""Implements `tankrun generate`, which makes an image with a compiled diffusers pipeline."""

from __future__ import annotations

import argparse

from runner.cli.command import Command, Report
from runner.core.options.table import BUILD, FLAGS, GENERATE, RECORDS, RUN, VERIFY, Options
from runner.core.targets import backends
from tank.options import TANK


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", choices=["eager"], help="also give the speed-up and the PSNR against PyTorch")


def _run(args: argparse.Namespace, options: Options) -> Report:
    from runner.api.diffusion import generation
    from runner.cli.text import images

    result = generation.generate(options, is_against_eager=bool(args.against))
    return Report(images.generation(result), result.to_json())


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

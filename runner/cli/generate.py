"""Implements `tankrun generate`, which makes text with a transformers model, or an image with a diffusers pipeline."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from runner.cli import console
from runner.cli.command import Command, Report
from runner.core.options.table import BUILD, FLAGS, GENERATE, RECORDS, RUN, VERIFY, Options
from runner.core.targets import backends
from runner.errors import warn
from runner.parser import resolve
from runner.perf.report.text import table, verdict_of
from tank.flags import Occurrences
from tank.options import TANK

if TYPE_CHECKING:
    from runner.api.diffusion.results import Generation
    from runner.api.generation.text import TextGeneration

_FOR_TEXT = {"audio", "language", "chat", "tokenizer", "max_new_tokens", "max_length"}
_FOR_TEXT |= {"temperature", "top_k", "top_p", "repetition_penalty"}
_FOR_IMAGES = {"negative_prompt", "num_inference_steps", "height", "width", "guidance_scale", "output_file"}
_FOR_IMAGES |= {"disable_bf16", "disable_quant", "num_iterations"}
_RARE = {"tokenizer", "repetition_penalty", "negative_prompt", "guidance_scale", "disable_bf16", "disable_quant"}
_RARE |= {"task", "ablate", "num_iterations"}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", choices=["eager"], help="also give the speed-up and the PSNR against PyTorch")


def _implied(given: Mapping[str, Occurrences]) -> Mapping[str, Occurrences]:
    """Adds --task generate if --ckpt is a model of transformers, since that decides which other flags are valid."""
    from runner.api.generation import text

    naming = {name: values for name, values in given.items() if name == "ckpt" or FLAGS[name].group == TANK}
    return {"task": Occurrences(["generate"])} if "ckpt" in given and text.is_text_model(resolve({}, naming)) else {}


def _run(args: argparse.Namespace, options: Options) -> Report:
    is_text = options.generates
    for name in sorted(options.given & (_FOR_IMAGES if is_text else _FOR_TEXT)) + ["against"] * bool(
        is_text and args.against
    ):
        warn(f"--{name} has no effect on {'a model that makes text' if is_text else 'a diffusers pipeline'}.")
    if is_text:
        from runner.api.generation import text

        show = functools.partial(console.stream, is_result=args.json != "-")
        made = text.generate(options, show)
        show("\n")
        console.stream(f"\n{_speed_of(made)}\n", is_result=False)
        return Report("", made.to_json())

    from runner.api.diffusion import generation

    result = generation.generate(options, is_against_eager=bool(args.against))
    return Report(_as_text(result), result.to_json())


def _speed_of(result: TextGeneration) -> str:
    from runner.perf.report.figures import number

    verdict, limit = verdict_of(result.verified, result.reason, None), result.memory_limit_tokens_per_s
    divergence = "" if result.kl_divergence is None else f", KL divergence {result.kl_divergence:.2g} from float32"
    facts = [
        ("model", f"{result.model} in {result.dtype}, on {result.device}"),
        ("verified", verdict + divergence),
        (
            "tokens",
            f"{result.prompt_tokens} in the prompt, and {result.new_tokens} new in {number(result.total_ms)} ms",
        ),
    ]
    if result.first_token_ms is not None:
        facts.append(("first token", f"{number(result.first_token_ms)} ms"))
    if result.tokens_per_s:
        facts.append(("then", f"{number(result.tokens_per_s)} tokens a second"))
    if limit:
        facts.append(("memory limit", f"{number(limit)} tokens a second, at {number(result.memory_gb_per_s)} GB/s"))
    return table(facts)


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
    summary="generate text, transcribe speech, or make an image",
    example='tankrun generate --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?" --dtype int4',
    groups=(GENERATE, BUILD, RECORDS, VERIFY, RUN, TANK),
    add_arguments=_add_arguments,
    run=_run,
    operands="--prompt TEXT",
    also=("task", "max_length", "seed", "trust_remote_code", "ablate", "num_iterations"),
    rare=_RARE,
    implied=_implied,
    default_device=lambda: "cpu" if backends.why_no_device("cuda", None) else "cuda",
    writes=lambda args: {"--output-file": getattr(args, "output_file", [FLAGS["output_file"].default])[-1]},
)

"""tankrun run"""

from __future__ import annotations

import argparse
from pathlib import Path

from runner import tasks
from runner.cli.command import BUILDING, Command, Report, add_model, describe
from runner.interface import userfiles
from runner.options import OUTPUT, Options
from runner.report import text
from runner.sources.source import Arguments


def _run(args: argparse.Namespace, options: Options) -> Report:
    if options.save_outputs:
        userfiles.check_suffix(Path(options.save_outputs))
    found = tasks.obtain(args.MODEL, Arguments(), options)
    model, loaded = found.model, found.model._loaded
    own_inputs = found.own_inputs()
    outputs = loaded.run(own_inputs or loaded.artifact.example())
    verification = loaded.check(outputs) if options.verify and not own_inputs else model.verification
    named = {spec.name: array for spec, array in zip(model.signature.outputs, outputs, strict=True)}
    rows = text.compiled(found.name, model, verification.or_raise())
    if options.save_outputs:
        userfiles.write(Path(options.save_outputs), named)
        rows.append(("saved", options.save_outputs))
    data = describe(found.name, model, verification) | {"saved": options.save_outputs}
    return Report(f"{text.table(rows)}\n\n{text.outputs(named)}", data)


COMMAND = Command(
    summary="run a model once, verify it, and print or save its outputs",
    example="tankrun run resnet.tankrun --inputs images.npy --save-outputs logits.npy",
    groups=(*BUILDING, OUTPUT),
    add_arguments=add_model,
    run=_run,
)

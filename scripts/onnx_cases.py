"""Runs the ONNX project's node cases through runner.compile, and counts how each ends.

By default it runs the cases with an opset up to 22 whose tensors are all float32, integers or booleans.
A case passes if it builds, is verified, and gives the expected outputs within the case's own tolerance.
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases

import runner

PASS = "pass"
REFUSED = "refused with a clear error"
WRONG = "wrong, not marked verified"
WRONG_YET_VERIFIED = "wrong, marked verified"
CRASHED = "failed with a traceback"
OUTCOMES = (PASS, REFUSED, WRONG, WRONG_YET_VERIFIED, CRASHED)

_NEWEST_OPSET = 22
_TYPES = {
    TensorProto.FLOAT,
    TensorProto.BOOL,
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    detail: str = ""


@functools.cache
def all_cases() -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def is_in_scope(case: Any) -> bool:
    graph, opsets = case.model.graph, case.model.opset_import
    is_old_enough = all(item.version <= _NEWEST_OPSET for item in opsets if item.domain in ("", "ai.onnx"))
    return is_old_enough and all(item.type.tensor_type.elem_type in _TYPES for item in (*graph.input, *graph.output))


def run(case: Any) -> Result:
    inputs, expected = ([_array(item) for item in side] for side in case.data_sets[0])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        onnx.save(case.model, path := Path(folder, "model.onnx"))
        try:
            compiled = runner.compile(path, tuple(inputs), cache_dir=Path(folder, "cache"), compile_timeout=60)
            outputs = compiled(*inputs)
        except runner.errors.VerificationError as error:
            return Result(case.name, WRONG, str(error))
        except runner.RunnerError as error:
            return Result(case.name, REFUSED, str(error))
        except Exception as error:  # noqa: BLE001
            return Result(case.name, CRASHED, repr(error))
    problem = _difference(outputs if isinstance(outputs, tuple) else [outputs], expected, case.rtol, case.atol)
    if problem or not compiled.verification.verified:
        return Result(case.name, WRONG_YET_VERIFIED if compiled.verification.verified else WRONG, problem)
    notes = [str(item.message) for item in caught if item.category is runner.errors.RunnerWarning]
    return Result(case.name, PASS, " ".join(notes))


def _array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _difference(outputs: Sequence[Any], expected: Sequence[Any], rtol: float, atol: float) -> str:
    for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            return f"output {position} is {actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        if wanted.dtype.kind in "biu":
            differs = actual != wanted
        else:
            differs = ~np.isclose(actual.astype(complex), wanted.astype(complex), rtol, atol, equal_nan=True)
        if differs.any():
            return f"output {position} has {actual[differs][0]} for {wanted[differs][0]}, and {differs.sum()} differ"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every opset and dtype")
    parser.add_argument("--name", default="", metavar="REGEX", help="only the cases whose name matches")
    parser.add_argument("--sample", type=int, metavar="N", help="only N of them, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, metavar="FILE", help="a JSON line for each case; a second run resumes it")
    settings = parser.parse_args()

    named = [case for case in all_cases() if re.search(settings.name, case.name)]
    cases = [case for case in named if settings.all or is_in_scope(case)]
    if settings.sample is not None:
        cases = random.Random(settings.seed).sample(cases, min(settings.sample, len(cases)))
    if not cases:
        parser.error("no case matches")
    lines = settings.log.read_text().splitlines() if settings.log and settings.log.exists() else []
    results = {result.name: result for result in (Result(**json.loads(line)) for line in lines)}
    for case in cases:
        if case.name not in results:
            results[case.name] = run(case)
            if settings.log:
                with settings.log.open("a") as log:
                    print(json.dumps(asdict(results[case.name])), file=log)
        if (result := results[case.name]).outcome != PASS:
            print(f"{case.name}: {result.outcome}: {' '.join(result.detail.split())[:300]}", file=sys.stderr)

    counts = collections.Counter(results[case.name].outcome for case in cases)
    for outcome in OUTCOMES:
        print(f"{counts[outcome]:5}  {counts[outcome] / len(cases):6.1%}  {outcome}")
    return int(bool(counts[WRONG_YET_VERIFIED] or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())

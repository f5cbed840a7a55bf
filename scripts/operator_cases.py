"""Runs the samples of PyTorch's OpInfo database through runner.compile, and counts how each operator ends.

The samples of a few operators go into one model, whose inputs are their tensors. The script compares that model's
results with eager's itself, element by element, whatever the build's own verification said.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import json
import multiprocessing
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._export import utils as export_utils
from torch.utils import _pytree as pytree

import runner
from runner.builder import isolated_run
from runner.builder.fallback import FallbackChain
from runner.core.recipes import Recipe
from runner.errors import BuildError, TrialError, VerificationError

RIGHT = "right on `fused`"
FALLBACK = "right only after a fallback"
DATA_DEPENDENT = "refused, because a size or a Python value depends on data"
REFUSED = "refused by name"
CRASHED = "crashed, or failed in the compiler"
WRONG = "wrong"
LEFT_OUT = "left out"
OUTCOMES = (RIGHT, FALLBACK, DATA_DEPENDENT, REFUSED, CRASHED, WRONG)
"""The outcomes go from best to worst. An operator has the worst outcome of its samples."""

DTYPES = ("float32", "int64", "bool")
SAMPLES = 6

_LEFT_OUT = {
    "random": r"dropout(?!_backward)|rrelu|fractional_max_pool|^(rand|normal|bernoulli|multinomial)",
    "sparse": r"sparse",
    "linalg": r"^(linalg\.|cholesky|lu(_|$)|svd|pca_|geqrf|ormqr|qr|pinverse|triangular_s|logdet|matrix_exp|norm\.nuc)",
    "special": r"^special\.",
    "loss": r"_loss|cross_entropy|kl_div",
}
# These give memory that was never written, so it is filled, and what is compared is the shape and the dtype.
_UNINITIALIZED = r"^(new_)?empty"
# PyTorch does not say which of several equal elements these pick, so their integers are made distinct.
_PICK_ANY = ("kthvalue", "topk")
# An error that has neither of these signs does not say what was refused, and counts as a crash.
_REFUSALS = (
    ("depends on its data|DataDependent|Unbacked", DATA_DEPENDENT),
    (r"\baten\.\w|, in torch\.\w|has the dtype", REFUSED),
)
_COMPILE_TIMEOUT_S = 90
_TIMEOUT_S = 900


@dataclass(frozen=True)
class Result:
    name: str
    dtype: str
    outcome: str
    detail: str = ""
    samples: int = 0


@dataclass(frozen=True)
class Sample:
    """Holds one call of an operator. `leaves` and `structure` are its positional and keyword arguments, flattened."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: pytree.TreeSpec

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def traits(self) -> set[tuple[str, str]]:
        """Returns the properties that may send this call down another path than the operator's other samples."""
        keyed = pytree.tree_leaves_with_path(pytree.tree_unflatten(self.leaves, self.structure))
        return {(pytree.keystr(path[:2]), _kind_of(leaf)) for path, leaf in keyed} | {("", str(len(keyed) > 1))}

    def call(self, tensors: Iterator[torch.Tensor]) -> list[Any]:
        """Takes as many tensors as it needs, and returns the operator's results."""
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = (item for item in pytree.tree_leaves(self.function(*args, **kwargs)) if item is not None)
        return [item if isinstance(item, torch.Tensor) else torch.tensor(item) for item in results]

    def in_eager(self) -> list[torch.Tensor]:
        return self.call(tensor.clone() for tensor in self.tensors)


def _kind_of(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{leaf.dtype} {'empty' if not leaf.numel() else 'scalar' if not leaf.dim() else 'tensor'}"
    if type(leaf) in (int, float) and abs(leaf) < float("inf"):
        return "negative" if leaf < 0 else str(leaf) if leaf in (0, 1) else type(leaf).__name__
    return type(leaf).__name__ if callable(leaf) else repr(leaf)


@functools.cache
def operators() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import common_methods_invocations as database

    # This wrapper restores the generator's state, which would hide that a sample draws random numbers.
    vars(database)["wrapper_set_seed"] = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {operator.full_name: operator for operator in database.op_db}


def family_left_out(name: str) -> str | None:
    return next((family for family, pattern in _LEFT_OUT.items() if re.search(pattern, name)), None)


def has_dtype(name: str, dtype: str) -> bool:
    return getattr(torch, dtype) in operators()[name].supported_dtypes("cpu")


def samples_of(name: str, dtype: str, count: int, seed: int) -> list[Sample]:
    """Picks up to `count` samples, each to add the most new traits. None of them is random or fails in eager."""
    operator = operators()[name]
    function = (lambda *args, **kwargs: operator(*args, **kwargs).zero_()) if re.search(_UNINITIALIZED, name) else None
    samples = [
        Sample(function or operator.op, *pytree.tree_flatten(((item.input, *item.args), item.kwargs)))
        for item in operator.sample_inputs("cpu", getattr(torch, dtype))
    ]
    if name in _PICK_ANY and dtype == "int64":
        for tensor in (sample.tensors[0] for sample in samples):
            tensor.mul_(tensor.numel()).add_(torch.arange(tensor.numel()).view(tensor.shape))
    random.Random(seed).shuffle(samples)
    candidates, chosen, seen = [(sample, sample.traits) for sample in samples], list[Sample](), set[tuple[str, str]]()
    while candidates and len(chosen) < count:
        # The first has data to work on, because many of PyTorch's samples are empty or hold a single number.
        scores = [
            (not chosen and all(tensor.numel() > 1 for tensor in sample.tensors[:1]), len(traits - seen))
            for sample, traits in candidates
        ]
        sample, traits = candidates.pop(scores.index(max(scores)))
        if _is_repeatable(sample):
            chosen.append(sample)
            seen |= traits
    return chosen


def _is_repeatable(sample: Sample) -> bool:
    state = torch.get_rng_state()
    try:
        sample.in_eager()
    except Exception:  # noqa: BLE001
        return False
    return torch.equal(state, torch.get_rng_state())


def run(names: Sequence[str], dtype: str, count: int, seed: int, *, fall_back: bool) -> list[Result]:
    """Builds the samples of all these operators as one model, and gives each the outcome of that model."""
    with warnings.catch_warnings(action="ignore"):
        samples = {name: [] if family_left_out(name) else samples_of(name, dtype, count, seed) for name in names}
        every = [sample for own in samples.values() for sample in own]
        attempt = outcome_of if len(names) == 1 else _build_and_compare
        verdict = attempt(every, fall_back=fall_back) if every else (LEFT_OUT, "")
    no_sample = "every sample is random, or fails in eager on a CPU"
    left_out = {name: (LEFT_OUT, family_left_out(name) or no_sample) for name in names}
    return [Result(name, dtype, *(verdict if own else left_out[name]), len(own)) for name, own in samples.items()]


def outcome_of(samples: Sequence[Sample], *, fall_back: bool) -> tuple[str, str]:
    """Returns the outcome and its cause. It bisects after a refusal, which could hide another sample's wrong answer."""
    outcome, detail = _build_and_compare(samples, fall_back=fall_back)
    if outcome in (REFUSED, DATA_DEPENDENT) and len(samples) > 1:
        halves = [outcome_of(half, fall_back=fall_back) for half in (samples[::2], samples[1::2])]
        return max([(outcome, detail), *halves], key=lambda verdict: OUTCOMES.index(verdict[0]))
    return outcome, detail


def _build_and_compare(samples: Sequence[Sample], *, fall_back: bool) -> tuple[str, str]:
    def model(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        return [result for sample in samples for result in sample.call(remaining)]

    # A model needs an input, even if the operator takes none.
    inputs = tuple(tensor.clone() for sample in samples for tensor in sample.tensors) or (torch.zeros(1),)
    expected = [result for sample in samples for result in sample.in_eager()]
    with tempfile.TemporaryDirectory() as cache, _failed_attempts(fall_back=fall_back) as failures:
        try:
            compiled = runner.compile(model, inputs, cache_dir=cache, threads=1, compile_timeout=_COMPILE_TIMEOUT_S)
            problem = difference(compiled(*inputs), expected)
        except (BuildError, _NoFallbackError):
            problem = None
        except runner.RunnerError as error:
            return next((outcome for sign, outcome in _REFUSALS if re.search(sign, str(error))), CRASHED), str(error)
        except Exception as error:  # noqa: BLE001
            return CRASHED, repr(error)
    if mismatch := problem or next((str(error) for error in failures if isinstance(error, VerificationError)), ""):
        return WRONG, mismatch
    if problem is None or any(isinstance(error, TrialError) or "crashed" in str(error) for error in failures):
        return CRASHED, "\n".join(map(str, failures))
    return (FALLBACK, str(failures[0])) if failures else (RIGHT, "")


class _NoFallbackError(Exception):
    """Ends a build at its first failure."""


@contextlib.contextmanager
def _failed_attempts(*, fall_back: bool) -> Iterator[list[BuildError]]:
    """Collects the failures that a build falls back from, since a wrong answer counts even if a fallback hides it."""
    failures: list[BuildError] = []
    original = FallbackChain.fall_back

    def recording(chain: FallbackChain, recipe: Recipe, error: BuildError) -> None:
        failures.append(error)
        if not fall_back or isinstance(error, TrialError):
            raise _NoFallbackError from error
        original(chain, recipe, error)

    with mock.patch.object(FallbackChain, "fall_back", recording):
        yield failures


def difference(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str:
    """Describes the first output that differs, or returns an empty string.

    A float may be off by 1e-4 of its own size, plus 1e-5 of the output's median size or of 1, whichever is more.
    """
    for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        rtol = atol = 0.0
        if wanted.is_floating_point() or wanted.is_complex():
            sizes = wanted[wanted.isfinite()].abs()
            rtol = max(1e-4, torch.finfo(wanted.dtype).eps)
            atol = 1e-5 * max(1.0, float(sizes.median()) if sizes.numel() else 0.0)
        try:
            torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return f"output {position}: {error}"
    return ""


def run_in_forks(names: Sequence[str], dtype: str, count: int, seed: int, *, fall_back: bool) -> Iterator[Result]:
    """Tries the operators together, which saves most of a small build's cost, and then each alone if that fails."""
    try:
        results = _in_fork(functools.partial(run, names, dtype, count, seed, fall_back=fall_back and len(names) == 1))
    except ChildProcessError as error:
        results = [Result(name, dtype, CRASHED, str(error)) for name in names]
    for result in results:
        if len(names) == 1 or result.outcome in (RIGHT, LEFT_OUT):
            yield result
        else:
            yield from run_in_forks([result.name], dtype, count, seed, fall_back=fall_back)


def _in_fork(work: Callable[[], list[Result]]) -> list[Result]:
    """Does the work in a forked process, so that a crash costs only this work and nothing is imported twice."""

    def report() -> None:
        # A program's first run needs no child of its own here, where a crash is contained already.
        with mock.patch.object(isolated_run, "_launch", isolated_run._run_unprotected):
            sender.send(work())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=report)
    process.start()
    sender.close()
    try:
        if not receiver.poll(_TIMEOUT_S):
            raise ChildProcessError(f"it was still running after {_TIMEOUT_S} s")
        results: list[Result] = receiver.recv()
        return results
    except EOFError:
        process.join()
        raise ChildProcessError(f"the process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()


def prepare_to_fork() -> None:
    """Does once what every first build in a process would do, and starts no thread, which a fork would lose."""
    torch.set_num_threads(1)
    # Each decomposition has PyTorch look up all of its ops some fifty times.
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)
    with warnings.catch_warnings(action="ignore"):
        torch.export.export(torch.nn.Softmax(0), (torch.ones(2),)).run_decompositions()
    gc.set_threshold(50_000)
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=DTYPES, help="default: %(default)s")
    parser.add_argument("--name", default="", metavar="REGEX", help="only the operators whose name matches")
    parser.add_argument("--sample", type=int, metavar="N", help="only N operators for each dtype, drawn by --seed")
    parser.add_argument("--calls", type=int, default=SAMPLES, metavar="N", help="the most samples of each operator")
    parser.add_argument("--batch", type=int, default=4, metavar="N", help="how many operators to try in one model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-fallback", action="store_true", help="count an operator as crashed if `fused` fails")
    parser.add_argument("--log", type=Path, metavar="FILE", help="a JSON line for each; a second run resumes it")
    parser.add_argument("--retry", action="store_true", help="run again those that the log does not have as right")
    settings = parser.parse_args()

    lines = settings.log.read_text().splitlines() if settings.log and settings.log.exists() else []
    results = {(result.name, result.dtype): result for result in (Result(**json.loads(line)) for line in lines)}
    if settings.retry:
        results = {key: result for key, result in results.items() if result.outcome == RIGHT}
    if not (matching := [name for name in operators() if re.search(settings.name, name)]):
        parser.error("no operator matches")
    prepare_to_fork()
    status = 0
    for dtype in settings.dtype:
        names = [name for name in matching if has_dtype(name, dtype)]
        if settings.sample is not None:
            names = random.Random(settings.seed).sample(names, min(settings.sample, len(names)))
        pending = [name for name in names if (name, dtype) not in results]
        for start in range(0, len(pending), settings.batch):
            batch = pending[start : start + settings.batch]
            for result in run_in_forks(batch, dtype, settings.calls, settings.seed, fall_back=not settings.no_fallback):
                results[result.name, dtype] = result
                if settings.log:
                    with settings.log.open("a") as log:
                        print(json.dumps(asdict(result)), file=log)
        for result in (results[name, dtype] for name in names):
            if result.outcome not in (RIGHT, LEFT_OUT):
                print(f"{result.name}: {result.outcome}: {' '.join(result.detail.split())[:300]}", file=sys.stderr)
        counts = collections.Counter(results[name, dtype].outcome for name in names)
        counted = counts.total() - counts[LEFT_OUT]
        print(f"{dtype}: {counted} operators, and {counts[LEFT_OUT]} {LEFT_OUT}")
        for outcome in OUTCOMES:
            print(f"{counts[outcome]:5}  {counts[outcome] / (counted or 1):6.1%}  {outcome}")
        status |= bool(counts[WRONG] or counts[CRASHED])
    return status


if __name__ == "__main__":
    sys.exit(main())

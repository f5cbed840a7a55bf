"""Holds the parts of scripts/tuning.py that tune real models for an error limit, beside NNCF with OpenVINO."""

from __future__ import annotations

import contextlib
import functools
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import precisions
import torch

import runner
from runner.core.targets import cpu
from runner.perf.bench import engines, int8, peers, timer
from runner.perf.bench.results import Speedup
from runner.perf.report.text import table, tradeoff
from runner.runtime.model import unwrap

MODELS = ("MiniLM-L6", "BERT-base", "ViT-B/16", "ResNet-50")

_LIMIT, _BUDGET_S = 0.02, 600
_SEARCHED = "nncf.xml"
_PEERS = ("OpenVINO", "NNCF's int8", "NNCF's search")
_GIVEN, _UNSEEN = 128, 32
# NNCF runs its validation samples after each layer that it restores, and its ranking samples once for every layer.
_NNCF_CALIBRATION, _NNCF_VALIDATION, _NNCF_RANKING = 64, 16, 4


class Case:
    """Holds a model, the samples that both tuners get, and others that neither sees."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder / name.replace("/", "")
        self.model, samples = precisions.load(name, _GIVEN + _UNSEEN)
        self.given, self.unseen = np.split(np.random.default_rng(0).permutation(samples)[:, None], [_GIVEN])
        self.folder.mkdir(parents=True, exist_ok=True)
        self._expected = functools.cache(self._run_original)

    def error_of(self, run: Callable[[np.ndarray], Any], samples: Iterable[np.ndarray]) -> list[float]:
        return [precisions.relative_error(run(x), self._expected(x.tobytes())) for x in samples]

    @torch.no_grad()
    def for_openvino(self) -> Any:
        exported = torch.export.export(self.model, (torch.from_numpy(self.given[0]),), strict=False)
        model = peers.import_openvino().convert_model(exported)
        model.reshape([*self.given[0].shape])
        return model

    @torch.no_grad()
    def _run_original(self, sample: bytes) -> Any:
        x = np.frombuffer(sample, self.given.dtype).reshape(self.given.shape[1:])
        return self.model(torch.from_numpy(x.copy())).numpy()


def accuracy_aware_models(folder: Path, names: Sequence[str]) -> bool:
    for name in names:
        search_with_nncf(Case(name, folder))
    return True


def search_with_nncf(case: Case) -> None:
    ov, plain, start = peers.import_openvino(), case.for_openvino(), time.monotonic()
    import nncf  # Its telemetry goes through OpenVINO's, which is now blocked.

    def accuracy(compiled: Any, samples: Iterable[np.ndarray]) -> tuple[float, list[float]]:
        scores = [1 - error for error in case.error_of(_first_output(compiled), samples)]
        return statistics.fmean(scores), scores

    nncf.set_log_level(logging.WARNING)
    calibration, validation = np.split(case.given[: _NNCF_CALIBRATION + _NNCF_VALIDATION], [_NNCF_CALIBRATION])
    # The drop is counted from the unquantized model as OpenVINO runs it, which may be in bfloat16 and have an error.
    drop = _LIMIT - (1 - accuracy(ov.compile_model(plain, "CPU"), validation)[0])
    is_transformer = case.name != "ResNet-50"
    with contextlib.redirect_stdout(sys.stderr):
        quantized = nncf.quantize_with_accuracy_control(
            _smoothed(plain, calibration) if is_transformer else plain,
            nncf.Dataset([*calibration]),
            nncf.Dataset([*validation]),
            accuracy,
            max_drop=drop,
            subset_size=len(calibration),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_quantization_parameters=nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1)
            ),
            advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
                ranking_subset_size=_NNCF_RANKING
            ),
        )
    ov.save_model(quantized, case.folder / _SEARCHED, compress_to_fp16=False)
    print(f"NNCF took {time.monotonic() - start:.0f} s for {case.name}", file=sys.stderr)


def _smoothed(model: Any, calibration: np.ndarray) -> Any:
    """Applies NNCF's SmoothQuant with its default settings, which its search must then leave out.

    NNCF 3.4 restores a layer with the weights of the model that the search was given, but keeps the factors that
    SmoothQuant put on the layer's input. If the search smoothed the model itself, each restored layer would be wrong.
    """
    import nncf
    from nncf.quantization.algorithms.pipeline import Pipeline
    from nncf.quantization.algorithms.smooth_quant.algorithm import SmoothQuant

    step = SmoothQuant(len(calibration), alpha_map=vars(nncf.AdvancedSmoothQuantParameters()))
    return Pipeline([[step]]).run(model, nncf.Dataset([*calibration]))


def openvino_models(case: Case) -> dict[str, Any]:
    """NNCF's search starts from its int8 model and restores layers, so that model is the fastest that it can give."""
    models = {"OpenVINO": case.for_openvino()}
    models["NNCF's int8"] = int8.for_openvino(case.for_openvino(), [[x] for x in case.given[:_NNCF_CALIBRATION]])
    return models | ({"NNCF's search": file} if (file := case.folder / _SEARCHED).exists() else {})


def limits(folder: Path, names: Sequence[str]) -> bool:
    head = ["model", "search, s", "precisions", "ms", "over float32", "error"]
    rows, is_met = [[*head, *(cell for peer in _PEERS for cell in (f"over {peer}", "its error"))]], True
    for name in names:
        cells, meets_targets = measure(Case(name, folder))
        rows.append(cells)
        print(*cells, sep="  ", file=sys.stderr)
        is_met &= meets_targets
    print(table(rows), flush=True)
    return is_met


def measure(case: Case) -> tuple[list[str], bool]:
    """Returns the model's row, and whether it meets the targets. OpenVINO chooses the precision of unquantized ops."""
    np.save(samples := case.folder / "samples.npy", case.given[:, 0])
    settings: dict[str, Any] = {"inputs": samples, "batch_size": 1, "cache_dir": case.folder / "cache"}
    x = case.unseen[0]
    fast = runner.tune(case.model, max_error=_LIMIT, budget=_BUDGET_S, **settings)
    print(tradeoff(found := fast.tradeoff), file=sys.stderr)
    models = {"ours": fast, "float32": runner.compile(case.model, **settings)}
    calls = {name: engines.public_call(unwrap(model), [x.copy()]) for name, model in models.items()}
    errors = {"ours": statistics.fmean(case.error_of(fast, case.unseen))}
    for name, model in openvino_models(case).items():
        compiled = peers.import_openvino().compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        errors[name] = statistics.fmean(case.error_of(_first_output(compiled), case.unseen))
        request = compiled.create_infer_request()
        calls[name] = functools.partial(request.infer, [x.copy()], share_inputs=True, share_outputs=True)
    rounds = timer.time_interleaved(calls, timer.TimingPlan(5, 200, budget_s=12))
    gains = {name: Speedup.of(rounds["ours"], own) for name, own in rounds.items()}
    chosen = next(own.precisions for own in found.candidates if own.outcome == "chosen")
    cells = [case.name, f"{found.spent_s:.0f}", chosen, f"{1e3 * np.median(np.hstack(rounds['ours'])):.1f}"]
    cells += [str(gains["float32"]), f"{errors['ours']:.4f}"]
    for peer in _PEERS:
        cells += [str(gains[peer]), f"{errors[peer]:.4f}"] if peer in gains else ["not run", ""]
    least = 2.2 if any(map(cpu.host_features().get, ("avx512vnni", "avxvnni"))) else 1.4
    is_fast = gains["float32"].ratio >= least and [*gains.values()][-1].ratio >= 1.15
    return cells, is_fast and errors["ours"] <= _LIMIT and found.is_complete


def _first_output(compiled: Any) -> Callable[[np.ndarray], Any]:
    return lambda x: compiled(x)[0]

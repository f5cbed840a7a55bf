from types import SimpleNamespace

import torch

from runner.core.options.table import Options
from runner.perf.bench import in_torch, torch_gpu


def test_torchs_allocator_is_started_before_its_statistics_are_reset(monkeypatch):
    calls = []
    monkeypatch.setattr(torch_gpu, "device_of", lambda settings: "cuda:0")
    for name in ("init", "reset_peak_memory_stats", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name) or 0)
    model = SimpleNamespace(settings=None)
    in_torch.TorchPlacement.of(SimpleNamespace(model=model, threads=1, options=Options()))
    assert calls == ["init", "reset_peak_memory_stats", "memory_allocated"]

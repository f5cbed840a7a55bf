import pytest
import torch

import runner
from runner.runtime.short_calls import ThreadChoice
from runner.runtime.vm_executor import VmExecutor
from tests.support import mlp


@pytest.mark.parametrize(("on_workers", "inline", "tries"), [(1e-4, 5e-5, 16), (1e-4, 2e-4, 4), (0.1, 0.0, 0)])
def test_a_call_stays_on_its_thread_only_if_it_is_short_and_faster_there(on_workers, inline, tries):
    choice, places = ThreadChoice(), []
    for _ in range(20):
        places.append(choice.is_inline)
        if not choice.is_settled:
            choice.record(choice.is_inline, inline if choice.is_inline else on_workers, 100)
    assert sum(places) == tries


@pytest.mark.parametrize("device", ["cpu", "cpu-task"])
def test_both_places_give_the_same_bits_and_a_chosen_thread_pool_is_kept(device, monkeypatch):
    monkeypatch.setattr("runner.runtime.short_calls._SHORT_S", 1e9)
    compiled, x = runner.compile(mlp(), (torch.randn(3, 8),), dynamic=True, device=device), torch.randn(9, 8)
    drivers, invoke = set(), VmExecutor.invoke
    monkeypatch.setattr(VmExecutor, "invoke", lambda *given: drivers.add(given[0]._settings.driver) or invoke(*given))
    first, *others = (compiled(x) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
    assert drivers == {"local-task", *["local-sync"] * (device == "cpu")}

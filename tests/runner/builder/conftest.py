import pytest

from runner.builder import unit
from runner.codegen import lowering
from runner.graph import edit
from runner.graph.nodes import aten


@pytest.fixture
def miscompile(monkeypatch):
    """Stands in for a fault in IREE: the ops that `is_hit` picks are lowered as negations."""

    def plant(is_hit):
        def lower(graph, *arguments, **keywords):
            graph = edit.copy(graph)
            for node in filter(is_hit, graph.nodes):
                node.target, node.args, node.kwargs = aten.neg.default, node.args[:1], {}
            return lowering.lower(graph, *arguments, **keywords)

        monkeypatch.setattr(unit, "lower", lower)

    return plant

import pytest

from runner.builder import unit
from runner.codegen import lowering
from runner.graph import edit
from runner.graph.nodes import aten


@pytest.fixture
def miscompile(monkeypatch):
    """Stands in for a fault in IREE: the ops that `is_hit` picks are lowered as negations."""

    def plant(is_hit):
        def lower(graphs, *arguments, **keywords):
            graphs = {name: edit.copy(graph) for name, graph in graphs.items()}
            for node in (node for graph in graphs.values() for node in graph.nodes if is_hit(node)):
                node.target, node.args, node.kwargs = aten.neg.default, node.args[:1], {}
            return lowering.lower(graphs, *arguments, **keywords)

        monkeypatch.setattr(unit, "lower", lower)

    return plant

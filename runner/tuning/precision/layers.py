"""Groups a model's layers, and simulates the model in PyTorch with a precision for each group."""

from __future__ import annotations

import collections
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from runner.core.interface.arrays import Run
from runner.graph.nodes import numel, operand
from runner.graph.passes.decompose import Decomposed
from runner.graph.passes.integer_layers import layers_of
from runner.graph.quantization import quant_file, scheme
from runner.graph.quantization.scheme import DataType, LayerScheme
from runner.graph.sizes import fixed

Plan: TypeAlias = tuple[DataType, ...]
"""A plan has a precision for each group of layers."""

Effects: TypeAlias = dict[DataType, float]
"""Each precision of one group adds this much to the scorer's loss."""


@dataclass(frozen=True)
class LayerGroup:
    """Holds layers that share an input or a weight, such as attention's projections. They get the same precision."""

    layers: Sequence[Node]
    labels: Mapping[str, str]
    """Each `scheme.name_of(layer)` has its name in a quantization file."""
    data_types: tuple[DataType, ...]

    @property
    def name(self) -> str:
        return ", ".join(self.labels.values())

    @property
    def weights(self) -> int:
        return sum(fixed(numel(operand(layer, 1))) for layer in self.layers)


class Layers(ABC):
    """Gives the search what differs between a model that generates and one that does not."""

    def __init__(self, graphs: Sequence[Decomposed], data_types: Sequence[DataType]) -> None:
        """The graphs must be prepared. The device has kernels for these data types."""
        layers = [layer for source in graphs for layer in layers_of(source.graph)]
        labels = quant_file.labels_of(layers)
        self.groups = [
            LayerGroup(
                own,
                {name: labels[name] for name in map(scheme.name_of, own)},
                tuple(kind for kind in data_types if all(kind in scheme.data_types_of(layer) for layer in own)),
            )
            for own in _grouped(layers)
        ]

    def uniform(self, data_type: DataType) -> Plan:
        """Returns the plan in which every group that can have the data type has it, and the others have float32."""
        return tuple(data_type if data_type in group.data_types else "FLOAT32" for group in self.groups)

    def quant_file(self, plan: Plan) -> str:
        chosen = self.scheme_for(plan)
        return quant_file.text_of(
            {label: chosen[name] for group in self.groups for name, label in group.labels.items()}
        )

    def scheme_for(self, plan: Plan) -> dict[str, LayerScheme]:
        return {name: LayerScheme(own) for group, own in zip(self.groups, plan, strict=True) for name in group.labels}

    def only(self, position: int, data_type: DataType) -> Plan:
        return tuple(data_type if n == position else "FLOAT32" for n in range(len(self.groups)))

    def prepare(self) -> Iterator[None]:
        """Does the work that the other methods need first, and yields between its steps."""
        return iter(())

    @abstractmethod
    def simulation(self, plan: Plan) -> Run: ...

    @abstractmethod
    def effects(self, position: int) -> Effects:
        """Measures what each precision of one group adds to the loss, while all other groups are in float32."""


def _grouped(layers: Sequence[Node]) -> list[list[Node]]:
    groups = collections.defaultdict[object, set[Node]](set)
    for layer in layers:
        links = [scheme.name_of(layer), (scheme.unpadded_input(layer)[0], layer.target)]
        joined = functools.reduce(set.union, (groups[link] for link in links), {layer})
        for link in [*links, *(link for link, own in groups.items() if own & joined)]:
            groups[link] = joined
    distinct = {id(own): [layer for layer in layers if layer in own] for own in groups.values()}
    return sorted(distinct.values(), key=lambda own: layers.index(own[0]))

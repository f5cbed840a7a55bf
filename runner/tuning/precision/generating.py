"""Simulates the layers of a model that generates, whose weights are quantized in blocks of 4 or 8 bits."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator, Sequence

from runner.builder.blocks import BITS, BlockGenerationUnit
from runner.core.interface.arrays import Run
from runner.graph.quantization import scheme
from runner.tuning.precision.layers import Effects, Layers, Plan
from runner.tuning.precision.samples import SampleCall
from runner.tuning.precision.scoring import Scorer


class GeneratingLayers(Layers):
    def __init__(self, unit: BlockGenerationUnit, scorer: Scorer, probed: Sequence[SampleCall]) -> None:
        super().__init__([*map(scheme.prepared, unit.functions.values())], ("INT4", "INT8", "FLOAT32"))
        self._unit, self._scorer, self._probed = unit, scorer, probed

    def prepare(self) -> Iterator[None]:
        for bits in (8, 4):
            self._unit.quantize(bits)
            yield

    def simulation(self, plan: Plan) -> Run:
        return self._unit.simulation({name: BITS[own.data_type] for name, own in self.scheme_for(plan).items()})

    def effects(self, position: int) -> Effects:
        """Runs the model with the group in int4. Its effect in int8 is smaller by as much as the whole model's is."""
        effect = self._loss(self.only(position, "INT4"))
        return {"INT4": effect, "INT8": effect * self._share_of_int8, "FLOAT32": 0.0}

    @functools.cached_property
    def _share_of_int8(self) -> float:
        return self._loss(self.uniform("INT8")) / (self._loss(self.uniform("INT4")) or 1)

    def _loss(self, plan: Plan) -> float:
        run = self.simulation(plan)
        return statistics.fmean(self._scorer.loss(call, run(call.inputs)) for call in self._probed)

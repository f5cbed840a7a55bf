"""Flash attention. A workgroup has four queries, one in each lane, and takes the keys a block at a time.

scores:  a thread for each key of the block
weights: the same, once the block's greatest score is known
values:  a thread for each feature of the result
"""

from __future__ import annotations

import math

from runner.codegen.kernels import softmax
from runner.codegen.kernels.emitter import Offset, ceil_div
from runner.codegen.kernels.functions import at_least
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.vulkan.shader import LANES, Shader, reduce_group
from runner.graph.ops.attention import Attention
from runner.graph.views import View

_BLOCK = 64
_BLOCK_STEPS = 4


def attention(k: Shader, op: Attention) -> None:
    (batches, heads, queries, features), (*_, keys, outputs) = op.query.shape, op.value.shape
    assert isinstance(features, int) and isinstance(outputs, int)
    q, key, value = (k.bind(view.extent) for view in (op.query, op.key, op.value))
    mask, result = op.mask and k.bind(op.mask.extent), k.bind(op.size)
    (batch, head, tile), thread = k.workgroups(batches, heads, ceil_div(queries, LANES), threads=_BLOCK)
    own = [k.min(tile * LANES + lane, queries - 1) for lane in range(LANES)]

    def at(view: View, position: Offset, last: Offset) -> Offset:
        place = (batch, head // (heads // view.shape[1]), position, last)
        return sum((index * stride for index, stride in zip(place, view.strides, strict=True)), view.offset)

    staged, weights = k.shared(features), k.shared(_BLOCK)
    with k.loop(thread, features, _BLOCK) as feature:
        staged[feature] = q.gather([at(op.query, query, feature) for query in own]) * op.scale
    k.barrier()

    mine = [k.min(thread + first, outputs - 1) for first in range(0, outputs, _BLOCK)]
    state = [k.vector(softmax.LOWEST), k.vector(0.0), *(k.vector(0.0) for _ in mine)]
    stop = k.min(keys, own[-1] + 1) if op.causal else keys
    with summing_loop(k, 0, stop, _BLOCK, state, _BLOCK_STEPS, softmax.accumulation(op)) as block:
        position, scores = k.min(block + thread, keys - 1), [k.vector(0.0)]
        with k.loop(0, features, carry=scores) as feature:
            scores[0] = k.fma(staged[feature], key.broadcast(at(op.key, position, feature)), scores[0])
        score = scores[0]
        if op.mask and mask:
            score = softmax.with_mask(op, score, mask.gather([at(op.mask, position, n) for n in own]))
        if op.causal:
            score = k.where(k.first_lanes(k.max(position, own[0]) - own[0]), -math.inf, score)
        score = k.choose(k.less(block + thread, stop), score, -math.inf)

        peak = at_least(state[0], reduce_group(k, thread, score, at_least))
        weights[thread] = k.exp(score - peak)
        k.barrier()
        decay = k.exp(state[0] - peak)
        sums = [softmax.decayed(op, total, decay) for total in state[1:]]
        with k.loop(0, k.min(stop - block, _BLOCK), carry=sums) as n:
            weight = weights[n]
            sums[0] += weight
            for i, feature in enumerate(mine, 1):
                sums[i] = k.fma(weight, value.broadcast(at(op.value, block + n, feature)), sums[i])
        state[:] = [peak, *sums]

    for i, feature in enumerate(mine):
        places = [((batch * queries + query) * heads + head) * outputs + feature for query in own]
        count = k.pick(k.less(thread + i * _BLOCK, outputs), queries - own[0], 0)
        result.scatter(places, softmax.normalized(op, state[2 + i], state[1]), count)

"""Generates flash attention. A workgroup has four queries, one in each lane, and takes the keys a block at a time.

Each thread computes the score of one key, and then its weight once the block's maximum is known. For the weighted sum
of the values, each thread takes a feature of the result instead.
"""

from __future__ import annotations

import math

from runner.codegen.kernels import softmax
from runner.codegen.kernels.functions import at_least
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Offset, ceil_div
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
    query_rows = [k.min(tile * LANES + lane, queries - 1) for lane in range(LANES)]

    def at(view: View, position: Offset, last: Offset) -> Offset:
        place = (batch, head // (heads // view.shape[1]), position, last)
        return sum((index * stride for index, stride in zip(place, view.strides, strict=True)), view.offset)

    staged, weights = k.shared(features), k.shared(_BLOCK)
    with k.loop(thread, features, _BLOCK) as feature:
        staged[feature] = q.gather([at(op.query, query, feature) for query in query_rows]) * op.scale
    k.barrier()

    own_features = [k.min(thread + first, outputs - 1) for first in range(0, outputs, _BLOCK)]
    state = [k.vector(softmax.LOWEST), k.vector(0.0), *(k.vector(0.0) for _ in own_features)]
    stop = k.min(keys, query_rows[-1] + 1 + op.past) if op.causal else keys
    with summing_loop(k, 0, stop, _BLOCK, state, _BLOCK_STEPS, softmax.accumulation(op)) as block:
        position, scores = k.min(block + thread, keys - 1), [k.vector(0.0)]
        with k.loop(0, features, carry=scores) as feature:
            scores[0] = k.fma(staged[feature], key.broadcast(at(op.key, position, feature)), scores[0])
        score = scores[0]
        if op.mask and mask:
            score = softmax.with_mask(op, score, mask.gather([at(op.mask, position, n) for n in query_rows]))
        if op.causal:
            own_key = query_rows[0] + op.past
            score = k.where(k.first_lanes(k.max(position, own_key) - own_key), -math.inf, score)
        score = k.choose(k.less(block + thread, stop), score, -math.inf)

        maximum = at_least(state[0], reduce_group(k, thread, score, at_least))
        weights[thread] = k.exp(score - maximum)
        k.barrier()
        decay = k.exp(state[0] - maximum)
        acc = [softmax.decayed(op, total, decay) for total in state[1:]]
        with k.loop(0, k.min(stop - block, _BLOCK), carry=acc) as n:
            weight = weights[n]
            acc[0] += weight
            for i, feature in enumerate(own_features, 1):
                acc[i] = k.fma(weight, value.broadcast(at(op.value, block + n, feature)), acc[i])
        state[:] = [maximum, *acc]

    for i, feature in enumerate(own_features):
        places = [((batch * queries + query) * heads + head) * outputs + feature for query in query_rows]
        count = k.pick(k.less(thread + i * _BLOCK, outputs), queries - query_rows[0], 0)
        result.scatter(places, softmax.normalized(op, state[2 + i], state[1]), count)

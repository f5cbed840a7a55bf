"""Generates attention for a single query, as in a decoder's step, where queries would fill one lane of each vector.

Here the features lie along the lanes, and an online softmax takes one vector's worth of keys at a time.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

from runner.codegen.kernels import softmax
from runner.codegen.kernels.cpu.tiles import lane_counts, share, sweep
from runner.codegen.kernels.emitter import Kernel
from runner.codegen.kernels.functions import at_least, exp
from runner.codegen.kernels.summation import summing_loop
from runner.codegen.kernels.values import Offset, unravel
from runner.graph.ops.attention import Attention
from runner.graph.sizes import fixed
from runner.graph.views import View

_MAX_OUTPUTS = 256
_KEY_BLOCK = 256


def applies(op: Attention) -> bool:
    is_dense = all(view.strides[3] == 1 for view in (op.query, op.key, op.value))
    is_dense &= op.mask is None or op.mask.strides[2] == 1
    return op.query.shape[2] == 1 and is_dense and not op.causal and fixed(op.shape[3]) <= _MAX_OUTPUTS


def attention(k: Kernel, op: Attention) -> None:
    (batches, heads, _, features), keys, outputs = op.query.shape, op.key.shape[2], fixed(op.shape[3])
    q, key, value = (k.bind(view.extent) for view in (op.query, op.key, op.value))
    mask, result, weights = op.mask and k.bind(op.mask.extent), k.bind(op.size), k.scratch(k.lanes)
    columns = [(j * k.lanes, count) for j, count in enumerate(lane_counts(outputs, k.lanes))]

    with k.loop(*share(k, batches * heads, keys * (features + outputs))) as pair:
        batch, head = unravel(pair, (batches, heads))

        def at(view: View, position: Offset) -> Offset:
            start = view.offset + batch * view.strides[0] + head // (heads // view.shape[1]) * view.strides[1]
            return start + position * view.strides[2]

        state = [k.vector(softmax.LOWEST), k.vector(0.0), *(k.vector(0.0) for _ in columns)]
        with summing_loop(k, 0, keys, k.lanes, state, _KEY_BLOCK // k.lanes, softmax.accumulation(op)) as first:
            count, dots = k.min(k.lanes, keys - first), [k.vector(0.0)] * k.lanes

            def multiply(feature: Offset, length: int) -> None:
                q_part = q.load(at(op.query, 0) + feature, length)
                for n, total in enumerate(dots):
                    key_part = key.load(at(op.key, first + k.min(n, count - 1)) + feature, length)
                    dots[n] = k.fma(q_part, key_part, total)

            sweep(k, fixed(features), k.lanes, multiply, dots)
            scores = reduce(add, k.transpose(dots)) * op.scale
            if op.mask and mask:
                scores = softmax.with_mask(op, scores, mask.load(at(op.mask, first), count))
            scores = k.where(k.first_lanes(count), scores, -math.inf)

            maximum = at_least(state[0], k.fold_lanes(scores, at_least))
            exps, decay = exp(scores - maximum), exp(state[0] - maximum)
            weights.store(0, exps)
            acc = [softmax.decayed(op, total, decay) for total in state[2:]]
            with k.loop(0, count, carry=acc) as n:
                weight, row = weights.broadcast(n), at(op.value, first + n)
                for j, (column, length) in enumerate(columns):
                    acc[j] = k.fma(weight, value.load(row + column, length), acc[j])
            state[:] = [maximum, k.fma(state[1], decay, exps), *acc]

        weight = k.sum_lanes(state[1])
        for (column, length), total in zip(columns, state[2:], strict=True):
            result.store(pair * outputs + column, softmax.normalized(op, total, weight), length)

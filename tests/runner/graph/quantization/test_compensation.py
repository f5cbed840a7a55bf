import json
from pathlib import Path

import torch
from torch import nn

import runner
from runner.graph.ops import integer
from runner.graph.quantization import compensation


def correlated_rows(count, mixing):
    return torch.randn(count, len(mixing)) @ mixing + 0.2 * torch.randn(count, mixing.shape[1])


def test_rounding_errors_cancel_on_unseen_rows_and_no_pair_can_saturate():
    mixing, weight = torch.randn(6, 301), torch.rand(64, 301)
    weight[5] = 0
    unseen = correlated_rows(500, mixing)
    seen, scales = correlated_rows(500, mixing), integer.limited_scales(weight)
    state = torch.get_rng_state()
    shifted = compensation.shifted(weight, scales, compensation.principal_components(seen, 8))
    assert torch.equal(state, torch.get_rng_state())
    nearest, ours = (integer.fake_quantize_weight(own, scales) for own in (weight, shifted))
    assert (unseen @ (ours - weight).T).norm() < 0.5 * (unseen @ (nearest - weight).T).norm()
    assert (ours[:, :300] / scales[:, None]).nan_to_num().round().unflatten(1, (-1, 2)).sum(2).max() <= 128


def test_a_build_rounds_its_weights_for_the_components_in_its_file():
    """The images are constant and need no rounding, so all of the error is in the sum of each filter's weights."""
    layer, x = nn.Conv2d(24, 40, 3), torch.full((1, 24, 5, 5), 3.0)
    entry, errors = {"data_type": "INT8", "input_scale": 1 / 32, "input_zero_point": 128}, []
    for corrections in ({}, {"input_components": [[3] * 216]}):
        Path("quant.json").write_text(json.dumps({"op_info": {"0": entry}, "corrections": {"0": corrections}}))
        compiled = runner.compile(nn.Sequential(layer), x, dtype="int8", quant_file="quant.json")
        assert compiled.verification.verified
        errors.append((compiled(x) - layer(x)).norm())
    assert errors[1] < errors[0] / 3

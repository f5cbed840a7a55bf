import collections
import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.core.interface import dtypes
from tests.support import assert_close, mlp

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    pair: Pair
    label: str


def test_arguments_and_results_keep_their_structure():
    def model(x, extras, mask=None, scale=1.0, *, mode="a"):
        total = x * scale + extras["bias"][0]
        return {"b": total, "a": (~mask, None), "box": Box(Pair(x.amin(), x.amax()), mode), "top": x.max(0)}

    x, extras, mask = torch.randn(3, 2), {"bias": [torch.randn(2)], "n": 4}, torch.tensor([True, False])
    compiled, expected = runner.compile(model, (x, extras), {"mask": mask}), model(x, extras, mask)
    for result in (
        compiled(x, extras, mask=mask),
        compiled(x, extras, mask, 1.0),
        compiled(mask=mask, extras=extras, x=x),
    ):
        assert list(result) == list(expected)
        assert result["box"] == expected["box"]
        assert type(result["top"]) is type(expected["top"])
        torch.testing.assert_close(
            [result[key] for key in ("a", "b", "top")], [expected[key] for key in ("a", "b", "top")]
        )

    compiled.save("bundle")
    box = runner.load("bundle")(x, extras, mask)["box"]
    assert box.label == box["label"] == box[1] == "a"
    assert box.pair.high == x.max()

    with pytest.raises(runner.RunnerError, match=r"`extras\.n` was fixed at 4 .* is now 5"):
        compiled(x, extras | {"n": 5}, mask)
    with pytest.raises(runner.RunnerError, match="compiled without `scale`"):
        compiled(x, extras, mask, scale=2.0)


def test_dtypes_are_kept():
    def model(double, byte, flag, empty):
        return double + 1e-12, byte + byte, flag & (byte > 1), empty * 2, byte.to(torch.int16) - 300

    inputs = (
        torch.ones(2, dtype=torch.float64),
        torch.full((2,), 100, dtype=torch.uint8),
        torch.tensor(True),
        torch.ones(0, 3),
    )
    torch.testing.assert_close(runner.compile(model, inputs)(*inputs), model(*inputs), rtol=0, atol=0)


def test_a_bfloat16_model_takes_and_gives_bfloat16():
    layer, x = nn.Linear(4, 4).bfloat16(), torch.randn(3, 4).bfloat16()
    compiled = runner.compile(layer, (x,))
    torch.testing.assert_close(compiled(x), layer(x))
    assert compiled(x.float().numpy().astype(ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


def test_a_lower_dtype_halves_the_weights_and_keeps_the_interface(tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)), torch.randn(4, 256)
    sizes = {}
    for dtype in ("fp32", "bf16"):
        compiled = runner.compile(model, (x,), dtype=dtype)
        compiled.save(dtype)
        sizes[dtype] = (tmp_path / dtype / "weights.safetensors").stat().st_size
    assert sizes["bf16"] < 0.51 * sizes["fp32"]
    assert compiled(x).dtype == torch.float32
    assert compiled.verification.verified
    assert 1e-4 < compiled.verification.relative_error < 1e-2


def test_the_callers_model_inputs_and_random_state_are_not_changed():
    model, x = mlp(), torch.randn(2, 8)
    before = [tensor.clone() for tensor in (x, torch.get_rng_state(), *model.parameters())]
    runner.compile(model, x)(x)
    torch.testing.assert_close([x, torch.get_rng_state(), *model.parameters()], before, rtol=0, atol=0)


def test_an_exported_program_and_a_bound_method_compile():
    model, x = mlp(), torch.randn(2, 8)
    assert_close(runner.compile(torch.export.export(model, (x,)))(x), model(x))
    assert isinstance(runner.compile(model.forward, (x.numpy(),))(x.numpy()), np.ndarray)


def test_an_input_that_the_model_changes_is_changed_by_the_call_and_not_by_the_build():
    def step(cache, row):
        cache[1] += row
        return cache.sum()

    cache, row = torch.zeros(3, 2), torch.ones(2)
    compiled = runner.compile(step, (cache, row))
    assert [float(compiled(cache, row)), float(compiled(cache.numpy(), row.numpy()))] == [2, 4]
    assert cache.tolist() == [[0, 0], [2, 2], [0, 0]]
    with pytest.raises(runner.RunnerError, match="changes `cache` in place, and it shares memory with `row`"):
        compiled(cache, cache[1])


def test_every_ordinary_dtype_passes_in_through_arithmetic_and_out():
    inputs = [(torch.arange(4) + 100).to(getattr(torch, name)) for name in dtypes.NAMES]

    def model(*tensors):
        return [(x.clone(), x * x, None if x.is_complex() else (x.float(), x != 101)) for x in tensors]

    torch.testing.assert_close(runner.compile(model, inputs)(*inputs), model(*inputs), rtol=0, atol=0)

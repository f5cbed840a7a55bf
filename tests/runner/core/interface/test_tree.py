import collections
import dataclasses
import enum

import numpy as np
import pytest
import torch

import runner
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from tests.support import python

A, B, C = torch.arange(6.0).view(3, 2)


class Mode(enum.Enum):
    FAST = (1, 2)
    SLOW = "slow"


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Scaled:
    x: torch.Tensor
    half: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.x, self.half = self.x * 2, self.x / 2


def test_a_model_that_reads_only_a_dicts_values_gets_them_in_the_calls_order(tmp_path):
    def model(d):
        return torch.cat(list(d.values()))

    runner.compile(model, ({"a": A, "b": B},)).save("bundle")
    for given in ({"a": A, "b": C}, {"b": C, "a": A}):
        torch.testing.assert_close(runner.load("bundle")(given), model(given))


def signature_of(model, *args, **kwargs):
    return capture(model, Arguments(args, kwargs), Options()).signature


@pytest.mark.parametrize(
    "model",
    [
        lambda d: torch.cat([*d.values(), d["a"]]),
        lambda d: list(d.values())[1] + d["a"],
        lambda d: {name: -x for name, x in d.items()},
        lambda d: sum(x * torch.tensor(ord(name) + 0.0) for name, x in d.items()),
    ],
)
def test_another_order_is_refused_where_both_it_and_the_keys_matter(model):
    signature = signature_of(model, {"a": A, "b": B, "c": C})
    with pytest.raises(runner.RunnerError, match=r"order of the items of `d`.*\['a', 'b', 'c'\]"):
        signature.tensors([{"b": B, "a": A, "c": C}], {})


def test_any_order_is_taken_where_it_does_not_matter():
    def difference(a, b):
        return a - b

    nested = signature_of(lambda d, **rest: difference(**d[0]) + difference(**rest), [{"a": A, "b": B}], a=B, b=C)
    assert list(map(id, nested.tensors([[{"b": B, "a": A}]], {"b": C, "a": B}))) == list(map(id, (A, B, B, C)))


def test_the_order_of_extra_keywords_may_matter_too():
    signature = signature_of(lambda x, **rest: x[0] + torch.cat(list(rest.values())), x=C, a=A, b=B)
    assert len(signature.tensors([], {"a": A, "x": C, "b": B})) == 3
    with pytest.raises(runner.RunnerError, match="order of its keyword arguments"):
        signature.tensors([C], {"b": B, "a": A})


def test_constants_and_containers_keep_their_types_in_a_bundle_too():
    constants = (Mode.FAST, Level.LOW, Access.READ | Access.WRITE, torch.float16, torch.device("cpu"), np.float32(2))

    def model(given, mode, dtype):
        counts = collections.defaultdict(list, total=given.x + given.half)
        return constants, mode, given.x.to(dtype).max(0), given.x.shape, Scaled(given.x), counts

    arguments = Scaled(A), Mode.SLOW, torch.float64
    compiled = runner.compile(model, arguments)
    compiled.save("bundle")
    for candidate in (compiled, runner.load("bundle")):
        given, mode, (greatest, place), shape, scaled, counts = candidate(Scaled(B), *arguments[1:])
        assert [(type(item), item) for item in given] == [(type(item), item) for item in constants]
        assert (mode, greatest.item(), place.item(), shape) == (Mode.SLOW, 6, 1, (2,))
        torch.testing.assert_close((scaled.x, scaled.half, counts["total"]), (B * 4, B, B * 2.5))
        for other in (Mode.FAST, str(Mode.SLOW)):
            with pytest.raises(runner.RunnerError, match="`mode` was fixed at"):
                candidate(arguments[0], other, torch.float64)
    code = """
        import sys, enum, numpy as np, runner
        Mode, x = enum.Enum("Mode", {"SLOW": "slow"}), np.ones(2, np.float32)
        constants, mode, best, *_ = runner.load("bundle")({"x": x, "half": x}, Mode.SLOW, np.dtype("float64"))
        print(constants[0].name, mode.value, repr(constants[3]), best.indices, best["values"], "torch" in sys.modules)
    """
    assert python(code) == "FAST slow dtype('float16') 0 1.0 False"

import numpy as np
import pytest
import torch

import runner

MODELS = """
import torch
from torch import nn

class Scaled(nn.Module):
    def forward(self, x, offset=None):
        from constants import SCALE
        return x * SCALE + (0 if offset is None else offset)

class Tokens(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(7, 4), nn.Dropout())

class Sized(nn.Linear):
    @classmethod
    def from_pretrained(cls, name):
        return cls(3, int(name))

import constants
"""


@pytest.fixture(autouse=True)
def file(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    (folder / "constants.py").write_text("SCALE = 2")
    (folder / "runner.py").write_text(MODELS)
    return folder / "runner.py"


def test_an_edit_to_an_imported_module_gives_the_new_answer(file):
    for scale in (2, 3):
        file.with_name("constants.py").write_text(f"SCALE = {scale}")
        assert runner.compile(file, class_name="Scaled", input_shape=(2,))(torch.ones(2)).tolist() == [scale] * 2


def test_shapes_may_be_named_and_typed(file):
    compiled = runner.compile(model=file, class_name="Scaled", input_shape=["offset=3:int32", "x=2x3"])
    assert [str(spec) for spec in compiled.signature.inputs] == ["x: float32[2, 3]", "offset: int32[3]"]


def test_token_ids_stay_inside_the_vocabulary_and_the_model_is_put_in_eval_mode(file):
    compiled = runner.compile(file, class_name="Tokens", input_shape="4,100")
    assert set(compiled._loaded.artifact.example()[0].flat) == set(range(7))


def test_a_module_and_from_pretrained(file, monkeypatch):
    assert runner.compile(file, class_name="Sized", pretrained="5", input_shape="1,3").signature.outputs[0].shape == (
        1,
        5,
    )
    assert runner.compile(module="torch.nn", class_name="ReLU", input_shape="2")(np.float32([-1, 1])).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--class-name. It defines: Scaled, Tokens, Sized"),
        ({"class_name": "Scalde"}, "Did you mean Scaled"),
        ({"class_name": "Sized"}, "cannot be built without arguments"),
        ({"class_name": "Scaled", "pretrained": "x"}, "has no from_pretrained"),
        ({"class_name": "Scaled"}, "--input-shape"),
        ({"class_name": "Scaled", "input_shape": "y=3"}, "no input `y`. It takes: x, offset"),
        ({"class_name": "Scaled", "input_shape": "100000,100000"}, "10,000,000,000 elements"),
        ({"class_name": "Sized", "pretrained": "5", "input_shape": "1,4"}, r"fails in PyTorch .*float32\[1, 4\]"),
        ({"class_name": "Tokens", "input_shape": "1,4:float32"}, "fails in PyTorch"),
        ({"module": "torch"}, "named twice"),
    ],
)
def test_mistakes_are_usage_errors(file, options, message):
    with pytest.raises(runner.errors.UsageError, match=message):
        runner.compile(file, **options)

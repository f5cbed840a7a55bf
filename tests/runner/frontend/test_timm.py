"""timm needs a torchvision that matches torch: scripts/test-timm runs these in an environment that has one."""

import json
import sys

import pytest
import torch

import runner
from tests.support import assert_close


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    fields = {"architecture": "test_efficientnet", "num_classes": 7, "pretrained_cfg": {"input_size": [3, 40, 40]}}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def test_without_timm_the_install_command_is_given(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(runner.RunnerError, match=r"pip install 'tankrun\[timm\]'"):
        runner.compile(folder)


def test_a_folder_declares_its_input_and_needs_weights_unless_they_are_random(folder):
    pytest.importorskip("timm")
    with pytest.raises(runner.RunnerError, match=r"no model\.safetensors"):
        runner.compile(folder)
    assert str(runner.compile(folder, random_weights=True).signature) == (
        "(x: float32[1, 3, 40, 40]) -> (output: float32[1, 7])"
    )


@pytest.mark.hub
def test_a_hub_model_agrees_with_timms_own_loading_of_it():
    timm, name, x = pytest.importorskip("timm"), "timm/resnet18.a1_in1k", torch.randn(1, 3, 224, 224)
    compiled = runner.compile(name)
    assert (compiled.recipe.name, runner.compile(name, offline=True).cache) == ("fused", "hit")
    assert_close(compiled(x), timm.create_model(f"hf-hub:{name}", pretrained=True).eval()(x))

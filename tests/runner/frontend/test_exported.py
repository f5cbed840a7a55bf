import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import runner
from tests.support import Lambda, assert_close, mlp, python


class Scaled(torch.nn.Linear):
    def forward(self, x, *, scales):
        return {"y": super().forward(x) * scales[0]}


def test_a_file_brings_its_example_its_keywords_and_its_dynamic_sizes():
    model, rows = Scaled(8, 3), Dim("rows", max=20)
    shapes = {"x": {0: rows}, "scales": [{0: rows}]}
    exported = torch.export.export(model, (torch.randn(4, 8),), {"scales": [torch.randn(4, 1)]}, dynamic_shapes=shapes)
    torch.export.save(exported, "model.pt2")
    compiled, x, scales = runner.compile("model.pt2"), torch.randn(7, 8), [torch.randn(7, 1)]
    assert_close(compiled(x, scales=scales)["y"], model(x, scales=scales)["y"])
    with pytest.raises(runner.RunnerError, match="from 1 to 20"):
        compiled(torch.ones(21, 8), scales=[torch.ones(21, 1)])
    assert python("import runner, sys; print(runner.compile('model.pt2').cache, 'torch' in sys.modules)") == "hit False"


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_file_with_a_pickled_object_or_no_program_is_refused():
    torch.export.save(torch.export.export(Lambda(lambda m, x: m.mlp(x), mlp=mlp()), (torch.ones(2, 8),)), "good.pt2")
    torch.save(Touch(), payload := io.BytesIO(), pickle_module=pickle)
    with zipfile.ZipFile("good.pt2") as good, zipfile.ZipFile("object.pt2", "w") as changed:
        for name in good.namelist():
            changed.writestr(name, payload.getvalue() if "sample_inputs" in name else good.read(name))
    Path("empty.pt2").touch()
    for name in ("object.pt2", "empty.pt2"):
        with pytest.raises(runner.RunnerError, match=f"Cannot read {name} as an exported program"):
            runner.compile(name)
    assert not Path("unpickled").exists()

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

import runner
from tests.support import assert_close, tankrun

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x).exp()
        return self.second(x).exp()
"""


def saved(folder):
    entries = json.loads((Path(folder) / "index.json").read_text())["tensors"]
    assert {path.name for path in Path(folder).iterdir()} == {"index.json", *(entry["tensor"] for entry in entries)}
    return entries, [np.load(Path(folder) / entry["tensor"]) for entry in entries]


def test_a_cache_hit_and_a_bundle_save_every_dispatch_by_its_op(capfd):
    Path("net.py").write_text(MODEL)
    net = ("net.py", "--input-shape", "4x8")
    tankrun(capfd, "compile", *net, "-o", "net.tankrun")
    assert not Path("tensor-debug").exists()
    assert tankrun(capfd, "run", *net, "--enable-tensor-debug", "--save-outputs", "y.npy")[1]["cache"] == "hit"
    entries, arrays = saved("tensor-debug")
    assert [(entry["op"], entry["module"], entry["line"]) for entry in entries] == [
        ("linear", "first", 10),
        ("aten.exp.default", None, 10),
        ("linear", "second", 11),
        ("aten.exp.default", None, 11),
    ]
    np.testing.assert_allclose(arrays[1].ravel(), np.exp(arrays[0]).ravel(), rtol=1e-5)
    assert arrays[3].tobytes() == np.load("y.npy").tobytes()

    np.save("x.npy", np.ones((4, 8), np.float32))
    tankrun(capfd, "run", "net.tankrun", "--enable-tensor-debug", "--inputs", "x.npy", "--save-outputs", "y.npy")
    entries, others = saved("tensor-debug-2")
    assert [entry["op"] for entry in entries] == ["linear_0", "torch.aten.exp"] * 2
    assert others[3].tobytes() == np.load("y.npy").tobytes() != saved("tensor-debug")[1][3].tobytes()


def test_dynamic_sizes_and_other_dtypes():
    x = torch.randn(3, 5).bfloat16()
    options = {"enable_tensor_debug": True, "debug_data_dir": "my dumps"}
    runner.compile(lambda x: (x.exp(), x.argmax(1)), (x,), dynamic_shapes=({0: "rows"},), **options)
    arrays = {array.dtype.name: array for array in saved("my dumps/tensor-debug")[1]}
    assert arrays["float32"].ravel().tolist() == x.exp().ravel().tolist()
    assert arrays["int64"].tolist() == x.argmax(1).tolist()


def test_a_check_saves_the_wrong_tensors(wrong_linear_kernel):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert runner.check(layer, (x,), enable_tensor_debug=True).verified is False
    (wrong,) = saved("tensor-debug")[1]
    assert_close(torch.from_numpy(wrong), runner.compile(layer, (x,), verify=False)(x))
    assert not torch.allclose(torch.from_numpy(wrong), layer(x), atol=1e-4)

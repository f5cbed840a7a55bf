import pytest
import torch
from torch import nn

import runner
from tests.support import assert_close, with_statistics

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

X = torch.randn(2, 3, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.dropout = with_statistics(nn.BatchNorm1d(3)), nn.Linear(8, 4), nn.Dropout()

    def forward(self, x, scale: int = 2):
        if x.shape[0] > 1:
            x = x * scale
        return self.dropout(self.layer(self.norm(x)))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def branching(x):
    return x + 1 if bool(x.sum() > 0) else x


def listing(x):
    return x * torch.tensor([[1.0], [2.0], [3.0]])


def loaded(module):
    torch.jit.save(module, "model.pt")
    return torch.jit.load("model.pt")


def test_a_loaded_module_gets_our_kernels_and_keeps_its_parameters_names():
    model, x = loaded(torch.jit.script(Net().eval())), torch.randn_like(X)
    compiled = runner.compile(model, (X,))
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    assert_close(compiled(x=x, scale=2), model(x))


def test_scripted_and_traced_modules_may_be_parts_of_another():
    traced = torch.jit.trace(nn.Linear(4, 8).eval(), torch.randn(1, 4))
    model = nn.Sequential(torch.jit.script(Net()), traced, torch.jit.freeze(torch.jit.script(Net().eval())))
    model[0].eval()
    x = torch.randn_like(X)
    assert_close(runner.compile(model, (X,))(x), model(x))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Net, r"training mode.*\n.*eval\(\)"),
        (lambda: Net().train(), r"training mode.*\n.*eval\(\)"),
        (Counter, "assigns to an attribute"),
        (lambda: branching, r"this line of TorchScript: if bool.*\n.*torch.where"),
        (lambda: listing, r"this line of TorchScript: .*torch.tensor.*\n.*torch.jit.trace"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_cause(source, cause):
    with pytest.raises(runner.RunnerError, match=cause):
        runner.compile(loaded(torch.jit.script(source())), (X,))

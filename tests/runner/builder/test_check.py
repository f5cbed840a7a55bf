import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.codegen import iree_compile, lowering
from runner.codegen.kernels import cpu
from runner.core import process
from runner.graph.nodes import aten
from runner.graph.ops.linear import Linear
from runner.graph.passes import epilogues
from runner.runtime.verify.results import STRUCTURED
from tests.support import Lambda, mlp, stored_files

X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.dense, self.activation = nn.Linear(8, 8), activation

    def forward(self, x):
        hidden = self.dense(x)
        return self.activation(hidden) + x.flip(0)


def blocks(*activations):
    return nn.Sequential(*map(Block, activations)).eval()


def reproduce(fault):
    """Runs the reproducer from elsewhere, with nothing of ours in reach but IREE's own tools."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    command = [Path(fault.reproducer) / "reproduce.sh"]
    result = subprocess.run(command, env={"PATH": path}, capture_output=True, text=True, timeout=120, check=False)
    return result.returncode, result.stdout + result.stderr


def mend(fault, op):
    source = Path(fault.reproducer) / "model.mlir"
    source.write_text(source.read_text().replace("torch.aten.neg", f"torch.aten.{op}"))


def names(fault):
    return [(origin.op.split(".")[1], origin.module) for origin in fault.ops]


def test_a_right_model_has_a_comparison_for_each_output_and_leaves_nothing(cache):
    result = runner.check(Lambda(lambda m, x: {"y": m.net(x), "best": x.argmax(1)}, net=mlp()), (X,))
    assert isinstance(result, runner.Verification)
    assert (result.verified, result.recipe, result.fault, result.avoided) == (True, "fused", None, ())
    assert [(check.output, check.draw) for check in result.checks] == [
        (output, draw) for draw in ("example", "second draw", *STRUCTURED) for output in ("y", "best")
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.fault = None
    assert not stored_files(cache) and not (cache / "reproducers").exists()


def test_a_wrong_kernel_is_reported_though_a_build_falls_back_from_it(wrong_linear_kernel, cache):
    result = runner.check(blocks(torch.relu, torch.relu), (X,))
    fault = result.fault
    assert (result.verified, fault.kind, names(fault)) == (False, "mismatch", [("linear", "0.dense")])
    assert (fault.culprit.file, fault.culprit.code) == (__file__, "hidden = self.dense(x)")
    assert Path(__file__).read_text().splitlines()[fault.culprit.line - 1].strip() == fault.culprit.code
    assert Path(fault.reproducer).parent == cache / "reproducers"
    status, output = reproduce(fault)
    assert status == 1 and "[FAILED] result[0]: element at index" in output


@pytest.mark.thorough
def test_a_fault_in_an_epilogue_needs_both_ops(monkeypatch):
    monkeypatch.setitem(epilogues._FUNCTIONS, aten.tanh.default, "sigmoid")
    fault = runner.check(blocks(nn.ReLU(), nn.Tanh(), nn.Tanh()), (X,)).fault
    assert names(fault) == [("linear", "1.dense"), ("tanh", "1.activation")]
    assert "only when compiled with aten.linear.default in 1.dense" in str(fault)
    assert reproduce(fault)[0] == 1


@pytest.mark.thorough
def test_a_fault_that_exposing_the_intermediate_would_hide(miscompile):
    def is_hit(node):
        source = node.target is aten.exp.default and node.args[0]
        return source and source.target is aten.floor.default and len(source.users) == 1

    def model(x, ids):
        whole = x.exp().floor()
        x = whole.exp() + whole
        floored, other = (3 * x).floor(), x.erf()
        return ids + 1, floored.exp() * other

    miscompile(is_hit)
    fault = runner.check(model, (X, torch.arange(3))).fault
    assert names(fault) == [("floor", None), ("exp", None)]
    assert fault.culprit.code == "return ids + 1, floored.exp() * other"
    assert reproduce(fault)[0] == 1
    mend(fault, "exp")
    status, output = reproduce(fault)
    assert status == 0 and "[SUCCESS]" in output


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
@pytest.mark.thorough
def test_a_reproducer_passes_once_the_fault_is_mended_in_any_dtype(dtype, miscompile):
    miscompile(lambda node: node.target is aten.sign.default)
    fault = runner.check(lambda x: x.sign(), (torch.arange(1, 7).to(dtype).view(2, 3),)).fault
    assert "element at index" in reproduce(fault)[1]
    mend(fault, "sign")
    assert reproduce(fault)[0] == 0


def test_a_fault_that_only_the_random_case_shows(wrong_linear_kernel):
    result = runner.check(nn.Linear(8, 8), (torch.zeros(5, 8),))
    assert [check.passed for check in result.checks[:2]] == [True, False]
    assert reproduce(result.fault)[0] == 1


@pytest.mark.thorough
def test_a_fault_that_only_a_dynamic_build_has(monkeypatch):
    monkeypatch.setattr(lowering, "_is_dynamic_reshape", lambda node: False)

    def model(x):
        return x.view(*x.shape[:2], 4, 8).exp().view(-1, 32).sin()

    fault = runner.check(model, (torch.randn(8, 2, 32),), dynamic_shapes=({0: "batch", 1: "length"},)).fault
    assert fault.culprit.op == "aten.view.default"
    assert "?" in (Path(fault.reproducer) / "model.mlir").read_text()
    assert reproduce(fault)[0] != 0


def test_an_op_that_does_not_compile():
    result = runner.check(blocks(torch.relu, lambda x: torch.linalg.qr(x)[1]), (X,))
    assert (result.verified, result.fault.kind, names(result.fault)) == (False, "compile", [("linalg_qr", "1")])
    status, output = reproduce(result.fault)
    assert status != 0 and "linalg_qr" in output


def test_a_compiler_crash_that_names_no_op(monkeypatch):
    run = iree_compile._run
    crash = process.ProcessResult(-11, "", "Stack dump:")
    monkeypatch.setattr(iree_compile, "_run", lambda mlir, *rest: crash if "aten.atan" in mlir else run(mlir, *rest))
    fault = runner.check(blocks(torch.erf, torch.atan, torch.atan), (X,)).fault
    assert (fault.kind, fault.problem, names(fault)) == (
        "compile",
        "the compiler crashed with SIGSEGV",
        [("atan", "1")],
    )
    assert "aten.erf" not in (Path(fault.reproducer) / "model.mlir").read_text()


@pytest.mark.thorough
def test_a_crash_at_run_time(monkeypatch):
    def crashing(k, op, unit):
        buffers = [k.bind(4) for _ in range(3 + len(op.epilogue.operands))]
        buffers[-1].store(k.tasks(2)[0] + 2**44, k.vector(0.0))

    monkeypatch.setitem(cpu.GENERATORS, Linear, crashing)
    fault = runner.check(Lambda(lambda m, x: m.dense(x.sin()).cos(), dense=nn.Linear(8, 8)), (X,)).fault
    assert (fault.kind, names(fault)) == ("run", [("linear", "dense")])
    assert reproduce(fault)[0] not in (0, 1)


@pytest.mark.thorough
def test_a_fault_that_a_decomposition_gets_round_is_still_shown(miscompile):
    miscompile(lambda node: node.target is aten.gelu.default)
    result = runner.check(lambda x: nn.functional.gelu(x.sin()), (X,))
    assert (result.verified, result.fault) == (True, None)
    assert [(fault.kind, fault.decomposed) for fault in result.avoided] == [("mismatch", "aten.gelu.default")]
    assert reproduce(result.avoided[0])[0] == 1


def test_a_model_that_was_traced_wrongly_blames_no_op():
    fault = runner.check(lambda x: x + (1 if torch.compiler.is_exporting() else 2), (X,)).fault
    assert fault.culprit is None and "even before it is compiled" in fault.problem


def test_a_users_files_are_never_replaced_and_their_text_stays_text(wrong_linear_kernel):
    folder = Path("my $(touch owned) 'faults' (é)")
    (folder / "linear").mkdir(parents=True)
    (folder / "linear" / "model.mlir").write_text("mine")
    model = nn.Sequential()
    model.add_module("`touch owned`", nn.Linear(8, 8))
    first, again = (runner.check(model, (X,), reproducer_dir=folder).fault for _ in range(2))
    assert first.reproducer == again.reproducer == str(folder.absolute() / "linear-2")
    assert reproduce(first)[0] == 1
    assert sorted(path.name for path in folder.iterdir()) == ["linear", "linear-2"]
    assert (folder / "linear" / "model.mlir").read_text() == "mine"
    assert not list(Path().rglob("owned"))


def test_a_compiled_model_is_checked_against_its_goldens():
    # With tanh, since a product alone may be PyTorch's to the last bit.
    compiled = runner.compile(nn.Sequential(nn.Linear(64, 8), nn.Tanh()), (torch.randn(5, 64),))
    compiled.save("model.tankrun")
    assert runner.check(compiled).verified
    strict = runner.check("model.tankrun", rtol=0, atol=1e-12)
    assert (strict.verified, strict.fault.culprit) == (False, None)
    assert reproduce(strict.fault)[0] == 1
    with pytest.raises(runner.RunnerError, match="only for its own example"):
        runner.check(compiled, (torch.randn(5, 64),))


def test_a_module_without_a_graph_is_reproduced_whole():
    text = "func.func @main(%x: T) -> T {\n%y = math.OP %x : T\nreturn %y : T\n}".replace("T", "tensor<4xf64>")
    Path("good.mlir").write_text(text.replace("OP", "absf"))
    Path("bad.mlir").write_text(text.replace("OP", "erf"))
    assert runner.check("good.mlir").to_json().items() >= {"verified": None, "fault": None}.items()
    fault = runner.check("bad.mlir").fault
    assert (fault.kind, fault.problem, fault.culprit) == ("compile", "failed to legalize operation 'math.erf'", None)
    assert "math.erf" in reproduce(fault)[1]

import logging
import re

import pytest
import torch
from torch import nn

import runner
from runner.builder import fallback, isolated_run, unit
from runner.codegen import iree_compile, lowering
from runner.codegen.kernels import cpu
from runner.core.options.table import Options
from runner.core.recipes import fallback_order as recipes_for
from runner.errors import BuildError, CompileTimeoutError, RunnerWarning, TrialError, VerificationError
from runner.graph.ops.linear import Linear
from tests.support import assert_close, mlp, stored_files

X = torch.randn(5, 8)


def test_a_wrong_kernel_is_refused_and_not_cached(wrong_linear_kernel, monkeypatch, cache):
    monkeypatch.setattr(fallback, "fallback_order", lambda *request: recipes_for(*request)[:2])
    with pytest.raises(
        VerificationError, match=r"wrong in `output`.* is .*, and should be .*\nIt would pass with --rtol"
    ):
        runner.compile(mlp(), (X,))
    assert not stored_files(cache)


def test_the_tolerance_that_a_failure_names_does_pass(wrong_linear_kernel, monkeypatch):
    monkeypatch.setattr(fallback, "fallback_order", lambda *request: recipes_for(*request)[:1])
    model = mlp()
    with pytest.raises(VerificationError) as failure:
        runner.compile(model, (X,))
    _, rtol, _, atol = str(failure.value).split("pass with ")[1].splitlines()[0].removesuffix(".").split()
    assert runner.compile(model, (X,), rtol=rtol, atol=atol).verification.relative_error > 1e-4
    with pytest.raises(VerificationError):
        runner.compile(model, (X,))


def test_a_wrong_kernel_falls_back_says_so_and_is_remembered(wrong_linear_kernel, compiles, cache):
    model = mlp()
    with pytest.warns(
        RunnerWarning, match="`iree-tiled`, because `fused` failed: The compiled model is wrong"
    ) as caught:
        compiled = runner.compile(model, (X,))
    assert_close(compiled(X), model(X))
    assert str(caught[0].message).endswith("the op at fault is aten.linear.default in 0.")
    compiles.clear()
    assert not any(b"linear_0" in path.read_bytes() for path in stored_files(cache))
    with pytest.warns(RunnerWarning, match="`fused` failed"):
        assert runner.compile(mlp(), (X,)).recipe.name == "iree-tiled"
    assert not compiles


def test_an_unverified_build_never_passes_for_a_verified_one(wrong_linear_kernel):
    model = mlp()
    unverified = runner.compile(model, (X,), verify=False)
    assert (unverified.verification.verified, unverified.recipe.name) == (None, "fused")
    with pytest.warns(RunnerWarning):
        assert runner.compile(model, (X,)).recipe.name == "iree-tiled"


def test_a_kernel_that_crashes_costs_only_its_recipe(monkeypatch):
    def crashing(k, op, unit):
        buffers = [k.bind(4) for _ in range(3 + len(op.epilogue.operands))]
        buffers[-1].store(k.tasks(2)[0] + 2**44, k.vector(0.0))

    monkeypatch.setitem(cpu.GENERATORS, Linear, crashing)
    with pytest.warns(RunnerWarning, match="crashed with SIG"):
        assert runner.compile(nn.Linear(8, 8), (X,)).verification.verified


def test_a_recipe_that_was_killed_from_outside_is_tried_again(monkeypatch):
    model, run = mlp(), isolated_run.run

    def killed(program, *arguments):
        if b"linear_0" in program.read_bytes():
            raise TrialError("the compiled program crashed with SIGKILL")
        return run(program, *arguments)

    monkeypatch.setattr(isolated_run, "run", killed)
    with pytest.warns(RunnerWarning, match="SIGKILL"):
        assert runner.compile(model, (X,)).recipe.name == "iree-tiled"
    monkeypatch.setattr(isolated_run, "run", run)
    assert runner.compile(model, (X,)).recipe.name == "fused"


def test_a_fault_that_the_example_hides_is_found_by_the_random_case(wrong_linear_kernel):
    with pytest.warns(RunnerWarning, match="on the second test case"):
        runner.compile(nn.Linear(8, 8), (torch.zeros(5, 8),))


def test_an_op_that_iree_lacks_is_named_with_its_line_and_a_reproducer(cache):
    class Factor(nn.Module):
        def forward(self, x):
            return torch.linalg.qr(x.sin())[0]

    with pytest.raises(BuildError) as failure:
        runner.compile(nn.Sequential(nn.ReLU(), Factor()), (X,))
    lines = str(failure.value).splitlines()
    assert re.fullmatch(
        r".* aten.linalg_qr.default in 1, at .*test_fallback.py:\d+: return torch.linalg.qr.*", lines[-3]
    )
    assert lines[-2] == f"Reproducer: {cache / 'reproducers' / 'linalg_qr'}"
    assert "linalg_qr" in (cache / "reproducers" / "linalg_qr" / "model.mlir").read_text()
    assert len(lines) <= 6
    assert not stored_files(cache)


@pytest.mark.thorough
def test_ops_that_iree_fails_on_are_decomposed_and_new_weights_compile_nothing(monkeypatch, compiles):
    def lower(*arguments, **keywords):
        text = lowering.lower(*arguments, **keywords)
        return text.replace("torch.aten.leaky_relu", "torch.aten.unheard_of").replace('"none"', '"tanh"')

    def model():
        return nn.Sequential(nn.LeakyReLU(), nn.Softmax(0), nn.GELU(), nn.Linear(8, 4))

    monkeypatch.setattr(unit, "lower", lower)
    first = runner.compile(model(), (X,), rtol=1e-6)
    assert (first.recipe.name, first.recipe.decomposed) == ("fused", ("aten.leaky_relu.default", "aten.gelu.default"))
    compiles.clear()
    other = model()
    second = runner.compile(other, (X,), rtol=1e-6)
    assert (second.recipe, second.verification.verified, compiles) == (first.recipe, True, [])
    assert_close(second(X), other(X))


def test_a_failure_is_told_at_once_and_the_search_for_its_op_has_a_limit(wrong_linear_kernel, monkeypatch, capfd):
    told, compile_program = [], iree_compile.compile_program

    def listening(*arguments):
        told.append(capfd.readouterr().err)
        compile_program(*arguments)

    monkeypatch.setattr(iree_compile, "compile_program", listening)
    monkeypatch.setattr(logging.getLogger("tankrun"), "propagate", False)  # As if nobody had set logging up.
    with pytest.warns(RunnerWarning, match="`fused` failed") as caught:
        runner.compile(mlp(), (X,), bisect_timeout=0)
    assert len(told) == 2 and told[1].startswith("The recipe `fused` failed: The compiled model is wrong in `output`")
    assert "op at fault" not in str(caught[0].message)

    monkeypatch.setattr(fallback, "fallback_order", lambda *request: recipes_for(*request)[:1])
    with pytest.raises(VerificationError, match=r"too little time .*\. Raise --bisect-timeout") as failure:
        runner.compile(mlp(), (X,), bisect_timeout=0.001)
    assert "first wrong op" not in str(failure.value)


def test_a_wrong_trace_is_tried_with_one_recipe_and_no_tolerance_is_advised(compiles):
    def model(x):
        return x.sin() if torch.compiler.is_exporting() else x.cos()

    with pytest.raises(VerificationError, match="even before it is compiled, so no recipe can do better") as failure:
        runner.compile(model, (X,))
    assert "--rtol" not in str(failure.value)
    assert not any("--iree-opt-data-tiling" in flags for flags in compiles)


def test_the_time_limit_ends_the_compiler(cache):
    with pytest.raises(CompileTimeoutError, match=r"time limit of 0\.01 s.*\n.*--compile-timeout"):
        runner.compile(mlp(), (X,), compile_timeout=0.01)
    assert not stored_files(cache)


def test_a_recipe_that_ran_out_of_time_is_tried_again_with_more(monkeypatch):
    model, original = mlp(), iree_compile.compile_module

    def slow_kernels(mlir, flags, output, timeout_s):
        original(mlir, flags, output, 0.001 if "linear_0" in mlir and timeout_s < 100 else timeout_s)

    monkeypatch.setattr(iree_compile, "compile_module", slow_kernels)
    with pytest.warns(RunnerWarning, match="time limit"):
        assert runner.compile(model, (X,), compile_timeout=50).recipe.name == "iree-tiled"
    assert runner.compile(model, (X,), compile_timeout=200).recipe.name == "fused"


@pytest.mark.parametrize(
    "flag",
    ["enable_conv_transform", "use_winograd", "enable_img2col_transform"],
)
def test_a_forced_convolution_holds_on_irees_own_recipe(flag, monkeypatch, tmp_path):
    monkeypatch.setattr(fallback, "fallback_order", lambda *request: recipes_for(*request)[-1:])
    layer, x = nn.Conv2d(4, 8, 3), torch.randn(1, 4, 14, 14)
    dumps = {}
    for is_forced in (False, True):
        dump = f"--iree-hal-dump-executable-sources-to={is_forced}"
        assert runner.compile(layer, (x,), additional_compile_args=dump, **{flag: is_forced}).verification.verified
        dumps[is_forced] = "".join(path.read_text() for path in (tmp_path / str(is_forced)).iterdir())
    assert dumps[True] != dumps[False]
    assert ("winograd" in dumps[True]) == (flag == "use_winograd")


def test_the_fallback_order_ends_with_iree_alone():
    assert [recipe.own_kernels for recipe in recipes_for(Options())] == [True, True, False, False]

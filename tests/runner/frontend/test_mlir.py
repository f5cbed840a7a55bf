from pathlib import Path

import numpy as np
import pytest
from iree.compiler import ir
from safetensors.numpy import save_file

import runner
from runner.errors import ModelError, UsageError
from tests.support import python, tankrun

X, Y = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 0.5, np.float32)
T, V = "tensor<2x3xf32>", "!torch.vtensor<[2,3],f32>"


def function(body, kind=T, name="forward"):
    return f"func.func @{name}(%x: {kind}, %y: {kind}) -> {kind} {{\n {body}\n return %r : {kind}\n}}\n"


SUBTRACTIONS = {
    "linalg": function(f"%r = linalg.map {{ arith.subf }} ins(%x, %y : {T}, {T}) outs(%x : {T})"),
    "stablehlo": function(f"%r = stablehlo.subtract %x, %y : {T}"),
    "tosa": function(f"%r = tosa.sub %x, %y : ({T}, {T}) -> {T}"),
    "torch": function(
        f"%1 = torch.constant.int 1\n %r = torch.aten.sub.Tensor %x, %y, %1 : {V}, {V}, !torch.int -> {V}", V
    ),
}
WITH_A_PARAMETER = f"""
util.global private @w = #flow.parameter.named<"theirs"::"layer.w"> : {T}
func.func @run(%x: {T}) -> ({T}, {T}) {{
  %w = util.global.load @w : {T}
  %r = arith.mulf %x, %w : {T}
  return %r, %x : {T}, {T}
}}
"""


def saved(text, name="model.mlir"):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("dialect", SUBTRACTIONS)
def test_each_dialect_runs_and_is_not_called_verified(dialect):
    compiled = runner.compile(saved(SUBTRACTIONS[dialect]))
    np.testing.assert_array_equal(compiled(X, Y), X - Y)
    assert compiled.verification.verified is None and compiled.verification.reason


def test_bytecode_runs_from_the_command_line_and_hits_without_the_compiler(capfd):
    with ir.Context(), open("model.mlirbc", "wb") as file:
        ir.Module.parse(SUBTRACTIONS["stablehlo"]).operation.write_bytecode(file)
    np.savez("inputs.npz", X, Y)
    status, report, _ = tankrun(capfd, "run", "model.mlirbc", "--inputs", "inputs.npz")
    assert (status, report["verified"], report["cache"]) == (0, None, "miss")
    code = """
        import sys, runner
        print(runner.compile("model.mlirbc", inputs="inputs.npz").cache, {"torch", "iree.compiler"} & set(sys.modules))
    """
    assert python(code) == "hit set()"


def test_open_sizes_stay_open_and_must_agree():
    kind = "tensor<?x3xf32>"
    compiled = runner.compile(saved(function(f"%r = arith.subf %x, %y : {kind}", kind)), (X, Y))
    long = np.tile(X, (3, 1))
    np.testing.assert_array_equal(compiled(long, long / 2), long / 2)
    with pytest.raises(UsageError, match="do not agree"):
        compiled(long, Y)


def test_parameters_come_from_the_file_beside_it_and_new_ones_need_no_compile(compiles):
    name = saved(WITH_A_PARAMETER)
    with pytest.raises(UsageError, match=r"no weights\.safetensors"):
        runner.compile(name)
    for weights, problem in (({"other": Y}, "lacks the parameter `layer.w`"), ({"layer.w": Y[0]}, r"wants float32\[2")):
        save_file(weights, "weights.safetensors")
        with pytest.raises(UsageError, match=problem):
            runner.compile(name)
    for weight in (Y, 3 * Y):
        save_file({"layer.w": weight}, "weights.safetensors")
        np.testing.assert_array_equal(runner.compile(name)(X), (X * weight, X))
    assert len(compiles) == 1


def test_a_private_main_is_not_the_entry_point():
    inner = SUBTRACTIONS["stablehlo"].replace("@forward", "private @main")
    compiled = runner.compile(saved(inner + function(f"%r = func.call @main(%y, %x) : ({T}, {T}) -> {T}")))
    np.testing.assert_array_equal(compiled(X, Y), Y - X)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", UsageError, "no public function"),
        (SUBTRACTIONS["tosa"][:-30], UsageError, "is not MLIR that this IREE reads"),
        ("ML\xefR\0\1", UsageError, "is not MLIR that this IREE reads"),
        (SUBTRACTIONS["tosa"] + SUBTRACTIONS["tosa"].replace("forward", "other"), UsageError, "forward, other"),
        (function("%r = arith.addf %x, %y : f32", "f32"), ModelError, "takes or gives f32"),
        (function("%r = arith.addf %x, %y : tensor<2x?xf32>", "tensor<2x?xf32>"), UsageError, "--input-shape"),
    ],
)
def test_bad_modules_are_refused_with_the_cause(text, error, message):
    with pytest.raises(error, match=message):
        runner.compile(saved(text))

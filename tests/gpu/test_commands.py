"""Tests the commands that a cuda program carries. None of this needs a driver."""

import pytest

from runner.codegen import iree_compile
from runner.core.targets import backends
from runner.runtime.binding import iree
from runner.runtime.cuda.commands import ATTRIBUTE, Commands, InputDimension, Operation
from runner.runtime.devices import vm_instance

DOUBLED = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = tensor.concat dim(0) %x, %x : (tensor<?x3xf32>, tensor<?x3xf32>) -> tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}"""
ASSERTING = """func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %size = tensor.dim %x, %zero : tensor<?xf32>
  %has_any = arith.cmpi ne, %size, %zero : index
  cf.assert %has_any, "it is empty"
  %y = arith.addf %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""
BRANCHING = """func.func @main(%flag: tensor<i1>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %is_set = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %is_set -> tensor<4xf32> {
    %sum = arith.addf %x, %x : tensor<4xf32>
    scf.yield %sum : tensor<4xf32>
  } else {
    scf.yield %x : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}"""


def carried_by(mlir, folder):
    iree_compile.compile_program(mlir, backends.gpu_target("sm_80").compiler_flags, folder / "model.vmfb", 60)
    module = iree.VmModule.copy_buffer(vm_instance(), (folder / "model.vmfb").read_bytes())
    return module.lookup_function("main").reflection.get(ATTRIBUTE)


def test_sizes_follow_the_inputs_shapes(tmp_path):
    commands = Commands.decode(carried_by(DOUBLED, tmp_path))
    (result,) = commands.results
    for rows in (1, 7, 2**30):
        numbers = commands.numbers([(rows, 3)])
        assert [numbers[size] for size in result.shape] == [2 * rows, 3]
        assert numbers[result.size] == 2 * rows * 3 * 4


def test_what_iree_asserts_of_sizes_is_checked(tmp_path):
    commands = Commands.decode(carried_by(ASSERTING, tmp_path))
    assert commands.numbers([(3,)])[commands.results[0].size] == 12
    with pytest.raises(RuntimeError, match="it is empty"):
        commands.numbers([(0,)])


def test_a_program_that_branches_on_its_data_is_left_to_irees_runtime(tmp_path):
    assert carried_by(BRANCHING, tmp_path) is None


@pytest.mark.parametrize(
    ("name", "operands", "bits", "expected"),
    [
        ("addi", (2**31 - 1, 1), (32, 32), -(2**31)),
        ("divsi", (-7, 2), (64, 64), -3),
        ("floordivsi", (-7, 2), (64, 64), -4),
        ("remsi", (-7, 2), (64, 64), -1),
        ("divui", (-2, 2), (32, 32), 2**31 - 1),
        ("shrui", (-1, 32), (64, 64), 2**32 - 1),
        ("shrsi", (-1, 32), (64, 64), -1),
        ("trunci", (2**32 + 5,), (64, 32), 5),
        ("extui", (-1,), (32, 64), 2**32 - 1),
        ("extsi", (-1,), (32, 64), -1),
        ("ult", (-1, 1), (64, 1), 0),
        ("slt", (-1, 1), (64, 1), -1),
        ("align", (65, 64), (64, 64), 128),
    ],
)
def test_integers_have_mlirs_widths_and_signs(name, operands, bits, expected):
    steps = [InputDimension(0, axis) for axis in range(len(operands))]
    commands = Commands(arithmetic=[*steps, Operation(name, tuple(range(len(operands))), *bits)])
    assert commands.numbers([operands])[-1] == expected

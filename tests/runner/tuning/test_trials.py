from dataclasses import replace
from pathlib import Path

import numpy as np

from runner.codegen import iree_compile
from runner.core.interface import tensorfile
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.tree import Tree
from runner.core.targets.cpu import host_level
from runner.runtime.devices import DeviceSettings
from runner.tuning import ab_benchmark as ab
from runner.tuning.trials import LocalRunner, Trial

SUM = "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{ {} \n return %y : tensor<4xf32> }}".format
DOUBLE = SUM("%y = arith.addf %x, %x : tensor<4xf32>")


def test_every_way_to_fail_is_an_outcome_and_only_a_right_answer_is_timed():
    x, flags = np.arange(4, dtype="float32"), host_level().compiler_flags
    names = ab.BASELINE_PROGRAM, ab.BASELINE_WEIGHTS, ab.CANDIDATE_WEIGHTS, ab.INPUTS, ab.EXPECTED
    files = {name: Path(name).absolute() for name in names}
    for name, arrays in zip(names[1:], ({}, {}, {"x": x}, {"y": 2 * x}), strict=True):
        tensorfile.save(files[name], arrays)
    iree_compile.compile_program(DOUBLE, flags, files[ab.BASELINE_PROGRAM], 60)
    signature = Signature((), (), (TensorSpec.of("x", x),), Tree("tensor"), (TensorSpec.of("y", x),))
    settings = ab.ABSettings(signature, DeviceSettings("local-sync", 1, (), ()), 0)
    correct = Trial(DOUBLE, flags, (), files, settings, 60, 60)
    trials = [
        ("timed", correct),
        ("wrong answer", replace(correct, mlir=SUM("%y = arith.mulf %x, %x : tensor<4xf32>"))),
        ("compile error", replace(correct, mlir=SUM(""))),
        ("time-out", replace(correct, mlir=f"{DOUBLE} ", compile_timeout_s=1e-3)),
        ("time-out", replace(correct, settings=replace(settings, seconds=600), timeout_s=0.05)),
        ("crash", replace(correct, mlir=DOUBLE.replace("@main", "@other"))),
    ]
    outcomes = [outcome for _, outcome in LocalRunner().run([trial for _, trial in trials])]
    assert [outcome.kind for outcome in outcomes] == [kind for kind, _ in trials]
    assert [(bool(outcome.gain), bool(outcome.detail)) for outcome in outcomes] == [(True, False)] + [(False, True)] * 5

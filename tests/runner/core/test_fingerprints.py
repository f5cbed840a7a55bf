"""The files that generate code are found by watching a build, so that this test does not depend on where they lie."""

import inspect
import shutil
import sys
from pathlib import Path

import pytest
import torch

from runner.builder import keys
from runner.builder.tuning_records import TuningScope
from runner.builder.unit_choice import unit_of
from runner.codegen import iree_compile
from runner.codegen.kernels import emitter
from runner.core import fingerprints, toolchain
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.runtime.devices import DeviceSettings
from tank.store import Store
from tests.support import mlp

PACKAGE = toolchain.PACKAGE_FOLDER


def files_that_run_to_generate(model, inputs, options):
    unit, files = unit_of(capture(model, Arguments(inputs), options), options), set()
    unit.check()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        unit.rewrite(fallback_order(options)[0]).lower(iree_compile.target_for(options))
    finally:
        sys.setprofile(None)
    # The unit and its program only hand the graph to the code that rewrites and lowers it.
    files -= {inspect.getfile(kind) for kind in (*type(unit).__mro__[:-1], type(unit.program))}
    return {Path(file) for file in files if Path(file).is_relative_to(PACKAGE)}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Makes the digests read a copy of the package, which a test may edit."""
    folder = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(toolchain, "PACKAGE_FOLDER", folder)
    yield folder
    fingerprints._digest.cache_clear()


def key_and_scope_after_editing(file, signature):
    with file.open("a") as source:
        source.write("# An edit.\n")
    fingerprints._digest.cache_clear()
    options = Options()
    scope = TuningScope.of(iree_compile.target_for(options), DeviceSettings.choose(options, 0))
    return keys.program_key("graph", signature, options, Store("cache")).digest, scope


@pytest.fixture
def signature():
    return capture(mlp(), Arguments((torch.ones(2, 8),)), Options()).signature


def test_editing_any_file_that_generates_code_changes_the_program_key_and_the_tuning_scope(copy, signature):
    layers = torch.nn.Conv2d(16, 16, 3), torch.nn.MaxPool2d(2), torch.nn.Linear(4, 8), torch.nn.LayerNorm(8)
    model, inputs = torch.nn.Sequential(*layers).eval(), (torch.randn(1, 16, 10, 10),)
    settings = [{}, {"dtype": "int8"}, {"device": "vulkan", "target": "rdna3"}, {"device": "cuda", "target": "sm_90"}]
    running = set().union(*(files_that_run_to_generate(model, inputs, Options(**own)) for own in settings))
    assert {"emitter.py", "lowering.py", "gemm.py", "launches.py", "views.py"} <= {file.name for file in running}
    # The kernels that this model lacks, and those that a child process generates, lie in the emitter's package.
    files = running | {*Path(inspect.getfile(emitter)).parent.rglob("*.py")}
    before = key_and_scope_after_editing(copy / "errors.py", signature)
    for file in sorted(files):
        after = key_and_scope_after_editing(copy / file.relative_to(PACKAGE), signature)
        assert before[0] != after[0] and before[1] != after[1], file
        before = after


def test_editing_the_command_line_keeps_programs_and_tuning_records(copy, signature):
    assert len({key_and_scope_after_editing(copy / "cli/main.py", signature) for _ in range(2)}) == 1

import subprocess

import numpy as np
import pytest
import safetensors.numpy
import torch

import runner
import tank
from runner.core import toolchain
from runner.core.targets import cpu
from runner.errors import VerificationError
from tests.support import assert_close, flip_a_byte, mlp, python

X = torch.randn(5, 8)
OTHER_ARCHITECTURE = "aarch64" if cpu.HOST_ARCHITECTURE == "x86_64" else "x86-64"


def test_stock_iree_runs_a_saved_bundle(tiny_bert, tmp_path):
    model, folder = tiny_bert
    runner.compile(folder).save("bundle")
    inputs = safetensors.numpy.load_file("bundle/inputs.safetensors")
    names = ("input_ids", "attention_mask", "token_type_ids")
    for name in names:
        np.save(name, inputs[name])
    command = [
        toolchain.runtime_tool("iree-run-module"),
        *("--module=bundle/model.vmfb", "--parameters=model=bundle/weights.safetensors", "--function=main"),
        *(f"--input=@{name}.npy" for name in names),
        *("--output=@hidden.npy", "--output=@pooled.npy"),
    ]
    subprocess.run(command, check=True, capture_output=True)
    expected = model(**{name: torch.from_numpy(inputs[name]) for name in names})
    assert_close(torch.from_numpy(np.load("hidden.npy")), expected.last_hidden_state)


def test_a_bundle_needs_no_cache_no_torch_and_no_compiler(cache):
    model = mlp()
    runner.compile(model, (X,)).save("bundle")
    cache.rename("elsewhere")
    code = """
        import sys
        sys.modules["torch"] = sys.modules["iree.compiler"] = None
        import numpy as np, runner
        from runner.cli.main import main
        assert main(["run", "bundle"]) == main(["check", "bundle"]) == 0
        print(runner.load("bundle")(np.ones((5, 8), np.float32)).sum())
    """
    assert float(python(code).splitlines()[-1]) == pytest.approx(model(torch.ones(5, 8)).sum().item(), rel=1e-5)
    assert not cache.exists()


def test_a_flipped_byte_in_any_file_of_a_bundle_is_refused(tmp_path):
    runner.compile(mlp(), (X,)).save("bundle")
    paths = list((tmp_path / "bundle").iterdir())
    assert len(paths) == 6
    for path in paths:
        flip_a_byte(path)
        with pytest.raises(tank.TankError, match=path.name):
            runner.load("bundle")
        flip_a_byte(path)


def test_a_bundle_for_another_processor_is_unverified_and_refuses_to_run():
    compiled = runner.compile(mlp(), (X,), target=OTHER_ARCHITECTURE)
    assert compiled.verification.verified is None
    compiled.save("bundle")
    with pytest.raises(runner.RunnerError, match="cannot run here: it is built for"):
        runner.load("bundle")(X)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_bundle_built_elsewhere_checks_itself_when_it_loads(is_wrong, request, monkeypatch):
    if is_wrong:
        request.getfixturevalue("wrong_linear_kernel")
    target = cpu.host_level().name
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(cpu, "HOST_ARCHITECTURE", "riscv64")
        compiled = runner.compile(mlp(), (X,), target=target)
    assert compiled.verification.verified is None
    compiled.save("bundle")
    if is_wrong:
        with pytest.raises(VerificationError):
            runner.load("bundle")
    else:
        assert runner.load("bundle").verification.verified


def test_a_bundle_from_another_iree_is_compiled_again_once_or_gives_the_command(monkeypatch, compiles):
    model = mlp()
    runner.compile(model, (X,)).save("bundle")
    monkeypatch.setattr(toolchain, "iree_version", lambda: "9.0.0")
    with monkeypatch.context() as only_a_runtime:
        only_a_runtime.setattr(toolchain, "version", lambda package: None)
        with pytest.raises(runner.RunnerError, match=r"9\.0\.0 is installed.*no compiler here.\n.*tankrun compile"):
            runner.load("bundle")
    runner.load("bundle").save("again")
    loaded = runner.load("again")
    assert_close(loaded(X), model(X))
    assert (loaded.verification.verified, runner.load("bundle").cache, len(compiles)) == (True, "hit", 2)

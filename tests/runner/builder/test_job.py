import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import runner
from runner.core import toolchain
from runner.core.targets import cpu
from tests.support import assert_close, flip_a_byte, mlp, python, stored_files

X = torch.randn(5, 8)
SPEC = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__kernel_config(%root: !transform.any_op {transform.readonly}) { transform.yield }
}"""


def test_a_second_build_is_a_hit_and_so_is_a_new_example(compiles):
    model = mlp()
    outcomes = [runner.compile(copy.deepcopy(model), (x,)).cache for x in (X, X, X + 1)]
    assert (outcomes, len(compiles)) == (["miss", "hit", "hit"], 1)


def test_new_weights_are_packed_and_verified_but_never_compiled(compiles):
    def network():
        norm = nn.BatchNorm2d(4).eval()
        norm.running_mean.normal_()
        return nn.Sequential(nn.Conv2d(3, 4, 3), norm)

    image = torch.randn(1, 3, 8, 8)
    for model in (network(), network()):
        compiled = runner.compile(model, (image,))
        assert compiled.verification.verified
        assert_close(compiled(image), model(image))
    assert len(compiles) == 1


@pytest.mark.parametrize("part", ["graph", "constant", "shape", "options", "file", "iree", "generators"])
def test_each_part_of_the_key_forces_a_compile(part, compiles, monkeypatch, tmp_path):
    (spec := tmp_path / "spec.mlir").write_text(SPEC)
    request = {"function": lambda x, scale: x * scale + 1, "x": X, "scale": 2, "dtype": None}
    flags = f"--iree-codegen-transform-dialect-library={spec}" if part == "file" else None

    def build():
        arguments = (request["x"], request["scale"])
        runner.compile(
            request["function"], arguments, dtype=request["dtype"], additional_compile_args=flags, verify=False
        )

    build()
    build()
    assert len(compiles) == 1
    {
        "graph": lambda: request.update(function=lambda x, scale: x * scale + 1.0000001),
        "constant": lambda: request.update(scale=2.0),
        "shape": lambda: request.update(x=X[:4]),
        "options": lambda: request.update(dtype="bf16"),
        "file": lambda: spec.write_text(spec.read_text() + " "),
        "iree": lambda: monkeypatch.setattr(toolchain, "iree_version", lambda: "3.15.0"),
        "generators": lambda: monkeypatch.setattr("runner.core.fingerprints.of_builder", lambda: "other"),
    }[part]()
    build()
    assert len(compiles) == 2


@pytest.mark.skipif(cpu.host_level().name not in ("x86-64-v3", "x86-64-v4"), reason="needs AVX2")
def test_an_entry_for_features_that_the_host_lacks_is_a_miss(monkeypatch, compiles):
    model = mlp()
    runner.compile(model, (X,))
    with monkeypatch.context() as older:
        older.setattr(cpu, "host_features", lambda features=cpu.host_features(): {**features, "avx2": False})  # noqa: B008
        assert runner.compile(model, (X,)).cache == "miss"
    assert "--iree-llvmcpu-target-cpu=x86-64-v2" in compiles[1]
    assert runner.compile(model, (X,))._loaded.artifact.description.target == cpu.host_level()


def test_any_damaged_file_is_a_miss_that_repairs_itself(cache):
    model = mlp()
    runner.compile(model, (X,))
    for path in stored_files(cache):
        flip_a_byte(path)
        assert_close(runner.compile(model, (X,))(X), model(X))
    assert runner.compile(model, (X,)).cache == "hit"


@pytest.mark.thorough
def test_a_folder_hits_by_name_without_torch_until_its_checkpoint_changes(tiny_bert):
    model, folder = tiny_bert
    runner.compile(folder)
    code = """
        import sys, runner
        model = runner.compile(sys.argv[1])
        print(model.cache, [name for name in ("torch", "transformers", "iree.compiler") if name in sys.modules])
    """
    assert python(code, folder) == "hit []"
    nn.init.normal_(model.pooler.dense.bias)
    model.save_pretrained(folder)
    ids = torch.arange(12)[None]
    assert_close(runner.compile(folder)(ids).pooler_output, model(ids).pooler_output)


@pytest.mark.thorough
def test_processes_that_race_for_one_entry_build_it_once():
    code = "import runner, torch; print(runner.compile(torch.sin, (torch.arange(4.0),)).cache)"
    children = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(child.communicate()[0].strip() for child in children) == ["hit", "hit", "miss"]


@pytest.mark.thorough
def test_a_full_disk_at_any_stage_is_explained_and_leaves_the_cache_whole(cache):
    runner.compile(mlp(), (X,))
    before = stored_files(cache)
    code = """
        import resource, runner, tank, torch
        for limit in (1000, 200_000, 2_000_000):  # Too little for the MLIR, for the weights, and for the outputs.
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                runner.compile(torch.nn.Linear(100, 1000), (torch.ones(600, 100),))
            except tank.TankError as error:
                print("Free some space" in str(error) and "--local_tank_cache" in str(error))
    """
    assert python(code).split() == ["True"] * 3
    assert stored_files(cache) == before


@pytest.mark.thorough
def test_a_build_that_is_killed_at_any_stage_leaves_a_tank_that_works():
    code = """
        import os, random, shutil, signal, sys, runner, tank, torch
        model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
        runner.compile(model, (x,), cache_dir="warm")
        def build(moment):
            events = iter(range(1, 10**9))
            def hook(event, arguments):
                if "killed" in str(arguments[:2]) and event.startswith(("open", "os.")) and next(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
            shutil.rmtree("killed", ignore_errors=True)
            if (pid := os.fork()) == 0:
                sys.addaudithook(hook)
                runner.compile(model, (x,), cache_dir="killed")
                os._exit(min(next(events), 255))
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        for moment in random.Random(0).sample(range(1, build(0) - 1), 8):
            print(build(moment), tank.Tank("killed").verify().damaged, flush=True)
            torch.testing.assert_close(runner.compile(model, (x,), cache_dir="killed")(x), model(x))
    """
    assert python(code, OMP_NUM_THREADS="1").splitlines() == ["-9 {}"] * 8

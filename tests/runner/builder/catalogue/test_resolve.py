"""Building once, and using it on another machine: a second cache stands for that."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
import tank
from runner.builder import driver
from runner.builder.catalogue import resolve
from runner.core import toolchain
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from tank import catalogue
from tests.support import assert_close, mlp, python, tankrun, thorough

X = torch.randn(5, 8)
CATALOGUE = """
[model.Tiny]
source = "nobody/tiny"
inputs = ["input_ids=2,7"]
configuration = {model_type = "gpt2", architectures = ["GPT2LMHeadModel"], vocab_size = 50, n_embd = 16, n_layer = 1, n_head = 2, n_positions = 30, initializer_range = 0.3, bos_token_id = 0, eos_token_id = 0}
"""  # noqa: E501
TINY = ("tiny", "--random-weights", "--catalogue", "own.toml", "--offline")
ELSEWHERE = {"cache_dir": "second", "tank_url": "remote", "trust_remote": True}


@pytest.fixture(autouse=True)
def files(cache):
    Path("own.toml").write_text(CATALOGUE)
    tank.Tank().keygen()


def test_a_pushed_model_compiles_nothing_elsewhere_even_with_new_weights(compiles):
    model = mlp()
    runner.compile(model, (X,))
    tank.Tank().push("remote")
    assert [runner.compile(model, (X,), **ELSEWHERE).cache for _ in range(2)] == ["remote", "hit"]
    other = mlp()
    assert_close(runner.compile(other, (X,), **ELSEWHERE | {"cache_dir": "third"})(X), other(X))
    assert len(compiles) == 1
    tank.Tank().keygen("another.key")
    with pytest.warns(tank.TankWarning, match="unsigned, because they were not built here"):
        tank.Tank("third", signing_key="another.key").push("mirror")


def test_an_unreachable_or_untrusted_remote_is_one_warning_and_a_local_build(compiles):
    model = mlp()
    runner.compile(model, (X,))
    tank.Tank().push("remote")
    for url in ("remote", "nowhere"):
        with pytest.warns(tank.TankWarning) as warnings:
            assert runner.compile(model, (X,), cache_dir=f"cache for {url}", tank_url=url).cache == "miss"
        assert [warning.category for warning in warnings].count(tank.TankWarning) == 1


@pytest.mark.thorough
def test_a_folder_or_a_name_comes_from_a_remote_without_torch(tiny_bert, capfd):
    runner.compile(tiny_bert[1])
    assert tankrun(capfd, "tank", "build", *TINY)[1]["verified"]
    assert tankrun(capfd, "tank", "push", "remote")[0] == 0
    code = f"""
        import sys, runner
        models = runner.compile(sys.argv[1], **{ELSEWHERE}), runner.compile("tiny", random_weights=True, **{ELSEWHERE})
        print([model.cache for model in models], "torch" in sys.modules)
    """
    assert python(code, tiny_bert[1]) == "['remote', 'remote'] False"
    assert "portable" not in {entry.kind for entry in tank.Tank("second").ls().entries}


@pytest.mark.parametrize("dynamic", [False, *thorough(True)])
def test_a_name_with_no_binary_for_here_is_compiled_from_its_portable_program(dynamic, capfd, compiles):
    other = "aarch64" if runner.core.targets.cpu.HOST_ARCHITECTURE == "x86_64" else "x86-64"
    assert tankrun(capfd, "tank", "build", *TINY, "--target", other, f"--dynamic={dynamic}")[0] == 0
    tank.Tank().push("remote")
    options = {"random_weights": True, "dynamic": dynamic, **ELSEWHERE}
    compiled = runner.compile("tiny", **options)
    assert (compiled.cache, compiled.recipe.name, compiled.verification.verified) == ("miss", "fused", True)
    assert "attention_" in compiled._loaded.artifact.path("model.mlir").read_text()
    ids = torch.randint(50, (3, 11) if dynamic else (2, 7))
    job = resolve.job_for("tiny", Arguments(), Options(random_weights=True, catalogue=("own.toml",), offline=True))
    assert_close(compiled(input_ids=ids).logits, job.trace_original().flat.model(ids).logits)
    assert (runner.compile("tiny", **options).cache, len(compiles)) == ("hit", 2)


def test_a_name_keeps_its_example_apart_and_is_traced_only_once_without_its_portable_program(capfd):
    def job(**flags):
        flags |= {"random_weights": True, "catalogue": "own.toml", "offline": True, "disable_fa3": True}
        return resolve.job_for("tiny", Arguments(), options_from_keywords(flags))

    assert tankrun(capfd, "tank", "build", *TINY)[0] == 0
    assert job().source_key() != job(input_shape="input_ids=2,7").source_key()
    shutil.rmtree(job().lookup.store.root / "entries" / "portable")
    assert driver.compile_model(job()).cache == "miss"
    (again := job()).trace = None
    assert driver.compile_model(again).cache == "hit"


def test_download_model_gives_mlir_that_compiles_as_it_is_here_and_in_stock_iree(capfd):
    with pytest.raises(tank.TankError, match="tankrun tank build tiny"):
        tank.download_model("tiny")
    tankrun(capfd, "tank", "build", *TINY)
    with pytest.warns(tank.TankWarning, match="random weights"):
        path, function, inputs, (golden,) = tank.download_model("tiny")
    np.testing.assert_allclose(runner.compile(path, inputs)(*inputs), golden, atol=1e-4)

    flags = runner.core.targets.cpu.host_level().compiler_flags
    subprocess.run([toolchain.compiler_tool("iree-compile"), path, *flags, "-o", "stock.vmfb"], check=True)
    for n, array in enumerate(inputs):
        np.save(f"{n}.npy", array)
    command = [toolchain.runtime_tool("iree-run-module"), "--module=stock.vmfb", f"--function={function}"]
    command += [f"--parameters=model={Path(path).with_name('weights.safetensors')}", "--output=@out.npy"]
    subprocess.run([*command, "--input=@0.npy", "--input=@1.npy"], check=True, capture_output=True)
    np.testing.assert_allclose(np.load("out.npy"), golden, atol=1e-4)


@pytest.mark.thorough
def test_a_name_follows_its_listing_and_other_inputs_and_never_passes_random_weights_for_real(capfd):
    tankrun(capfd, "tank", "build", *TINY)
    assert tankrun(capfd, "run", *TINY)[1]["cache"] == "hit"
    assert tankrun(capfd, "run", *TINY, "--input-shape", "1,4")[1]["outputs"][0]["shape"] == [1, 4, 50]
    assert "Cannot load the model 'nobody/tiny'" in tankrun(capfd, "run", "tiny", *TINY[2:])[1]["error"]
    assert "stored with --random-weights" in tankrun(capfd, "run", "tiny", "--offline")[1]["error"]
    assert "No remote is configured" in tankrun(capfd, "tank", "push", "tiny")[1]["error"]
    Path("own.toml").write_text(CATALOGUE.replace("= 50", "= 40"))
    assert tankrun(capfd, "run", *TINY)[1]["outputs"][0]["shape"] == [2, 7, 40]


def test_a_listed_file_is_followed_where_it_is_and_not_needed_where_it_is_not(capfd):
    Path("own.toml").write_text('[model.net]\nsource = "./net.py"\nclass_name = "net"\ninputs = ["2:bf16"]')
    Path("net.py").write_text("def net():\n    return lambda x: x * 2")
    assert tankrun(capfd, "tank", "build", "net", "--catalogue", "own.toml")[0] == 0
    x = torch.ones(2, dtype=torch.bfloat16)
    Path("net.py").write_text("def net():\n    return lambda x: x * 3")
    assert runner.compile("net", catalogue="own.toml")(x).tolist() == [3, 3]
    Path("net.py").unlink()
    assert runner.compile("net", catalogue="own.toml")(x).tolist() == [2, 2]
    path, _, inputs, _ = tank.download_model("net")
    assert runner.compile(path, inputs)(x).tolist() == [2, 2]
    with pytest.raises(runner.RunnerError, match="sizes were settled"):
        runner.compile(path, dynamic=True)
    Path(path).write_text(Path(path).read_text().replace("constant.int 2", "constant.int 5"))
    with pytest.raises(runner.RunnerError, match="does not give its stored outputs"):
        runner.compile(path, (x,))


def test_why_and_use_cached_model_name_the_part_that_differs(capfd, compiles):
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(3, 2)")
    net = ("net.py", "--class-name", "net", "--input-shape", "4,3")
    tankrun(capfd, "compile", *net)
    assert tankrun(capfd, "tank", "why", *net)[1]["hit"]
    assert tankrun(capfd, "compile", *net, "--use-cached-model")[0] == 0
    (difference,) = tankrun(capfd, "tank", "why", *net, "--dtype", "bf16")[1]["differences"]
    assert difference == {"part": "options.dtype", "wanted": "bfloat16", "stored": None}
    status, result, _ = tankrun(capfd, "compile", *net, "--seed", "1", "--use-cached-model")
    assert (status, "the weights" in result["error"], len(compiles)) == (1, True, 1)


def test_the_verbs_that_keep_the_tank(capfd, cache):
    runner.compile(mlp(), (X,))
    (entry,) = (item for item in tankrun(capfd, "tank", "ls")[1]["entries"] if item["kind"] == "model")
    assert tankrun(capfd, "tank", "info", entry["id"])[1]["manifests"][0]["provenance"]["model"] == "Sequential"
    assert len(tankrun(capfd, "tank", "gc", "--max-size", "0", "--dry-run")[1]["removed"]) == 3
    assert tankrun(capfd, "tank", "rm", entry["id"])[1]["removed"][0]["model"] == "Sequential"
    assert tankrun(capfd, "tank", "verify")[0] == 0
    min((cache / "blobs").glob("*/*")).write_bytes(b"")
    assert tankrun(capfd, "tank", "verify")[0] == 1
    for words in (["tank"], ["tank", "lss"], ["tank", "info", "nothing"], ["tank", "build", "minilm"]):
        assert tankrun(capfd, *words)[0] == 2


def test_a_size_cap_evicts_older_models_and_spares_one_in_use():
    first = runner.compile(mlp(), (X,))
    runner.compile(torch.sin, (X,))
    last = runner.compile(torch.cos, (X,), max_tank_size=1)
    assert {entry.model for entry in tank.Tank().ls().entries if entry.kind == "model"} == {"Sequential", "cos"}
    first.save("first")
    last.save("last")


SHARK_MLIR = b"""func.func @forward(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = arith.addf %x, %x : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}"""


def shark_folder(name, factor=2):
    (folder := Path("old", f"{name}_torch_BS2")).mkdir(parents=True)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    (folder / f"{name}_torch.mlir").write_bytes(SHARK_MLIR)
    np.save(folder / "hash.npy", np.array(hashlib.blake2b(SHARK_MLIR).hexdigest()))
    np.save(folder / "function_name.npy", np.array("forward"))
    np.savez(folder / "inputs.npz", x)
    np.savez(folder / "golden_out.npz", *(x * factor))
    return folder


def test_a_shark_tank_is_imported_with_its_hashes_checked_and_its_goldens_upheld(capfd):
    shark_folder("good")
    shark_folder("wrong", factor=3)
    (shark_folder("cut") / "cut_torch.mlir").write_bytes(SHARK_MLIR[:-1])
    np.savez(shark_folder("pickled") / "inputs.npz", np.array([print]))
    status, result, _ = tankrun(capfd, "tank", "import", "old")
    assert (status, [entry["model"] for entry in result["entries"]]) == (1, ["good_torch_BS2", "wrong_torch_BS2"])
    assert "hash.npy says" in result["failures"][0] and "pickled" in result["failures"][1]

    path, function, (x,), goldens = tank.download_model("good", frontend="torch", import_args={"batch_size": 2})
    assert (Path(path).read_bytes(), function, np.stack(goldens).tolist()) == (SHARK_MLIR, "forward", (2 * x).tolist())
    assert tankrun(capfd, "run", "wrong_torch_BS2")[1]["verified"] is False
    assert tankrun(capfd, "run", "good_torch_BS2")[1]["verified"]


@pytest.mark.parametrize("name", catalogue.read())
def test_each_listing_makes_its_model_and_inputs_offline(name):
    listing = catalogue.read()[name]
    options = resolve.with_listing(listing, Arguments(), Options(random_weights=True, offline=True))
    source = resolve.source_of(listing, options)
    with torch.device("meta"):
        model = source.load()
    assert type(model).__name__ == source.configuration["architectures"][0]
    assert model.can_generate() if options.generates else options.input_shape[0].name == model.main_input_name

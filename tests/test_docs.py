"""Tests the manual against the code. Each page's examples run in order, with a tiny model in place of each named one.

A block that is fenced as `sh` or `python` is an example. One that is fenced as `py` is a signature or an excerpt.
"""

import dataclasses
import inspect
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import runner
import tank
from runner import errors
from runner.builder.catalogue.resolve import job_for
from runner.builder.fallback import recipes_for
from runner.cli.main import main, parse
from runner.codegen import iree_compile
from runner.core import toolchain
from runner.core.options.table import Options
from runner.frontend.arguments import Arguments
from runner.graph.ops.fused import FusedOp
from runner.perf.bench.results import Engine
from runner.perf.dispatches.results import Dispatch
from runner.runtime.verify.results import Check, Diagnosis, Fault
from tank import results
from tests import decoders, text_models

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ONLY_PARSED = ("--device cuda", "ed25519:...", "--audio")

NET = "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(8, 1)\n"
TEXT_NET = """import torch
class Net(torch.nn.Embedding):
    def __init__(self):
        super().__init__(30522, 4)
    def forward(self, input_ids):
        return {"last_hidden_state": super().forward(input_ids)}
"""
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NAMES = ("minilm-l6", "bert-base-uncased", "gpt2", "resnet-18", "resnet-50")
ONNX = '<ir_version: 9, opset_import: ["" : 18]> net (float[batch, 8] x) => (float[batch, 8] y) { y = Relu(x) }'
MLIR = "func.func @main(%x: tensor<2x8xf32>) -> tensor<2x8xf32> { return %x : tensor<2x8xf32> }"


def save_checkpoint(name):
    from tests import pipelines

    pipelines.saved(pipelines.stable_diffusion, name)


def save_inputs(name):
    (np.save if name.endswith(".npy") else np.savez)(name, np.ones((2, 8), "float32"))


FILES = {
    "model.onnx": lambda name: onnx.save(onnx.parser.parse_model(ONNX), name),
    "model.mlir": lambda name: Path(name).write_text(MLIR),
    "bert.tankrun": lambda name: main(["compile", "gpt2", "--dynamic", "-o", name]),
    "./checkpoint": save_checkpoint,
    "sentence-transformers/all-MiniLM-L6-v2": text_models.saved,
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda name: decoders.saved(name, num_hidden_layers=1),
    CLASSIFIER: lambda name: text_models.saved(name, "BertForSequenceClassification"),
    "samples.npz": lambda name: np.savez(name, np.random.default_rng(0).random((32, 8), "float32")),
    **dict.fromkeys(("inputs.npz", "long.npz", "photos.npy"), save_inputs),
    **dict.fromkeys(("main.json", "branch.json"), lambda name: Path(name).symlink_to("run.json")),
}


@pytest.mark.vulkan
@pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text())])
def test_a_pages_examples_run(name, monkeypatch, capfd):
    net, spec = (TEXT_NET, "input_ids=1,8:int64") if name == "walkthrough.md" else (NET, "1,8")
    Path("net.py").write_text(net)
    Path("own.toml").write_text("".join(f'[model.{own}]\nsource = "./net.py"\ninputs = ["{spec}"]\n' for own in NAMES))
    monkeypatch.setenv("TANKRUN_CATALOGUE", "own.toml")
    monkeypatch.setenv("TANKRUN_NUM_ITERATIONS", "5")
    if name == "diffusion.md":  # Its builds take a minute, and the tests of `generate` make them.
        monkeypatch.setenv("TANKRUN_COMPILE_EXPORT_MODE", "disabled")
    for language, example in EXAMPLE.findall(PAGES[name].read_text().replace("/mnt/", "./")):
        for file in (file for file in FILES if file in example and not Path(file).exists()):
            FILES[file](file)
        if language == "python":
            exec(example, {})
        for line in re.findall(r"^tankrun (.*)", example, re.MULTILINE):
            parse(words := shlex.split(line, comments=True))
            if not any(word in line for word in ONLY_PARSED):
                assert main(words) == 0, (line, capfd.readouterr())


def test_every_link_leads_to_a_page_and_a_heading():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            content = (page.parent / target if target else page).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", content, re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], page
        assert page.name == "README.md" or f"docs/{page.name}" in PAGES["README.md"].read_text()


def test_the_flag_reference_is_what_the_table_makes():
    assert PAGES["flags.md"].read_bytes() == subprocess.check_output([sys.executable, ROOT / "scripts/flags.py"])


def test_the_architecture_page_has_every_folder():
    folders = [path.parent.name for path in ROOT.glob("runner/*/__init__.py")]
    assert [name for name in folders if f"`runner/{name}/`" not in PAGES["architecture.md"].read_text()] == []


def test_every_source_path_exists():
    spans = (span for page in PAGES.values() for span in re.findall(r"`([^`\n]+)`", page.read_text()))
    words = {word for span in spans for word in span.split()}
    paths = [word for word in words if re.fullmatch(r"(runner|tank|tests|scripts|docs|\.ci)/.*|\w+/.*\.py", word)]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_page_shows_the_real_graphs_and_mlir():
    exec(blocks("architecture.md", "python")[0], names := {})
    options = Options()
    unit, _ = job_for(names["model"], Arguments((torch.randn(8, 64),)), options).capture()
    rewritten = unit.rewrite(recipes_for(unit, options, iree_compile.target_for(options))[0])
    assert blocks("architecture.md", "text") == [listing(unit.program.exported.graph), listing(rewritten.graph)]
    assert_is_excerpt(*blocks("architecture.md", "mlir"), rewritten.lower(iree_compile.target_for(options)))


def test_the_architecture_page_shows_the_real_kernel_generator():
    source = (ROOT / "runner/codegen/kernels/cpu/normalization.py").read_text()
    assert_is_excerpt(*blocks("architecture.md", "py"), source)


def test_the_small_install_is_the_one_that_the_install_script_tests():
    packages = f"iree-base-runtime=={toolchain.iree_version()} numpy ml_dtypes msgspec platformdirs\n"
    for page in ("serving.md", "walkthrough.md"):
        assert f"pip install --no-deps --no-compile . {packages}" in PAGES[page].read_text()
    assert packages in (ROOT / "scripts/test-install").read_text()


def test_the_api_page_has_every_exported_name_and_every_error():
    names = [f"{package.__name__}.{name}" for package in (runner, tank) for name in package.__all__]
    page = PAGES["api.md"].read_text()
    assert [name for name in names if f"### {name}\n" not in page and f"`{name}`" not in page] == []
    for kind in vars(errors).values():
        if inspect.isclass(kind) and issubclass(kind, Exception):
            assert f"| `{kind.__name__}` | `{kind.__base__.__name__}` |" in page


def test_the_api_page_shows_the_real_signatures():
    shown = dict(re.findall(r"^([\w.]+)(\(.*\))$", "".join(blocks("api.md", "py")), re.MULTILINE))
    assert shown == {name: signature_of(pkgutil.resolve_name(name)) for name in shown}

    exported = {f"{home.__name__}.{name}": getattr(home, name) for home in (runner, tank) for name in home.__all__}
    for kind in ("runner.CompiledModel", "runner.GeneratingModel", "runner.Profiler", "tank.Tank"):
        exported |= {f"{kind}.{name}": item for name, item in vars(exported[kind]).items() if name[0] != "_"}
    assert [name for name, item in exported.items() if inspect.isfunction(item) and name not in shown] == []


def test_the_api_page_has_every_field_of_the_results():
    kinds = [Diagnosis, Check, Fault, runner.Benchmark, Engine, runner.Profile, Dispatch, runner.Tradeoff]
    kinds += filter(dataclasses.is_dataclass, (kind for kind in vars(results).values() if kind is not results.Manifest))
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert fields - set(re.findall(r"`(\w+)`", PAGES["api.md"].read_text())) == set()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def listing(graph):
    """Returns a line for each call in the graph, as the architecture page writes it."""
    lines = []
    for node in graph.nodes:
        if node.op == "call_function":
            op = type(node.target).__name__ if isinstance(node.target, FusedOp) else node.target
            lines.append(f"{node.name} = {op}({', '.join(map(str, node.args))})\n")
    return "".join(lines)


def assert_is_excerpt(excerpt, text):
    """Asserts that the excerpt's lines are in the text, in the same order. Three dots stand for what is left out."""
    for line in excerpt.splitlines():
        piece = line.removesuffix("...").strip()
        assert piece in text
        text = text[text.index(piece) + len(piece) :]


def signature_of(function):
    """Returns the signature as the API page writes it, without `self` or annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')

"""Each page's examples run in their order, with one tiny model standing in for every named one."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from runner.cli.main import main, parse

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ONLY_PARSED = ("--device cuda", "ed25519:...")

NET = "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(8, 1)\n"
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
    **dict.fromkeys(("inputs.npz", "long.npz", "photos.npy"), save_inputs),
    **dict.fromkeys(("main.json", "branch.json"), lambda name: Path(name).symlink_to("run.json")),
}


@pytest.mark.vulkan
@pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text())])
def test_a_pages_examples_run(name, monkeypatch, capfd):
    Path("net.py").write_text(NET)
    Path("own.toml").write_text("".join(f'[model.{own}]\nsource = "./net.py"\ninputs = ["1,8"]\n' for own in NAMES))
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
    assert [name for name in folders if f"`{name}/`" not in PAGES["architecture.md"].read_text()] == []

"""What several test files share."""

import json
import os
import random
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import runner
from runner.cli.main import main
from runner.core.options.table import Options
from runner.core.recipes import fallback_order
from runner.core.targets.cpu import LEVELS, CpuTarget
from runner.frontend.arguments import Arguments
from runner.frontend.program import capture
from runner.graph.evaluate import evaluate, outputs_of
from runner.graph.ops.fused import FusedOp
from runner.graph.ops.planes import InterleavePlanes
from runner.graph.passes.decompose import decompose
from runner.graph.passes.pipeline import rewrite

TANKRUN = str(Path(sys.executable).with_name("tankrun"))

# LLVM splits or pads vectors to fit the host, so every width and tile can be tested on any machine.
AVX512, AVX2, _, SSE, NEON = (level.vector_unit for level in LEVELS.values())
each_unit = pytest.mark.parametrize("unit", [AVX512, AVX2, SSE, NEON], ids=["avx512", "avx2", "sse", "neon"])
KERNEL_EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "5" if os.environ.get("THOROUGH") else "3"))
each_gpu = pytest.mark.parametrize(
    "device", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("cuda", "vulkan")]
)


class Lambda(nn.Module):
    """function(self, *inputs), with the given layers and weights as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def thorough(*cases):
    """Parameters for runs with THOROUGH=1."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def mlp():
    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 4)).eval()


def with_statistics(norm):
    """A batch norm that is far from the identity."""
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm.eval()


@dataclass
class Rewrite:
    fused: list
    others: list
    constants: dict

    @property
    def kernels(self):
        """Leaves out the kernel that stands for an image's first transposition and padding."""
        return [type(op).__name__ for op in self.fused if not isinstance(op, InterleavePlanes)]


def rewritten(model, *inputs, dynamic_shapes=None, **settings):
    """Rewrites a model, and checks that the fused ops' references still compute what it does."""
    options = Options(**settings)
    program = capture(model, Arguments(inputs, dynamic_shapes=dynamic_shapes), options)
    source = decompose(program.exported, is_training=False)
    result = rewrite(source, fallback_order(options)[0], own_dtype=program.dtype, dtype=program.dtype)
    values = {name: constant.compute() for name, constant in result.constants.items()}
    placeholders = {node.name: x for node, x in zip(result.graph.find_nodes(op="placeholder"), inputs, strict=True)}
    outputs = evaluate(outputs_of(result.graph), values | placeholders)
    with torch.no_grad():
        for actual, expected in zip(outputs, program.flat(*inputs), strict=False):
            assert_close(actual, expected)
    targets = [node.target for node in result.graph.nodes if node.op == "call_function"]
    others = [target.__name__.partition(".")[0] for target in targets if not isinstance(target, FusedOp)]
    fused = [target for target in targets if isinstance(target, FusedOp)]
    return Rewrite(fused, [name for name in others if name != "reshape"], values)


def together(cases):
    """One model and its inputs, to save builds. `cases` maps each name to a function and its inputs."""

    def forward(m, *inputs):
        rest = iter(inputs)
        return {name: function(*(next(rest) for _ in own)) for name, (function, *own) in cases.items()}

    modules = nn.ModuleList(function for function, *_ in cases.values() if isinstance(function, nn.Module))
    return Lambda(forward, layers=modules), tuple(x.contiguous() for _, *own in cases.values() for x in own)


def build(model, inputs, recipe="fused", **settings):
    """On that recipe, and without verification's help."""
    with mock.patch(
        "runner.builder.fallback.fallback_order",
        lambda *request: [r for r in fallback_order(*request) if r.name == recipe],
    ):
        compiled = runner.compile(model, inputs, verify=False, **settings)
    assert compiled.recipe.decomposed == ()
    return compiled


def check_kernels(model, inputs, kernels, unit, **settings):
    """The model must become just these kernels, and they must agree with PyTorch without verification's help."""
    assert rewritten(model, *inputs, **settings).kernels == kernels
    with mock.patch.object(CpuTarget, "vector_unit", unit), tempfile.TemporaryDirectory() as cache:
        compiled = runner.compile(model, inputs, verify=False, threads=2, cache_dir=cache, **settings)
    assert compiled.recipe.name == "fused"
    with torch.no_grad():
        assert_close(compiled(*inputs), model(*inputs))


def check_shapes(make, choices, examples, kernels, unit, **settings):
    """Checks many shapes of a kernel in one build: those of the examples that end in this vector unit, and random ones.

    `make` gives a model and its inputs. `choices` has the values to draw from for each of its arguments.
    """
    generator = random.Random(f"{make.__name__} {unit}")
    cases = [example[:-1] for example in examples if example[-1] == unit]
    cases += [tuple(map(generator.choice, choices)) for _ in range(KERNEL_EXAMPLES)]
    made = {f"{make.__name__}{case}": make(*case) for case in cases}
    check_kernels(*together(made), kernels * len(made), unit, **settings)


def assert_close(actual, expected, name=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key], f"{key}: ")
        return
    finite = expected.detach()[expected.isfinite()].double().abs()
    scale = float(finite.max()) if finite.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5 * scale, equal_nan=True, msg=name.__add__)


def python(code, *arguments, **variables):
    """Runs code in a process of its own, and gives what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    variables["PYTHONDONTWRITEBYTECODE"] = "1"  # Under a limit on files' sizes, Python would keep a part of it.
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def tankrun(capfd, *arguments):
    """Runs the command in this process. Gives its exit status, its JSON, and what it told the user."""
    capfd.readouterr()
    status = main([*map(str, arguments), "--json", "-"])
    out, err = capfd.readouterr()
    assert "Traceback" not in err
    return status, json.loads(out) if out else None, err


def stored_files(cache):
    return sorted(
        path for part in ("blobs", "entries", "staging") for path in (cache / part).rglob("*") if path.is_file()
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)

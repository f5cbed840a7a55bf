import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import runner
from runner.core.options.table import Options
from runner.errors import ModelError, RunnerWarning, UsageError
from runner.frontend.arguments import Arguments
from runner.frontend.onnx import external
from runner.frontend.onnx.ops import table
from runner.frontend.onnx.source import OnnxSource
from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, normal, saved
from tests.support import python, rewritten, tankrun

LAYER = """
g (float[batch, 4] x) => (float[batch, 1, 3] y) {
    product = MatMul(x, w)
    y = Unsqueeze <axes = [1]> (product)
}"""
ENCODER = """
g (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 8] y)
<int64[2] heads = {2, 4}, int64[1] rest = {-1}, float one = {1}, float two = {2}, float low = {-3e38}> {
    x = Gather(table, input_ids)
    sizes = Shape(input_ids)
    split = Concat <axis = 0> (sizes, heads)
    joined = Concat <axis = 0> (sizes, rest)
    q0 = MatMul(x, wq)  q1 = Add(bias, q0)  q2 = Reshape(q1, split)  q = Transpose <perm = [0, 2, 1, 3]> (q2)
    k0 = MatMul(x, wk)  k1 = Add(k0, bias)  k2 = Reshape(k1, split)  k = Transpose <perm = [0, 2, 3, 1]> (k2)
    v0 = MatMul(x, wv)  v2 = Reshape(v0, split)  v = Transpose <perm = [0, 2, 1, 3]> (v2)
    m0 = Unsqueeze <axes = [1, 2]> (attention_mask)  m1 = Cast <to = 1> (m0)  m2 = Sub(one, m1)  mask = Mul(m2, low)
    s0 = MatMul(q, k)  s1 = Div(s0, two)  s2 = Add(s1, mask)  p = Softmax <axis = 3> (s2)
    a0 = MatMul(p, v)  a1 = Transpose <perm = [0, 2, 1, 3]> (a0)  a = Reshape(a1, joined)
    mean = ReduceMean <axes = [-1]> (a)  c = Sub(a, mean)  c2 = Pow(c, two)  variance = ReduceMean <axes = [-1]> (c2)
    shifted = Add(variance, one)  deviation = Sqrt(shifted)  y = Div(c, deviation)
}"""


def encoder():
    weights = {name: normal(8, 8, seed=n) for n, name in enumerate(("wq", "wk", "wv"))}
    return saved(ENCODER, 11, table=normal(11, 8), bias=normal(8), **weights)


def captured(path, *args, **settings):
    return OnnxSource(Path(path)).capture(Arguments(args), Options(**settings))


def kernels(path):
    program = captured(path)
    names = rewritten(program.flat, *map(torch.from_numpy, program.example)).kernels
    return [name for name in names if name != "Maximum"]  # That finds the padding in a mask.


def test_external_weights_are_in_the_key_but_not_in_the_program(compiles, capfd):
    x = normal(1, 4)
    for seed in (0, 1):
        Path("w.bin").unlink(missing_ok=True)
        path = saved(LAYER, 11, external="w.bin", w=normal(4, 3, seed=seed))
        status, report, _ = tankrun(capfd, "run", path)
        assert (status, report["verified"], report["cache"]) == (0, True, "miss")
        assert_as_onnx_runtime(runner.compile(path)(x=x), path, x)
    assert len(compiles) == 1
    code = "import sys, runner; print(runner.compile('model.onnx').cache, {'torch', 'onnx'} & set(sys.modules))"
    assert python(code) == "hit set()"


def test_an_encoder_reaches_the_fused_kernels():
    assert kernels(encoder()) == ["Linear", "Attention", "LayerNorm"]


def test_a_convolutional_network_reaches_the_fused_kernels():
    text = """g (float[1, 3, 9, 9] x) => (float[1, 4, 2, 2] y) {
        c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)
        n = BatchNormalization(c, b, b, b, variance)
        r = Relu(n)
        y, unused = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (r)
    }"""
    assert kernels(saved(text, w=normal(4, 3, 2, 2), b=normal(4), variance=normal(4) ** 2)) == [
        "Convolution",
        "MaxPool",
    ]


def test_named_axes_stay_dynamic_and_ids_stay_in_their_table():
    compiled = runner.compile(path := encoder(), dynamic=True)
    assert compiled.recipe.name == "fused" and compiled.verification.verified
    assert [str(spec) for spec in compiled.signature.outputs] == ["y: float32[batch, length, 8]"]
    ids, mask = np.arange(15).reshape(3, 5) % 11, np.tri(3, 5, 1, dtype=np.int64)
    assert_as_onnx_runtime(compiled(ids, mask), path, ids, mask)
    assert_as_onnx_runtime(compiled(ids), path, ids, np.ones_like(mask))
    with pytest.raises(UsageError, match="do not agree"):
        compiled(ids, mask[:2])
    with pytest.raises(UsageError, match="holds the index 11"):
        compiled(ids + 1, mask)


def test_inputs_are_generated_to_fit_the_graph():
    ids, mask = captured(encoder()).example
    assert ids.shape == (1, 128) and set(ids.flat) == set(range(11)) and mask.all()


def test_one_input_shape_sets_the_named_axes_of_all(capfd):
    status, _, err = tankrun(capfd, "compile", encoder(), "--input-shape", "99999,99999")
    assert status == 2 and f"{2 * 99999**2:,} elements" in err


def test_a_shape_given_as_an_input_is_fixed_and_checked():
    path = saved("g (float[6] x, int64[2] shape) => (float[a, b] y) { s = Sign(x) y = Reshape(s, shape) }")
    x = np.array([np.nan, -2, 0, 3, np.inf, 1], np.float32)
    for shape in np.array([[2, 3], [3, 2]]):
        compiled = runner.compile(path, (x, shape))
        assert_as_onnx_runtime(compiled(x, shape), path, x, shape)
    with pytest.raises(UsageError, match="shape"):
        compiled(x, np.array([2, 3]))


def test_only_the_op_that_has_no_translation_goes_through_irees_importer(monkeypatch):
    monkeypatch.delitem(table.TABLE, "Erf")
    text = "g (float[n, 4] x) => (float[n, 3] y) { a = MatMul(x, v) [odd] b = Erf(a) y = MatMul(b, w) }"
    path = saved(text, v=normal(4, 5), w=normal(5, 3))
    with pytest.warns(RunnerWarning, match="Erf `odd`.*alone"):
        compiled = runner.compile(path, dynamic=True)
    with pytest.warns(RunnerWarning):
        assert kernels(path) == ["Linear", "Linear"]
    assert compiled.recipe.name == "fused" and compiled.verification.verified
    for x in (normal(1, 4), normal(7, 4)):
        assert_as_onnx_runtime(compiled(x), path, x)


def test_a_branch_on_data_does_not_fix_the_input():
    path = saved("""g (float[1] x) => (float[1] y) <float zero = {0}> {
        c = Greater(x, zero)
        y = If (c) <then_branch = t () => (float[1] p) { p = Exp(x) },
            else_branch = e () => (float[1] q) { q = Neg(x) }>
    }""")
    compiled = runner.compile(path)
    for x in np.array([[2], [-3]], np.float32):
        assert_as_onnx_runtime(compiled(x), path, x)


def test_messages_name_the_node():
    path = saved("g (float[3] x, int64[2] at) => (float[2] y) { twice = Add(at, at) [pick] y = Gather(x, twice) }")
    compiled = runner.compile(path)
    with pytest.raises(UsageError, match="in pick holds the index 4"):
        compiled(normal(3), np.array([0, 2]))


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", ModelError, "`x` is an ONNX sequence"),
        ("g (map(int64, float) x) => (float y) { y = own.F(x) }", ModelError, "`x` is an ONNX map"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", ModelError, "tensor of strings"),
        ("g (float[2] x) => (float[2] y) { y = own.Mystery(x) }", ModelError, "cannot load.*Mystery"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) }", UsageError, "nothing in it produces `z`"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) z = Neg(y) }", UsageError, "cycle"),
        ("g (float[] x) => (float[] y) { y = Neg(x) }", UsageError, "does not tell the shape of `x`"),
        ("g (float[n] x, float[m, 3] z) => (float[] y) { y = MatMul(z, x) }", UsageError, "fails in ONNX Runtime"),
    ],
)
def test_models_that_cannot_be_built_are_refused_with_the_cause(text, error, message):
    with pytest.raises(error, match=message):
        runner.compile(saved(text))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((normal(1, 5),), {}, r"the model takes \[batch, 4\]"),
        ((np.ones((1, 4)),), {}, "is float64, and the model takes float32"),
        ((), {"z": normal(1, 4)}, "no input `z`"),
        ((normal(1, 4),) * 2, {}, "2 inputs are given"),
    ],
)
def test_wrong_arguments_are_refused(args, kwargs, message):
    with pytest.raises(UsageError, match=message):
        runner.compile(saved(LAYER, 11, w=normal(4, 3)), args, kwargs)


def test_damaged_files_are_refused():
    whole = Path(saved(LAYER, 11, w=normal(4, 3))).read_bytes()
    short = onnx.load_from_string(whole)
    short.graph.initializer[0].raw_data = bytes(8)
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs", short.SerializeToString()):
        Path("model.onnx").write_bytes(content)
        with pytest.raises(UsageError, match="not a valid ONNX model"):
            runner.compile("model.onnx")


def test_external_data_must_be_whole_and_in_the_models_folder():
    Path("inner").mkdir()
    path, data = saved(LAYER, 11, "inner/model.onnx", external="w.bin", w=normal(4, 3)), Path("inner/w.bin")
    Path("w.bin").write_bytes(data.read_bytes())
    data.write_bytes(b"short")
    with pytest.raises(UsageError, match="too short to hold `w`"):
        runner.compile(path)
    data.unlink()
    with pytest.raises(UsageError, match=r"'w\.bin', which is missing"):
        runner.compile(path)
    data.symlink_to("../w.bin")
    model = onnx.load(path, load_external_data=False)
    for location in ("w.bin", "../w.bin", str(Path("w.bin").absolute())):
        model.graph.initializer[0].external_data[0].value = location
        Path(path).write_bytes(model.SerializeToString())
        with pytest.raises(UsageError, match="outside its folder"):
            runner.compile(path)


@pytest.mark.parametrize("shared", [("model.onnx", "w.bin"), ("w.bin",), ("model.onnx",), ()], ids=str)
def test_external_data_is_found_wherever_the_hubs_cache_keeps_it(shared):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    saved(LAYER, 11, external="w.bin", w=(w := normal(4, 3)))
    blobs, snapshot = Path("hub/models--a--b/blobs"), Path("hub/models--a--b/snapshots/0123/onnx")
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    for name, digest in (("model.onnx", "a" * 64), ("w.bin", "b" * 64)):
        size = Path(name).rename(blobs / digest).stat().st_size
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            blob = {"blob_path": str(blobs / digest), "xet_hash": digest, "cache_dir": "hub"}
            assert publish_blob_to_shared_store(**blob, expected_size=size)
    assert external.locate(snapshot / "model.onnx", "w.bin").read_bytes() == w.tobytes()
    if len(shared) == 2:
        assert runner.compile(snapshot / "model.onnx").verification.verified
    Path("hub/token").touch()
    (blobs / "other").symlink_to("../../token")
    (snapshot / "other.bin").symlink_to("../../../blobs/other")
    assert external.locate(snapshot / "model.onnx", "other.bin") is None


def test_a_missing_extra_is_named(monkeypatch):
    path = saved(LAYER, 11, w=normal(4, 3))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match=r"tankrun\[onnx\]"):
        runner.compile(path)


@pytest.mark.hub
def test_minilm_from_the_hub_reaches_the_fused_kernels():
    import huggingface_hub

    names = kernels(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert names == ["LayerNorm", *["Linear", "Attention", "Linear", "LayerNorm", "Linear", "Linear", "LayerNorm"] * 6]

"""Holds a small reduction of each fault that a published ONNX file has shown."""

import copy
import shutil

import numpy as np
import onnx
import pytest
import torch

import runner
from runner.errors import RunnerWarning, UsageError
from runner.frontend.onnx.reference import OnnxReference
from tests.runner.frontend.onnx.graphs import assert_as_onnx_runtime, normal, saved
from tests.support import Lambda, python, rewritten


def check(path, example, *others):
    """Builds for the example, and compares every call with ONNX Runtime."""
    compiled = runner.compile(path, example, dynamic=True, bisect_timeout=0)
    assert (compiled.recipe.name, compiled.verification.verified) == ("fused", True)
    for inputs in (example, *others):
        assert_as_onnx_runtime(compiled(*inputs), path, *inputs)
    return compiled


def test_one_build_holds_for_sizes_computed_through_windows_resizing_and_an_empty_past(compiles):
    text = """g (float[b, n] wave, float[b, m, 2] past, float[1, 2, length] x) => (float[] s, float[] c, float[] r)
    <int64 hop = {5}, int64 window = {20}, int64[1] last = {2}, float[3] scales = {1, 1, 1.5}> {
        signal = Unsqueeze(wave, last)   s = STFT(signal, hop, "", window)
        row = ReduceMean <axes = [2], keepdims = 0> (s)   c = Concat <axis = 1> (past, row)
        p = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x)
        r = Resize <mode = "linear"> (p, "", scales)
    }"""
    example = normal(1, 400) / 20, normal(1, 0, 2), normal(1, 2, 16)
    check(saved(text), example, (normal(3, 57) / 20, normal(3, 4, 2), normal(1, 2, 21)))
    assert len(compiles) == 1


def test_attention_over_an_image_leaves_the_batch_open_and_states_no_needless_condition():
    text = """g (float[b, 1, h, w] x) => (float[] y)
    <float[2, 1, 3, 3] k = {1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 8, 7, 6, 5, 4, 3, 2, 1}, float[2, 1] v = {0.1, -0.1},
     int64[3] flat = {0, 2, -1}> {
        c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, k)   rows = Reshape(c, flat)
        keys = Transpose <perm = [0, 2, 1]> (rows)   scores = MatMul(keys, v)   column = Softmax <axis = 1> (scores)
        weights = Transpose <perm = [0, 2, 1]> (column)   y = MatMul(weights, keys)
    }"""
    sizes = check(saved(text), (normal(1, 1, 9, 12),), (normal(3, 1, 5, 8),)).signature.sizes
    assert [(item.name, item.high) for item in sizes.dimensions] == [("b", None), ("h", None), ("w", None)]
    assert not sizes.conditions


def test_an_open_axis_that_the_graph_fixes_at_one_is_static():
    text = """g (float[b, n] x) => (float[] y, float[] zeros) <int64[1] first = {0}, int64[1] one = {1}> {
        row = Squeeze(x, first)   y = Relu(row)
        sizes = Shape(x)   batch = Slice(sizes, first, one)   zeros = ConstantOfShape(batch)
    }"""
    compiled = check(saved(text), (normal(1, 5),), (normal(1, 40),))
    assert compiled.signature.inputs[0].shape == (1, "n")


def test_a_refusal_names_the_next_size_that_the_model_takes():
    text = """g (float[1, 1, n] x) => (float[] y) <float[3] scales = {1, 1, 4}> {
        half = Conv <strides = [2], pads = [1, 1]> (x, w)   quarter = Conv <strides = [2], pads = [1, 1]> (half, w)
        up = Resize(quarter, "", scales)   y = Add(x, up)
    }"""
    compiled = check(saved(text, w=normal(1, 1, 3)), (normal(1, 1, 16),), (normal(1, 1, 28),))
    assert any("(3 + n) // 4" in condition for condition in compiled.signature.sizes.conditions)
    with pytest.raises(UsageError, match=r"axis 2 of `x` is 13.\nPad the inputs until `n` is 16"):
        compiled(normal(1, 1, 13))


def test_boxes_are_suppressed_by_a_threshold_and_the_cached_file_needs_no_torch():
    text = """g (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[k, 3] kept, float[] best)
    <int64[1] most = {9}, float[1] overlap = {0.3}, float[1] least = {0.2}, int64 two = {2}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        numbers = Gather <axis = 1> (kept, two)   best = Gather <axis = 1> (boxes, numbers)
    }"""
    example = normal(1, 12, 4), normal(1, 1, 12)
    check(saved(text), example, (normal(1, 50, 4), normal(1, 1, 50)), (normal(1, 3, 4), -abs(normal(1, 1, 3))))
    np.savez("example.npz", *example)
    code = """
        import sys, numpy, runner
        example = tuple(numpy.load("example.npz").values())
        print(runner.compile("model.onnx", example, dynamic=True, bisect_timeout=0).cache, "torch" in sys.modules)
    """
    assert python(code) == "hit False"


def test_a_loop_runs_for_as_long_as_its_data_says_and_may_write_its_last_row():
    text = """g (float[n, 4] x, int64 limit) =>
    (float[n, 4] y, float[k, n, 4] rows, float[300] marks) <bool go = {1}> {
        y, marks, rows = Loop(limit, go, x, zeros) <body = b (int64 i, bool c, float[n, 4] v, float[300] m) =>
        (bool more, float[n, 4] next, float[300] marked, float[n, 4] row)
        <float rate = {0.98}, float floor = {0.001}, int64 one = {1}, int64[2] column = {-1, 1}, float[1] mark = {1}> {
            next = Mul(v, rate)   row = MatMul(next, w)   size = ReduceL2 <keepdims = 0> (next)
            more = Greater(size, floor)
            j = Add(i, one)   span = Range(i, j, one)   at = Reshape(span, column)   marked = ScatterND(m, at, mark)
        }>
    }"""
    path, x = saved(text, w=normal(4, 4), zeros=np.zeros(300, np.float32)), normal(2, 4)
    compiled = check(path, (x / 900, np.array(7)), (x, np.array(300)), (x / 100, np.array(300)))
    assert len(compiled(x, np.array(300))[1]) == 300


def test_a_call_that_breaks_an_assumption_gets_a_second_build(compiles):
    text = """g (float[n, 4] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }"""
    calls = [(normal(rows, 4), np.array([axis])) for rows, axis in ((3, 0), (5, 1), (2, 0), (7, 1))]
    compiled = check(saved(text), *calls)
    assert len(compiles) == 2
    with pytest.warns(RunnerWarning, match="The bundle has only the first"):
        compiled.save("sums.tankrun")


def test_a_copy_of_a_model_with_state_builds_variants_too():
    text = """g (float[n, 4] x, int64[1] axes) => (float[] y) {
        noise = RandomUniformLike(x)   noisy = Add(x, noise)   y = ReduceSum(noisy, axes) }"""
    compiled, x = runner.compile(saved(text), (normal(3, 4), np.array([0])), dynamic=True), normal(5, 4)
    np.testing.assert_array_equal(copy.deepcopy(compiled)(x, np.array([1])), compiled(x, np.array([1])))


def test_an_axis_that_was_equal_to_another_may_later_be_broadcast():
    text = "g (float[?, 4] a, float[?, 4] b) => (float[?, 4] y) { y = Add(a, b) }"
    check(saved(text), *((normal(n, 4), normal(m, 4)) for n, m in ((3, 3), (5, 1), (7, 1), (2, 2))))


def test_a_recurrent_state_gets_the_batch_and_bad_lengths_are_refused():
    text = """g (float[?, ?, 3] x, float[1, ?, 2] h0, int32[?] lengths) => (float[] y) {
        w = Constant <value = float[1, 2, 3] {1, 2, 3, 4, 5, 6}> ()
        r = Constant <value = float[1, 2, 2] {1, 0, 0, 1}> ()
        steps = Transpose <perm = [1, 0, 2]> (x)
        y = RNN <hidden_size = 2> (steps, w, r, "", lengths, h0) }"""
    compiled = runner.compile(saved(text), input_shape=["x=2,4,3"])
    assert compiled.signature.inputs[1].shape == (1, 2, 2)
    with pytest.raises(UsageError, match="sequence_lens must be from 0"):
        compiled(normal(2, 4, 3), normal(1, 2, 2), np.int32([9, 1]))


def test_a_file_in_one_processors_layout_is_refused_with_the_remedy():
    model = onnx.load(path := saved("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    model.graph.node[0].domain = "com.microsoft.nchwc"
    onnx.save(model, path)
    with pytest.raises(runner.RunnerError, match="ORT_ENABLE_EXTENDED"):
        runner.compile(path)


def test_noise_is_verified_differs_between_calls_and_follows_the_seed():
    path = saved("g (float[n] x) => (float[n] y) { z = RandomNormalLike <mean = 3.0, scale = 2.0> (x) y = Add(x, z) }")
    x = np.zeros(20_000, np.float32)
    compiled = runner.compile(path, (x[:9],), dynamic=True)
    first, second = compiled(x), compiled(x)
    assert compiled.verification.verified and abs(np.corrcoef(first, second)[0, 1]) < 0.03
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.05)
    compiled.reset()
    assert np.array_equal(compiled(x), first)
    assert not np.allclose(runner.compile(path, (x[:9],), dynamic=True, seed=1)(x), first)


def test_a_transformer_keeps_its_layout_after_a_convolution():
    model = torch.nn.ModuleList([torch.nn.Conv1d(3, 8, 1), torch.nn.Linear(8, 8)])

    def forward(m, x):
        x = m.layers[0](x).relu().permute(0, 2, 1) + 1
        return x + m.layers[1](x)

    assert not rewritten(Lambda(forward, layers=model), torch.randn(2, 3, 5)).others


AS_PADDLE_COPIES = """axis = Constant <value = int64[1] {{0}}> ()   term = Constant <value = float[1] {{{}}}> ()
    wider = Unsqueeze(m, axis)   sum = Add(wider, term)   copy = Squeeze(sum, axis)"""


@pytest.mark.parametrize(
    ("copying", "is_kept"),
    [("copy = Identity(m)", True), (AS_PADDLE_COPIES.format(0), True), (AS_PADDLE_COPIES.format(0.01), False)],
    ids=["identity", "plus zero", "plus more"],
)
def test_a_loop_neither_carries_its_weights_nor_repeats_a_product_that_stays_the_same(copying, is_kept):
    text = """g (float[n, 16] x, int64 limit) => (float[n, 16] y) <bool go = {1}> {
        y, same, unused = Loop(limit, go, x, x, w) <body = b (int64 i, bool c, float[] h, float[] first, float[] m) =>
        (bool c, float[] next, float[] first, float[] copy) {
            COPYING   a = MatMul(first, m)   b = MatMul(h, m)   s = Add(a, b)   next = Tanh(s)
        }>
    }"""
    path = saved(text.replace("COPYING", copying), w=normal(16, 16) / 8)
    compiled = check(path, (normal(2, 16), np.array(3)), (normal(5, 16), np.array(9)), (normal(5, 16), np.array(0)))
    before, loop, *_ = compiled.signature.host_code.steps
    assert before.op == "call" and len(loop.inputs) == (3 if is_kept else 4)
    assert not is_kept or set(before.outputs.names) & set(loop.bodies[0].steps[0].inputs)


PHASES = """g (float[1, 8, n] x) => (float[] y) <float scale = {30000000}> {
    mixed = Tanh(x)   phase = Mul(mixed, scale)   wave = Sin(phase)   y = Conv(wave, v)
}"""


def test_a_model_that_magnifies_rounding_is_verified_in_parts(tmp_path):
    path, x = saved(PHASES, v=normal(4, 8, 1)), normal(1, 8, 40)
    with pytest.warns(RunnerWarning, match="magnifies rounding errors at `phase`"):
        compiled = runner.compile(path, (x,), dynamic=True)
    checks = compiled.verification.checks
    assert compiled.verification.verified and {check.output for check in checks} == {"y", "phase"}
    assert max(check.relative_error or 0 for check in checks if check.draw == "example") < 1e-5
    assert compiled(normal(1, 8, 17)).shape == (1, 4, 17)
    compiled.save(tmp_path / "bundle")
    assert runner.check(tmp_path / "bundle").verified


def test_a_fault_after_a_cut_point_is_found(monkeypatch):
    from runner.codegen.kernels import functions

    monkeypatch.setitem(functions.VECTOR_FUNCTIONS, "sin", functions.VECTOR_FUNCTIONS["cos"])
    path = saved(PHASES, v=normal(4, 8, 1))
    diagnosis = runner.check(path, (normal(1, 8, 40),), dynamic=True, bisect_timeout=0)
    assert diagnosis.verified is False and {check.output for check in diagnosis.checks if not check.passed} == {"y"}


def test_a_setting_that_decides_a_size_is_not_scaled_by_the_structured_cases(monkeypatch):
    text = """g (float[n] x, float speed) => (float[] y) <float frames = {20}, float zero = {0}, float one = {1}> {
        length = Div(frames, speed)   steps = Range(zero, length, one)   total = ReduceSum(x)   y = Mul(steps, total)
    }"""
    lengths, run = [], OnnxReference.__call__
    monkeypatch.setattr(OnnxReference, "__call__", lambda *given: lengths.append(len((y := run(*given))[0])) or y)
    compiled = check(saved(text), (normal(9), np.array(1, np.float32)))
    assert any("small" in check.draw for check in compiled.verification.checks) and max(lengths) <= 40


def test_the_evaluator_is_the_reference_for_a_form_that_onnx_runtime_refuses_only_in_a_call():
    text = "g (uint8[1, 1, 3, 3] x) => (int32[] y) { y = ConvInteger(x, w, one, zeros) }"
    weights = {"w": np.full((2, 1, 2, 2), 3, np.uint8), "one": np.array(1, np.uint8), "zeros": np.uint8([0, 1])}
    compiled = runner.compile(saved(text, **weights), (x := np.full((1, 1, 3, 3), 2, np.uint8),))
    assert compiled.verification.verified and compiled(x)[0, :, 0, 0].tolist() == [12, 8]


def test_a_hub_id_names_a_file_and_brings_its_external_data(tmp_path, monkeypatch):
    import huggingface_hub

    path = saved("g (float[2, 4] x) => (float[] y) { y = MatMul(x, w) }", external="weights.bin", w=normal(4, 3))
    asked, snapshot = [], tmp_path / "snapshots" / "abc"

    def download(repository, file, revision, local_files_only):
        asked.append((repository, file, revision))
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(file.rpartition("/")[2], snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_as_onnx_runtime(runner.compile("owner/name/onnx/model.onnx")(normal(2, 4)), path, normal(2, 4))
    assert asked == [("owner/name", "onnx/model.onnx", None), ("owner/name", "onnx/weights.bin", "abc")]

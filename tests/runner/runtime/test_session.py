"""Tests the checks and copies that protect a caller from IREE's runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import runner
from tests.support import assert_close, mlp, python

X = torch.randn(6, 8)


@pytest.fixture
def model():
    return mlp()


@pytest.fixture
def compiled(model):
    return runner.compile(model, (X,), threads=2)


@pytest.fixture
def bundle(compiled, tmp_path):
    compiled.save(tmp_path / "bundle")
    return tmp_path / "bundle"


def test_inputs_of_any_layout_read_the_same(model, compiled):
    unaligned = np.ndarray((6, 8), np.float32, np.zeros(300, np.uint8), offset=1)
    unaligned[...] = X.numpy()
    read_only = X.numpy().copy()
    read_only.flags.writeable = False
    wide = torch.stack([X, -X], -1).flatten(1)
    variants = [
        X.T.contiguous().T,
        wide[:, ::2],
        X.clone().requires_grad_(),
        unaligned,
        read_only,
        X.numpy().astype(">f4"),
    ]
    for x in variants:
        result = compiled(x)
        assert isinstance(result, type(x))
        assert_close(torch.as_tensor(result), model(X))
    assert_close(compiled(X[:1].expand(6, 8)), model(X[:1]).expand(6, 4))


def test_a_wrong_call_names_the_argument_and_the_remedy(compiled):
    calls = {
        r"`input` has the shape \[6, 9\], and .* for \[6, 8\]": lambda: compiled(torch.ones(6, 9)),
        "`input` is float64, and .* for float32": lambda: compiled(X.double()),
        "`input` must be a tensor": lambda: compiled([1.0]),
        "`input` is missing": compiled,
        "without `arg1`": lambda: compiled(X, X),
        "given twice": lambda: compiled(X, input=X),
    }
    for message, call in calls.items():
        with pytest.raises(runner.RunnerError, match=message):
            call()


def test_results_stay_valid_under_calls_from_many_threads(model, compiled):
    inputs = [torch.randn(6, 8) for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs))
    assert_close(torch.stack(results), model(torch.stack(inputs)))


def test_a_result_never_shares_memory_with_an_input_a_weight_or_another_result():
    weight = torch.arange(16.0)
    compiled = runner.compile(lambda x: (x.clone(), x[2:] * 1, weight.clone(), x + 1, x + 1), (X,))
    x = X.clone()
    for _ in range(2):
        results = compiled(x)
        for result, expected in zip(results, (X, X[2:], weight, X + 1, X + 1), strict=True):
            assert torch.equal(result, expected)
            result.zero_()
    assert torch.equal(x, X)


def test_a_result_outlives_its_model_and_the_process_exits_cleanly(bundle, model):
    code = """
        import gc, sys, numpy as np, runner
        model = runner.load(sys.argv[1], threads=2)
        kept = model(np.ones((6, 8), np.float32))
        del model
        gc.collect()
        other = [runner.load(sys.argv[1], threads=2)(np.zeros((6, 8), np.float32)) for _ in range(3)]
        print(kept.sum())
    """
    assert float(python(code, bundle)) == pytest.approx(model(torch.ones(6, 8)).sum().item(), rel=1e-5)


def test_a_forked_child_can_call_the_model_even_while_another_thread_is(bundle):
    code = """
        import os, signal, sys, threading, numpy as np, runner
        model, x = runner.load(sys.argv[1], threads=2), np.ones((6, 8), np.float32)
        expected, done = model(x), threading.Event()
        def busy():
            while not done.is_set():
                model(x)
        (thread := threading.Thread(target=busy)).start()
        for _ in range(10):
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                sys.exit(0 if np.array_equal(model(x), expected) else 1)
            print(os.waitpid(pid, 0)[1], flush=True)
        done.set()
        thread.join()
    """
    assert python(code, bundle).split() == ["0"] * 10


def test_overwriting_a_loaded_bundle_changes_nothing(bundle, model):
    loaded = runner.load(bundle)
    for path in bundle.iterdir():
        path.write_bytes(b"")
    assert_close(loaded(X), model(X))

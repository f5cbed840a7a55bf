from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from runner.core.interface import userfiles
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.interface.tree import Tree
from runner.errors import RunnerWarning, UsageError

X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([4, 5])
SIGNATURE = Signature(
    (), (), (TensorSpec("x", (2, 3), "float32"), TensorSpec("ids", (2,), "int64")), Tree("tensor"), ()
)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda path: np.savez(path, ids=IDS, x=X)),
        ("a.npz", lambda path: np.savez_compressed(path, X, IDS)),
        ("a.npz", lambda path: np.savez(path, x=np.asfortranarray(X).astype(">f8"), ids=IDS.astype(">u2"))),
        ("a.safetensors", lambda path: safetensors.numpy.save_file({"ids": IDS, "x": X}, path, {"by": "me"})),
        ("a.safetensors", lambda path: safetensors.numpy.save_file({"ids": IDS.astype(np.uint32), "x": X}, path)),
    ],
)
def test_files_as_people_save_them_read_the_same(name, save):
    save(name)
    for actual, expected in zip(userfiles.read_for(SIGNATURE, Path(name)), (X, IDS), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_lossy_cast_is_never_silent():
    with pytest.warns(RunnerWarning, match="rounded"):
        userfiles.conform(np.array([0.1]), "float32", "x")
    for values, dtype in [
        ([0.5], "int64"),
        ([np.nan], "int64"),
        ([-1], "uint8"),
        ([1e300], "float32"),
        ([1j], "float32"),
    ]:
        with pytest.raises(UsageError, match="cannot hold"):
            userfiles.conform(np.array(values), dtype, "x")


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.array([print])), "pickled"),
        ("a.npy", lambda path: np.save(path, np.array(["text"])), "not an array of numbers"),
        ("a.npy", lambda path: Path(path).write_bytes(b""), "Cannot read"),
        ("a.npy", lambda path: None, "No such file"),
        ("a.npz", lambda path: np.savez(path, x=X, idz=IDS), "holds x, idz, and the model takes x, ids"),
        ("a.safetensors", lambda path: Path(path).write_bytes(safetensors.numpy.save({"x": X})[:-4]), "Cannot read"),
        ("a.csv", lambda path: None, "must end in"),
    ],
)
def test_a_bad_file_is_refused_by_cause(name, save, message):
    save(name)
    with pytest.raises(UsageError, match=message):
        userfiles.read_for(SIGNATURE, Path(name))


@pytest.mark.parametrize(("name", "load"), [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)])
def test_outputs_open_in_the_formats_own_library(name, load):
    userfiles.write(Path(name), {"file": X.T, "a.b": IDS})
    np.testing.assert_equal(dict(load(name)), {"file": X.T, "a.b": IDS})

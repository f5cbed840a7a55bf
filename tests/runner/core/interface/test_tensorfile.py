import numpy as np
import safetensors.numpy

from runner.core.interface import tensorfile


def test_every_tensor_is_aligned_and_the_library_reads_them(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.int8),
        "scalar": np.array(2.5),
        "none": np.ones((0, 2), bool),
        "é": np.ones((2, 9), "f"),
    }
    tensorfile.save(path := tmp_path / "weights.safetensors", arrays)
    content = np.fromfile(path, np.uint8)
    offsets = [
        region.ctypes.data - content.ctypes.data for region in tensorfile.regions(content).values() if region.size
    ]
    assert [offset % 64 for offset in offsets] == [0, 0, 0]
    np.testing.assert_equal(tensorfile.load(path), arrays)
    np.testing.assert_equal({name: safetensors.numpy.load_file(path)[name] for name in arrays}, arrays)

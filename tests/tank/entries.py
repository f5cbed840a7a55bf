"""Makes tank entries for tests, without a compiler."""

import io
import random

import numpy as np

from tank import names
from tank.manifest import Key, Provenance
from tank.store import Store


def content(seed, size=3_000_000):
    return random.Random(seed).randbytes(size)


def put(root, name="model", variant=None, links=(), key=None, **files):
    store = Store(root, Provenance(name))
    with store.staging() as folder:
        paths = {file.replace("_", "."): folder / file for file in files}
        for path, data in zip(paths.values(), files.values(), strict=True):
            path.write_bytes(data)
        key = key or Key("model", {"name": name})
        return store.put(key, paths, {"function": "main"}, variant, links).manifest


def put_named(root, name="net", program=b"module {}", **request):
    np.savez(arrays := io.BytesIO(), np.arange(3))
    files = {"program_mlir": program, "inputs_npz": arrays.getvalue(), "goldens_npz": arrays.getvalue()}
    portable = put(root, name, key=Key("portable", {"program": program.hex()}), **files)
    return put(root, name, key=names.key_of(name, **request), links=[portable.key])


def stored(root):
    """Returns each entry's files by its model's name. Fails on an entry that is listed but not intact."""
    store = Store(root)
    entries = [store.open(manifest) for manifest in store.manifests()]
    assert all(entries)
    return {
        entry.manifest.provenance.model: {name: path.read_bytes() for name, path in entry.paths.items()}
        for entry in entries
        if entry.paths
    }

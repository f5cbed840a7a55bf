import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tank import TankError, stamps
from tank.manifest import Key
from tank.store import Store
from tests.support import flip_a_byte, python, stored_files

KEY = Key("model", {"graph": "g", "options": {"b": 1, "a": 2}})


@pytest.fixture
def store(cache):
    return Store(cache)


def put(store, key=KEY, content=b"content", variant=None):
    with store.staging() as folder:
        (folder / "file").write_bytes(content)
        return store.put(key, {"data.bin": folder / "file"}, {"note": "é"}, variant)


def test_an_entry_comes_back_under_an_equal_key_only(store):
    assert store.get(KEY) is None
    assert not store.root.exists()
    put(store)
    entry = store.get(Key("model", {"options": {"a": 2, "b": 1}, "graph": "g"}))
    assert (entry.paths["data.bin"].read_bytes(), entry.manifest.metadata) == (b"content", {"note": "é"})
    assert store.get(Key("model", {**KEY.parts, "graph": "h"})) is None


def test_variants_and_keys_share_equal_blobs(store):
    entries = [put(store, variant={"cpu": "a"}), put(store, variant={"cpu": "b"}), put(store, Key("other", {}))]
    assert len(store.variants(KEY)) == 2
    assert len({entry.paths["data.bin"] for entry in entries}) == 1


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("part", ["blobs", "entries"])
def test_damage_is_a_miss_that_the_next_put_repairs(store, damage, part):
    put(store)
    (path,) = (path for path in stored_files(store.root) if part in path.parts)
    times = path.stat()
    damage(path)
    if path.exists():
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns + 1))
    assert store.get(KEY) is None
    put(store)
    assert store.get(KEY).paths["data.bin"].read_bytes() == b"content"


def test_an_unchanged_blob_is_not_read_again_but_a_young_file_is(store, monkeypatch, tmp_path):
    put(store)
    reads, hash_file = [], stamps.hash_file
    monkeypatch.setattr(stamps, "hash_file", lambda path: reads.append(path) or hash_file(path))
    assert store.get(KEY)
    assert not reads
    (young := tmp_path / "checkpoint").write_bytes(b"1")
    assert store.hash(young) == store.hash(young)
    assert reads == [young, young]


def test_a_manifest_under_another_keys_name_is_ignored(store):
    put(store)
    other = Key("model", {})
    shutil.copytree(store.root / "entries" / "model" / KEY.digest, store.root / "entries" / "model" / other.digest)
    assert store.get(other) is None


def test_losing_a_race_is_success(store):
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda _: put(store, content=bytes(100_000)), range(32)))
    assert all(store.open(entry.manifest) for entry in entries)
    assert len(stored_files(store.root)) == 2


def test_what_a_killed_build_left_is_cleared_once_it_is_old(store):
    folders = [store.root / "staging" / name for name in ("a" * 32, "b" * 32, "not ours")]
    for folder in folders:
        folder.mkdir(parents=True)
    for folder in folders[1:]:
        os.utime(folder, (0, time.time() - 2 * 86400))
    put(store)
    assert [folder.exists() for folder in folders] == [True, False, True]


def test_a_read_only_cache_serves_hits_and_explains_writes():
    code = """
        import os, sys, filelock
        from tank import TankError
        from tank.manifest import Key
        from tank.store import Store
        if os.getuid() == 0:
            os.setuid(65534)  # Root ignores permissions.
        store, key = Store(sys.argv[1]), Key("model", {})
        with store.lock(key.digest):
            print(store.get(key).paths["data.bin"].read_text())
        try:
            store.put(key, {}, {})
        except TankError as error:
            print("Permission denied" in str(error))
    """
    with tempfile.TemporaryDirectory() as root:
        put(Store(root), Key("model", {}))
        shutil.rmtree(Path(root, "stamps"))
        for path in [*Path(root).rglob("*"), Path(root)]:
            path.chmod(0o555)
        assert python(code, root).split() == ["content", "True"]


def test_a_file_in_the_place_of_the_cache_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TankError, match=r"Cannot write to .*\n.*TANKRUN_CACHE"):
        put(Store(tmp_path / "file"))

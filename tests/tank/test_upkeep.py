import os
import threading
import time
from pathlib import Path

import pytest

from tank import Tank, TankError
from tank.manifest import Key
from tank.store import Store
from tests.support import flip_a_byte
from tests.tank.entries import put, stored

DAY = 86400


def aged(root, name, days, **files):
    manifest = put(root, name, **files or {"data_bin": name.encode() * 1000})
    os.utime(Store(root).path_of(manifest), (0, time.time() - days * DAY))
    return manifest


@pytest.fixture
def tank(cache):
    for name, days in (("a", 30), ("b", 20), ("c", 10)):
        aged(cache, name, days)
    return Tank()


def test_the_least_recently_used_go_first_and_a_hit_is_a_use(tank, cache):
    Store(cache).get(Key("model", {"name": "a"}))
    planned = tank.gc(max_size="2kB", dry_run=True)
    assert len(tank.ls().entries) == 3
    done = tank.gc(max_size=2000)
    assert (done.removed, done.freed_bytes, done.remaining_bytes) == (planned.removed, planned.freed_bytes, 2000)
    assert ([entry.model for entry in tank.ls().entries], len(Store(cache).blob_paths())) == (["a", "c"], 2)


def test_an_age_spares_an_old_entry_that_a_recent_one_is_made_of(tank, cache):
    aged(cache, "uses a", 1, data_bin=b"a" * 1000, more_bin=b"more")
    assert [entry.model for entry in tank.gc(max_age="15d").removed] == ["b"]
    assert tank.rm("uses a").freed_bytes == 4
    assert set(stored(cache)) == {"a", "c"}


def test_young_blobs_and_other_peoples_files_are_spared(tank, cache):
    others = [cache / "notes.txt", cache / "blobs/ab/notes", cache / "entries/model/notes.json"]
    young, old = cache / "blobs/ab" / ("ab" * 32), cache / "blobs/ab" / ("ab" + "0" * 62)
    for path in (*others, young, old):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        os.utime(path, (0, time.time() if path is young else 0))
    tank.gc(max_size=0)
    assert sorted(path for path in cache.rglob("*") if path.is_file()) == sorted([*others, young])


def test_an_entry_that_is_being_read_stays(tank, cache):
    entry = Store(cache).get(Key("model", {"name": "a"}))
    assert [item.model for item in tank.gc(max_size=0).in_use] == ["a"]
    assert entry.paths["data.bin"].read_bytes() == b"a" * 1000
    del entry
    assert tank.gc(max_size=0).remaining_bytes == 0


def test_collecting_all_the_time_never_breaks_a_writer_or_a_reader(cache):
    done, removed = threading.Event(), []

    def collect():
        while not done.is_set():
            removed.extend(Tank().gc(max_size=0).removed)

    (collector := threading.Thread(target=collect)).start()
    try:
        for n in range(150):
            key = Key("model", {"n": n % 3})
            with Store(cache).staging() as folder:
                (folder / "file").write_bytes(b"shared")
                paths = (entry := Store(cache).put(key, {"data.bin": folder / "file"}, {})).paths
            assert paths["data.bin"].read_bytes() == b"shared"
            del entry
            if entry := Store(cache).get(key):
                assert entry.paths["data.bin"].read_bytes() == b"shared"
    finally:
        done.set()
        collector.join()
    assert removed


def test_a_configured_size_evicts_after_a_pull(tank, cache):
    put("source", "new", data_bin=bytes(1000))
    tank.keygen()
    Tank("source").push("remote")
    Tank(max_tank_size="2kB", trust_remote=True).pull("remote")
    assert set(stored(cache)) == {"c", "new"}
    Tank(max_tank_size=1, trust_remote=True).pull("remote")
    assert set(stored(cache)) == {"new"}


def test_verify_finds_damage_that_the_stamps_hide_and_sets_it_aside(tank, cache):
    store = Store(cache)
    a, b, _ = sorted(store.manifests(), key=lambda manifest: manifest.provenance.model)
    blob = cache / a.files["data.bin"].address
    flip_a_byte(blob)
    os.utime(blob, (0, 0))
    store.stamps.remember(blob, a.files["data.bin"])
    flip_a_byte(store.path_of(b))
    audit = tank.verify()
    assert len(audit.damaged) == 3
    assert "data.bin of a is damaged" in audit.damaged.values()
    assert Path(audit.set_aside_in, blob.relative_to(cache)).exists()
    assert (list(stored(cache)), tank.verify().damaged) == (["c"], {})


def test_a_tank_with_a_newer_entry_is_not_collected(tank, cache):
    Store(cache).manifest_paths()[0].write_text('{"format": 2}')
    for action in (lambda: tank.gc(max_size=0), tank.verify):
        with pytest.raises(TankError, match="has format 2"):
            action()
    assert len(Store(cache).blob_paths()) == 3


@pytest.mark.parametrize("limit", [{"max_size": "lots"}, {"max_size": -1}, {"max_age": "30"}])
def test_a_bad_limit_removes_nothing(tank, limit):
    with pytest.raises(TankError, match="The limit must be"):
        tank.gc(**limit)
    assert len(tank.ls().entries) == 3

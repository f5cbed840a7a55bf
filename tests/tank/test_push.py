import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server

from tank import Tank, TankError, TankWarning
from tank.manifest import Key
from tank.store import Store
from tank.transports.folder import FolderTransport
from tests.support import flip_a_byte
from tests.tank.entries import content, put, put_named, stored
from tests.tank.servers import BUCKET

GCS = f"gs://{BUCKET}"


@pytest.fixture(autouse=True)
def key(cache):
    return Tank().keygen().public_key


def test_a_round_trip_through_the_gcs_emulator(key, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET)
    emulator.start()
    try:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        put("source", big_bin=content(1, 20_000_000), empty_bin=b"")  # Large enough for a resumable upload.
        put_named("source")
        assert [Tank("source").push(f"{GCS}/a folder").blobs for _ in range(2)] == [4, 0]
        assert Tank("local", trusted_key=key).pull(f"{GCS}/a folder").failures == ()
    finally:
        emulator.stop()
    assert stored("local") == stored("source")


def test_a_push_survives_lost_races_refusals_and_paging(server, key):
    for n in range(5):
        put("source", f"model {n}", data_bin=bytes([n]))
    server.fail("POST blobs/", "raced", 429, 503)
    server.fail("POST entries", 429)
    assert Tank("source").push(GCS).failures == ()
    assert ("LIST", "records/#4", None) in server.requests
    assert server.uploads["entries.json"]["cacheControl"] == "no-store"
    Tank("local", trusted_key=key).pull(server.url)
    assert stored("local") == stored("source")


def test_a_push_that_fails_publishes_nothing_without_its_blobs(server, key):
    put("source", data_bin=b"data")
    server.fail("POST blobs/", repeat(403))
    (failure,) = Tank("source").push(GCS).failures
    assert "--tank_credentials" in failure
    assert not list(server.folder.glob("*/model"))


@pytest.mark.parametrize("to_folder", [False, True])
def test_pushes_at_once_keep_each_others_variants(to_folder, server, key):
    for n in range(6):
        put(f"source{n}", variant={"cpu": n}, shared_bin=b"same", own_bin=bytes([n]))
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda n: Tank(f"source{n}").push(server.folder if to_folder else GCS), range(6))
    assert not any(result.failures for result in results)
    assert len(Tank("local", trusted_key=key).pull(server.url).entries) == 6


def test_a_push_that_lands_between_anothers_listing_and_its_index_is_kept(key, monkeypatch):
    put("first", variant={"cpu": 1}, data_bin=b"1")
    put("second", variant={"cpu": 2}, data_bin=b"2")
    write, pending = FolderTransport.write, ["second"]

    def late(transport, address, source, *, replace):
        if address.startswith("entries/") and pending:
            Tank(pending.pop()).push("remote")
        write(transport, address, source, replace=replace)

    monkeypatch.setattr(FolderTransport, "write", late)
    Tank("first").push("remote")
    assert len(Tank("local", trusted_key=key).pull("remote").entries) == 2


def test_only_what_was_built_here_is_signed_and_a_mirror_keeps_the_first_signature(key):
    put("source", data_bin=b"theirs")
    Tank("source").push("remote")
    Tank("middle", trusted_key=key).pull("remote")
    store = Store("middle")
    store.put(Key("derived", {}), store.get(Key("model", {"name": "model"})).paths, {})
    put("middle", "own", data_bin=b"mine")
    own_key = Tank().keygen("own.key").public_key
    with pytest.warns(TankWarning, match="1 of the entries are unsigned, because they were not built here"):
        Tank("middle", signing_key="own.key").push("mirror")
    for trusted, expected in ((key, "model"), (own_key, "own")):
        Tank(expected, trusted_key=trusted).pull("mirror")
        assert list(stored(expected)) == [expected]


def test_what_is_made_from_ones_own_entries_is_signed(key):
    put("source", data_bin=b"program")
    Tank("source").push("remote")
    Tank("fresh", trusted_key=key).pull("remote")
    store = Store("fresh")
    store.put(Key("derived", {}), store.get(Key("model", {"name": "model"})).paths, {})
    Tank("fresh").push("remote")
    assert len(Tank("local", trusted_key=key).pull("remote").entries) == 2


def test_a_pushed_folder_is_never_collected_as_a_local_tank():
    put("source", data_bin=b"data")
    Tank("source").push("remote")
    with pytest.raises(TankError, match="is a remote"):
        Tank("remote").gc(max_size=0)


def test_a_damaged_entry_is_not_sent_and_force_repairs_a_damaged_remote(key):
    blob = put("source", data_bin=b"data").files["data.bin"].address
    Tank("source").push("remote")
    flip_a_byte(Path("remote", blob))
    assert Tank("local", trusted_key=key).pull("remote").failures
    assert Tank("source").push("remote", force=True).blobs == 1
    assert not Tank("local", trusted_key=key).pull("remote").failures
    flip_a_byte(Path("source", blob))
    assert "is damaged, and was not sent" in Tank("source").push("elsewhere").failures[0]


@pytest.mark.parametrize("to_folder", [False, True])
def test_a_damaged_record_stays_in_the_index_and_its_own_push_repairs_it(to_folder, server, key):
    place = server.folder if to_folder else GCS
    for n in (1, 2):
        put(f"source{n}", variant={"cpu": n}, data_bin=bytes([n]))
    Tank("source1").push(place)
    (record,) = server.folder.glob("records/*/*/*.json")
    whole = record.read_bytes()
    record.write_bytes(whole.replace(b'"main"', b'"mail"'))
    with pytest.warns(TankWarning, match=f"{record.name} is damaged"):
        Tank("source2").push(place)
    assert len(Tank("local", trusted_key=key).pull(place).entries) == 2
    assert (Tank("source1").push(place).failures, record.read_bytes()) == ((), whole)


def test_any_push_indexes_what_a_killed_one_left_without_an_index(key):
    put("killed", "first", data_bin=b"1")
    Tank("killed").push("remote")
    next(Path("remote").glob("entries/model/*")).unlink()
    put("source", "second", data_bin=b"2")
    Tank("source").push("remote")
    assert Tank("local", trusted_key=key).pull("remote").failures == ()
    assert set(stored("local")) == {"first", "second"}


def test_mistakes_are_explained(server, tmp_path):
    put("source", data_bin=b"data")
    Path("not a key").write_text("text")
    mistakes = {
        "can only be read": lambda: Tank("source").push(server.url),
        "No remote is configured": Tank("source").push,
        "is not a remote": lambda: Tank("source").push("s3://bucket"),
        "is a local tank": lambda: Tank("source").push("./source"),
        "Did you mean 'model'": lambda: Tank("source").push("remote", "modle"),
        "not an Ed25519 private key": lambda: Tank("source", signing_key="not a key").push("remote"),
        "Cannot use the Google credentials": lambda: Tank("source", tank_credentials="not a key").push(GCS),
        "exists already": Tank().keygen,
        "with --offline": lambda: Tank(offline=True).pull("remote"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(TankError, match=message):
            mistake()
    assert (tmp_path / "config/tankrun/signing.key").stat().st_mode & 0o777 == 0o600

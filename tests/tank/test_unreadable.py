"""A file that cannot be read, or is damaged, is never treated as if it were not there."""

import os
from itertools import repeat
from pathlib import Path

import pytest

import runner
from tank import Tank, TankError, TankWarning, bundle, download_model
from tank.store import Store
from tests.support import tankrun
from tests.tank.entries import put, put_named, stored
from tests.tank.servers import BUCKET


@pytest.fixture
def entries(cache):
    """Stores two entries that share a blob, and whose blobs are all old. Returns the first one's manifest."""
    first = put(cache, "first", own_bin=b"first", shared_bin=b"shared")
    put(cache, "second", shared_bin=b"shared")
    for path in Store(cache).blob_paths():
        os.utime(path, (0, 0))
    Tank().keygen()
    return first


@pytest.mark.parametrize("depth", range(4), ids=["manifest", "key", "kind", "entries"])
def test_gc_keeps_every_blob_while_a_manifest_cannot_be_read_and_says_why(depth, entries, cache, forbid, capfd):
    path = Store(cache).path_of(entries)
    forbid(hidden := (path, *path.parents)[depth])
    for limit in ((), ("--max-size", "0")):
        status, result, _ = tankrun(capfd, "tank", "gc", *limit)
        assert (status, result["freed_bytes"], result["remaining_bytes"]) == (1, 0, 11)
        assert result["unreadable"] == {str(hidden.relative_to(cache)): "Permission denied"}
    status, result, _ = tankrun(capfd, "tank", "verify")
    assert (status, result["damaged"], len(result["unreadable"])) == (1, {}, 1)
    hidden.chmod(0o700)
    assert set(stored(cache)) == {"first", "second"}


def test_rm_and_a_size_limit_keep_the_blobs_too(entries, cache, forbid):
    put("source", "new", data_bin=b"new")
    Tank("source").push("remote")
    forbid(path := Store(cache).path_of(entries))
    with pytest.warns(TankWarning, match="stays above its size limit. Cannot read"):
        Tank(max_tank_size=1, trust_remote=True).pull("remote")
    with pytest.warns(TankWarning, match="Permission denied"):
        assert Tank().rm("second").freed_bytes == 0
    with pytest.warns(TankWarning), pytest.raises(TankError, match="Permission denied"):
        Tank().rm("first")
    path.chmod(0o600)
    assert set(stored(cache)) == {"first", "new"}


def test_a_damaged_manifests_blobs_stay_until_verify_has_set_it_aside(entries, cache):
    Store(cache).path_of(entries).write_text("{")
    removal = Tank().gc()
    assert (removal.freed_bytes, list(removal.damaged.values())) == (0, ["the manifest is damaged"])
    assert "is damaged, and was not sent" in Tank().push("remote").failures[0]
    Tank().verify()
    assert Tank().gc().freed_bytes == len(b"first")


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_blob_that_cannot_be_read_is_a_miss_with_a_warning_and_verify_leaves_it(is_folder, entries, cache, forbid):
    blob = cache / entries.files["own.bin"].address
    forbid(hidden := blob.parent if is_folder else blob)
    with pytest.warns(TankWarning, match=f"Cannot read {hidden}: Permission denied"):
        assert Store(cache).get(entries.key) is None
    audit = Tank().verify()
    assert (audit.damaged, set(audit.unreadable.values())) == ({}, {"Permission denied"})
    hidden.chmod(0o700)
    assert set(stored(cache)) == {"first", "second"}


def test_a_push_of_everything_fails_for_a_manifest_that_it_cannot_read(entries, cache, forbid, capfd):
    forbid(Store(cache).path_of(entries))
    status, result, _ = tankrun(capfd, "tank", "push", "--tank_url", "remote")
    assert (status, len(result["entries"])) == (1, 1) and "cannot be read" in result["failures"][0]
    assert tankrun(capfd, "tank", "push", "first")[0] == 2
    assert not Path("first").exists()


def test_a_remotes_name_never_replaces_a_local_one_that_cannot_be_read(entries, forbid):
    put_named("source")
    Tank("source").push("remote")
    forbid(path := Store("local").path_of(put_named("local", program=b"module { mine }")))
    assert "Permission denied" in Tank("local", trust_remote=True).pull("remote").failures[0]
    with pytest.warns(TankWarning), pytest.raises(TankError, match="Permission denied"):
        download_model("net", tank_url="remote", local_tank_cache="local", trust_remote=True)
    path.chmod(0o600)
    assert Path(download_model("net", local_tank_cache="local")[0]).read_bytes() == b"module { mine }"


@pytest.mark.parametrize("how", ["file", "folder", 403])
def test_a_push_never_writes_an_index_that_lacks_a_record_it_cannot_read(how, entries, server, forbid):
    Tank().push(server.folder)
    (record,) = server.folder.glob(f"records/{entries.key.address}/*")
    put("other", "first", variant={"cpu": 2}, data_bin=b"other")
    if how == 403:
        server.fail(f"GET .*{record.name}", repeat(403))
    else:
        forbid(record if how == "file" else server.folder / "records/model")
    (failure,) = Tank("other").push(f"gs://{BUCKET}" if how == 403 else server.folder).failures
    assert "cannot be" in failure
    Tank("local", trust_remote=True).pull(server.folder)
    assert stored("local") == stored(os.environ["TANKRUN_CACHE"])


def test_a_folder_of_a_remote_that_cannot_be_listed_is_not_dropped_from_the_index(entries, forbid):
    Tank().push("remote")
    forbid("remote/records/model")
    put_named("other")
    assert "cannot be listed (Permission denied)" in Tank("other").push("remote").failures[0]
    assert len(Tank("local", trust_remote=True).pull("remote").entries) == 2


def test_one_file_of_a_remote_that_cannot_be_read_costs_only_its_entry(entries, forbid):
    Tank().push("remote")
    forbid(f"remote/{entries.files['own.bin'].address}")
    (failure,) = Tank("local", trust_remote=True).pull("remote").failures
    assert ("cannot be read (Permission denied)" in failure, list(stored("local"))) == (True, ["second"])


def test_other_files_that_cannot_be_read_are_named_with_the_cause(entries, cache, forbid):
    Tank().push("remote")
    bundle.write(entry := Store(cache).get(entries.key), Path("bundle"))
    Path("shark/net_torch").mkdir(parents=True)
    for path in ("bundle/manifest.json", "config/tankrun/signing.key.pub", "shark/net_torch"):
        forbid(path)
    assert "Permission denied" in Tank().import_("shark").failures[0]
    for attempt in (
        lambda: bundle.read(Path("bundle")),
        lambda: bundle.write(entry, Path("bundle")),
        lambda: forbid("bundle") or runner.compile("bundle"),
        lambda: Tank("local", trusted_key="config/tankrun/signing.key.pub").pull("remote"),
        lambda: forbid("config/tankrun") or Tank().gc(),
    ):
        with pytest.raises(TankError, match=r"Cannot read .*: Permission denied"):
            attempt()


@pytest.mark.parametrize(("name", "message"), [("tank.toml", "configuration"), ("signing.key", "signing key")])
def test_a_broken_link_in_place_of_the_configuration_or_the_key_is_an_error(name, message):
    Path("config/tankrun").mkdir(parents=True)
    Path("config/tankrun", name).symlink_to("unmounted")
    with pytest.raises(TankError, match=f"Cannot read the {message}"):
        Tank().push("remote")
